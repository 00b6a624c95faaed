"""Has `wandb.init` and `mlflow.start_run` open the run that the same call opened in a start before.

The script may make that call itself, before raykeep knows its training. A run is continued only
if a kept training has logged to it, so no other program's call is changed.
"""

import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from raykeep.integrations import patching
from raykeep.integrations.tracked_runs import Record, log_new_params
from raykeep.launch.hook import when_imported
from raykeep.launch.reports import trainings_to_come
from raykeep.launch.training import warn

_RANKS = "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
_TELLING = "entity", "project", "group", "name", "config", "run_name", "experiment_id"
_CONFIG = "wandb.sdk.wandb_config:Config"


class Runs:
    """Those that this process opens. A call's place is its script, rank and turn."""

    def __init__(self) -> None:
        self._training: Path | None = None
        self._turns = Counter[str]()  # of each tracker's calls, since a training began or ended
        self._calls: dict[str, dict[str, Any]] = {}  # by run, until a training has claimed it
        self._continued: dict[str, Path] = {}  # by run, the training that had it

    def watch(self) -> None:
        def patch(module: str, **wrappers: Any) -> None:
            for name, wrapper in wrappers.items():
                if not patching.missing({module: name}):  # a folder of runs may have that name
                    patching.wrap(patching.find(module), name, wrapper)

        when_imported("wandb", partial(patch, "wandb", init=self._init))
        of_mlflow = {"log_params": self._log_params, "log_param": self._log_param}
        when_imported("mlflow", partial(patch, "mlflow", start_run=self._start_run, **of_mlflow))

    @contextmanager
    def training(self, folder: Path) -> Iterator[None]:
        self._training, self._turns = folder, Counter()
        try:
            yield
        finally:
            self._training, self._turns = None, Counter()

    def claim(self, tracker: str, run: str, folder: Path) -> None:
        """Note that the training in that folder logs to this run."""
        if (call := self._calls.pop(run, None)) is None:  # it shares an earlier training's
            return
        if run not in self._continued:
            Record(folder).add(f"{tracker}-run", run=run, **call)
        elif self._continued[run] != folder:
            warn(f"the script has opened the {tracker} run of {self._continued[run]} for {folder}")

    def _call(self, tracker: str, options: dict[str, Any]) -> dict[str, Any]:
        self._turns[tracker] += 1
        rank = next(filter(None, map(os.environ.get, _RANKS)), "0")
        script = "" if self._training else Path(sys.argv[0]).name
        said = repr([options.get(name) for name in _TELLING]).encode(errors="replace")
        return {"place": [script, rank, self._turns[tracker]], "options": zlib.crc32(said)}

    def _earlier(self, tracker: str, call: dict[str, Any]) -> dict[str, Path]:
        """Return the runs that were opened at this place, the likeliest first, with their folders.

        A name may have the time in it, so the options only decide between several trainings.
        """
        found = []
        for folder in [self._training] if self._training else trainings_to_come():
            rows = (
                Record(folder).of(f"{tracker}-run") if (folder / "tracked.jsonl").exists() else ()
            )
            last = [row for row in rows if row["place"] == call["place"]][-1:]
            found += [(row["options"] != call["options"], row["run"], folder) for row in last]
        return {run: folder for _, run, folder in sorted(found, key=lambda each: each[0])}

    def _opened(self, run: str, call: dict[str, Any], earlier: dict[str, Path]) -> None:
        self._calls[run] = call
        if run in earlier:
            self._continued[run] = earlier[run]

    def _init(self, init: Callable[..., Any], *args: Any, **options: Any) -> Any:
        earlier = self._earlier("wandb", call := self._call("wandb", options))
        settings = options.get("settings") or {}
        settings = settings if isinstance(settings, dict) else vars(settings)

        def given(name: str, setting: str) -> Any:
            variable = os.environ.get(f"WANDB_{setting.upper()}")
            return options.get(name) or settings.get(setting) or variable

        run = given("id", "run_id") or next(iter(earlier), None)
        is_the_scripts = len(args) > 3 or any(given(e, e) for e in ("resume_from", "fork_from"))
        resume = given("resume", "resume") or "allow"
        if run in earlier and resume in ("allow", "must") and not is_the_scripts:
            options |= {"id": run, "resume": resume}
            if not patching.missing({_CONFIG: "_sanitize"}):
                patching.wrap(patching.find(_CONFIG), "_sanitize", _allow_a_change)
        tracked = init(*args, **options)
        self._opened(tracked.id, call, earlier)
        return tracked

    def _start_run(
        self, start: Callable[..., Any], run_id: Any = None, *args: Any, **options: Any
    ) -> Any:
        import mlflow

        earlier = self._earlier("mlflow", call := self._call("mlflow", options))
        active, run = None, next(iter(earlier), None)
        if run and not (run_id or os.environ.get("MLFLOW_RUN_ID")):
            try:
                active = start(run, *args, **options)
            except mlflow.MlflowException as error:  # it was deleted, or the store is another
                warn(f"MLflow's run {run} cannot be continued, so a new one begins: {error}")
        active = active or start(run_id, *args, **options)
        self._opened(active.info.run_id, call, earlier)
        return active

    def _is_in_a_continued_run(self) -> bool:
        import mlflow

        return bool((active := mlflow.active_run()) and active.info.run_id in self._continued)

    def _log_params(self, log: Callable[..., Any], params: Any, *args: Any, **options: Any) -> Any:
        if self._is_in_a_continued_run() and not options.get("run_id"):
            return log_new_params(log, params, *args, **options)
        return log(params, *args, **options)

    def _log_param(
        self, log: Callable[..., Any], key: str, value: Any, *args: Any, **options: Any
    ) -> Any:
        def if_new(new: dict[str, Any]) -> Any:
            return log(key, value, *args, **options) if new else value

        return self._log_params(if_new, {key: value})


def _allow_a_change(sanitize: Callable[..., Any], *args: Any, **_: Any) -> Any:
    """A resumed run has its old config, and W&B would raise at a value with the time in it."""
    return sanitize(*args[:3], allow_val_change=True)


runs = Runs()
