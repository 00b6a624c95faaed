"""Reads the rows of a table that is text, as spreadsheets and people write it."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, tee

from raykeep import RaykeepError
from raykeep.recipes.tasks import rows
from raykeep.recipes.tasks.rows import Row, folded

_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 20  # for the header


def read_csv(
    source: str,
    pieces: Iterable[str],
    column: str,
    texts: Sequence[str] | None,
    warn: Callable[[str], None],
) -> Iterator[Row]:
    """The header is the first line that has `column`, which also shows the separator.

    A quoted cell keeps the spaces around its text. So does any cell of the columns `texts`, unless
    the header shows that the file pads its cells. With None for those, every cell is stripped.
    """
    csv.field_size_limit(rows.MOST_BYTES)
    lines, top = _lines(source, pieces), list[str]()
    for line in lines:  # any number of blank ones
        top.append(line)
        if _has_content(line):
            break
    top += islice(lines, _LINES_SEARCHED)
    if not (filled := [n for n, line in enumerate(top) if _has_content(line)]):
        return
    first, separator = _header(source, top, filled, column)
    if first > filled[0]:
        title = top[filled[0]].strip(f' "\n{_SEPARATORS}')
        warn(f"{source}: the header is on line {first + 1}; left out what is above: {title!r:.80}")
    to_parse, as_written = tee(chain(top[first:], lines))
    reader = csv.reader(to_parse, delimiter=separator, strict=True, skipinitialspace=True)
    names: list[str] = []
    whole: set[int] = set()  # the columns that are never stripped
    while True:
        before = reader.line_num
        where = f"{source}, line {first + before + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise rows.too_large(where) from error
            raise RaykeepError(f"{where}: a quotation mark is out of place ({error})") from error
        if cells is None:
            return
        record = "".join(islice(as_written, reader.line_num - before))
        written, cells = _as_written(record, cells, separator), [cell.strip() for cell in cells]
        if not names:
            names, wanted = _distinct(where, cells), {*map(folded, texts or ())}
            if [text for text, _ in written] == names:
                whole = {n for n, name in enumerate(names) if folded(name) in wanted}
        elif any(cells):
            for n, (text, is_quoted) in enumerate(() if texts is None else written):
                if (is_quoted or n in whole) and n < len(names):
                    cells[n] = text
            yield _of_cells(where, names, cells, separator)


def _as_written(record: str, cells: Sequence[str], separator: str) -> Iterator[tuple[str, bool]]:
    """Yield each cell with the spaces that the parser skipped, and whether it was quoted."""
    parts = iter(record.removesuffix("\n").split(separator))
    for cell in cells:
        start, *_ = islice(parts, cell.count(separator) + 1)
        is_quoted = start.lstrip(" ").startswith('"')
        yield (cell if is_quoted else start), is_quoted


def _lines(source: str, pieces: Iterable[str]) -> Iterator[str]:
    count, rest = 0, ""
    for piece in pieces:
        *lines, last = piece.split("\n")
        for line in lines:
            yield f"{rest}{line}\n"
            count, rest = count + 1, ""
        rest += last
        if len(rest) >= rows.MOST_BYTES:
            raise rows.too_large(f"{source}, line {count + 1}")
    yield rest


def _has_content(line: str) -> bool:
    is_excels_hint = line.lstrip('"')[:4].lower() == "sep="
    return bool(line.strip(f' "\n{_SEPARATORS}')) and not is_excels_hint


def _header(source: str, top: list[str], filled: list[int], column: str) -> tuple[int, str]:
    """Return the index of the header's line, and the separator."""
    wanted, seen = {folded(column), folded(rows.parts_of(column)[0])}, dict[int, list[str]]()
    for n in filled:
        heads = {
            s: next(csv.reader([top[n]], delimiter=s, skipinitialspace=True)) for s in _SEPARATORS
        }
        if fitting := [s for s in heads if not wanted.isdisjoint(map(folded, heads[s]))]:
            return n, max(fitting, key=lambda s: len(heads[s]))
        seen[n] = max(([h.strip() for h in each if h.strip()] for each in heads.values()), key=len)
    # A title has one cell.
    n = next((n for n, names in seen.items() if len(names) > 1), filled[0])
    above = f"; line {filled[0] + 1} is taken for a title" * (n > filled[0])
    known = ", ".join(f"{name!r:.60}" for name in seen[n])
    raise RaykeepError(
        f"{source}, line {n + 1}: there is no column {column!r}, only {known}{above}"
    )


def _distinct(where: str, names: list[str]) -> list[str]:
    given = [folded(name) for name in names if name]
    if len(set(given)) < len(given):
        twice = next(name for name in given if given.count(name) > 1)
        raise RaykeepError(f"{where}: two columns are named {twice!r}")
    return names


def _of_cells(where: str, names: Sequence[str], cells: Sequence[str], separator: str) -> Row:
    width = max(n for n, name in enumerate(names) if name) + 1
    if len(cells) < width or any(cells[len(names) :]):
        raise RaykeepError(
            f"{where}: it has {len(cells)} values for {width} columns; "
            f"put a value that holds {separator!r} in quotation marks"
        )
    if all(folded(name) == folded(cell) for name, cell in zip(names, cells, strict=False)):
        raise RaykeepError(f"{where}: the header is repeated here; remove it")
    values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    return Row(where, values, may_have_decimal_commas=separator == ";")
