"""Saves and restores the hooks of a module, an optimizer or a tensor that is restored in place.

A new process registers again those that `__init__` did, so only what changed since is stored.
"""

from collections import OrderedDict
from collections.abc import Container
from typing import Any

from raykeep.util.imported import imported

Hooks = dict[str, dict[Any, Any]]  # by attribute, and then by the id of the hook's handle
# For each attribute, its hooks in order: the id, and the place among those built or else the hook.
HookChanges = dict[str, list[tuple[Any, int | None, Any]]]
_OF_A_TENSOR = "_backward_hooks", "_post_accumulate_grad_hooks"


def is_hook_table(name: str, member: object) -> bool:
    return type(member) is OrderedDict and name.startswith("_") and "hook" in name


def tables_of(owner: Any) -> Hooks:
    if (torch := imported("torch")) is None:
        return {}
    if isinstance(owner, torch.Tensor):
        tables = {name: getattr(owner, name) for name in _OF_A_TENSOR if owner.is_leaf}
        return {name: each for name, each in tables.items() if each is not None}
    if isinstance(owner, torch.nn.Module | torch.optim.Optimizer):
        return {name: each for name, each in vars(owner).items() if is_hook_table(name, each)}
    return {}


def as_built(owner: Any) -> Hooks:
    return {name: hooks for name, table in tables_of(owner).items() if (hooks := _own(table))}


def _own(table: dict[Any, Any]) -> dict[Any, Any]:
    return {number: hook for number, hook in table.items() if not _is_distributed(hook)}


def _is_distributed(hook: Any) -> bool:
    """Say whether FSDP or DeepSpeed has registered it, as each does again in a new process."""
    for wrapper in ("hook", "func"):
        hook = getattr(hook, wrapper, hook)
    return str(getattr(hook, "__module__", "")).startswith(("torch.distributed.", "deepspeed."))


def changes(owner: Any, built: Hooks, stateful: Container[int]) -> HookChanges:
    """Describe the tables that are not as built. A hook whose id is in `stateful` is stored too."""
    found: HookChanges = {}
    for name, table in tables_of(owner).items():
        if not table and name not in built:
            continue
        now, then = _own(table), built.get(name, {})
        if list(now.items()) != list(then.items()) or any(id(h) in stateful for h in now.values()):
            places = {
                id(h): place for place, h in enumerate(then.values()) if id(h) not in stateful
            }
            found[name] = [
                (number, places.get(id(hook)), None if id(hook) in places else hook)
                for number, hook in now.items()
            ]
    return found


def table(owner: Any, name: str) -> dict[Any, Any]:
    if getattr(owner, name) is None:
        setattr(owner, name, OrderedDict())
    found: dict[Any, Any] = getattr(owner, name)
    return found


def as_restored(owner: Any, built: Hooks, changed: HookChanges) -> Hooks:
    """Return the new contents of the tables that a restore has to change."""
    found, tables = {}, tables_of(owner)
    for name in tables.keys() | changed.keys():
        wanted, now = built.get(name, {}), tables.get(name, {})
        if name in changed:
            hooks = list(wanted.values())
            wanted = {n: hook if at is None else hooks[at] for n, at, hook in changed[name]}
        if name in changed or list(_own(now).items()) != list(wanted.items()):
            found[name] = {n: hook for n, hook in now.items() if _is_distributed(hook)} | wanted
    return found


def restore(owner: Any, built: Hooks, changed: HookChanges) -> None:
    for name, wanted in as_restored(owner, built, changed).items():
        handle, now = imported("torch").utils.hooks.RemovableHandle, table(owner, name)
        numbers = (number + 1 for number in wanted if isinstance(number, int))
        handle.next_id = max([handle.next_id, *numbers])
        if list(_own(now).items()) != list(_own(wanted).items()):
            now.clear()
            now.update(wanted)
