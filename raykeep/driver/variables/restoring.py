"""Puts a mark's changes back into the objects that the resumed script has built, or refuses."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from raykeep.driver.variables.graph import Graph
from raykeep.driver.variables.iterators import Iterators
from raykeep.driver.variables.kept_objects import KeptObjects
from raykeep.driver.variables.loop import Variables
from raykeep.driver.variables.packing import PageFiles, Reference, Unpacker
from raykeep.driver.variables.parts import ABSENT, Part
from raykeep.driver.variables.paths import Path, Transient, advice, text_of
from raykeep.driver.variables.stored import ANEW, ITERATOR, LINK, Header, Stored, hash_of_first
from raykeep.errors import Refused


@dataclass
class Restorer:
    variables: Variables
    graph: Graph
    kept: KeptObjects
    iterators: Iterators
    transient: Transient
    _missing: list[Path] = field(default_factory=list)  # which the last change refers to

    def resolve(self, reference: Reference) -> Any:
        if reference[0] == "kept":
            return self.kept.resolve(*reference[1:])
        if reference[0] == ITERATOR:
            return self.iterators.by_name[reference[1]]
        if (place := self.graph.at(reference[1])) is None:
            self._missing.append(reference[1])
        return place and place.value

    def restore(self, stored: Stored, files: PageFiles, *, has_new_settings: bool) -> None:
        changes = list(self._read(stored, files))
        for header, _ in changes if has_new_settings else ():
            self._require_the_same_beginning(header)
        for header, content in changes:
            with _naming(header.whole_path):
                if header.kind == ITERATOR:
                    self.iterators.restore(header.path[0], content)
                elif header.kind == ANEW:
                    name = header.path[0]
                    self.variables.put(name, copy.deepcopy(self.variables.first[name]))
                elif header.kind == LINK:
                    self.kept.link(content, self.resolve(("path", header.path)))
                elif (part := self._part(header)) is not None:
                    part.restore(content)
                    part.is_changed = True

    def _read(self, stored: Stored, files: PageFiles) -> Iterator[tuple[Header, Any]]:
        headers = [Header(*each) for each in stored.headers]
        while headers and headers[-1].whole_path in self.transient:
            headers.pop()
        unpacker = Unpacker(stored.contents, files, self.resolve)
        for header in headers:
            self._missing = [header.whole_path] * self._lacks(header)
            with _naming(path := header.whole_path):
                content = unpacker.next()
            if path in self.transient or (self._missing and header.is_optional):
                continue
            if self._missing:
                raise Refused(
                    f"the run holds what its steps have made of {text_of(path)}, and this "
                    f"script's loop does not have {text_of(self._missing[0])} as it had. Put that "
                    f"back. {advice(path, 'To go on without it')}"
                )
            yield header, content

    def _part(self, header: Header) -> Part | None:
        if not header.path:
            return self.variables
        place = self.graph.at(header.path)
        return next((e for e in place.parts if e.kind == header.kind), None) if place else None

    def _lacks(self, header: Header) -> bool:
        if header.kind == ITERATOR:
            return header.path[0] not in self.iterators.by_name
        if header.kind in (LINK, ANEW):
            return self.graph.at(header.path) is None
        if header.path:
            return self._part(header) is None
        is_kept_now = self.kept.has(self.variables.first.get(header.label, ABSENT))
        return not self.variables.has(header.label) or (is_kept_now and header.first is not None)

    def _require_the_same_beginning(self, header: Header) -> None:
        part: Any = self._part(header) if header.first is not None and header.is_self_fed else None
        for key, first in getattr(part, "first", {}).items():
            if part.label(key) == header.label and hash_of_first(first) != header.first:
                raise Refused(
                    f"with the new settings {text_of(header.whole_path)} begins at another value, "
                    "which the steps' own value would replace. Put the setting back. "
                    + advice(header.whole_path, "To go on from the script's value")
                )


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        way_out = advice(path, "To go on with what the script gives it")
        raise Refused(f"a resume cannot bring {text_of(path)} back: {error}. {way_out}") from error
