"""The names under which pickles in a run folder refer to raykeep's classes and functions.

A pickle normally names a module path, which a refactoring would break. raykeep's hold a call of
`lookup` with a key of `LOCATIONS` instead. So the path of `lookup`, those keys, and the fields and
signatures behind them are part of the stored format. Where each one lives is not.
"""

import pkgutil
from functools import cache
from typing import Any

LOCATIONS = {
    # The public interface, which a user's class or lambda may refer to
    "ActorLost": "raykeep.errors:ActorLost",
    "KeptActor": "raykeep.actor.kept:KeptActor",
    "RaykeepError": "raykeep.errors:RaykeepError",
    "Run": "raykeep.job.run:Run",
    "Version": "raykeep.actor.versions:Version",
    "latest": "raykeep.actor.methods:latest",
    "publish": "raykeep.actor.versions:publish",
    "readonly": "raykeep.actor.methods:readonly",
    "setup": "raykeep.actor.methods:setup",
    "start": "raykeep.job.start:start",
    "CheckpointError": "raykeep.checkpoint.errors:CheckpointError",
    "StagedReader": "raykeep.checkpoint.plugin:StagedReader",
    "StagedWriter": "raykeep.checkpoint.plugin:StagedWriter",
    "export": "raykeep.checkpoint.exporting:export",
    "load": "raykeep.checkpoint.nested:load",
    "save": "raykeep.checkpoint.nested:save",
    # Errors that can be the outcome of a call
    "damaged": "raykeep.checkpoint.errors:Damaged",
    "fenced": "raykeep.store.lease:Fenced",
    "rank_failed": "raykeep.actor.team:RankFailed",
    "unreadable_file": "raykeep.store.documents:UnreadableFile",
    "unsaveable": "raykeep.actor.capture:Unsaveable",
    # Handles
    "address": "raykeep.actor.line:Address",
    "class_with_options": "raykeep.actor.kept:Configured",
    "group": "raykeep.actor.handle:Group",
    "group_method": "raykeep.actor.handle:GroupMethod",
    "handle": "raykeep.actor.handle:_handle",
    "method": "raykeep.actor.methods:Method",
    "remote_method": "raykeep.actor.handle:_remote_method",
    # The journal
    "header": "raykeep.actor.calls:Header",
    "kind": "raykeep.actor.methods:Kind",
    "outcome": "raykeep.actor.calls:Outcome",
    "pin": "raykeep.actor.book:Pin",
    "record": "raykeep.actor.book:Record",
    # Packed values
    "outside": "raykeep.actor.packing:_from_outside",
    "packed": "raykeep.actor.packing:Packed",
    "script_class": "raykeep.actor.script_classes:_script_class",
    "stored_handle": "raykeep.actor.packing:_StoredHandle",
    "stored_value": "raykeep.actor.packing:_StoredValue",
    "tensor": "raykeep.actor.packing:_tensor",
    # An actor's state
    "actor": "raykeep.actor.rebuild:the_actor",
    "array": "raykeep.actor.rebuild:array",
    "array_view": "raykeep.actor.rebuild:array_view",
    "from_local": "raykeep.actor.rebuild:from_local",
    "live_object": "raykeep.actor.rebuild:anchor",
    "new_tensor": "raykeep.actor.rebuild:new_tensor",
    "process_group": "raykeep.actor.rebuild:channel",
    "set_attributes": "raykeep.actor.rebuild:set_attributes",
    "set_own_state": "raykeep.actor.rebuild:set_own_state",
    "set_tensor": "raykeep.actor.rebuild:set_tensor",
    "transient": "raykeep.actor.rebuild:transient",
    "view": "raykeep.actor.rebuild:View",
    # What the recipes pass between their actors
    "samples": "raykeep.recipes.grpo.samples:Samples",
}


@cache
def lookup(name: str) -> Any:
    """Import and return the class or function that is stored under `name`."""
    return pkgutil.resolve_name(LOCATIONS[name])
