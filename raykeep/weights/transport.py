"""Defines how a published version gets from its publisher to its readers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from raykeep.checkpoint.joint import RankAgreement, RankPart

Changes = Iterator[tuple[str, "Tensor", "Tensor"]]  # a name, flat positions, and their new values


class Sender(Protocol):
    """The publisher's end. `VersionStore` chooses the names, and when to send."""

    def send(
        self,
        name: str,
        previous: str | None,
        part: "RankPart",
        ranks: "RankAgreement",
        notes: dict[str, Any],
    ) -> None:
        """Make this rank's part of a version readable. All of `ranks` call this.

        The tensors may change once it returns. Readers are likely to hold `previous`, so only the
        difference need be sent; but one that holds nothing must be able to load the version too.
        """


class Receiver(Protocol):
    """A reader's end. Each method raises `Damaged` for a version that is gone or not as sent."""

    def load(self, name: str, state: Any) -> Any:
        """Fill `state` in place, whatever it holds now, and check the result."""

    def checksum(self, name: str) -> str:
        """Return a value that is equal for two versions only if their tensors are."""

    def changes(self, name: str, since: str) -> Changes | None:
        """Return what differs from the version with that checksum. None if that is not known."""
