"""Creates the ranks of OpenRLHF's `RayActorGroup`, or of a copy of that class, as one kept group.

The trainer's own `_initiate_actors` still runs, against a stand-in for the actor class. So its
placement groups, resources and shares of a GPU are the ones that the kept ranks get.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import ray

import raykeep
from raykeep.integrations.patching import wrap

# Each rank notes a meeting place, which is unused, since the ranks meet at raykeep's store.
TRANSIENT = ("_master_addr", "_master_port")


@dataclass
class _Recorder:
    """Stands in for an actor class, and notes each rank's options and arguments."""

    given: list[dict[str, Any]] = field(default_factory=list)
    arguments: list[tuple[Any, ...]] = field(default_factory=list)

    def options(self, **options: Any) -> "_Recorder":
        self.given.append(options)
        return self

    def remote(self, *args: Any) -> Any:
        self.arguments.append(args)
        nowhere = SimpleNamespace(remote=lambda: ray.put((None, None)))
        return SimpleNamespace(get_master_addr_port=nowhere)


def keep_groups(group_class: type, kept: Callable[[Any], Any]) -> ExitStack:
    """Have each new group of that class be kept, until the returned stack is closed.

    `kept` takes the group's Ray actor class. It returns a kept class with its options, such as
    `raykeep.wrap(cls, transient=TRANSIENT).options(name="policy")`. The group's `_actor_handlers`
    are then raykeep's ranks.
    """

    def initiate(initiate: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
        actor_class, group.ray_actor_type = group.ray_actor_type, (ranks := _Recorder())
        initiate(group, *args, **kwargs)
        group.ray_actor_type = actor_class
        options = {key: _of_each([each[key] for each in ranks.given]) for key in ranks.given[0]}
        arguments = map(_of_each, map(list, zip(*ranks.arguments, strict=True)))
        placed = kept(actor_class).options(**options)
        group._actor_handlers = list(placed.group(len(ranks.given), *arguments))

    return wrap(group_class, "_initiate_actors", initiate)


def _of_each(values: list[Any]) -> Any:
    return values[0] if all(each == values[0] for each in values) else raykeep.per_rank(values)
