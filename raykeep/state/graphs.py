"""Tells an autograd graph that a later call may still use, which no capture would bring back."""

from typing import Any

from raykeep.log import ignored

_NODES = 64  # of a graph, among which one nearly always has saved a tensor


def is_spent(root: Any) -> bool:
    """Say whether a backward pass has freed an autograd graph. `root` is a tensor's `grad_fn`."""
    nodes, saved = [root], []
    for node in nodes:
        names = (name for name in dir(node) if name.startswith("_raw_saved_"))
        try:
            saved += [getattr(getattr(node, name), "data", True) for name in names]
        except RuntimeError as error:  # which is how a list of saved tensors says that it is freed
            ignored(error)
            saved.append(None)
        if len(nodes) < _NODES:
            nodes += [each for each, _ in node.next_functions if each is not None]
    return bool(saved) and all(each is None for each in saved)
