"""Says which attributes of a DeepSpeed engine are its state, and gets it ready to save or load.

DeepSpeed's own `load_state_dict` copies from tensors that are already in memory, which needs the
state twice. So its objects are restored in place like any module or optimizer. What is not listed
here is bookkeeping, which `deepspeed.initialize` builds again.
"""

import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from raykeep.state.transient import MODULE_MEMBERS
from raykeep.util.ownership import module_of

Note = dict[str, list[Any]]  # as JSON
_ENGINE = "DeepSpeedEngine"
_OF_ANY_OPTIMIZER = {
    *("optimizer", "backup_optimizer", "loss_scaler", "overflow", "_global_grad_norm"),
    *("external_loss_scale", "torch_autocast_gradscaler"),
    *("averaged_gradients", "norm_for_param_grads"),
}
# The last line of each has what accumulates until the next update.
_STATE = {
    _ENGINE: {
        *(*MODULE_MEMBERS, "training", "optimizer", "lr_scheduler", "progressive_layer_drop"),
        *("global_steps", "global_samples", "skipped_steps", "_step_applied", "_global_grad_norm"),
        *("_is_gradient_accumulation_boundary", "_unmanaged_backward_count"),
        *("micro_steps", "gas_boundary_ctr"),
    },
    "DeepSpeedZeroOptimizer": {
        *(*_OF_ANY_OPTIMIZER, "bit16_groups_flat", "single_partition_of_fp32_groups"),
        *("all_grad_tensors", "accumulated_grads_in_cpu"),
    },
    "DeepSpeedZeroOptimizer_Stage3": {
        *(*_OF_ANY_OPTIMIZER, "fp32_partitioned_groups_flat", "_deferred_grad_scale"),
        *("grad_partitions_flat_buffer", "grad_partitions_flat_buffers", "inf_or_nan_tracker"),
    },
    "BF16_Optimizer": {
        *(*_OF_ANY_OPTIMIZER, "bf16_groups_flat", "fp32_groups_flat_partition"),
        *("fp32_groups_gradients_flat", "fp32_groups_has_gradients"),
    },
    "DeepSpeedZeRoOffload": set(),  # in place of an optimizer, under ZeRO-3 for inference
}
# An optimizer's counters, flags and sets change from release to release, so all of them are state.
# These alone describe something that is not.
_COUNTERS = bool, int, float, set
_ABOUT_THE_PROCESS = {
    *("_hp_optimizer_states_linked", "offloaded_states", "n_caching_allocator_flushes"),
    "_muon_allgather_buffer_bytes",
}
_ON_A_PARAMETER = {"ds_tensor", "grad_accum"}
_ON_A_MODULE = {
    *("id", "applied_pre_backward", "applied_pre_backward_ref_cnt", "pre_bwd_fn", "post_bwd_fn"),
    *("_external_params", "_original_parameters"),
}


@cache
def _known_base(cls: type) -> str | None:
    own = (each.__name__ for each in cls.__mro__ if module_of(each).startswith("deepspeed."))
    return next((name for name in own if name in _STATE), None)


def is_optimizer(cls: Any) -> bool:
    return _known_base(cls) not in (None, _ENGINE)


def is_parameter_table(value: object) -> bool:
    """Say whether it is ZeRO-3's stand-in for `_parameters`, whose own pickling may be broken."""
    return type(value).__name__ == "ZeROOrderedDict"


def without_internals(owner: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out DeepSpeed's bookkeeping: on its own objects, and on the user's model."""
    cls: Any = type(owner)
    if base := _known_base(cls):
        plain = _COUNTERS if base != _ENGINE else ()
        return {
            name: each
            for name, each in attributes.items()
            if name in _STATE[base] or (type(each) in plain and name not in _ABOUT_THE_PROCESS)
        }
    if is_parameter_table(attributes.get("_parameters")):
        pairs = attributes.items()
        return {n: v for n, v in pairs if n not in _ON_A_MODULE and not n.startswith("ds_")}
    if "ds_numel" in attributes or "_hp_mapping" in attributes:
        return {name: each for name, each in attributes.items() if name in _ON_A_PARAMETER}
    return attributes


def release_gathered(values: Iterable[Any]) -> None:
    """Free the whole parameters that ZeRO-3 caches beside its shards."""
    for optimizer in values:
        if is_optimizer(type(optimizer)) and hasattr(optimizer, "empty_partition_cache"):
            optimizer.empty_partition_cache()


def why_unsaveable(value: Any) -> str | None:
    cls: Any = type(value)
    if _known_base(cls) != _ENGINE:
        return None
    places = value.zero_offload_optimizer(), value.zero_offload_param()
    if any(each is not None and each.device == "nvme" for each in places):
        return "DeepSpeed holds part of it on NVMe, and raykeep keeps only what is in memory"
    return None


def notes_on(objects: Mapping[str, Any]) -> dict[str, Note]:
    """Return, for each ZeRO optimizer among these, what a load must know beside its state."""
    return {
        key: {
            "offloaded": sorted(each.value for each in vars(value).get("offloaded_states", ())),
            "ids": _parameter_ids(value),
        }
        for key, value in objects.items()
        if is_optimizer(type(value))
    }


def _parameter_ids(optimizer: Any) -> list[int]:
    """ZeRO-3 counts parameters through the process, so a second build there has other ids."""
    return [each.ds_id for group in vars(optimizer).get("fp16_groups", ()) for each in group]


def before_load(optimizer: Any, note: Note) -> None:
    """Move the optimizer's tensors to where they were at the save, for the load to fill them."""
    if vars(optimizer).get("offloaded_states"):
        optimizer.reload_states()
    if note["offloaded"]:
        # `reload_states` would take its values from these, and not from the loaded tensors.
        for name in [each for each in vars(optimizer) if "pin_buffer" in each]:
            delattr(optimizer, name)
        kinds = sys.modules["deepspeed.runtime.zero.offload_config"].OffloadStateTypeEnum
        optimizer.offload_states(include=list(map(kinds, note["offloaded"])), pin_memory=False)


def after_load(optimizer: Any, note: Note) -> None:
    """Make the bookkeeping fit an optimizer that was saved between two updates."""
    attributes = vars(optimizer)
    if ids := dict(zip(note["ids"], _parameter_ids(optimizer), strict=True)):
        for name in [each for each in attributes if each.endswith("_param_ids")]:
            attributes[name] = {ids[each] for each in attributes[name]}
        if norms := attributes.get("norm_for_param_grads"):
            optimizer.norm_for_param_grads = {ids[n]: each for n, each in norms.items()}
    if attributes.get("ready_for_gradients"):  # so its buckets are taken to exist
        micro_step, optimizer.ready_for_gradients = optimizer.micro_step_id, False
        optimizer.setup_buckets()
        optimizer.micro_step_id = micro_step
