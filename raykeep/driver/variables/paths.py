"""Spells the paths of the script's objects, in `run.transient` and in refusals."""

import fnmatch
import re

from raykeep.errors import RaykeepError

Path = tuple[str, ...]  # such as ("self", ".stats", "['best']")
EPOCHS = "`for epoch, batch in run.epochs(loader, count)`"
_MODULE_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")  # of torch's


class Unkeepable(Exception):
    """Says why a change cannot be brought back."""


class Advanced(Unkeepable):
    """An iterator has moved, and does not show how far."""


def text_of(path: Path) -> str:
    """Spell a path as the script would. Its first label may begin with a scope and a colon."""
    text = "".join([path[0].rpartition(":")[2], *path[1:]]) if path else ""
    return _MODULE_MEMBER.sub(r".\1", text)


class Transient:
    """The paths that the script has said are not state, and all below them."""

    def __init__(self) -> None:
        self.patterns: list[str] = []

    def __contains__(self, path: Path) -> bool:
        texts = (text_of(path[: n + 1]) for n in range(len(path) if self.patterns else 0))
        return any(t == p or fnmatch.fnmatchcase(t, p) for t in texts for p in self.patterns)


def advice(path: Path, when: str = "If it is not state") -> str:
    return f"{when}, write `run.transient({text_of(path)!r})` before the loop"


def refusal(path: Path, error: Exception) -> RaykeepError:
    name = text_of(path)
    if isinstance(error, Advanced):
        why = (
            f"it is an iterator that a resume would begin again. Write {EPOCHS}, or for one that "
            f"lasts the whole run `{name} = run.keep({name!r}, {name})` before the loop"
        )
    else:
        why = str(error) if isinstance(error, Unkeepable) else f"it cannot be saved ({error})"
    return RaykeepError(f"{name} goes from one step to the next, and {why}. {advice(path)}")
