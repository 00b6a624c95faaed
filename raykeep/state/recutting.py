"""Loads FSDP1's parameters, gradients and optimizer state at another number of ranks.

Each rank reads its own run of each row from the old ranks that held it, through the staging
buffers and with no collective. What might be a shard, and is not known to be one, is refused.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from raykeep.checkpoint import dtypes
from raykeep.checkpoint.manifest import Chunk, read_manifest
from raykeep.checkpoint.parts import part_name
from raykeep.checkpoint.reader import Checkpoint, ReadRequest
from raykeep.errors import Refused
from raykeep.state import cuts, fsdp, held_gradients
from raykeep.state.attributes import ObjectKind
from raykeep.state.cuts import ELEMENTS, OTHER, SCALAR, Held, Listed, Parameter
from raykeep.state.live_objects import LiveObjects


class _Old(NamedTuple):
    """What one of the old ranks has saved."""

    rank: int
    listed: dict[str, Listed]
    blocks: Mapping[str, Any]  # as in its layout, where each begins with its device


_Runs = list[tuple[_Old, Held | None]]


class Recut:
    """Read what `plan` returns, restore the rest of the state, and then call `finish`.

    `checkpoint` is open whole, as the old rank whose other state this one takes has saved it.
    `device_of` returns the device for a saved one, given the tensor that was built.
    """

    def __init__(
        self,
        live_objects: LiveObjects,
        checkpoint: Checkpoint,
        device_of: Callable[[str, Any], Any],
    ) -> None:
        self._device_of = device_of
        self._live_objects = live_objects
        self._checkpoint = checkpoint
        self._parameters = cuts.parameters(live_objects)
        self._source = cuts.listed_in(layout := checkpoint.manifest.layout)
        self._size = layout.get("parts", 1)
        self._old: list[_Old] = []
        self._ids = {id(each.tensor) for each in self._parameters.values()}
        self._grads: dict[int, Any] = {}  # by the parameter's id
        self._states: dict[tuple[str, str], dict[str, Any]] = {}  # by parameter and optimizer
        self._successors: dict[tuple[Any, ...], Any] = {}  # by the place of the source's tensor
        self.blocks = cuts.blocks_in(self._source)  # that are not to be read as they are
        self._requests: list[ReadRequest] = []

    def plan(self) -> list[ReadRequest]:
        """Make this rank's tensors and return the reads that fill them, or raise `Refused`."""
        self._require_the_same_rows()
        if not self._parameters:
            return []
        folder, has_parts = self._checkpoint.folder, "parts" in self._checkpoint.manifest.layout
        for rank in range(self._size):
            layout = read_manifest(folder / part_name(rank) if has_parts else folder).layout
            self._old.append(_Old(rank, cuts.listed_in(layout), layout["blocks"]))
        for key, (tensor, _, handle) in self._parameters.items():
            if tensor is handle.flat_param:  # which may have been offloaded or cast
                handle.flat_param_to(**self._kind(key, self._old[0], self._old[0].listed[key].data))
        self._require_no_other_shards()
        for key in sorted(self._parameters, key=lambda key: self._parameters[key].cut.total):
            self._plan(key, self._parameters[key])
        return self._requests

    def has(self, tensor: Any) -> bool:
        return id(tensor) in self._ids

    def successor(self, block: str, offset: int, shape: tuple[int, ...]) -> Any:
        """Return the tensor that takes the place of one which the source had in `blocks`."""
        if (found := self._successors.get((block, offset, shape))) is None:
            self._refuse(f"the actor holds a view of {self._owner_of(block)}, which FSDP1 shards")
        return found.detach()

    def finish(self) -> None:
        """Set the gradients and the optimizers' state. The source may have had none of them."""
        for key, (tensor, *_) in self._parameters.items():
            held_gradients.set_gradient(tensor, self._grads.get(id(tensor)))
            for name in self._source[key].groups.keys() | self._source[key].states.keys():
                table = self._live_objects.find(name).state
                table.pop(tensor, None)
                if state := self._states.get((key, name)):
                    table[tensor] = state

    def _refuse(self, reason: str) -> NoReturn:
        ranks = f"{self._size} rank{'s' * (self._size > 1)}"
        raise Refused(f"{reason}, so its state loads only at the {ranks} that saved it")

    def _owner_of(self, block: str) -> str:
        return next(
            key for key, each in self._source.items() if block in cuts.blocks_in({"": each})
        )

    def _require_the_same_rows(self) -> None:
        for each, value in self._live_objects.alive():
            is_cut = each.kind is ObjectKind.TENSOR and fsdp.is_flattened(value)
            if is_cut and not self.has(value):
                self._refuse(f"{each.key} is sharded by an FSDP1 wrapper that is not kept")
        if self._parameters and cuts.LAYOUT_KEY not in self._checkpoint.manifest.layout:
            raise Refused(
                "an earlier raykeep saved this run, and did not record how FSDP1 had sharded it. "
                f"Resume at {self._size}, and stop after a step"
            )
        then = {key: each.cut.weights for key, each in self._source.items()}
        now = {key: each.cut.weights for key, each in self._parameters.items()}
        if keys := [key for key in now | then if now.get(key) != then.get(key)]:
            self._refuse(f"{keys[0]} is now another weight, or FSDP1 wraps it in another way")

    def _require_no_other_shards(self) -> None:
        """Refuse a tensor in a shard's shape, such as a moving average of the weights."""
        manifest = self._checkpoint.manifest
        shapes = {each.cut.shape: key for key, each in self._source.items() if each.cut.count}
        modules = (v for each, v in self._live_objects.alive() if each.kind is ObjectKind.MODULE)
        of_models = {
            id(t) for m in modules for t in (*m._parameters.values(), *m._buffers.values())
        }
        of_models.discard(id(None))
        for key, (device, home, *_) in manifest.layout["blocks"].items():
            shape, built = manifest.arrays[key].shape, self._live_objects.find(home)
            if device is None or key in self.blocks or shape not in shapes:
                continue
            if id(built) not in of_models or tuple(built.shape) != shape:
                self._refuse(
                    f"{home or 'a tensor that a call has made'} has the shape of a rank's shard of "
                    f"{shapes[shape]}, and is neither its gradient nor an optimizer's state for it"
                )

    def _plan(self, key: str, parameter: Parameter) -> None:
        source, everyone = self._source[key], [(old, old.listed[key]) for old in self._old]
        if any(each.groups != source.groups for _, each in everyone):
            self._refuse(f"the ranks' optimizers differ in whether or where they have {key}")
        if any(each.grad and each.grad.form == OTHER for _, each in everyone):
            self._refuse_a_gradient(key)
        if not (holders := [(old, each) for old, each in everyone if each.cut.count]):
            self._stand_in(source, source.grad, parameter.tensor)  # which `finish` drops
            return
        self._fill(key, key, parameter.tensor, [(old, each.data) for old, each in holders])
        if parameter.tensor is parameter.handle.flat_param:
            self._stand_in(source, source.data, parameter.tensor)
        if any(each.grad for _, each in holders):
            runs = [(old, each.grad) for old, each in holders]
            self._made(key, f"the gradient of {key}", runs, source.grad, self._new_gradient)
            self._require_synchronised(key, runs)
        entries = ((name, entry) for _, e in holders for name, s in e.states.items() for entry in s)
        for name, entry in dict.fromkeys(entries):
            runs = [(old, each.states.get(name, {}).get(entry)) for old, each in holders]
            own = source.states.get(name, {}).get(entry)
            value = self._made(key, f"the {entry} that {name} has for {key}", runs, own, _new_state)
            if parameter.tensor.numel():  # or FSDP1 gives it no gradient, and so it has no state
                self._states.setdefault((key, name), {})[entry] = value

    def _stand_in(self, source: Listed, held: Held | None, tensor: Any) -> None:
        if held is not None:
            shape = source.cut.shape if held.form == ELEMENTS else ()
            self._successors[held.block, held.offset, shape] = tensor

    def _new_gradient(self, parameter: Parameter, kind: dict[str, Any]) -> Any:
        """FSDP1 wants an original parameter's gradient to be a view of its flat parameter's."""
        tensor, flat = parameter.tensor, parameter.handle.flat_param
        if not tensor.numel():
            return _new_state(parameter, kind)
        if id(flat) not in self._grads:
            self._grads[id(flat)] = _new_state(parameter._replace(tensor=flat), kind)
        place = tensor.shape, tensor.stride(), tensor.storage_offset()
        return self._grads.setdefault(id(tensor), self._grads[id(flat)].as_strided(*place))

    def _made(
        self, key: str, what: str, runs: _Runs, own: Held | None, new: Callable[..., Any]
    ) -> Any:
        """Return a gradient or an entry of state for this rank. `own` is the source's."""
        import torch

        old, first = runs[0]
        if first is None or len({held and held.form for _, held in runs}) > 1:
            self._refuse(f"only some of the ranks that held a part of it have {what}")
        if first.form != SCALAR:
            made = new(self._parameters[key], self._kind(key, old, first))
            self._fill(key, what, made, runs)
        elif len({self._contents(old, held) for old, held in runs}) > 1:
            self._refuse(f"{what} differs between the ranks")
        elif first.block is None:
            return first.value
        else:
            made = torch.zeros((), **self._kind(key, old, first))
            self._read(old, first, 0, made.view(1))
        self._stand_in(self._source[key], own, made)
        return made

    def _kind(self, key: str, old: _Old, held: Held) -> dict[str, Any]:
        from raykeep.checkpoint.tensors import dtype_named

        if held.block is None:
            self._refuse(
                f"{key} or its optimizer's state is saved by a state_dict, or is not dense"
            )
        device = self._device_of(old.blocks[held.block][0], self._parameters[key].tensor)
        return {"device": device, "dtype": dtype_named(held.dtype)}

    def _fill(self, key: str, what: str, tensor: Any, runs: _Runs) -> None:
        """Read this rank's run of a row. Of replicas, the first is taken."""
        cut = self._parameters[key].cut
        row = tensor.detach().as_strided((cut.count,), (1,))
        at = cut.start
        for old, held in sorted(runs, key=lambda run: run[0].listed[key].cut.start):
            if held is None or held.form != ELEMENTS:
                self._refuse(f"{what} is not saved with one value for each element of the shard")
            theirs = old.listed[key].cut
            stop = min(theirs.start + theirs.count, cut.start + cut.count)
            if theirs.start <= at < stop:
                self._read(old, held, at - theirs.start, row[at - cut.start : stop - cut.start])
                at = stop
        if at != cut.start + cut.count:
            self._refuse(f"the ranks' shards of {what} do not fill it")

    def _read(self, old: _Old, held: Held, skipped: int, into: Any) -> None:
        from raykeep.checkpoint.tensors import TensorTarget

        name, chunk = self._chunk(old, held)
        size = self._checkpoint.request(name, chunk, None).stop // dtypes.itemsize(held.dtype)
        target = TensorTarget(into, held.dtype, (size,), (held.offset + skipped,))
        self._requests.append(ReadRequest(name, chunk, *target.span(), target))

    def _chunk(self, old: _Old, held: Held) -> tuple[str, Chunk]:
        """Find an old rank's block. One that equalled rank 0's was written by that rank alone."""
        arrays = self._checkpoint.manifest.arrays
        names = [f"{held.block}@{old.rank}", f"{held.block}@0", str(held.block)]
        found = [(name, arrays[name].chunks[0]) for name in names if name in arrays]
        parts = part_name(old.rank), part_name(0), ""
        return next(each for part in parts for each in found if each[1].file.startswith(part))

    def _contents(self, old: _Old, held: Held | None) -> object:
        if held is None or held.block is None:
            return held
        return held.dtype, held.offset, self._chunk(old, held)[1].sums

    def _require_synchronised(self, key: str, runs: _Runs) -> None:
        """Under `no_sync` the replicas of a gradient differ, and each is only a part of it."""
        starts = [old.listed[key].cut.start for old, _ in runs]
        contents = [self._contents(*each) for each in runs]
        if len(set(zip(starts, contents, strict=True))) > len(set(starts)):
            self._refuse_a_gradient(key)

    def _refuse_a_gradient(self, key: str) -> NoReturn:
        raise held_gradients.of_another_size(key, self._size)


def _new_state(parameter: Parameter, kind: dict[str, Any]) -> Any:
    import torch

    return torch.zeros_like(parameter.tensor.detach(), **kind)
