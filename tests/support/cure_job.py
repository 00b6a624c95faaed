"""A copy of the small trainer in CURE's shape, and jobs that run in it."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import safetensors

from tests.support import cpu_job
from tests.support.runs import ROOT, Job

CHECKOUT, EXAMPLE = Path(__file__).parent / "cure_checkout", ROOT / "examples/cure/run.py"
FORKED = "deepspeed", "transformers.models.llama.modeling_llama"


class Checkout:
    def __init__(self, path, model, **settings):
        self.path = shutil.copytree(CHECKOUT, path, ignore=shutil.ignore_patterns("__pycache__"))
        self.optimization, self.marks = path / "optimization", path / "marks"
        self.ckpt, self.run_dir = self.optimization / "ckpt", path / "run"
        self.configure(pretrained_model=str(model), **settings)

    def configure(self, **settings):
        with (self.optimization / "optimization_config.py").open("a") as file:
            file.writelines(f"{name} = {value!r}\n" for name, value in settings.items())

    def python(self, *arguments, folder=".", env=None, **points):
        """`points` are those of `cpu_job.environment`."""
        own = {"folders": [self.optimization], "plugins": ["cpu_cure"], "fork": FORKED}
        variables = cpu_job.environment(self.marks, **own, **points) | (env or {})
        variables["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"  # or the pretended GPU would be used
        variables["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        return Job(self.path, *arguments, cwd=self.path / folder, env=variables)

    def launch(self, *command, flags=(), **options):
        words = "launch", "--dir", self.run_dir, *flags, "--", *command
        return self.python("-m", "raykeep", *words, **options)

    def passes(self, point):
        return cpu_job.passes(self.marks, point)

    def hold_at(self, job, point):
        """Wait until the job is held there, and return the file whose removal lets it go on."""
        job.until((held := self.marks / f"held-{point}").exists, point)
        return held

    def weights(self, name="optimized"):
        tensors = safetensors.deserialize((self.ckpt / name / "model.safetensors").read_bytes())
        return {name: hashlib.sha256(each["data"]).hexdigest() for name, each in tensors}

    def results(self):
        """The lines of each file of results, by its name without the path of this folder."""
        own = str(self.path).replace("/", ".")
        files = self.path.glob("*/results/*.txt")
        return {each.name.replace(own, ""): each.read_text().splitlines() for each in files}
