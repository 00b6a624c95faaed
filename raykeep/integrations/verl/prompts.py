"""Keeps the prompts that the V1 trainer has taken from its loader and not yet trained on.

They wait in TransferQueue, which ends with the job. Their trajectories can be gigabytes, so only
the prompts are kept, and a resume generates for them again.
"""

from collections.abc import Callable
from typing import Any

from raykeep import RaykeepError

_PARTITION, _TRAJECTORIES = "train", "trajectories"
Row = dict[str, Any]


class WaitingPrompts:
    """`rows` has the fields of each prompt by its uid, oldest first."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.rows: dict[str, Row] = {}
        self._unsent: list[Row] = []

    def submit(self, trainer: Any, submit: Callable[[Any], int], batch: Any) -> int:
        """Note the prompts that verl's `submit` sends, as it may queue only their uids."""
        self.rows |= _rows(batch)
        return submit(batch)

    def reissue(self, trainer: Any, reissue: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        """Send the restored prompts where verl sends those of its own checkpoint."""
        count = reissue(*args, **kwargs)
        self.send_again()
        return count

    def drop_a_batch(self) -> None:
        """Take a step's prompts off the queue, as its sampler would, without training on them."""
        import transfer_queue

        trainer = self._trainer
        trainer._add_batch_to_generate()
        batch, _ = trainer.replay_buffer.sample(
            global_steps=trainer.global_steps,
            partition_id=_PARTITION,
            batch_size=trainer.config.data.train_batch_size,
        )
        transfer_queue.kv_clear(keys=batch.keys, partition_id=_PARTITION)

    def refresh(self) -> None:
        """Forget the prompts that have left the queue, and note any that verl has loaded there."""
        import transfer_queue

        if self._unsent:
            return
        tags = _tags()
        waiting = _prompts_in(tags)
        self._require_no_replay(tags.keys() - waiting.keys(), waiting)
        if unknown := [uid for uid in waiting if uid not in self.rows]:
            loaded = transfer_queue.kv_batch_get(keys=unknown, partition_id=_PARTITION)
            self.rows |= _rows(loaded)
        self.rows = {uid: row for uid, row in self.rows.items() if uid in waiting}

    def _require_no_replay(self, trajectories: set[str], waiting: dict[str, Any]) -> None:
        """Refuse a project's sampler that keeps rollouts whose prompts it has taken."""
        sampler = self._trainer.replay_buffer
        is_verls = type(sampler).__module__.startswith("verl.")
        if is_verls or _TRAJECTORIES in getattr(sampler, "raykeep_transient", ()):
            return
        if left := [key for key in trajectories if key.split("_")[0] not in waiting]:
            raise RaykeepError(
                f"{type(sampler).__name__} has left {len(left)} trajectories in the queue after "
                "taking their prompts, and a resume would lack them. Hold what later steps need "
                f"in its attributes. If they may be lost, put {_TRAJECTORIES!r} in its class's "
                "tuple `raykeep_transient`"
            )

    def restore(self, rows: dict[str, Row]) -> None:
        """Take the prompts of an earlier launch. verl's warm-up then adds only what is missing."""
        loaded = _tags()  # from verl's own checkpoint, after a rollback to the run's start
        self.rows = dict(rows)
        self._unsent = [row for uid, row in rows.items() if uid not in loaded]
        self._trainer._restored_tq_prompt_count = len(rows)

    def send_again(self) -> None:
        """Send the restored prompts. As in verl's own resume, their age counts from this step."""
        from verl.utils import tensordict_utils

        rows, self._unsent = self._unsent, []
        if rows:
            batch = tensordict_utils.get_tensordict({k: _column(rows, k) for k in rows[0]})
            step = self._trainer.global_steps
            tensordict_utils.assign_non_tensor_data(batch, "global_steps", step)
            self._trainer._submit_batch_to_rollout(batch)


def _tags() -> dict[str, Any]:
    import transfer_queue

    return dict((transfer_queue.kv_list(_PARTITION) or {}).get(_PARTITION, {}))


def _prompts_in(tags: dict[str, Any]) -> dict[str, Any]:
    prompts = ((uid, tag) for uid, tag in tags.items() if tag.get("is_prompt"))
    return dict(sorted(prompts, key=lambda each: each[1]["global_steps"]))


def _rows(batch: Any) -> dict[str, Row]:
    import torch
    from tensordict import NonTensorData

    columns: dict[str, list[Any]] = {}
    for key, values in batch.items():
        if isinstance(values, torch.Tensor):
            columns[key] = [each.clone() for each in values.unbind()]
        elif isinstance(values, NonTensorData):
            columns[key] = [values.data] * len(batch)
        else:
            columns[key] = [
                each.data if isinstance(each, NonTensorData) else each for each in values
            ]
    columns.pop("global_steps", None)
    return {uid: {k: v[n] for k, v in columns.items()} for n, uid in enumerate(columns["uid"])}


def _column(rows: list[Row], key: str) -> Any:
    import torch

    values = [row[key] for row in rows]
    if not isinstance(values[0], torch.Tensor):
        return values
    if all(each.shape == values[0].shape for each in values):
        return torch.stack(values)
    return torch.nested.as_nested_tensor(values, layout=torch.jagged)
