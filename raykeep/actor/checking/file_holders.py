"""Finds the arrays and tensors of an actor's state that lie in a mapped file."""

from collections import defaultdict
from typing import Any

from raykeep.actor.process.user_object import UserObject
from raykeep.state import trees
from raykeep.state.fingerprint import Walker, roots
from raykeep.state.mappings import Mappings


class HolderFinder(Walker):
    """Notes the paths that a fingerprint has for the arrays and tensors in each file."""

    def __init__(self, user_object: UserObject) -> None:
        super().__init__(user_object.actor, user_object.live_objects)
        self._mappings = Mappings()
        self.holders: dict[str, list[trees.Path]] = defaultdict(list)
        self.writable: set[str] = set()
        self.of_all(roots(user_object.actor, user_object.live_objects))

    def _of_array(self, array: Any, path: trees.Path) -> None:
        if found := self._mappings.of(array):
            self.holders[found.path].append(path)
            self.writable.update([found.path] * found.is_writable)

    def _of_tensor(self, tensor: Any, path: trees.Path) -> None:
        self._of_array(tensor, path)
