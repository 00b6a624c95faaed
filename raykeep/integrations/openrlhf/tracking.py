"""Has OpenRLHF's W&B and TensorBoard loggers continue one tracked run through restarts."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from raykeep.integrations.tracked_runs import Record, WandB, forget_from, own_board

_NAME = "openrlhf-run-name"


class Trackers:
    """It takes the run's name and W&B's key out of the settings that the ranks get."""

    def __init__(self, args: Any, folder: Path) -> None:
        self._folder = folder
        self._key, args.logger.wandb.key = args.logger.wandb.key, None
        self._name, args.logger.wandb.run_name = args.logger.wandb.run_name, None
        self._is_used = bool(self._key or args.logger.tensorboard_dir)
        self._rows: _Rows | None = None
        self._board: Any = None

    def give_back_to(self, args: Any) -> None:
        """Put both in the trainer's. The first name stays, as the default one has the time."""
        if not self._is_used:
            return
        record, logger = Record(self._folder), args.logger
        if not any(record.of(_NAME)):
            record.add(_NAME, name=self._name)
        name = next((row["name"] for row in record.of(_NAME)), self._name)
        if logger.tensorboard_dir:
            given = Path(logger.tensorboard_dir, name).absolute()
            name += own_board(given, record).name.removeprefix(given.name)
        logger.wandb.key, logger.wandb.run_name = self._key, name

    def continued_in(self, build: Callable[[], Any]) -> Any:
        """Return the trainer that `build` makes, which opens the trackers."""
        backend = WandB(Record(self._folder)) if self._key else None
        with backend.opening("", "") if backend else nullcontext():
            trainer = build()
        if backend is not None:
            logger = trainer.wandb_logger
            logger.handle = self._rows = _Rows(logger.handle, backend)
        self._board = trainer.tensorboard_logger and trainer.tensorboard_logger.writer
        return trainer

    def begin_after(self, step: int) -> None:
        if self._board:
            forget_from(step + 1, self._board)

    def end_step(self) -> None:
        if self._rows:
            self._rows.send()
        if self._board:
            self._board.flush()


class _Rows:
    """Stands in for the module `wandb`, and makes one row of all that a step logs."""

    def __init__(self, wandb: Any, backend: WandB) -> None:
        self._wandb = wandb
        self._target = backend.around(SimpleNamespace(run=wandb.run, log=wandb.log))
        self._row: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wandb, name)

    def log(self, values: dict[str, Any]) -> None:
        self._row |= values

    def send(self) -> None:
        row, self._row = self._row, {}
        steps = (row.get(f"{each}/global_step") for each in ("train", "eval"))
        if step := next(filter(None, steps), None):
            self._target.log(row, step=step)

    def finish(self) -> None:
        self.send()
        self._wandb.finish()
