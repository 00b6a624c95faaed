"""Attaches an integration when a Python process of a launched command imports its trainer.

It runs at the start of each of those processes, so it imports nothing until then.
"""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Modules, and the function that is called once they have all been imported.
TRAINERS = {
    "verl": "raykeep.integrations.verl.attach:attach",
    "openrlhf.trainer.ray": "raykeep.integrations.openrlhf.attach:attach",
    "transformers.trainer": "raykeep.integrations.huggingface.attach:attach",
    "train_utils.base_exp train_utils.rl.trainer": "raykeep.integrations.cure.attach:attach",
}
_OTHERS = {
    "optimization.optimization_config": "raykeep.integrations.cure.attach:attach_to_the_outer_loop",
    # A project may import verl only inside its task runner.
    "hydra ray": "raykeep.integrations.verl.attach:attach",
    "openrlhf.cli.train_ppo_ray": "raykeep.integrations.openrlhf.attach:attach_to_the_module",
    "swift.utils.utils": "raykeep.integrations.huggingface.attach:attach_to_swift",
    "torch.distributed.launcher.api": "raykeep.launch.torchrun:attach",
    "ray.dashboard.modules.job.sdk": "raykeep.launch.ray_jobs:attach",
}
_OF_DOCTOR = {"torch.optim.optimizer": "raykeep.launch.in_driver:end_at_an_optimizer"}
_OF_NODES = {"torch.distributed.distributed_c10d": "raykeep.launch.nodes:attach"}
_BEFORE_A_TRAINER = "transformers"  # whose Trainer may take a minute more to be imported
DOCTORS_PLUGIN = "raykeep.launch"


class _Finder:
    """Lets the other finders find a module, and calls back once that module has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], object]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for function in _finder.waiting.pop(name, ()):
            function()


_finder = _Finder()


def when_imported(module: str, function: Callable[[], object]) -> None:
    """Call the function as soon as that module has been imported, which may be now."""
    if module in sys.modules:
        function()
        return
    _finder.waiting.setdefault(module, []).append(function)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def install() -> None:
    """Watch for the trainers, unless that is done already or this is one of Ray's workers."""
    if _finder in sys.meta_path or any(word.startswith("--raylet-name=") for word in sys.argv):
        return
    is_doctors = os.environ.get("RAYKEEP_PLUGIN") == DOCTORS_PLUGIN
    others = _OTHERS | (_OF_NODES if "RAYKEEP_OFFERS" in os.environ else {})
    for modules, function in (TRAINERS | others | (_OF_DOCTOR if is_doctors else {})).items():
        _after(modules.split(), partial(_attach, modules, function))
    when_imported(_BEFORE_A_TRAINER, _note_a_beginning)


def _note_a_beginning() -> None:
    from raykeep.store import launching

    if (launch := launching.Launch.of_this_process()) is not None:
        launching.note_a_hook(launch, "begins", _BEFORE_A_TRAINER)


def _after(modules: Sequence[str], function: Callable[[], None]) -> None:
    if modules:
        when_imported(modules[0], partial(_after, modules[1:], function))
    else:
        function()


def _attach(modules: str, function: str) -> None:
    from raykeep.store import launching

    if (launch := launching.Launch.of_this_process()) is None:
        return
    if modules in TRAINERS:
        launching.note_a_hook(launch, "imports", modules)
    where, _, name = function.partition(":")
    getattr(importlib.import_module(where), name)()
