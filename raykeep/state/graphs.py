"""Tells an autograd graph that a later call may still use, and marks its loss after a restore."""

from typing import Any

from raykeep.errors import RaykeepError
from raykeep.util.log import ignored

_NODES = 64  # of a graph, among which one nearly always has saved a tensor


def is_spent(root: Any) -> bool:
    """Say whether a backward pass has freed an autograd graph. `root` is a tensor's `grad_fn`.

    An older torch, such as 2.6, does not show that. Its graphs count as still in use.
    """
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


def refuse_backward(tensor: Any) -> None:
    """Give it a graph that raises, where no graph would silently give no gradients."""
    import torch

    class LostGraph(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, same: Any, leaf: Any) -> Any:
            context.mark_dirty(same)
            return same

        @staticmethod
        def backward(*_: Any) -> Any:
            raise RaykeepError(
                "backward has reached a tensor that the actor computed before it was restored, and "
                "no checkpoint holds an autograd graph. Call backward in the step that computes it"
            )

    with torch.enable_grad():
        LostGraph.apply(tensor, torch.zeros((), requires_grad=True))  # type: ignore[no-untyped-call]
