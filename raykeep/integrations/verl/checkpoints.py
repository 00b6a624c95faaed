"""Keeps verl from writing over checkpoints of its own that are newer than the run's state.

Each that a run writes gets an empty file with the run's id. If the run goes back, as after a
rollback or a death before the step's commit, its own later ones are set aside. Any other is
somebody's progress, such as plain verl's or that of a fork's origin, and the run is refused.
"""

import re
import sys
import tempfile
from pathlib import Path

from raykeep import RaykeepError

TRACKER = "latest_checkpointed_iteration.txt"  # in which verl names its last checkpoint
_FOLDER = re.compile(r"global_step_(\d+)")
_WRITTEN_LAST = "data.pt"


class Checkpoints:
    """Those in `trainer.default_local_dir`. Steps are counted as verl does."""

    def __init__(self, folder: Path, run_id: str) -> None:
        self._folder = folder.absolute()
        self._label = f".raykeep-{run_id}"

    def step_to_begin_after(self, resume_mode: str, resume_from: str | None) -> int:
        """Return the step that a new run loads, once its own earlier tries are out of the way."""
        if resume_mode == "resume_path":
            found = _FOLDER.search(Path(resume_from or "").name)
            return int(found[1]) if found else 0
        stored, latest = self._stored(), self._latest()
        if resume_mode != "auto" or latest not in stored:
            return 0
        return max((n for n in stored if n <= latest and not self.is_ours(stored[n])), default=0)

    def make_way_after(self, step: int) -> None:
        """Make sure that the saves after this step overwrite nothing, or raise."""
        stored = self._stored()
        later = {n: path for n, path in sorted(stored.items()) if n > step}
        if others := [n for n, path in later.items() if not self.is_ours(path)]:
            names = (later[n].name + " (unfinished)" * self._is_cut_short(n) for n in others)
            raise RaykeepError(
                f"this run is at verl's step {step}, and verl would write over later checkpoints "
                f"in {self._folder}, which it is not known to have written: {', '.join(names)}. "
                "To go on with this run, give it another trainer.default_local_dir, or move them "
                "away. To go on from the newest of them, give --dir a new folder, with "
                "trainer.resume_mode=auto"
            )
        if step + 1 in later and self._is_cut_short(step + 1):
            del later[step + 1]
        if not later:
            return
        # First, so that verl never finds this file naming a checkpoint that is gone.
        if self._latest() > step:
            self._set_latest(max((n for n in stored if n <= step), default=0))
        aside = Path(tempfile.mkdtemp(prefix=f"set-aside-at-step-{step}-", dir=self._folder))
        aside.chmod(self._folder.stat().st_mode)
        for path in later.values():
            path.rename(aside / path.name)
        print(
            f"raykeep: warning: this run is back at verl's step {step}, so its later checkpoints "
            f"are now in {aside}",
            file=sys.stderr,
        )

    def before_saving(self, step: int) -> None:
        self.make_way_after(step - 1)  # again, as a fork and its origin may both be running
        (folder := self._folder / f"global_step_{step}").mkdir(parents=True, exist_ok=True)
        (folder / self._label).touch()

    def _stored(self) -> dict[int, Path]:
        named = (
            (_FOLDER.fullmatch(path.name), path) for path in self._folder.glob("global_step_*")
        )
        return {int(m[1]): path for m, path in named if m and path.is_dir() and any(path.iterdir())}

    def is_ours(self, path: Path) -> bool:
        return (path / self._label).exists()

    def _is_cut_short(self, step: int) -> bool:
        is_whole = (self._folder / f"global_step_{step}" / _WRITTEN_LAST).exists()
        return not is_whole and self._latest() < step

    def _latest(self) -> int:
        path = self._folder / TRACKER
        return int(path.read_text().strip() or 0) if path.exists() else 0

    def _set_latest(self, step: int) -> None:
        if step:
            (self._folder / TRACKER).write_text(str(step))
        else:
            (self._folder / TRACKER).unlink()
