"""Finds a pretrained causal language model, and loads it."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch.nn.modules.module import register_module_parameter_registration_hook

from raykeep import RaykeepError
from raykeep.recipes.models import hub, model_files
from raykeep.upgrades import model_sample
from raykeep.util import model_hash
from raykeep.util.log import ignoring

# The hashes of each model as the driver found it. They travel in its pickle, and are no field:
# runs have stored its fields, as a part of how their actors were built.
_found: dict["Pretrained", dict[str, str]] = {}


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path

    @classmethod
    def find(cls, name: str) -> "Pretrained":
        """Find or download the model. The driver does this, so that no restart needs the hub."""
        found = cls(name, model_files.find(name))
        _found[found] = model_files.hashes(found.folder)
        return found

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"hashes": _found.get(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(name=state["name"], folder=state["folder"])
        if hashes := state.get("hashes"):
            _found[self] = hashes

    def fixed_settings(self) -> dict[str, str]:
        """Return its hashes, as checkpoints leave out the reference and LoRA's base."""
        hashes = _found.get(self) or model_files.hashes(self.folder)
        try:
            files = model_files.weight_files(self.folder)
            return hashes | {model_sample.KEY: model_sample.of_weights(files)}
        except OSError as error:
            raise RaykeepError(f"model: {self.name} cannot be loaded: {error}") from error

    def on_this_node(self) -> Path:
        """Return its folder, which must be unchanged. Each node may have its own download cache."""
        folder = self.folder if self.folder.is_dir() else model_files.find(self.name)
        self._require_unchanged(folder, weights=True)
        return folder

    def _require_unchanged(self, folder: Path, *, weights: bool) -> None:
        if then := _found.get(self):
            model_hash.require_unchanged(folder, then, model_files.hashes(folder, weights=weights))

    def model(self, *, bf16: bool = False) -> Any:
        """Load the whole model into host memory, with dropout off."""
        dtype = _as_argument(torch.bfloat16 if bf16 else torch.float32)
        model = self._load("AutoModelForCausalLM", **dtype).eval()
        for each in model.parameters():
            if not each.untyped_storage().resizable():  # it maps the file, and would follow an edit
                each.data = each.data.clone()
        self.on_this_node()
        return model

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """Build the model with its weights on the meta device, and with dropout off.

        Its buffers are real, as the files lack those that the constructor computes.
        """
        from transformers import AutoModelForCausalLM

        config = self._load("AutoConfig", trust_remote_code=False)
        with register_module_parameter_registration_hook(_without_storage), self._naming_it():
            model = AutoModelForCausalLM.from_config(
                config, trust_remote_code=False, **_as_argument(dtype)
            )
        with ignoring(RaykeepError):  # it has none
            model.generation_config = self._load("GenerationConfig")
        for pattern in getattr(model, "_keep_in_fp32_modules_strict", None) or ():
            for name, each in (*model.named_parameters(), *model.named_buffers()):
                if re.search(pattern.replace("*", ".*"), name) and each.is_floating_point():
                    each.data = each.data.float()
        return model.eval()

    def context(self) -> int | None:
        return getattr(self._load("AutoConfig").get_text_config(), "max_position_embeddings", None)

    def stop_tokens(self, tokenizer: Any) -> list[int]:
        has_own = (self.folder / "generation_config.json").exists() or not self.folder.is_dir()
        stops = None
        with ignoring(RaykeepError):
            stops = self._load("GenerationConfig" if has_own else "AutoConfig").eos_token_id
        found = {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None}
        if not found:
            raise RaykeepError(f"model: {self.name} names no token that ends a text")
        return sorted(found)

    def tokenizer(self) -> Any:
        return self._load("AutoTokenizer")

    def _load(self, auto_class: str, **options: Any) -> Any:
        import transformers  # takes seconds, and the driver needs it only for a download

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # Another node may have a download cache of its own.
        source = self.folder if self.folder.is_dir() else self.name
        with self._naming_it():
            loaded = getattr(transformers, auto_class).from_pretrained(source, **options)
        if self.folder.is_dir():
            self._require_unchanged(self.folder, weights=False)
        return loaded

    def _naming_it(self) -> AbstractContextManager[None]:
        return hub.errors_as(f"model: {self.name} cannot be loaded")


def _as_argument(dtype: torch.dtype) -> dict[str, torch.dtype]:
    is_renamed = Version(version("transformers")) >= Version("4.56")
    return {"dtype" if is_renamed else "torch_dtype": dtype}


def _without_storage(module: object, name: str, weight: Any) -> Any:
    """Replace a new weight, whose pages nothing has touched yet. A tied one is left as it is."""
    return None if weight.is_meta else torch.nn.Parameter(weight.to("meta"), weight.requires_grad)
