"""A plug-in that is a project's own V1 trainer, and a reward that is NaN in one step.

The reward adds the step of the server's weights and each prompt's row to the file `rewarded`.
"""

import math
import os
from pathlib import Path

from raykeep.util.ownership import after_each_import

FOLDER = Path(os.environ["FAULTS"])


def score(data_source, solution_str, ground_truth, extra_info, nan_after=None, **_):
    step = int((FOLDER / "pushes").read_text().splitlines()[-1].split()[0])
    with (FOLDER / "rewarded").open("a") as file:
        file.write(f"{step} {extra_info['index']}\n")
    return math.nan if step == nan_after else float(solution_str.split().count("3"))


class Remembering:
    def _own_file(self):
        return Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}/own")

    def _save_checkpoint(self):
        super()._save_checkpoint()
        self._own_file().write_text(" ".join(map(str, self.begun)))

    def _load_checkpoint(self):
        super()._load_checkpoint()
        self.begun = [*map(int, self._own_file().read_text().split())] if self.global_steps else []

    def on_step_begin(self):
        self.begun.append(self.global_steps)

    def _compute_metrics(self, batch, metrics, *args, **kwargs):
        super()._compute_metrics(batch, metrics, *args, **kwargs)
        metrics["begun"] = int("".join(map(str, self.begun)))


class Registrar:
    def register(self, module):
        if module.__name__ == "verl.trainer.ppo.v1":
            known = module.trainer_base.TRAINER_REGISTRY
            known["sync"] = type("Own", (Remembering, known["sync"]), {})


registrar = Registrar()
after_each_import(registrar.register)
