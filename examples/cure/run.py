"""Takes the place of CURE's run.py, and goes on at the stage that was cut off.

    cd CURE && raykeep launch --dir runs/mine -- python /path/to/examples/cure/run.py

It reads optimization/optimization_config.py, and leaves its models and results where CURE does.
Each stage can be begun again, because its input stays whole until the next stage is on record.
"""

import fcntl
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import psutil

CKPT, DATA = Path("optimization/ckpt"), Path("optimization/temp_data")
STAGES = "evaluate", "save", "sample", "execute", "reward", "copy", "train", "clean"
EVALUATION = "k_code", "k_case", "scale_tuple_list", "num_chunks", "no_example", "max_test"
ANEW = f"For a new job, move {CKPT} away, and give --dir a new folder"
POLL_SECONDS, SAMPLE_BYTES = 5.0, 16 << 20
STOPPED = 75  # a training's exit status after `raykeep stop`


def main() -> None:
    if not Path("optimization/optimization_config.py").is_file():
        sys.exit("run.py: start this in CURE's checkout, beside its own run.py")
    sys.path.insert(0, os.getcwd())
    config = importlib.import_module("optimization.optimization_config")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # which the stages inherit
    CKPT.mkdir(exist_ok=True)
    try:
        fcntl.flock(os.open(CKPT / ".lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit("run.py: another job is running in this checkout, and has the same files")
    progress, end = Progress(config), (config.total_steps, STAGES.index("sample"))
    if progress.at > end:
        sys.exit(f"run.py: total_steps is too low, as iteration {progress.at[0]} has begun")
    while progress.at < end:
        iteration, stage = Iteration(config, progress.at[0]), STAGES[progress.at[1]]
        progress.begin(iteration.results.get(stage))
        getattr(iteration, stage)()
        flush(*DATA.glob("*"), DATA, *iteration.results.values())
        progress.advance()
    print(f"run.py: {config.total_steps} iterations are done, in {Iteration(config, 1).output}")


class Iteration:
    """Each stage is a method. The first two are about the model that the iteration before left."""

    def __init__(self, config: Any, number: int) -> None:
        self.config, self.number = config, number
        self.output = CKPT.absolute() / config.optimized_model_name
        self.model = str(self.output) if number else config.pretrained_model
        self.input = CKPT.absolute() / f".input-of-iteration-{number}"
        name = self.model.replace("/", ".")  # CURE names its files after the model
        self.samples = DATA / f"outputs-rl-{name}-{config.train_dataset}.json"
        self.unexecuted = DATA / "sampled.json"
        of_training = Path(f"optimization/results/results-rl-{name}-{config.train_dataset}.txt")
        of_evaluation = Path(f"evaluation/results/results-eval-{name}-{config.eval_dataset}.txt")
        self.results = {"evaluate": of_evaluation, "sample": of_training, "execute": of_training}

    def evaluate(self) -> None:
        config = self.config
        if self.number and self.number % config.eval_interval == 0:
            flags = {name: getattr(config, f"eval_{name}") for name in EVALUATION}
            flags |= {"dataset": config.eval_dataset, "gpu_groups": config.gpu_groups}
            off = dict.fromkeys(["use_api", "exe_verbose", "is_final_eval", "single_eval"], False)
            self.python("evaluation", "eval.py", pretrained_model=self.model, **flags, **off)

    def save(self) -> None:
        if self.number and self.number % self.config.save_interval == 0:
            copy_whole(self.output, CKPT / f"iter{self.number}")

    def sample(self) -> None:
        for earlier in (self.samples, self.unexecuted, *DATA.glob("rl_*data.json")):
            earlier.unlink(missing_ok=True)
        self.python("optimization", "sample.py", pretrained_model=self.model)
        shutil.copyfile(self.samples, self.unexecuted)

    def execute(self) -> None:
        shutil.copyfile(self.unexecuted, self.samples)  # which execute.py rewrites in place
        self.python("optimization", "execute.py", pretrained_model=self.model)

    def reward(self) -> None:
        self.python("optimization", "reward.py", pretrained_model=self.model)

    def copy(self) -> None:
        if self.number:  # the training writes over the model, and may have to begin again
            copy_whole(self.output, self.input)

    def train(self) -> None:
        model = self.input if self.number else self.model
        self.python("optimization", "-m", "train", pretrain=model)
        flush(*self.output.rglob("*"), self.output)

    def clean(self) -> None:
        remove(self.input)
        for path in (self.unexecuted, *CKPT.glob("events.out.tfevents.*")):
            path.unlink(missing_ok=True)

    def python(self, folder: str, *words: str, **flags: Any) -> None:
        name = f"{words[-1]} of iteration {self.number}"
        print(f"run.py: starting {name}", flush=True)
        flat = [str(word) for key, value in flags.items() for word in (f"--{key}", value)]
        stage = subprocess.Popen([sys.executable, *words, *flat], cwd=folder)
        outputs = Path(folder, DATA.name)
        # Among a training's children are Ray's, which it need not wait for.
        if code := stage.wait() if words[-1] == "train" else wait_for(stage, outputs):
            how = f"was ended by signal {-code}" if code < 0 else f"has failed with status {code}"
            how = "has stopped" if code == STOPPED else how
            print(f"run.py: {name} {how}. The same command goes on with it", file=sys.stderr)
            end_with(code)


class Progress:
    """The stage that is to be done next, in a file beside the model that it describes."""

    def __init__(self, config: Any) -> None:
        self.path = CKPT / "progress.json"
        names = "pretrained_model", "optimized_model_name", "train_dataset"
        self.job = {name: getattr(config, name) for name in names}
        self.output = Iteration(config, 1).output
        self.at = 0, 0  # the iteration, and the stage's place in it
        self.size: int | None = None  # of the stage's file of results when it first began
        if self.path.exists():
            self.read()
        if self.at == (0, 0):
            for path in filter(Path.exists, [self.output, *CKPT.glob("iter[0-9]*")]):
                sys.exit(f"run.py: this job would write over {path}. {ANEW}")
            for path in filter(Path.exists, Iteration(config, 1).results.values()):
                path.rename(path.with_name(f"{path.name}.before-{time.strftime('%Y%m%d-%H%M%S')}"))

    def read(self) -> None:
        stored = json.loads(self.path.read_text())
        if stored["version"] != 1:
            sys.exit(f"run.py: {self.path} is from a later release of this script")
        at = stored["iteration"], STAGES.index(stored["stage"])
        if not (changed := [name for name, now in self.job.items() if stored[name] != now]):
            self.at, self.size = at, stored["size"]
            what = "data" if stored["stage"] == "train" else "model"  # which a training replaces
            if stored[what] != self.stamps()[what]:
                sys.exit(f"run.py: something else has changed the {what} since {self.path}. {ANEW}")
        elif at > (0, STAGES.index("sample")):
            was = f"{changed[0]} is {stored[changed[0]]}"
            sys.exit(f"run.py: {self.path} is of a job whose {was}. {ANEW}")

    def stamps(self) -> dict[str, list[int]]:
        """Return checksums of the model and of the training's data, by a sample of each file."""
        files = {"model": self.output.glob("*.safetensors"), "data": DATA.glob("rl_*data.json")}
        return {what: [*map(sample_of, sorted(paths))] for what, paths in files.items()}

    def begin(self, results: Path | None) -> None:
        """Take back what a stage that was cut off has appended to its file of results."""
        if results is not None:
            size = results.stat().st_size if results.exists() else 0
            if self.size is None:
                self.size = size
                self.write()
            elif size > self.size:
                os.truncate(results, self.size)

    def advance(self) -> None:
        number, stage = divmod(self.at[1] + 1, len(STAGES))
        self.at, self.size = (self.at[0] + number, stage), None
        self.write()

    def write(self) -> None:
        at = {"iteration": self.at[0], "stage": STAGES[self.at[1]], "size": self.size}
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps({"version": 1, **self.job, **at, **self.stamps()}))
        flush(partial)
        partial.replace(self.path)
        flush(CKPT)


def sample_of(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size // 2 - SAMPLE_BYTES // 2, 0))
        return zlib.crc32(file.read(SAMPLE_BYTES))


def wait_for(stage: "subprocess.Popen[bytes]", outputs: Path) -> int:
    """Return the stage's status, or a dead worker's, for whose answer CURE would wait for ever.

    Once the stage has written its answers to that folder, it no longer needs its workers.
    """
    began, unnoticed = time.time(), dict[int, int]()
    while True:
        try:
            return stage.wait(POLL_SECONDS)
        except subprocess.TimeoutExpired:
            earlier, unnoticed = unnoticed, failed_children(stage.pid)
        if any(each.stat().st_mtime > began for each in outputs.glob("outputs-*.json")):
            return stage.wait()
        for pid in earlier.keys() & unnoticed.keys():
            print(f"run.py: the stage waits for its worker {pid}, which has died", file=sys.stderr)
            stage.terminate()
            return unnoticed[pid]


def failed_children(parent: int) -> dict[int, int]:
    """Return the status of each child that has failed, and that its parent has yet to reap."""
    found = {}
    for child in psutil.Process(parent).children():
        try:
            fields = Path(f"/proc/{child.pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:  # it has just been reaped
            continue
        if fields[0] == "Z" and (status := int(fields[49])):
            found[child.pid] = os.waitstatus_to_exitcode(status)
    return found


def end_with(code: int) -> None:
    """End as the stage did, since a supervisor restarts after a death and not after an error."""
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


def copy_whole(source: Path, target: Path) -> None:
    remove(partial := CKPT / ".partial-copy")
    shutil.copytree(source, partial)
    flush(*partial.rglob("*"), partial)
    remove(target)
    partial.rename(target)


def remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def flush(*paths: Path) -> None:
    """Have them on the disk before the progress is, for the sake of a power cut."""
    for path in filter(Path.exists, paths):
        os.fsync(descriptor := os.open(path, os.O_RDONLY))
        os.close(descriptor)


if __name__ == "__main__":
    main()
