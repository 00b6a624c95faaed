"""Says what raykeep needs of a Trainer, what gives its training a meaning, and what is no state."""

import json
import os
from dataclasses import asdict, is_dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from raykeep.integrations import patching
from raykeep.util.log import ignoring

TRAINER = "transformers.trainer:Trainer"
# The level Steps patches or calls these. The level Checkpoints needs only callbacks.
LOADERS = "_load_from_checkpoint _load_optimizer_and_scheduler _load_scaler _load_rng_state"
_NEEDED = {
    TRAINER: (
        f"{LOADERS} _load_callback_state get_batch_samples set_initial_training_values "
        "_maybe_log_save_evaluate _save_checkpoint _evaluate"
    ),
    "transformers.trainer:": "deepspeed_load_checkpoint skip_first_batches TRAINER_STATE_NAME",
    "transformers.trainer_callback:TrainerState": "compute_steps",
}
# Settings that say where and how often to report or save, or that differ from start to start.
_FREE = (
    *("*_dir", "run_name", "project", "report_to", "logging_*", "log_*", "save_*", "disable_tqdm"),
    *("resume_from_checkpoint", "*local_rank", "_n_gpu", "ddp_timeout", "*_port", "*_host"),
    *(
        "*_url",
        "*_timeout",
        "hub_*",
        "push_to_hub*",
        "*_token",
        "trackio_*",
        "swanlab_*",
        "wandb_*",
    ),
    *("num_completions_to_print", "skip_memory_metrics", "ignore_data_skip", "dataloader_pin_*"),
)
CHANGEABLE = (
    *("max_steps", "num_train_epochs", "eval_*", "do_eval", "per_device_eval_*", "max_grad_norm"),
    *("dataloader_num_workers", "dataloader_p*", "vllm_gpu_memory_utilization", "data.*"),
    *("torch_empty_cache_steps", "model", "*_name_or_path", "*'s path"),
)
# What each process makes for itself: of the Trainer, of TRL's and ms-swift's, and of accelerate's.
_TRANSIENT = (
    *("args", "accelerator", "callback_handler", "_memory_tracker", "hub"),
    *("_eval_dataloaders", "neftune_hook_handle", "push_in_progress", "start_time"),
    *("llm", "engine", "vllm_generation", "vllm_client", "_last_loaded_step", "base_sync_done"),
    *("_cached_vllm_*", "template", "jsonl_writer", "executor", "async_*", "_async_futures"),
    *("*.accelerator_state", "*.gradient_state", "lr_scheduler.lr_lambdas"),
    *("lr_scheduler.scheduler.lr_lambdas", "state.max_steps", "state.num_train_epochs"),
    "deepspeed.optimizer.clip_grad",
    *("state.logging_steps", "state.eval_steps", "state.save_steps"),
)
_DATA = {"IterableDataset", "DataLoader", "PreTrainedTokenizerBase", "ProcessorMixin"}
_LIBRARIES = "datasets", "swift", "torch", "transformers", "trl"


def name_of(trainer: Any) -> str:
    packages = {each.__module__.partition(".")[0] for each in type(trainer).__mro__}
    maker = "ms-swift" if "swift" in packages else "TRL" if "trl" in packages else "Hugging Face"
    return f"{maker}'s {type(trainer).__name__}"


def reasons_against(trainer: Any) -> list[str]:
    """Say why it cannot have the level Steps."""
    reasons, args = [], trainer.args
    if gone := patching.missing(_NEEDED):
        reasons.append(f"this release of transformers lacks {', '.join(gone[:3])}")
    if "paged" in str(args.optim).lower() or getattr(trainer.optimizer, "is_paged", False):
        reasons.append("a paged optimizer's state lies in memory that only bitsandbytes can make")
    if args.auto_find_batch_size:
        reasons.append("auto_find_batch_size may begin the training again at another size")
    if getattr(args, "async_generate", False):
        reasons.append("async_generate has generations under way between two steps")
    return reasons


def miscounts_on_a_resume(trainer: Any, loader: Any, per_epoch: int, total: int) -> bool:
    """Say whether a resumed loop would miss the update at an epoch's end, as older ones do."""
    import transformers

    release = tuple(map(int, transformers.__version__.split(".")[:2]))
    with ignoring(TypeError):  # a stream has no length
        has_a_short_step = len(loader) % trainer.args.gradient_accumulation_steps != 0
        return release < (4, 57) and has_a_short_step and total >= per_epoch
    return False


def settings_of(trainer: Any) -> dict[str, Any]:
    """Return what a restart must not change, since the restored state would hide the change."""
    model, found = trainer.model, trainer.args.to_dict()
    with ignoring(
        OSError, KeyError, TypeError, ValueError
    ):  # a file's path may differ from job to job
        found["deepspeed"] = json.loads(Path(found["deepspeed"]).read_bytes())
    settings = {k: v for k, v in found.items() if not any(fnmatchcase(k, e) for e in _FREE)}
    settings |= {
        "model": getattr(getattr(model, "config", None), "_name_or_path", type(model).__name__),
        "reward_funcs": getattr(trainer, "reward_func_names", None),
        "optimizer": getattr(trainer.optimizer, "defaults", None),
    }
    for name in ("ref_model", "teacher_model", "reward_model", "value_model"):
        other = getattr(trainer, name, None)
        config = getattr(getattr(other, "module", other), "config", None)
        settings[f"{name}'s path"] = getattr(config, "_name_or_path", None)
    for name, each in getattr(model, "peft_config", {}).items():
        settings[f"peft.{name}"] = asdict(each) if is_dataclass(each) else None  # type: ignore[arg-type]
    with ignoring(TypeError):
        settings["data.rows"] = len(trainer.train_dataset)
    return dict(json.loads(json.dumps(settings, default=_plain, skipkeys=True)))


def _plain(value: Any) -> Any:
    """An object's own text may have its address, which differs in each process."""
    return sorted(map(str, value)) if isinstance(value, set) else type(value).__name__


def transient_in(trainer: Any) -> set[str]:
    """Name what is built anew in each process: those above, and its data and tokenizers."""
    return {*_TRANSIENT, *(name for name, each in vars(trainer).items() if _is_data(each))}


def _is_data(value: Any) -> bool:
    """A data set of the user's own class is not, as a curriculum may change it."""
    if isinstance(value, list | dict):
        members = [*value.values()] if isinstance(value, dict) else value
        return any(map(_is_data, members[:8])) and all(e is None or _is_data(e) for e in members)
    names = {each.__name__ for each in type(value).__mro__}
    is_a_librarys = type(value).__module__.partition(".")[0] in _LIBRARIES
    return bool(names & _DATA) or (is_a_librarys and bool(names & {"Dataset", "DataCollatorMixin"}))


def is_of_the_process(callback: Any) -> bool:
    """Say whether a callback only shows or reports, as a progress bar and the trackers do."""
    return any(
        each.__name__ in ("ProgressCallback", "PrinterCallback", "RichProgressCallback")
        or each.__module__.startswith(("transformers.utils.notebook", "raykeep."))
        for each in type(callback).__mro__
    ) or type(callback).__module__.startswith("transformers.integrations.")


def step_of(checkpoint: Any) -> int:
    """Return the step of one of the Trainer's own checkpoints, or 0 if it is not whole."""
    with ignoring(OSError, ValueError, KeyError, TypeError):
        return int(json.loads(Path(checkpoint, "trainer_state.json").read_bytes())["global_step"])
    return 0


def full_path(path: Any) -> str | None:
    return os.path.realpath(path) if isinstance(path, str | os.PathLike) else None
