"""Takes the config, the tokenizer and the code of an export from its base, and runs none of it."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open

from raykeep.checkpoint import architecture
from raykeep.errors import RaykeepError
from raykeep.recipes.models.hub import download_description
from raykeep.util.log import ignoring

# What describes a model and its tokenizer, as against its weights and its training.
_DESCRIPTION = [
    *("config.json", "generation_config.json", "*token*.json", "*processor*.json"),
    *("vocab.*", "merges.txt", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("*.model", "*.tiktoken", "*.py"),
]
_NAMED_IN_CODE = re.compile(rb"""["']([\w.-]+\.(?:json|txt|vocab|bpe))["']""")
_OF_A_PROCESS = re.compile(r"_.*|architectures|auto_map|use_cache|(torch_)?dtype")
_NO_DESCRIPTION = re.compile(r"manifest\.json|adapter_config\.json|.*\.index\.json")


def find(name: str) -> Path:
    """Return the folder that has the model's config and tokenizer."""
    path = Path(name).expanduser()
    if not path.is_dir():
        path = download_description(name, f"--base {name}")
    if not (path / "config.json").is_file():
        raise RaykeepError(f"{name} has no config.json; name a model that has one, with --base")
    return path


def copy_description(base: Path, trained: dict[str, Any] | None, folder: Path) -> None:
    """`trained` is the config that the model was trained with, which may override the base's."""
    paths = {path for pattern in _DESCRIPTION for path in base.glob(pattern)}
    for code in base.glob("*.py"):  # a tokenizer of its own may call its vocabulary anything
        names = map(bytes.decode, _NAMED_IN_CODE.findall(code.read_bytes()))
        paths |= {base / name for name in names if not _NO_DESCRIPTION.fullmatch(name)}
    for path in filter(Path.is_file, paths):
        (copy := folder / path.relative_to(base)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    if trained:
        config = json.loads((base / "config.json").read_bytes())
        if config.get("model_type") == trained.get("model_type"):
            config |= {
                key: each for key, each in trained.items() if not _OF_A_PROCESS.fullmatch(key)
            }
            (folder / "config.json").write_text(json.dumps(config))


def skeleton(base: Path, shapes: architecture.Shapes | None) -> Any:
    """Build the model without weights. None if transformers cannot do that by itself."""
    with ignoring(Exception):
        import transformers

        transformers.logging.set_verbosity_error()
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
        return architecture.skeleton_of_config(config, shapes)
    return None


def require_fit(base: Path, model: Any, shapes: architecture.Shapes) -> None:
    """Refuse weights that would not load under the base's config. `model` is its skeleton."""
    try:
        if model is None:
            _require_the_names_of_its_files(base, shapes)
            return
        architecture.require_fit(model, shapes)
    except RaykeepError as error:
        # A loader may be told to build another class, from the base's own code.
        if model is None or not getattr(model.config, "auto_map", None) or not _names_in(base):
            raise RaykeepError(
                f"{error}. Name the model inside a wrapper with --key, such as actor.model, "
                f"or another config than that of {base} with --base"
            ) from error
        require_fit(base, None, shapes)


def _require_the_names_of_its_files(base: Path, shapes: architecture.Shapes) -> None:
    """Files leave out tied weights, and may have more than a model loads, but hardly both."""
    names = _names_in(base)
    missing = sorted(names - shapes.keys())
    unknown = sorted(name for name in shapes.keys() - names if not name.endswith("head.weight"))
    if missing and unknown:
        raise RaykeepError(f"the weights have {unknown[0]}, and the base has {missing[0]}")


def _names_in(base: Path) -> set[str]:
    for index in base.glob("*.index.json"):
        return set(json.loads(index.read_bytes()).get("weight_map", ()))
    if not (path := base / "model.safetensors").is_file():
        return set()
    with safe_open(path, "np") as file:
        return set(file.keys())
