"""Writes and reads the pickles that are stored, so that they survive any move of a module.

The pickler writes raykeep's own classes and functions by their `stored_names`. The unpickler also
reads the module paths that release 0d9e699 wrote.
"""

import importlib
import io
import pickle
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from raykeep.stored_names import LOCATIONS, lookup

_NAMES = {location: name for name, location in LOCATIONS.items()}

# For each module of that release, the stored name of each of its symbols. This table never changes.
OLD_NAMES = {
    "raykeep.actor.book": {"Pin": "pin", "Record": "record"},
    "raykeep.actor.calls": {"Header": "header", "Outcome": "outcome"},
    "raykeep.actor.capture": {"Unsaveable": "unsaveable"},
    "raykeep.actor.handle": {
        "Group": "group",
        "GroupMethod": "group_method",
        "_handle": "handle",
        "_remote_method": "remote_method",
    },
    "raykeep.actor.kept": {"Configured": "class_with_options", "KeptActor": "KeptActor"},
    "raykeep.actor.line": {"Address": "address"},
    "raykeep.actor.methods": {
        "Kind": "kind",
        "Method": "method",
        "latest": "latest",
        "readonly": "readonly",
        "setup": "setup",
    },
    "raykeep.actor.packing": {
        "Packed": "packed",
        "_StoredHandle": "stored_handle",
        "_StoredValue": "stored_value",
        "_from_outside": "outside",
        "_tensor": "tensor",
    },
    "raykeep.actor.rebuild": {
        "View": "view",
        "anchor": "live_object",
        "array": "array",
        "array_view": "array_view",
        "channel": "process_group",
        "from_local": "from_local",
        "new_tensor": "new_tensor",
        "set_attributes": "set_attributes",
        "set_own_state": "set_own_state",
        "set_tensor": "set_tensor",
        "the_actor": "actor",
        "transient": "transient",
    },
    "raykeep.actor.script_classes": {"_script_class": "script_class"},
    "raykeep.actor.team": {"RankFailed": "rank_failed"},
    "raykeep.actor.versions": {"Version": "Version", "publish": "publish"},
    "raykeep.checkpoint.errors": {"CheckpointError": "CheckpointError", "Damaged": "damaged"},
    "raykeep.checkpoint.exporting": {"export": "export"},
    "raykeep.checkpoint.nested": {"load": "load", "save": "save"},
    "raykeep.checkpoint.plugin": {"StagedReader": "StagedReader", "StagedWriter": "StagedWriter"},
    "raykeep.errors": {"ActorLost": "ActorLost", "RaykeepError": "RaykeepError"},
    "raykeep.job.run": {"Run": "Run"},
    "raykeep.job.start": {"start": "start"},
    "raykeep.recipes.grpo.samples": {"Samples": "samples"},
    "raykeep.store.documents": {"UnreadableFile": "unreadable_file"},
    "raykeep.store.lease": {"Fenced": "fenced"},
}


def reduce_by_name(value: object) -> Any:
    """Reduce a class or function that has a stored name; `NotImplemented` for anything else."""
    if isinstance(value, type | FunctionType):
        name = _NAMES.get(f"{value.__module__}:{value.__qualname__}")
        if name is not None:
            return lookup, (name,)
    return NotImplemented


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return reduce_by_name(value)


class Unpickler(pickle.Unpickler):
    def persistent_load(self, stand_in: Any) -> Any:
        """A persistent id is the object itself, pickled in another way than its type's."""
        return stand_in

    def find_class(self, module: str, name: str) -> Any:
        if stored_name := OLD_NAMES.get(module, {}).get(name):
            return lookup(stored_name)
        if name == "subimport" and "cloudpickle" in module:
            return _import_module
        return super().find_class(module, name)


def _import_module(name: str) -> Any:
    """Import a module for a function that cloudpickle stored by value.

    cloudpickle lists every submodule whose name the function happens to mention, such as
    `raykeep.job` for a variable `job`. One that has gone since is not needed.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if not name.startswith("raykeep."):
            raise
        return importlib.import_module("raykeep")


def dumps(value: object, out_of_band: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    stream = io.BytesIO()
    Pickler(stream, protocol=5, buffer_callback=out_of_band).dump(value)
    return stream.getvalue()


def loads(data: bytes | bytearray | memoryview, buffers: Iterable[Any] | None = None) -> Any:
    return Unpickler(io.BytesIO(data), buffers=buffers).load()
