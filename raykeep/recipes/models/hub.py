"""Downloads a model's files into transformers' cache, each by its name.

Many mirrors and caches serve files and no listing of a repository. So nothing here asks for one,
and whatever serves `from_pretrained` serves raykeep.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raykeep import RaykeepError
from raykeep.util.log import ignoring

TIMEOUT = 5.0  # of a question that raykeep can do without
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_CHANGED = "it changed during the download; try again"
_NOT_GIVEN = "is not a folder, and the Hugging Face hub did not give it"
_TOKENIZER = "tokenizer_config.json"
_BESIDE_ANY_TOKENIZER = (
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_USUAL_VOCABULARIES = "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"
_PROCESSORS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def download_model(name: str) -> Path:
    """Download the config, the tokenizer and any safetensors weights, and return their folder."""
    with errors_as(f"model: {name} {_NOT_GIVEN}"):
        repository = _Repository(name)
        repository.fetch("generation_config.json")
        repository.fetch_tokenizer()
        if not repository.fetch(WEIGHTS) and repository.fetch(INDEX):
            for shard in sorted(set(repository.read(INDEX)["weight_map"].values())):
                repository.fetch(shard, required=True)
        if repository.is_offline and not any(repository.folder.glob("*.safetensors")):
            raise ConnectionError("it cannot be reached, and the cache lacks the weights")
        return repository.folder


def download_description(name: str, called: str) -> Path:
    """Download what an export needs beside its weights. No downloaded code is run."""
    with errors_as(f"{called} {_NOT_GIVEN}"):
        repository = _Repository(name)
        for file in ("generation_config.json", _TOKENIZER, *_PROCESSORS):
            repository.fetch(file)
        for file in ("config.json", _TOKENIZER, *_PROCESSORS):
            for module in _own_modules(repository.read(file)):
                repository.fetch_module(module)
        if "auto_map" in repository.read(_TOKENIZER):
            repository.fetch_unknown_vocabulary()
        elif repository.read(_TOKENIZER) or repository.fetch("tokenizer.json"):
            repository.fetch_tokenizer()
        else:
            with ignoring(Exception):  # a model for images has none
                repository.fetch_tokenizer()
        return repository.folder


def cached_folder(name: str) -> Path | None:
    """Return the folder of what has been downloaded of that model before."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def _is_reachable(name: str) -> bool:
    from huggingface_hub import get_session, hf_hub_url

    with ignoring(Exception):  # of requests or of httpx, by the release of huggingface_hub
        return (
            get_session().head(hf_hub_url(name, "config.json"), timeout=TIMEOUT).status_code < 500
        )
    return False


class _Repository:
    def __init__(self, name: str) -> None:
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        from transformers.utils import hub  # takes seconds

        self._name = name
        self._modules: set[str] = set()
        # Or transformers would retry for 23 s at each file, in every restart of a job.
        self.is_offline = cached_folder(name) is not None and not _is_reachable(name)
        self._options: dict[str, Any] = {"local_files_only": self.is_offline}
        # A newer transformers asks the hub's API for the commit, and an older one each file.
        # A mirror may give them different answers, and all files must land in one folder.
        if resolve := getattr(hub, "resolve_revision", None):
            self._options["revision"] = resolve(name, **self._options)
        if (config := hub.cached_file(name, "config.json", **self._options)) is None:
            raise FileNotFoundError("it has no config.json")
        self.folder = Path(config).parent

    def fetch(self, file: str, *, required: bool = False) -> bool:
        """Download a file, and say whether the repository has it."""
        from transformers.utils.hub import cached_file

        if not (self.folder / file).is_file():
            path = cached_file(
                self._name, file, _raise_exceptions_for_missing_entries=required, **self._options
            )
            if path is not None and Path(path) != self.folder / file:
                raise OSError(_CHANGED)
        return (self.folder / file).is_file()

    def read(self, file: str) -> dict[str, Any]:
        path = self.folder / file
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}

    def fetch_tokenizer(self) -> None:
        """Download the tokenizer by loading it, since only its class knows its files."""
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(self._name, trust_remote_code=False, **self._options)
        if not self._options.get("revision") and cached_folder(self._name) != self.folder:
            raise OSError(_CHANGED)

    def fetch_module(self, module: str) -> None:
        from transformers.dynamic_module_utils import get_relative_imports

        if module not in self._modules and self.fetch(f"{module}.py"):
            self._modules.add(module)
            for imported in get_relative_imports(self.folder / f"{module}.py"):
                self.fetch_module(imported)

    def fetch_unknown_vocabulary(self) -> None:
        """Download the files that a tokenizer's own code names."""
        code = "".join((self.folder / f"{module}.py").read_text() for module in self._modules)
        named = re.findall(r"""["']([\w.-]+\.(?:model|tiktoken|json|txt))["']""", code)
        for file in sorted({*named, *_BESIDE_ANY_TOKENIZER, *_USUAL_VOCABULARIES}):
            self.fetch(file)


def _own_modules(config: dict[str, Any]) -> set[str]:
    """Return the modules that `auto_map` names in this repository, and not in another."""
    return set(re.findall(r'"([\w.]+)\.\w+"', json.dumps(config.get("auto_map", {}))))


@contextmanager
def errors_as(complaint: str) -> Iterator[None]:
    """Turn whatever a Hugging Face library raises into the complaint, with its first line."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise RaykeepError(f"{complaint}: {reason}") from error
