"""`raykeep run`. A recipe is a package with `config.Config` and `loop.train`."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.job import config as configs
from raykeep.job.claim import require_same_meaning
from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps

_RECIPES = ("grpo",)


def train(config_name: str, overrides: Sequence[str]) -> None:
    layers = configs.read_layers(configs.locate(config_name), overrides)
    named = [value for _, layer in layers for k, value in layer.items_ex(False) if k == "recipe"]
    recipe = named[-1] if named else _RECIPES[0]
    if recipe not in _RECIPES:
        raise RaykeepError(f"unknown recipe {recipe!r}; known: {', '.join(_RECIPES)}")
    config = configs.build(import_module(f"raykeep.recipes.{recipe}.config").Config, layers)

    folder = RunFolder(Path(config.run_dir).expanduser().resolve())
    info = folder.read_info()
    if info is not None and (done := finished_steps(folder)):
        require_same_meaning(folder, info, config.meaning())
        if info.state == "finished" and done >= config.steps and (folder.path / "model").is_dir():
            print(f"{folder.path} has already finished {done} steps; nothing to train.")
            print(f"The model is in {folder.path / 'model'}. A larger `steps` goes on from there.")
            return
    import_module(f"raykeep.recipes.{recipe}.loop").train(config)
