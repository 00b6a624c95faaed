"""Reads a YAML file and `key=value` overrides, and checks them against a recipe's schema."""

import difflib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_origin

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml.reader import ReaderError

from raykeep.errors import RaykeepError
from raykeep.redaction import without_credentials

T = TypeVar("T")
_PACKAGE = Path(__file__).parents[1]

# Where each part of a config came from, with what it says.
Layers = list[tuple[str, DictConfig]]


def locate(name: str) -> Path:
    """Find a config: the file itself, or else the bundled `conf/NAME.yaml` or `NAME`."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():  # a run folder may well be named for its config
        return path
    # In a wheel they lie inside the package, and in a checkout beside it.
    folder = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
    bundled = {f"conf/{each.name}": each for each in sorted(folder.glob("*.yaml"))}
    for spelling in (str(path), f"conf/{path}", f"conf/{path}.yaml"):
        if spelling in bundled:
            return bundled[spelling]
    if path.is_dir():
        raise RaykeepError(f"cannot read {name}: it is a folder, and a config is a YAML file")
    raise RaykeepError(f"there is no config file {name}; raykeep comes with {', '.join(bundled)}")


def read_layers(path: Path, overrides: Sequence[str]) -> Layers:
    with _errors_from(str(path)):
        data = path.read_bytes()  # the YAML reader follows a byte-order mark
        try:
            is_mapping = isinstance(yaml.compose(data), yaml.MappingNode)
        except ReaderError as error:
            if error.encoding == "unicode":  # a control character, and not a wrong encoding
                raise
            line = data[: error.position].count(b"\n") + 1
            raise RaykeepError(f"{path}, line {line}: not UTF-8; save it as that") from error
        if not is_mapping:
            raise RaykeepError(f"{path} must hold lines of the form `key: value`")
        base = OmegaConf.load(io.BytesIO(data))
        assert isinstance(base, DictConfig)
    return [(str(path), base), *layers_of(overrides)]


def layers_of(overrides: Sequence[str]) -> Layers:
    layers = []
    for override in overrides:
        shown = without_credentials(override)
        if "=" not in override or override.startswith("="):
            raise RaykeepError(f"the override {shown!r} must have the form key=value")
        with _errors_from(shown):
            layers.append((shown, OmegaConf.from_dotlist([override])))
    return layers


def build(schema: type[T], layers: Layers) -> T:
    merged = _writable(OmegaConf.structured(schema))
    for source, layer in layers:
        _check_keys(schema, OmegaConf.to_container(layer), source, "")
        with _errors_from(source):
            merged = OmegaConf.merge(merged, layer)
    with _errors_from(layers[0][0]):
        config = OmegaConf.to_object(merged)
    assert isinstance(config, schema)
    return config


def _writable(section: Any) -> Any:
    """Clear the read-only flags, as OmegaConf 2.3 merges nothing into a frozen section."""
    OmegaConf.set_readonly(section, False)
    for _, value in section.items_ex(resolve=False):
        if isinstance(value, DictConfig):
            _writable(value)
    return section


def _check_keys(schema: Any, values: Any, source: str, prefix: str) -> None:
    """Refuse an unknown key or a wrong shape, with the hint and full name that OmegaConf omits."""
    known = {field.name: field.type for field in fields(schema)}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if key not in known:
            close = difflib.get_close_matches(str(key).lower(), known, n=1)
            hint = f"did you mean {prefix}{close[0]}?" if close else f"known: {', '.join(known)}"
            raise RaykeepError(f"{source}: unknown key {name}; {hint}")
        if is_dataclass(known[key]):
            if not isinstance(value, dict):
                raise RaykeepError(f"{source}: {name} is a section of keys, not {value!r}")
            _check_keys(known[key], value, source, f"{name}.")
        elif get_origin(known[key]) is dict:
            if not isinstance(value, dict):
                raise RaykeepError(f"{source}: {name} takes names with values, not {value!r}")
        elif get_origin(known[key]) is list:
            if not isinstance(value, list) or any(isinstance(v, dict | list) for v in value):
                raise RaykeepError(f"{source}: {name} takes a list such as [a, b], not {value!r}")
        elif isinstance(value, dict | list):
            raise RaykeepError(f"{source}: {name} takes a single value, not {value!r}")


@contextmanager
def _errors_from(source: str) -> Iterator[None]:
    """Turn a library's error into one line that names `source`."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise RaykeepError(f"{source}: {error.full_key} is required") from error
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise RaykeepError(f"{source}: {error.full_key or 'a key'}: {reason}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RaykeepError(f"{source}{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise RaykeepError(f"{source}: {str(error).splitlines()[0]}") from error
    except OSError as error:
        raise RaykeepError(f"cannot read {source}: {error.strerror}") from error
