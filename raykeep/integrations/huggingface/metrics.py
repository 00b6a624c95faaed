"""Gives what the Trainer logs to the run folder, and takes lost steps out of ms-swift's files."""

from pathlib import Path
from typing import Any

from raykeep.integrations.huggingface.callback import Callback
from raykeep.launch.reports import Reports, drop_last_rows
from raykeep.util.log import reporting

# ms-swift's files in the output folder, each with the field that begins with a row's step.
_OF_SWIFT = {"logging.jsonl": "global_step/max_steps", "completions.jsonl": "step"}


def follow(trainer: Any, folder: Path) -> None:
    """Call it on global rank 0. It lasts beyond the training, for an evaluation after that."""
    handler = trainer.callback_handler
    others = (each for each in handler.callbacks if not isinstance(each, _Metrics))
    is_swifts = any(each.__module__.startswith("swift.") for each in type(trainer).__mro__)
    handler.callbacks = [_Metrics(folder, is_swifts), *others]  # as some change what they get


class _Metrics(Callback):
    def __init__(self, folder: Path, is_swifts: bool) -> None:
        self._folder, self._is_swifts = folder, is_swifts
        self._reports: Reports | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        with reporting("dropping the metrics of lost steps"):
            self._reports = Reports(self._folder, state.global_step)
            lost = range(state.global_step + 1, self._reports.last_dropped + 1)
            for name, field in _OF_SWIFT.items() if lost and self._is_swifts else ():
                _drop(Path(args.output_dir, name), field, lost)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._reports is not None:
            self._reports.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._reports is not None:
            self._reports.end_step(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._reports is not None and logs:
            self._reports.log(state.global_step, logs)


def _drop(path: Path, field: str, steps: range) -> None:
    def is_lost(row: dict[str, Any]) -> bool:
        value = row.get(field) or ["0"]  # a row of completions has one for each
        return int(value.partition("/")[0] if isinstance(value, str) else value[0]) in steps

    drop_last_rows(path, is_lost)
