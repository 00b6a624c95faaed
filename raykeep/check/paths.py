"""Names a place in an actor's state, and the entry of `transient` that would leave it out."""

from typing import Any, NamedTuple

from raykeep.check.look import Kind

_TABLES = "_modules", "_parameters", "_buffers"


class Path(NamedTuple):
    """It is a chain, so that going one step down costs the same at any depth."""

    above: "Path | None"
    name: Any  # at the top, the actor's class or the label of a module, a class or a function
    owner: Kind | None = None  # of the slot `name`

    def then(self, name: Any, owner: Kind) -> "Path":
        return Path(self, name, owner)

    def _steps(self) -> list["Path"]:
        steps, at = [self], self.above
        while at is not None:
            steps.append(at)
            at = at.above
        return [each for each in reversed(steps) if each.name not in _TABLES]

    def __str__(self) -> str:
        top, *rest = self._steps()
        names = [str(each.name).lstrip(".") for each in rest if not str(each.name).startswith("<")]
        return f"{top.name}{'.'.join(names)}".rstrip(".:")

    @property
    def entry(self) -> str:
        """The longest part of it that `transient` can name."""
        top, *rest = self._steps()
        if ":" in top.name:
            return f"{top.name}{rest[0].name if rest else '*'}"
        names: list[str] = []
        for step in rest:
            name = str(step.name)
            is_plain = type(step.name) in (str, int) and not {*name} & {*".<*?["}
            is_a_table = name.startswith("_") and "hook" in name and name != "_comm_hooks"
            is_internal = is_a_table or name.startswith("__") or names[-1:] == ["_comm_hooks"]
            if names and (not is_plain or is_internal or step.owner is Kind.MEMORY):
                break
            names.append(name)
        is_an_item = len(names) > 1 and type(rest[len(names) - 1].name) is int
        return ".".join(names[:-1] if is_an_item else names)
