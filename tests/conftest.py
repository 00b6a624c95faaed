import os
import shutil
import signal
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("tests.support")

# Or Ray's housekeeping takes an eighth of a core in each lane.
FRUGAL = {
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "RAY_enable_metrics_collection": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
WITH_TORCH = "raykeep.actor.shell raykeep.watch.watchdog torch._dynamo torch.distributed.fsdp"


def pytest_configure():
    os.environ.pop("RAY_ADDRESS", None)  # never the developer's own cluster
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        # Under nohup. The processes that tests hang up on would inherit SIG_IGN, but not a handler.
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"browser", "cluster", "tiny_model"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def cluster(request):
    """One real Ray cluster for the tests that need none of their own. Yields its address."""
    import ray

    from raykeep.cli.driver import HEAVY_MODULES, PRELOAD_VARIABLE
    from raykeep.job.cluster import connected

    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            folders = {item.path.parent.name for item in request.session.items}
            if folders == {"recipes"}:
                patch.setenv(PRELOAD_VARIABLE, HEAVY_MODULES)  # as `raykeep run` has its own
            elif "actor" in folders:
                patch.setenv(PRELOAD_VARIABLE, WITH_TORCH)
            for name, value in FRUGAL.items():
                patch.setenv(name, value)
            stack.enter_context(connected(dashboard="panel" in folders))
        yield ray.get_runtime_context().gcs_address


@pytest.fixture
def faults(tmp_path):
    from tests.support.faults import Faults

    return Faults(tmp_path / "faults")


@pytest.fixture
def run_dir(tmp_path):
    yield tmp_path / "run"
    shutil.rmtree(tmp_path / "run", ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny_model import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))
