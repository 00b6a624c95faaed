"""Stores the class and arguments from which each process of an actor is built.

They are in the run folder, and not in Ray's object store, which loses what a dead node held.
"""

import pickle
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from raykeep.calls.messages import Arguments
from raykeep.calls.methods import Method
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity
from raykeep.store.folder import file_name
from raykeep.util import disk

# The refs and Ray handles among the arguments of `__init__`, which only Ray can carry.
RayArguments = tuple[tuple[Any, ...], tuple[Any, ...]]


@dataclass(frozen=True)
class ActorSpec:
    # Unpickled only once the watchdog knows of the process, as its imports may take seconds.
    cls: bytes  # with the types that the driver has registered
    methods: dict[str, Method]
    arguments: Arguments
    sys_path: list[str]
    resuming: bool
    overlap: int  # `max_concurrency`, or for a server 0 if none was given
    # Of a server:
    asks_for_weights: bool = True
    shares_a_gpu: bool = False

    def import_class(self) -> Any:
        """Return the class, and the types that the driver has registered."""
        sys.path += [path for path in self.sys_path if path not in sys.path]
        return cloudpickle.loads(self.cls)

    def fetch_arguments(self) -> Arguments:
        return Arguments(self.arguments.packed, [*map(ray.get, self.arguments.inputs)])

    def write(self, launch: Launch, name: str) -> RayArguments:
        """Write the spec, and return the arguments that only Ray can carry."""
        packed, inputs = self.arguments
        stored = replace(self, arguments=Arguments(packed._replace(outside=())))
        disk.replace_file(_path(launch, name), pickle.dumps(stored), durable=False)
        return packed.outside, tuple(inputs)

    @staticmethod
    def read(launch: Launch, identity: ActorIdentity, held: RayArguments) -> "ActorSpec":
        """Read a rank's own spec, if it has its own arguments, or else its group's."""
        own = _path(launch, identity.label)
        path = own if disk.exists(own) else _path(launch, identity.group)
        stored: ActorSpec = pickle.loads(path.read_bytes())
        packed = stored.arguments.packed._replace(outside=held[0])
        return replace(stored, arguments=Arguments(packed, held[1]))


def write_servers_beside(launch: Launch, name: str, handles: list[Any]) -> None:
    """List the servers that share a GPU with a kept actor or group, for its next process."""
    disk.replace_file(_path(launch, name, "beside"), pickle.dumps(handles), durable=False)


def servers_beside(launch: Launch, name: str) -> list[Any]:
    path = _path(launch, name, "beside")
    return pickle.loads(path.read_bytes()) if disk.exists(path) else []


def remove_all(launch: Launch) -> None:
    """Remove a finished launch's specs and its servers' files. No later launch reads them."""
    folder = launch.watch.path
    for path in (*folder.glob("*.blueprint"), *folder.glob("*.beside")):
        path.unlink()
    for path in (*folder.glob("*.calls"), *folder.glob("*.streams")):
        disk.remove_tree(path)


def _path(launch: Launch, name: str, kind: str = "blueprint") -> Path:
    return launch.watch.path / f"{file_name(name)}.{kind}"
