"""Reads rows one by one from files or a Hugging Face dataset, each with where it came from."""

import glob
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from raykeep import RaykeepError
from raykeep.recipes.config import Data
from raykeep.recipes.tasks.csv_rows import read_csv
from raykeep.recipes.tasks.json_rows import read_json
from raykeep.recipes.tasks.rows import Row, require_shallow
from raykeep.util.text import sound_text

Warn = Callable[[str], None]

_JSON, _CSV = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_KINDS = ".jsonl, .json, .csv, .tsv or .parquet"
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 256, 1 << 20


def read_rows(
    sources: str | Sequence[str], column: str, data: Data, split: str, warn: Warn
) -> Iterator[Row]:
    """Yield the rows of each source in turn. `column` is one that all must have."""
    for pattern in [sources] if isinstance(sources, str) else sources:
        for source in _matches(pattern):
            row = None
            try:
                for row in _rows_of(source, column, data, split, warn):
                    yield row
            except OSError as error:
                raise RaykeepError(f"cannot read {source}: {error.strerror or error}") from error
            if row is None:
                raise RaykeepError(f"{source} has no rows")


def _matches(pattern: str) -> list[str]:
    path = Path(pattern).expanduser()
    if glob.escape(pattern) == pattern or path.exists():
        return [pattern]
    if found := sorted(glob.glob(str(path), recursive=True)):
        return found
    hint = "; several are written as a list: [a.jsonl, b.jsonl]" * ("," in pattern)
    raise RaykeepError(f"no file matches {pattern}{hint}")


def _rows_of(source: str, column: str, data: Data, split: str, warn: Warn) -> Iterator[Row]:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.exists() and "," in source:
        raise RaykeepError(f"there is no file {source}; several are written as a list: [{source}]")
    if path.is_dir() or not (path.exists() or suffix in (*_JSON, *_CSV, ".parquet")):
        yield from _numbered(source, _of_a_dataset(source, path, data.subset, split))
    elif suffix == ".parquet":
        yield from _numbered(source, _of_parquet(source, path))
    elif suffix in _JSON:
        yield from read_json(source, _text_of(source, path))
    elif suffix in _CSV:
        texts = None if data.strip else [column, *data.added_columns]
        yield from read_csv(source, _text_of(source, path), column, texts, warn)
    else:
        raise RaykeepError(f"{source} must be a {_KINDS} file")


def _text_of(source: str, path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        yield from sound_text(source, iter(lambda: file.read(_BYTES_AT_ONCE), b""))


def _numbered(source: str, records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    return (Row(f"{source}, row {n}", each) for n, each in enumerate(records, 1))


def _of_parquet(source: str, path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            # With a buffer, it holds a page of each column and not a whole row group.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BYTES_AT_ONCE, pre_buffer=False)
            require_shallow(source, pyarrow.struct(table.schema_arrow), _types_in)
            for batch in table.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise RaykeepError(f"{source} is not a Parquet file: {error}") from error


def _types_in(arrow_type: Any) -> Iterator[Any]:
    return (arrow_type.field(n).type for n in range(arrow_type.num_fields))


def _of_a_dataset(
    source: str, path: Path, subset: str | None, split: str
) -> Iterator[dict[str, Any]]:
    import datasets

    datasets.disable_progress_bars()
    try:
        if any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(str(path))
            if isinstance(found, datasets.DatasetDict) and split not in found:
                raise ValueError(f"it has no split {split!r}, only {', '.join(map(str, found))}")
            yield from found[split] if isinstance(found, datasets.DatasetDict) else found
        else:
            name = str(path) if path.is_dir() else source
            yield from datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise RaykeepError(
            f"{source} is no file, and no dataset that can be read: {reason}"
        ) from error
