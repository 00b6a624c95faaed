"""conf/cure.yaml undisturbed, and with the policy killed in a save and the rollout actor after it.

python scripts/loopback_only.py python -m benchmarks.cure_kills FOLDER [key=value ...]
"""

import sys
from pathlib import Path

from tests.support.faults import Faults
from tests.support.grpo import weights
from tests.support.runs import Job, incidents, kill_actor, metrics, run_python, status


def main(folder: Path, overrides: list[str]) -> None:
    folder.mkdir(parents=True)
    calm, killed = folder / "calm", folder / "killed"
    command = "-m", "tests.support.hooked", "cure", *overrides
    run_python(folder, *command, f"run_dir={calm}")
    faults = Faults(f"{killed}-faults").of(0)
    with Job(folder, *command, f"run_dir={killed}") as job:
        job.until(lambda: status(killed)["step"] >= 1, "a step")
        faults.arm("after-shard-write")
        job.until(lambda: incidents(killed, "actor"), "the next save")
        kill_actor(killed, "rollout")
        job.finish()
    for row in metrics(calm):
        print({key: value for key, value in row.items() if key.endswith(("reward", "advantage"))})
    print(status(calm)["summary"], incidents(killed, "actor", "doing", "seconds_lost"))
    same = weights(calm) == weights(killed) and metrics(calm) == metrics(killed)
    print("same weights and metrics" if same else "THE RUNS DIFFER")
    sys.exit(not same)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
