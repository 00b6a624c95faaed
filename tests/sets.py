"""The sets of tests: which tests each one runs, and in which environments.

The flags of `scripts/test`, nox's sessions and pytest's marks all follow from this table.
`scripts/installers.py` says how each environment is made.
"""

from typing import NamedTuple


class Run(NamedTuple):
    """The tests that a mark expression selects, in `.venv` or in `.venv-<environment>`."""

    marks: str
    environment: str | None = None
    in_lanes: bool = True  # or one test at a time
    # These go on in turn beside the lanes, as by itself each would leave a core idle.
    beside: "tuple[Run, ...]" = ()

    def only(self, marks: str) -> "Run":
        return self._replace(marks=f"({self.marks}) and {marks}")


class Set:
    """Some runs, and what else must be installed for them."""

    def __init__(self, about: str, *runs: Run, needs: tuple[str, ...] = ()):
        self.about, self.runs, self.needs = about, runs, needs


# A test joins one of these sets by the mark of the same name, and so leaves the standard set.
BY_MARK = {
    "vllm": Set(
        "GRPO, patches and a mixture of experts on a CPU build of vLLM",
        Run("vllm and not verl", "vllm", in_lanes=False),
    ),
    "pretrained": Set(
        "the bundled configs on their pretrained model, which is downloaded",
        Run("pretrained", in_lanes=False),
        needs=("model",),
    ),
    "drills": Set(
        "the long drills, lost nodes and raylets, and the waits at their real length",
        Run("drills"),
    ),
    "steering": Set(
        "rollbacks and divergences of GRPO, the mirror on SeaweedFS, trackers and alerts",
        Run("steering"),
        needs=("seaweedfs",),
    ),
    "clusters": Set(
        "an older kernel, bad nodes, deadlocks, silent probes and the example script on Slurm",
        Run("clusters"),
    ),
    "guest": Set(
        "kills, saves and page cache under real cgroup limits, in an emulated Linux 6.1",
        Run("guest", in_lanes=False),
        needs=("guest",),
    ),
    "guarded": Set(
        "ms-swift and Sockeye under guard, through a hang-up and a killed rank",
        Run("guarded"),
        needs=("swift", "sockeye"),
    ),
    "verl": Set(
        "verl's PPO and V1 trainers, a stop, a rollback, a drill and its vLLM server",
        Run("verl and not vllm", "verl-cpu", in_lanes=False),
        Run("verl and vllm", "verl-vllm", in_lanes=False),
    ),
    "deepspeed": Set(
        "ZeRO with offloading, the DeepSpeed example, and all of ZeRO's tests on CURE's DeepSpeed",
        Run("deepspeed", "verl-cpu", in_lanes=False),
        Run("trainer and not (verl or openrlhf)", "cure-deepspeed", in_lanes=False),
    ),
    "openrlhf": Set(
        "OpenRLHF's GRPO and PPO in each layout, through kills, a hang-up and a stop",
        Run("openrlhf and not trainer", "openrlhf-cpu", in_lanes=False),
    ),
    "cure": Set(
        "a trainer in CURE's shape on CURE's pins, over two iterations and under a memory limit",
        Run("cure", "cure-deepspeed", in_lanes=False),
    ),
    "transformers": Set(
        "the Hugging Face Trainer and TRL on DDP, FSDP and ZeRO, under each launcher",
        Run("transformers", "verl-cpu", in_lanes=False),
    ),
    "swift": Set(
        "ms-swift's GRPO through kills, a hang-up and a stop",
        Run("swift", "swift-cpu", in_lanes=False),
    ),
    "gpu": Set(
        "the tests on CUDA, which need one GPU and are skipped without it",
        Run("gpu", in_lanes=False),
    ),
}

# The three speeds of the tests that need nothing but raykeep's `dev` extra.
QUICK = "not slow"
WITH_LONG = f"not ({' or '.join(BY_MARK)} or trainer)"
STANDARD = f"{WITH_LONG} and not long"

SETS = {
    "quick": Set("only the short tests, which start no Ray and load no model", Run(QUICK)),
    "standard": Set(
        "every promise, with real Ray, kills, browser, verl, DeepSpeed and OpenRLHF",
        Run(
            STANDARD,
            beside=(
                Run("trainer and not (verl or deepspeed or openrlhf)", "verl-cpu"),
                Run("trainer and openrlhf", "openrlhf-cpu"),
            ),
        ),
    ),
    "long": Set(
        "further layouts, engines and seeds of what the standard tests cover",
        Run(f"{WITH_LONG} and long"),
    ),
    **BY_MARK,
    "oldest": Set(
        "the standard and the long tests on Python 3.10 with CURE's pins",
        Run(WITH_LONG, "cure"),
    ),
    "newest": Set(
        "the standard and the long tests on the latest release of everything",
        Run(WITH_LONG, "newest"),
    ),
    "trainers": Set(
        "the quick tests and those marked fit, beside OpenRLHF's pins and beside verl",
        Run(f"fit or {QUICK}", "openrlhf"),
        Run(f"fit or {QUICK}", "verl"),
    ),
}

# Each of these implies `slow`.
SLOW_MARKS = {
    **{name: f"in the set --{name}" for name in ("long", *BY_MARK)},
    "trainer": "needs a real trainer or DeepSpeed; with `openrlhf`, only in the standard set",
    "alone": "depends on the whole machine's memory or on the clock, so no test runs beside it",
}
MARKS = {
    "slow": "starts Ray or a model, or takes seconds, and so is left out of --quick",
    "fit": "also runs beside each trainer's pins, in the set --trainers",
    **SLOW_MARKS,
}
