"""Reads rows from a file or a Hugging Face dataset, each with where it came from."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykeep import RaykeepError

_SEPARATORS = ",;\t|"
_KINDS = ".jsonl, .json, .csv, .tsv or .parquet"


@dataclass(frozen=True)
class Row:
    where: str  # such as "sums.csv, line 7"
    values: dict[str, Any]
    may_have_decimal_commas: bool = False

    def column(self, name: str) -> str | None:
        """Return the row's own spelling of a column's name, if it has that column."""
        return (
            name if name in self.values else next((k for k in self.values if _same(k, name)), None)
        )

    def get(self, name: str) -> Any:
        key = self.column(name)
        return None if key is None else self.values[key]

    def require(self, name: str) -> Any:
        if self.column(name) is None:
            raise self.error(
                f"there is no column {name!r}, only {', '.join(map(repr, self.values))}"
            )
        value = self.get(name)
        if value in (None, []) or value != value or (isinstance(value, str) and not value.strip()):
            raise self.error(f"{name} is empty")
        return value

    def error(self, text: str) -> RaykeepError:
        return RaykeepError(f"{self.where}: {text}")


def _same(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def read_rows(
    source: str, column: str, subset: str | None = None, split: str = "train"
) -> list[Row]:
    """Read every row. `column` is one that must be there, by which a separator is found."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    try:
        if path.is_dir() or not (path.exists() or suffix in (*_READERS, ".parquet")):
            rows = _numbered(source, _of_a_dataset(source, path, subset, split))
        elif suffix == ".parquet":
            rows = _numbered(source, _of_parquet(source, path))
        elif suffix in _READERS:
            rows = list(_READERS[suffix](source, _text_of(source, path), column))
        else:
            raise RaykeepError(f"{source} must be a {_KINDS} file")
    except OSError as error:
        raise RaykeepError(f"cannot read {source}: {error.strerror or error}") from error
    if not rows:
        raise RaykeepError(f"{source} has no rows")
    return rows


def _text_of(source: str, path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise RaykeepError(f"{source}, line {line}: not UTF-8; save it as that") from error
    if "\0" in text:
        line = text[: text.index("\0")].count("\n") + 1
        raise RaykeepError(f"{source}, line {line}: it has a NUL byte; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _row(where: str, values: object) -> Row:
    if not isinstance(values, dict):
        raise RaykeepError(
            f"{where}: a row must be an object with named values, not {values!r:.60}"
        )
    return Row(where, values)


def _numbered(source: str, records: Iterable[object]) -> list[Row]:
    return [_row(f"{source}, row {n}", each) for n, each in enumerate(records, 1)]


def _of_json(source: str, text: str, _: str) -> Iterator[Row]:
    """Parse objects that follow one another or are in a list, whatever the file's suffix."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    in_a_list = text.lstrip().startswith("[")
    expected = "[" if in_a_list else ""
    while True:
        start = at
        while at < len(text) and text[at] in " \t\n\ufeff":
            at += 1
        line += text.count("\n", start, at)
        if at == len(text) and not in_a_list:
            return
        if expected:
            if not (mark := text[at : at + 1]) or mark not in expected:
                wanted = " or ".join(map(repr, expected))
                raise RaykeepError(f"{source}, line {line}: not JSON: expecting {wanted}")
            at, expected, in_a_list = at + 1, "", mark != "]"
        elif in_a_list and text.startswith("]", at):
            at, in_a_list = at + 1, False
        else:
            try:
                value, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                raise RaykeepError(
                    f"{source}, line {error.lineno}: not JSON: {error.msg}"
                ) from error
            yield _row(f"{source}, line {line}", value)
            line, at, expected = line + text.count("\n", at, end), end, ",]" * in_a_list


def _of_csv(source: str, text: str, column: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = text.split("\n")
    first = next((n for n, line in enumerate(lines) if line.strip(f' "{_SEPARATORS}')), 0)
    first += lines[first].strip('"').lower().startswith("sep=")  # Excel's hint
    header = "".join(lines[first : first + 1])
    heads = {each: next(csv.reader([header], delimiter=each), []) for each in _SEPARATORS}
    separator = max(heads, key=lambda s: (any(_same(h, column) for h in heads[s]), len(heads[s])))
    reader = csv.reader(
        io.StringIO("\n".join(lines[first:])),
        delimiter=separator,
        strict=True,
        skipinitialspace=True,
    )
    names: list[str] = []
    while True:
        where = f"{source}, line {first + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise RaykeepError(f"{where}: a quotation mark is out of place ({error})") from error
        if cells is None:
            return
        if not names:
            names = _names(where, cells, column)
        elif any(cell.strip() for cell in cells):
            yield _of_cells(where, names, [cell.strip() for cell in cells], separator)


def _names(where: str, cells: Sequence[str], column: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    Row(where, dict.fromkeys(names, True)).require(column)
    folded = [name.casefold() for name in names if name]
    if twice := [name for name in folded if folded.count(name) > 1]:
        raise RaykeepError(f"{where}: two columns are named {twice[0]!r}")
    return names


def _of_cells(where: str, names: list[str], cells: list[str], separator: str) -> Row:
    width = max(n for n, name in enumerate(names) if name) + 1
    if len(cells) < width or any(cells[len(names) :]):
        raise RaykeepError(
            f"{where}: it has {len(cells)} values for {width} columns; "
            f"put a value that holds {separator!r} in quotation marks"
        )
    if all(map(_same, names, cells)):
        raise RaykeepError(f"{where}: the header is repeated here; remove it")
    values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    return Row(where, values, may_have_decimal_commas=separator == ";")


def _of_parquet(source: str, path: Path) -> list[object]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            return list(pyarrow.parquet.ParquetFile(file).read().to_pylist())
    except pyarrow.ArrowException as error:
        raise RaykeepError(f"{source} is not a Parquet file: {error}") from error


def _of_a_dataset(source: str, path: Path, subset: str | None, split: str) -> list[object]:
    import datasets

    datasets.disable_progress_bars()
    try:
        if any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(str(path))
            if isinstance(found, datasets.DatasetDict) and split not in found:
                raise ValueError(f"it has no split {split!r}, only {', '.join(map(str, found))}")
            return list(found[split] if isinstance(found, datasets.DatasetDict) else found)
        return list(
            datasets.load_dataset(str(path) if path.is_dir() else source, subset, split=split)
        )
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise RaykeepError(
            f"{source} is no file, and no dataset that can be read: {reason}"
        ) from error


_READERS = dict.fromkeys((".jsonl", ".ndjson", ".json"), _of_json) | dict.fromkeys(
    (".csv", ".tsv"), _of_csv
)
