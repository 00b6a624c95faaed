import gc
import os
import runpy
import shutil
import signal
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

from tests.sets import MARKS, SLOW_MARKS

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.timeouts"]

# For every process of every test, so that a test behaves the same alone as in a lane.
BESIDE_OTHER_TESTS = {
    "OMP_WAIT_POLICY": "passive",  # an idle thread would spin on another lane's core
    "TOKENIZERS_PARALLELISM": "false",  # or a test that tokenises changes the output of later ones
    "RAY_worker_niceness": "0",  # at Ray's 15, actors starve beside another lane's driver
}
# Or the shared cluster's housekeeping takes an eighth of a core.
FRUGAL = {
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "RAY_enable_metrics_collection": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
# An actor whose class is in a test's module imports that module, and so pytest.
ALSO_PRELOADED = (
    "torch._dynamo torch.distributed.fsdp transformers.models.llama.modeling_llama peft pytest"
) + " deepspeed" * bool(find_spec("deepspeed"))
LONGEST_FIRST = (
    *("recipes", "releases", "driver", "_ray", "actor", "calls", "distributed", "state", "weights"),
    *("history", "watchdog", "drill", "supervisor", "panel"),
)


def pytest_configure(config):
    from tests.support.runs import SITE

    for name, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    runpy.run_path(SITE / "sitecustomize.py")
    os.environ["PYTHONPATH"] = ":".join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    os.environ.pop("RAY_ADDRESS", None)  # never the developer's own cluster
    os.environ.update(BESIDE_OTHER_TESTS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        # Under nohup. The processes that tests hang up on would inherit SIG_IGN, but not a handler.
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        needs = {"browser", "cluster", "tiny_experts", "tiny_model"} & set(item.fixturenames)
        if needs or any(map(item.get_closest_marker, SLOW_MARKS)):
            item.add_marker(pytest.mark.slow)
    # So that the lanes end together.
    order = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(
        key=lambda item: order.get(item.nodeid.removeprefix("tests/").split("/")[0], len(order))
    )


@pytest.fixture(scope="session")
def cluster():
    """One real Ray cluster for the tests that need none of their own. Yields its address."""
    import ray

    from raykeep._ray.worker import PRELOAD_VARIABLE
    from raykeep.cli.driver import HEAVY_MODULES
    from raykeep.driver.cluster.connection import connected

    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(PRELOAD_VARIABLE, f"{HEAVY_MODULES} {ALSO_PRELOADED}")
            for name, value in FRUGAL.items():
                patch.setenv(name, value)
            stack.enter_context(connected(ray_init={"include_dashboard": False}))
        yield ray.get_runtime_context().gcs_address


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Frees the last file's garbage, and hides the rest from `gc.get_objects` and `gc.collect`.

    A lane holds millions of objects, and raykeep's every search among them would take a second.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_earlier_secrets(monkeypatch):
    """A process remembers its runs' secrets, and one test's may be another's ordinary words."""
    monkeypatch.setattr("raykeep.redaction.known._named", {})
    monkeypatch.setattr("raykeep.redaction.known._all", set())


@pytest.fixture(autouse=True)
def no_other_modules(monkeypatch):
    """An actor in pytest's own process sees only the modules that its class leads to."""
    monkeypatch.setattr("raykeep.util.ownership._imported_modules", list)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test that takes this is in the standard set on the CPU, and in the set --gpu on CUDA."""
    return request.param


@pytest.fixture
def faults(tmp_path):
    from tests.support.faults import Faults

    return Faults(tmp_path / "faults")


@pytest.fixture
def run_dir(tmp_path):
    yield tmp_path / "run"
    shutil.rmtree(tmp_path / "run", ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_experts(tmp_path_factory):
    from tests.support.tiny_model import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny-experts"), experts=3)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny_model import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))
