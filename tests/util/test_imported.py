"""A library that another thread is still importing is not used."""

import importlib
import subprocess
import sys
import threading
import types

from raykeep.util.imported import imported

# raykeep looks at an actor each time that the import of torch, in another thread, begins a module.
WHILE_TORCH_IS_IMPORTED = """
import sys
from concurrent.futures import ThreadPoolExecutor
from raykeep.actor.process import mkl
from raykeep.calls.serialization import pack
from raykeep.state import fingerprint, full_hashes, hooks, rng, samples
from raykeep.state.attributes import kind_of

looks, other_thread = [], ThreadPoolExecutor(1)

def look():
    value = type("New", (), {})()  # of a class about which nothing is cached
    mkl.choose_kernels(), pack([value]), kind_of(value), hooks.tables_of(value)
    fingerprint.of_value("value", value), full_hashes.fingerprints_of({"value": value})
    assert not samples.device_is_busy() and "torch" not in rng.capture()

class Pause:
    def find_spec(self, name, *_):
        if name.startswith("torch.") and name.count(".") == 1:
            looks.append(other_thread.submit(look))
            looks[-1].exception(60)

assert "torch" not in sys.modules
sys.meta_path.insert(0, Pause())
import torch
sys.meta_path.pop(0)
assert len([each.result() for each in looks]) > 20 and "torch" in rng.capture()
"""


def test_a_module_counts_once_it_and_its_package_are_whole(tmp_path, monkeypatch):
    gate = types.SimpleNamespace(reached=threading.Event(), go=threading.Event())
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/part.py").touch()
    (tmp_path / "slow/__init__.py").write_text(
        "import gate, slow.part; gate.reached.set(); gate.go.wait(60); last = 1"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "gate", gate)
    assert imported("slow") is None
    (thread := threading.Thread(target=importlib.import_module, args=["slow"])).start()
    assert gate.reached.wait(60)
    assert {"slow", "slow.part"} <= sys.modules.keys()
    assert (imported("slow"), imported("slow.part")) == (None, None)
    gate.go.set()
    thread.join()
    assert (imported("slow").last, imported("slow.part")) == (1, sys.modules["slow.part"])


def test_raykeep_works_at_every_stage_of_another_threads_import_of_torch():
    subprocess.run([sys.executable, "-c", WHILE_TORCH_IS_IMPORTED], check=True)
