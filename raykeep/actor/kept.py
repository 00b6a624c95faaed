"""Defines `KeptActor`, the class that users derive from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from raykeep import context
from raykeep.errors import RaykeepError


@dataclass(frozen=True)
class ClassWithOptions:
    """What `Class.options(...)` returns."""

    _cls: type
    _options: Mapping[str, Any]

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._create(0, args, kwargs)

    def group(self, size: int, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise RaykeepError(f"a group's size must be a whole number from 1, not {size!r}")
        return self._create(size, args, kwargs)

    def _create(self, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        here = context.current()
        if here is None or here.create_actor is None:
            raise RaykeepError(
                f"{self._cls.__name__} is a KeptActor, so the driver creates it inside "
                "`with raykeep.start(...)`"
            )
        return here.create_actor(self._cls, self._options, size, args, kwargs)

    def options(self, **options: Any) -> "ClassWithOptions":
        return ClassWithOptions(self._cls, {**self._options, **options})


class KeptActor:
    """A Ray actor that comes back from any death with no finished call lost.

    Every attribute is kept, unless `transient` names it or the class defines `state_dict` and
    `load_state_dict`. A call is journalled and replayed unless its method is decorated otherwise.
    """

    transient: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (wrapped := vars(cls).get("__ray_actor_class__")) is not None:
            raise RaykeepError(
                f"{wrapped.__name__} is a KeptActor, and ray.remote would make it a plain actor "
                f"that keeps nothing. Remove it, and give its options to {wrapped.__name__}.options"
            )

    @classmethod
    def options(cls, **options: Any) -> ClassWithOptions:
        """Ray's own actor options, such as `name` and `num_gpus`; and `call_timeout`."""
        return ClassWithOptions(cls, options)

    @classmethod
    def remote(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Start the actor, and return its handle."""
        return ClassWithOptions(cls, {}).remote(*args, **kwargs)

    @classmethod
    def group(cls, size: int, /, *args: Any, **kwargs: Any) -> Any:
        """Start `size` ranks with `torch.distributed` set up. Returns a sequence of handles."""
        return ClassWithOptions(cls, {}).group(size, *args, **kwargs)
