"""Names raykeep's classes and functions for the pickles in a run folder.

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
    "Callback": "raykeep.events.callback:Callback",
    "Divergence": "raykeep.options:Divergence",
    "RunView": "raykeep.events.callback:RunView",
    "Snapshots": "raykeep.options:Snapshots",
    "KeptActor": "raykeep.actor.api.kept:KeptActor",
    "RaykeepError": "raykeep.errors:RaykeepError",
    "Run": "raykeep.driver.run:Run",
    "Version": "raykeep.weights.versions:Version",
    "latest": "raykeep.calls.methods:latest",
    "get_actor": "raykeep.calls.lookup:get_actor",
    "per_rank": "raykeep.calls.per_rank:per_rank",
    "push": "raykeep.calls.methods:push",
    "wrap": "raykeep.actor.api.wrapping:wrap",
    "publish": "raykeep.weights.versions:publish",
    "readonly": "raykeep.calls.methods:readonly",
    "register_type": "raykeep.state.adapters:register_type",
    "once": "raykeep.calls.effects:once",
    "restoring": "raykeep.calls.scope:restoring",
    "retrying": "raykeep.actor.api.retrying:retrying",
    "cluster_resources": "raykeep.driver.cluster.resources:cluster_resources",
    "setup": "raykeep.calls.methods:setup",
    "start": "raykeep.driver.start:start",
    "CheckpointError": "raykeep.checkpoint.errors:CheckpointError",
    "StagedReader": "raykeep.checkpoint.plugin:StagedReader",
    "StagedWriter": "raykeep.checkpoint.plugin:StagedWriter",
    "drafting": "raykeep.checkpoint.drafts:drafting",
    "export": "raykeep.checkpoint.exporting:export",
    "load": "raykeep.checkpoint.nested:load",
    "save": "raykeep.checkpoint.nested:save",
    "move_in": "raykeep.checkpoint.drafts:move_in",
    "spilling": "raykeep.checkpoint.spill:spilling",
    "exact_match": "raykeep.rewards.matching:exact_match",
    "final_answer": "raykeep.rewards.final_answers:final_answer",
    "math": "raykeep.rewards.matching:math",
    # Errors that can be the outcome of a call
    "damaged": "raykeep.checkpoint.errors:Damaged",
    "unreadable": "raykeep.checkpoint.errors:Unreadable",
    "diverged": "raykeep.errors:Diverged",
    "refused": "raykeep.errors:Refused",
    "fenced": "raykeep.store.lease:Fenced",
    "rank_failed": "raykeep.distributed.coordinator:RankFailed",
    "unreadable_file": "raykeep.store.documents:UnreadableFile",
    "unsaveable": "raykeep.state.capture:Unsaveable",
    # Handles
    "address": "raykeep.calls.stream:Address",
    "class_with_options": "raykeep.actor.api.kept:ClassWithOptions",
    "group": "raykeep.calls.handle:GroupHandle",
    "group_method": "raykeep.calls.handle:GroupMethod",
    "handle": "raykeep.calls.handle:rebuild_handle",
    "method": "raykeep.calls.methods:Method",
    "remote_method": "raykeep.calls.handle:rebuild_remote_method",
    # The journal
    "effect": "raykeep.calls.effects:Effect",
    "header": "raykeep.calls.messages:Header",
    "kind": "raykeep.calls.methods:Kind",
    "outcome": "raykeep.calls.messages:Outcome",
    "pin": "raykeep.replay.pins:Pin",
    "record": "raykeep.replay.records:Record",
    # Packed values
    "outside": "raykeep.calls.serialization:_from_outside",
    "packed": "raykeep.calls.serialization:Packed",
    "payload": "raykeep.calls.payload:Payload",
    "payload_file": "raykeep.replay.records:_payload_file",
    "nested": "raykeep.calls.serialization:Nested",
    "saved_ref": "raykeep.actor.saving.stored_values:SavedRef",
    "with_inputs": "raykeep.calls.messages:_with_inputs",
    "script_class": "raykeep.calls.script_classes:_script_class",
    "stored_handle": "raykeep.calls.serialization:_StoredHandle",
    "stored_value": "raykeep.calls.serialization:_StoredValue",
    "tensor": "raykeep.calls.serialization:_tensor",
    # An actor's state
    "actor": "raykeep.state.rebuilding:the_actor",
    "array": "raykeep.state.rebuilding:array",
    "array_view": "raykeep.state.rebuilding:array_view",
    "built_mapping": "raykeep.state.rebuilding:built_mapping",
    "built_or_new": "raykeep.state.rebuilding:built_or_new",
    "built_or_saved": "raykeep.state.rebuilding:built_or_saved",
    "built_view": "raykeep.state.rebuilding:built_view",
    "cell": "raykeep.state.rebuilding:cell",
    "compiled": "raykeep.state.rebuilding:compiled",
    "fill": "raykeep.state.rebuilding:fill",
    "from_registered": "raykeep.state.rebuilding:from_registered",
    "function": "raykeep.state.rebuilding:function",
    "generator": "raykeep.state.rebuilding:generator",
    "hook_table": "raykeep.state.hooks:table",
    "set_cell": "raykeep.state.rebuilding:set_cell",
    "set_registered": "raykeep.state.rebuilding:set_registered",
    "memory_map": "raykeep.state.rebuilding:memory_map",
    "keyed_by_id": "raykeep.state.rebuilding:keyed_by_id",
    "with_a_lost_graph": "raykeep.state.rebuilding:with_a_lost_graph",
    "set_with_attributes": "raykeep.state.rebuilding:set_with_attributes",
    "left_out": "raykeep.state.left_out:LeftOut",
    "local_class": "raykeep.state.rebuilding:local_class",
    "script_function": "raykeep.state.rebuilding:script_function",
    "set_function": "raykeep.state.rebuilding:set_function",
    "sharing": "raykeep.state.rebuilding:sharing",
    "members": "raykeep.state.rebuilding:Members",
    "from_local": "raykeep.state.rebuilding:from_local",
    "live_object": "raykeep.state.rebuilding:live_object",
    "new_tensor": "raykeep.state.rebuilding:new_tensor",
    "process_group": "raykeep.state.rebuilding:process_group",
    "set_attributes": "raykeep.state.rebuilding:set_attributes",
    "set_own_state": "raykeep.state.rebuilding:set_own_state",
    "set_tensor": "raykeep.state.rebuilding:set_tensor",
    "transient": "raykeep.state.rebuilding:transient",
    "view": "raykeep.state.rebuilding:View",
    # What the recipes pass between their actors
    "Samples": "raykeep.recipes.engines.samples:Samples",
    "samples": "raykeep.recipes.engines.samples:Samples",
    "row": "raykeep.recipes.tasks.rows:Row",
    # What a recipe of the user's own may refer to
    "Learner": "raykeep.recipes.roles.clients:Learner",
    "Pretrained": "raykeep.recipes.models.pretrained:Pretrained",
    "Problem": "raykeep.recipes.tasks.problems:Problem",
    "PromptSampler": "raykeep.recipes.tasks.sampler:PromptSampler",
    "RecipeConfig": "raykeep.recipes.config:RecipeConfig",
    "Rollouts": "raykeep.recipes.roles.clients:Rollouts",
    "Scorer": "raykeep.recipes.grpo.task:Scorer",
    "drop_long_prompts": "raykeep.recipes.training:drop_long_prompts",
    "group_advantages": "raykeep.recipes.roles.objective:group_advantages",
    "learning_rate": "raykeep.recipes.roles.schedule:learning_rate",
    "read_problems": "raykeep.recipes.grpo.task:read_problems",
    "start_run": "raykeep.recipes.training:start_run",
    "training_steps": "raykeep.recipes.training:training_steps",
}


@cache
def lookup(name: str) -> Any:
    """Import and return the class or function that is stored under `name`."""
    return pkgutil.resolve_name(LOCATIONS[name])


def exported(package: str, public: list[str], name: str) -> Any:
    """Import one of a package's `public` names, each of which is a stored name too."""
    if name not in public:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return lookup(name)
