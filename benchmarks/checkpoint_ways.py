"""The contenders of the checkpoint benchmark. Every save ends with its bytes durable."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from raykeep import checkpoint
from raykeep.checkpoint.exporting import export_stored
from raykeep.checkpoint.model_folder import Export
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import Buffer
from raykeep.checkpoint.stored_models import model_in

State = dict[str, torch.Tensor]
Way = Callable[[State, Path], object]
BUDGET = 64 << 20
PIECE = 4 << 20


def make_state(size: int, device: str) -> State:
    """float32 matrices in a transformer's proportions: one large embedding, many small layers."""
    rows = size // 4 // 1024
    embedding, layer = rows // 8, rows * 7 // 8 // 72
    shapes = {"embedding": embedding} | {f"layer{n}": layer for n in range(72)}
    noise = torch.rand(1024, device=device)
    return {name: torch.rand(count, 1, device=device) + noise for name, count in shapes.items()}


def synced(save: Way) -> Way:
    def save_and_sync(state: State, folder: Path) -> None:
        folder.mkdir()
        save(state, folder)
        for path in [*folder.iterdir(), folder]:
            fd = os.open(path, os.O_RDONLY)
            os.fsync(fd)
            os.close(fd)

    return save_and_sync


def raw_buffered(state: State, folder: Path) -> None:
    with (folder / "raw").open("wb", buffering=0) as file:
        for tensor in state.values():
            file.write(tensor.cpu().numpy().data)


def raw_direct(state: State, folder: Path) -> None:
    """The disk's own speed: as many bytes from one huge-page buffer, with no copy or checksum."""
    size = sum(tensor.nbytes for tensor in state.values())
    with closing(Buffer(PIECE)) as buffer:
        buffer.view[:] = os.urandom(1 << 20) * (PIECE >> 20)
        fd = os.open(folder / "raw", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(fd, 0, size)
        with ThreadPoolExecutor(3) as threads:
            list(
                threads.map(
                    lambda at: os.pwrite(fd, buffer.view[: size - at], at), range(0, size, PIECE)
                )
            )
        os.close(fd)


def export(folder: Path) -> None:
    """To bfloat16, beside the checkpoint."""

    def describe(out: Path) -> None:
        (out / "config.json").write_text("{}")

    target = Export(folder / "export", describe, "bfloat16", BUDGET, 10**9)
    export_stored(model_in(Checkpoint(folder), None), target)


def copy_into(state: State, loaded: State) -> None:
    for name, tensor in state.items():
        tensor.copy_(loaded[name])


SAVES: dict[str, Way] = {
    "raykeep": lambda state, to: checkpoint.save(state, to, BUDGET),
    "raykeep in dcp": lambda state, to: dcp.save(
        state, storage_writer=checkpoint.StagedWriter(to, BUDGET)
    ),
    "torch": synced(lambda state, to: torch.save(state, to / "state.pt")),
    "safetensors": synced(lambda state, to: safetensors.torch.save_file(state, to / "state.st")),
    "dcp": synced(lambda state, to: dcp.save(state, checkpoint_id=to)),
    "dcp async": synced(lambda state, to: dcp.async_save(state, checkpoint_id=to).result()),
    "raw buffered": synced(raw_buffered),
    "raw direct": synced(raw_direct),
}
LOADS: dict[str, Way] = {
    "raykeep": lambda state, at: checkpoint.load(state, at, BUDGET),
    "raykeep in dcp": lambda state, at: dcp.load(
        state, storage_reader=checkpoint.StagedReader(at, BUDGET)
    ),
    "torch": lambda state, at: copy_into(state, torch.load(at / "state.pt")),
    "safetensors": lambda state, at: copy_into(state, safetensors.torch.load_file(at / "state.st")),
    "dcp": lambda state, at: dcp.load(state, checkpoint_id=at),
}
