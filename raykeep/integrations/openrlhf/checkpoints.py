"""Says which of OpenRLHF's own checkpoints a new run loads, and keeps it from overwriting any.

A run notes each one that it writes, in a folder of its own beside them. If it goes back, its own
later ones are set aside. Any other later one is somebody's progress, and the run is refused.
"""

import json
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raykeep import RaykeepError
from raykeep.integrations.openrlhf.in_rank import LATEST
from raykeep.integrations.patching import wrap
from raykeep.launch.training import warn
from raykeep.util.log import ignoring

_TAG = re.compile(r"(?:best_)?global_step(\d+)")
_BEGINNING = "began-after-"


class Checkpoints:
    """Those in `ckpt.path`. It turns `ckpt.load_enable` off, as the driver has the ranks load."""

    def __init__(self, args: Any, run_id: str) -> None:
        self.folder = Path(args.ckpt.path)
        self.own = self.folder / f"raykeep-{run_id[:8]}"
        self.roles = ["_actor", *["_critic"] * bool(args.critic.model_name_or_path)]
        self.first = 0  # the step of the one that a new run loads
        self._loads, args.ckpt.load_enable = args.ckpt.load_enable, False
        self._latest = LATEST + "_universal" * args.ds.use_universal_ckpt
        keeps_the_best = args.eval.dataset and args.eval.steps > 0
        keeps_the_best = keeps_the_best and args.ckpt.best_metric_key != "none"
        self._saves = args.ckpt.save_steps > 0 or keeps_the_best

    def begin_after(self, step: int | None) -> None:
        """Take the run's last step. With None the run is new, and `first` is then found."""
        if step is None:
            self._set_aside([path for path in self._stored() if self._is_ours(path)], 0)
            step = self.first = self._step_to_load()
        self.make_way_after(step)

    def make_way_after(self, step: int) -> None:
        later = [path for path, at in self._stored().items() if at > step]
        if self._saves:
            self._require_ours(later, step)
            self._set_aside(later, step)

    def best(self) -> dict[str, Any]:
        """Return the trainer's states for the best checkpoint that is there, on a resume.

        The stored ones may be of a checkpoint that has since been replaced or set aside.
        """
        if not (policy := self.folder / "_actor").exists():  # it may be on rank 0's node alone
            return {}
        found = []
        for path in policy.glob("best_*/metric.json"):
            with ignoring(ValueError):  # a death has cut it short
                found.append(json.loads(path.read_bytes()))
        if not found:
            return {"best_eval_metric_value": -math.inf}
        best = max(found, key=lambda each: each["metric_value"])
        return {f"best_eval_{key}": best[key] for key in ("metric_key", "metric_value")}

    def roles_to_load(self) -> list[str]:
        """As in OpenRLHF, a critic with no checkpoints begins anew."""
        return [role for role in self.roles if (self.folder / role).exists()]

    def follow(self, policy: Any) -> None:
        """Note each checkpoint before that group writes it."""

        def run(run: Callable[..., Any], method_name: str, *args: Any, **kwargs: Any) -> Any:
            if method_name == "save_checkpoint":
                same = {p: at for p, at in self._stored().items() if _tag_of(p) == kwargs["tag"]}
                self._require_ours([*same], max(same.values(), default=0))  # another job is running
                self._note(kwargs["tag"])
            return run(method_name, *args, **kwargs)

        wrap(policy, "async_run_method", run)

    def _step_to_load(self) -> int:
        if not self._loads:
            return 0
        steps = {role: self._latest_of(role) for role in self.roles_to_load()}
        first = steps.get("_actor", 0)
        if any(each != first for each in steps.values()):
            raise RaykeepError(
                f"the last checkpoints in {self.folder} are of different steps: {steps}. Write the "
                f"name of one that both have into each `{self._latest}` there"
            )
        for path in self.own.glob(f"{_BEGINNING}*"):
            if (began := int(path.name.removeprefix(_BEGINNING))) > first:
                raise RaykeepError(
                    f"this run began from the checkpoint of step {began} in {self.folder}, which "
                    "is gone. Give --dir a new folder, to begin from the last one that is there"
                )
        if first:
            self._note(f"{_BEGINNING}{first}")
        return first

    def _latest_of(self, role: str) -> int:
        path = self.folder / role / self._latest
        return int(found[1]) if path.exists() and (found := _TAG.match(path.read_text())) else 0

    def _stored(self) -> dict[Path, int]:
        paths = (p for each in ("_actor/*", "_critic/*", "*_hf") for p in self.folder.glob(each))
        return {p: int(found[1]) for p in sorted(paths) if (found := _TAG.fullmatch(_tag_of(p)))}

    def _note(self, name: str) -> None:
        self.own.mkdir(parents=True, exist_ok=True)
        (self.own / name).touch()

    def _is_ours(self, path: Path) -> bool:
        return (self.own / _tag_of(path)).exists()

    def _require_ours(self, paths: list[Path], step: int) -> None:
        if others := [str(p.relative_to(self.folder)) for p in paths if not self._is_ours(p)]:
            raise RaykeepError(
                f"this run is at step {step}, and OpenRLHF would replace or remove checkpoints in "
                f"{self.folder} that the run has not written: {', '.join(others)}. To go on with "
                "this run, give it another --ckpt.path, or move them away. To go on from the last "
                "of them, give --dir a new folder, with --ckpt.load_enable"
            )

    def _set_aside(self, paths: list[Path], step: int) -> None:
        if not paths:
            return
        staying = {path: at for path, at in self._stored().items() if path not in paths}
        for role in (self.folder / each for each in self.roles):
            # First, so that it never names a checkpoint that is gone.
            if (latest := role / LATEST).exists() and role / latest.read_text().strip() in paths:
                latest.unlink()
                if own := [path for path in staying if path.parent == role]:
                    latest.write_text(max(own, key=staying.__getitem__).name)
        aside = Path(tempfile.mkdtemp(prefix=f"set-aside-at-step-{step}-", dir=self.folder))
        aside.chmod(self.folder.stat().st_mode)
        for path in paths:
            (target := aside / path.relative_to(self.folder)).parent.mkdir(exist_ok=True)
            path.rename(target)
        for tag in {*map(_tag_of, paths)}:
            (self.own / tag).unlink()
        warn(f"this run is back at step {step}, so its later checkpoints are now in {aside}")


def _tag_of(path: Path) -> str:
    return path.name.removesuffix("_hf")
