"""Reads a YAML file and `key=value` overrides, and checks them against a recipe's schema."""

import difflib
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from raykeep.errors import RaykeepError
from raykeep.redaction import known
from raykeep.redaction.hiding import redact
from raykeep.util.allowed import Allowed
from raykeep.util.text import sound_text

T = TypeVar("T")
_PACKAGE = Path(__file__).parents[1]
_MOST_BYTES, _MOST_VALUES, _MOST_LEVELS = 1 << 20, 10_000, 32
_LONGEST_SHOWN = 300
_NOT_YAML = re.compile(r"\*|\[-?\d+\][.\[]")  # *.parquet, or [0].value
_SINGLE = str | int | float | bool | None
_FLAT_LISTS = list[str], list[int], list[float]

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
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise RaykeepError(f"{path} is larger than {_MOST_BYTES >> 20} MiB, too large a config")
        text = "".join(sound_text(str(path), [data]))
        _require_small(str(path), text)
        if not isinstance(yaml.compose(text), yaml.MappingNode):
            raise RaykeepError(f"{path} must hold lines of the form `key: value`")
        base = OmegaConf.load(io.StringIO(text))
        assert isinstance(base, DictConfig)
    known.learn(OmegaConf.to_container(base))
    return [(str(path), base), *layers_of(overrides)]


def layers_of(overrides: Sequence[str]) -> Layers:
    layers = []
    for override in overrides:
        known.learn([override])
        shown = redact(override)
        if "=" not in override or override.startswith("="):
            raise RaykeepError(f"the override {shown!r} must have the form key=value")
        shown = shown if len(shown) <= _LONGEST_SHOWN else f"{shown[:_LONGEST_SHOWN]}..."
        with _errors_from(shown):
            key, _, value = override.partition("=")
            if _NOT_YAML.match(value):
                value = json.dumps(value, ensure_ascii=False)
            _require_small(shown, value, depth=key.count(".") + key.count("["))
            layers.append((shown, OmegaConf.from_dotlist([f"{key}={value}"])))
    return layers


def _require_small(source: str, text: str, depth: int = 0) -> None:
    """Refuse deep nesting, and aliases that multiply. The parser's events need no recursion."""
    count, opened, sizes = 0, list[tuple[str | None, int]](), dict[str | None, int]()
    for event in yaml.parse(text):
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        if depth + len(opened) > _MOST_LEVELS:
            raise _too_deep(source)
        if count > _MOST_VALUES:
            raise RaykeepError(f"{source}: it has more than {_MOST_VALUES:,} keys and values")


def _too_deep(source: str) -> RaykeepError:
    return RaykeepError(f"{source}: it is nested more than {_MOST_LEVELS} levels deep")


def build(schema: type[T], layers: Layers) -> T:
    with _errors_from(schema.__name__):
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
    hints = get_type_hints(schema)
    known = {field.name: hints[field.name] for field in fields(schema)}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if key not in known:
            close = difflib.get_close_matches(str(key).lower(), known, n=1)
            hint = f"did you mean {prefix}{close[0]}?" if close else f"known: {', '.join(known)}"
            raise RaykeepError(f"{source}: unknown key {name}; {hint}")
        if not (shape := _shape_of(known[key])).admits(value):
            raise RaykeepError(f"{source}: {name} {shape.words}, not {value!r}")
        if is_dataclass(known[key]):
            _check_keys(known[key], value, source, f"{name}.")


def _shape_of(hint: Any) -> Allowed:
    """Return the shape that a key's value must have before OmegaConf converts it to `hint`."""
    if is_dataclass(hint):
        return Allowed("is a section of keys", dict)
    if get_origin(hint) is dict:
        return Allowed("takes names with values", dict)
    if get_origin(hint) is list:
        return Allowed(
            "takes a list such as [a, b]", list[_SINGLE] if hint in _FLAT_LISTS else list
        )
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    return Allowed("takes a single value", _SINGLE if {*choices} <= {*get_args(_SINGLE)} else Any)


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
        is_alias = "alias" in f"{error.context}{error.problem}"
        hint = "; put a value that begins with * in quotation marks" * is_alias
        raise RaykeepError(f"{source}{line}: {error.problem}{hint}") from error
    except yaml.YAMLError as error:
        raise RaykeepError(f"{source}: {str(error).splitlines()[0]}") from error
    except RecursionError as error:  # through aliases or interpolations
        raise _too_deep(source) from error
    except OSError as error:
        raise RaykeepError(f"cannot read {source}: {error.strerror}") from error
