"""The default GRPO job, undisturbed and then under kills, with the two results compared.

    python scripts/loopback_only.py python -m benchmarks.grpo_kills FOLDER [key=value ...]

Each actor and the watchdog get a SIGKILL. Then every process does, and the command is given again.
"""

import hashlib
import sys
import time
from pathlib import Path

from tests.support.grpo import GRPO, run_with_kills, weights
from tests.support.runs import metrics, run_python, status


def main(folder: Path, overrides: list[str]) -> None:
    folder.mkdir(parents=True)
    calm, killed = folder / "calm", folder / "killed"
    started = time.monotonic()
    run_python(folder, *GRPO, f"run_dir={calm}", *overrides)
    middle = time.monotonic()
    run_python(folder, *run_with_kills(folder, killed, overrides, every=2))
    for run, seconds in ((calm, middle - started), (killed, time.monotonic() - middle)):
        report = status(run)
        digest = hashlib.sha256(weights(run)).hexdigest()[:16]
        print(f"{run.name}: {seconds:.0f} s, weights {digest}, {report['summary']}")
        for each in report["incidents"]:
            print(
                f"  {each['actor']} {each['doing']}: {each['done']}; {each['seconds_lost']:.1f} s"
            )
    same = weights(calm) == weights(killed) and metrics(calm) == metrics(killed)
    print("same weights and metrics" if same else "THE RUNS DIFFER")
    sys.exit(not same)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
