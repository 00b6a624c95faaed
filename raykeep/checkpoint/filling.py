"""Matches a saved tree with a live state. Nothing changes until all of it is known to fit."""

import io
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy
import torch

from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.reader import Checkpoint, ReadRequest
from raykeep.checkpoint.sharded import is_sharded, local_of, requests_for
from raykeep.checkpoint.stateful import is_stateful
from raykeep.checkpoint.tensors import dtype_named, require_stageable
from raykeep.checkpoint.tree import Node, as_tensor, child_key, kind_of
from raykeep.util import pickling

# Called once the tensors are read: puts the plain values in place and returns the result.
_Finish = Callable[[], Any]


def fill(checkpoint: Checkpoint, node: Node, state: Any, budget: int) -> Any:
    """Load `node` into `state`. What `state` lacks, or all of it if it is None, is made anew."""
    plan = _LoadPlan(checkpoint, budget)
    with checkpoint.interpreting():
        finish = plan.match(node, state, "")
    checkpoint.read(plan.requests.values(), budget)
    return finish()


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_arrays, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_arrays, value))
    return isinstance(value, torch.Tensor) or is_stateful(value)


class _LoadPlan:
    def __init__(self, checkpoint: Checkpoint, budget: int) -> None:
        self._checkpoint = checkpoint
        self._budget = budget
        self._made: dict[str, torch.Tensor] = {}
        self.requests: dict[object, ReadRequest] = {}

    def match(self, node: Node, live: Any, key: str) -> _Finish:
        kind, content = kind_of(node)
        if is_stateful(live):
            return self._stateful(node, live, key)
        if kind in ("tensor", "numpy"):
            return self._array(kind, content, live, key)
        if kind in ("dict", "ordered") and isinstance(live, Mapping):
            return self._mapping(content, live, key, partial=not key and bool(live))
        if kind in ("list", "tuple") and isinstance(live, list | tuple):
            return self._sequence(kind, content, live, key)
        if kind != "object" and _holds_arrays(live):
            raise self._misfit(key, f"a {type(live).__name__}", f"a {kind} value")
        if kind in ("dict", "ordered"):
            return self._mapping(content, OrderedDict() if kind == "ordered" else {}, key)
        if kind in ("list", "tuple"):
            return self._sequence(kind, content, (), key)
        if kind == "object":
            content = self._object(content)
        return lambda: float(content) if kind == "float" else content

    def _object(self, stored: str) -> Any:
        data = self._checkpoint.read_bytes(stored, self._budget)
        try:
            return torch.load(io.BytesIO(data), pickle_module=pickling, weights_only=False)
        except Exception as error:
            where = f"{stored} in {self._checkpoint.folder}"
            raise CheckpointError(f"{where} cannot be unpickled: {error}") from error

    def _stateful(self, node: Node, live: Any, key: str) -> _Finish:
        state = live.state_dict()
        kind, content = kind_of(node)
        if kind in ("dict", "ordered") and isinstance(state, Mapping):
            strict = isinstance(live, torch.nn.Module)
            if strict and (extra := [name for name, _ in content if name not in state]):
                raise self._misfit(child_key(key, extra[0]), "absent", "present")
            finish = self._mapping(content, state, key)
        else:
            finish = self.match(node, state, key)

        def load() -> Any:
            state = finish()
            if isinstance(live, torch.optim.Optimizer):
                state["state"] = {_index(name): each for name, each in state["state"].items()}
            live.load_state_dict(state)
            return live

        return load

    def _array(self, kind: str, stored: str, live: Any, key: str) -> _Finish:
        array = self._checkpoint.manifest.arrays[stored]
        tensor = as_tensor(live) if isinstance(live, numpy.ndarray) else live
        if not isinstance(tensor, torch.Tensor):
            if _holds_arrays(live):
                raise self._misfit(key, f"a {type(live).__name__}", "a tensor")
            if stored not in self._made:
                self._made |= self._allocate(stored)
            tensor = self._made[stored]
            live = tensor.numpy() if kind == "numpy" else tensor
        if not is_sharded(tensor):
            require_stageable(key, tensor)
        if tuple(tensor.shape) != array.shape:
            raise self._misfit(key, f"of shape {tuple(tensor.shape)}", f"of shape {array.shape}")
        local = local_of(tensor)
        for request in requests_for(self._checkpoint, stored, tensor):
            once = (request.chunk, local.device, local.data_ptr(), local.stride(), local.dtype)
            self.requests[once] = request
        return lambda: live

    def _allocate(self, stored: str) -> dict[str, torch.Tensor]:
        """Create a tensor, and with it those that shared its storage."""
        manifest = self._checkpoint.manifest
        group = next(
            (group for group in manifest.layout.get("shared", ()) if stored in group), None
        )
        if group is None:
            array = manifest.arrays[stored]
            return {stored: torch.empty(array.shape, dtype=dtype_named(array.dtype), device="cpu")}
        storage, made = torch.UntypedStorage(0), {}
        for key, (offset, stride) in group.items():
            array = manifest.arrays[key]
            empty = torch.empty(0, dtype=dtype_named(array.dtype), device="cpu")
            # This grows the storage, so no address is taken until all have been made.
            made[key] = empty.set_(storage, offset // empty.element_size(), array.shape, stride)
        return made

    def _mapping(
        self, pairs: list[Node], live: Mapping[Any, Any], key: str, *, partial: bool = False
    ) -> _Finish:
        saved = {self.match(name, None, key)(): child for name, child in pairs}
        for name in live:
            # The planners of torch.distributed.checkpoint turn every key into text.
            if name not in saved and str(name) in saved and str(name) not in live:
                saved[name] = saved.pop(str(name))
            # Those planners leave out an empty dict, too.
            if name not in saved and not (isinstance(live[name], Mapping) and not live[name]):
                raise self._misfit(child_key(key, name), "present", "missing")
        finishes = {
            name: self.match(child, live.get(name), child_key(key, name))
            for name, child in saved.items()
            if name in live or not partial
        }

        def update() -> Any:
            result = live if isinstance(live, MutableMapping) else dict(live)
            for name, finish in finishes.items():
                result[name] = finish()
            return result

        return update

    def _sequence(
        self, kind: str, nodes: list[Node], live: list[Any] | tuple[Any, ...], key: str
    ) -> _Finish:
        if _holds_arrays(live[len(nodes) :]):
            raise self._misfit(key, f"{len(live)} long", f"{len(nodes)} long")
        finishes = [
            self.match(node, live[n] if n < len(live) else None, child_key(key, n))
            for n, node in enumerate(nodes)
        ]

        def update() -> Any:
            items = [finish() for finish in finishes]
            if kind == "list" and isinstance(live, list):
                live[:] = items
                return live
            return items if kind == "list" else getattr(live, "_make", tuple)(items)

        return update

    def _misfit(self, key: str, here: str, there: str) -> CheckpointError:
        return CheckpointError(
            f"{key or 'the state'} is {here} in the state but {there} in "
            f"{self._checkpoint.folder}; nothing was loaded"
        )


def _index(name: Any) -> Any:
    """Turn text back into an optimizer's parameter index, as a distributed save stores it."""
    return int(name) if isinstance(name, str) and name.isdigit() else name
