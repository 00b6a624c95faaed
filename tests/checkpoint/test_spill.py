"""Inside `spilling`, other code's save writes the same files, and holds little in memory."""

import errno
import os
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors.torch import save_file

from raykeep import checkpoint
from raykeep.checkpoint.file_backed import FileBacked
from raykeep.checkpoint.staging import MIB
from raykeep.util import disk, mounts
from tests.support import own_saves, pretend_cuda
from tests.support.states import assert_same


def mapped_from(folder):
    """Count the mappings of files below the folder."""
    return Path("/proc/self/maps").read_text().count(str(folder))


def gathered(count=8):
    """Yield weights of 1 MiB, one at a time, as a gather does."""
    for number in range(count):
        yield f"w{number}", torch.arange(MIB // 4, dtype=torch.float32).view(512, -1) + number


def save(folder):
    folder.mkdir()
    ways = (
        torch.Tensor.cpu,
        torch.Tensor.clone,
        lambda each: each.to("cpu", torch.bfloat16),
        lambda each: each.to(device=torch.device("cpu")),
        lambda each: each.cpu().t().contiguous(),
        lambda each: torch.stack(each.cpu().chunk(2, 1)),
        lambda each: each.cpu().mul_(2),
        lambda each: each[3].cpu(),
    )
    state = {name: way(each) for way, (name, each) in zip(ways, gathered(), strict=True)}
    state |= {"scalar": torch.tensor(3), "empty": torch.empty(0, 2), "flag": torch.ones(3) > 0}
    save_file(state, folder / "a.safetensors", metadata={"format": "pt", "more": "yes"})
    safetensors.torch.save_file(state, str(folder / "b.safetensors"))
    save_file({}, folder / "c.safetensors")
    torch.save({"state": state, "tied": state["w1"], "step": 4}, folder / "d.bin")
    return state


def test_the_files_are_the_same(tmp_path):
    expected = save(tmp_path / "own")
    with checkpoint.spilling(tmp_path / "staged", "1MiB"):
        state = save(tmp_path / "staged")
    own_saves.assert_same_files(tmp_path / "staged", tmp_path / "own")
    assert_same(state, expected)
    loaded = torch.load(tmp_path / "staged" / "d.bin", mmap=True)
    assert loaded["tied"].data_ptr() == loaded["state"]["w1"].data_ptr()


def test_the_copies_have_no_name_and_go_with_their_tensors(tmp_path):
    with checkpoint.spilling(tmp_path / "new" / "folder", "1MiB"):
        state = {name: each.cpu() for name, each in gathered()}
    assert mapped_from(tmp_path) == 8
    assert os.listdir(tmp_path) == []
    state.clear()
    assert mapped_from(tmp_path) == 0


@pytest.mark.parametrize("is_torchs", [True, False], ids=["torch", "safetensors"])
@pytest.mark.parametrize("kind", ["ext4", "fuse"])
def test_a_save_holds_little_of_the_model(tmp_path, monkeypatch, is_torchs, kind):
    mount(monkeypatch, output := tmp_path / "output", kind)
    spilling = checkpoint.spilling(output, "4MiB", local_dir=tmp_path)
    with own_saves.memory_growth() as growth, spilling:
        state = {name: each.cpu() for name, each in gathered(96)}
        (torch.save if is_torchs else save_file)(state, output / "model")
    assert growth[0] < 32 * MIB


def mount(monkeypatch, folder, kind):
    def file_system(path, *_):
        return kind if path.is_relative_to(folder) else "ext4"

    folder.mkdir()
    monkeypatch.setattr(mounts, "file_system", file_system)


@pytest.mark.parametrize(
    ("kind", "has_a_local_disk", "expected"),
    [
        ("xfs", True, (8, 0, 0)),
        ("nfs4", True, (0, 8, 0)),
        ("fuse.gcsfuse", True, (0, 8, 0)),
        ("nfs4", False, (8, 0, 0)),
        ("fuse.gcsfuse", False, (0, 0, 1)),
    ],
)
def test_the_copies_go_to_a_local_disk(tmp_path, monkeypatch, kind, has_a_local_disk, expected):
    mount(monkeypatch, output := tmp_path / "output", kind)
    local, warnings = tmp_path / "local", []
    if has_a_local_disk:
        local.mkdir()
    with checkpoint.spilling(output, "1MiB", local_dir=local, warn=warnings.append):
        state = {name: each.cpu() for name, each in gathered()}
    assert (mapped_from(output), mapped_from(local), len(warnings)) == expected
    assert_same(state, dict(gathered()))


def test_a_bucket_gets_the_same_files_with_no_sync(tmp_path, monkeypatch):
    mount(monkeypatch, bucket := tmp_path / "bucket", "fuse.s3fs")
    save(tmp_path / "own")
    synced = []
    monkeypatch.setattr(os, "fdatasync", lambda fd: synced.append(Path(f"/dev/fd/{fd}").readlink()))
    with checkpoint.spilling(bucket, "1MiB", local_dir=tmp_path):
        save(bucket / "staged")
    own_saves.assert_same_files(bucket / "staged", tmp_path / "own")
    assert {each.parent for each in synced} == {tmp_path}


def test_what_fits_in_the_budget_takes_no_disk(tmp_path):
    with checkpoint.spilling(tmp_path, "16MiB"):
        state = {name: each.clone() for name, each in gathered()}
    assert len(state) == 8
    assert mapped_from(tmp_path) == 0


@pytest.mark.parametrize("writes", [10, 42, 100], ids=["in a copy", "in a file", "in the last"])
def test_a_disk_without_room_for_the_copies_does_not_fail_the_save(tmp_path, monkeypatch, writes):
    save(tmp_path / "own")
    write_all, made, warnings = disk.write_all, [], []

    def full_while_there_are_copies(*args):
        made.append(None)
        if len(made) > writes and mapped_from(tmp_path):
            raise OSError(errno.ENOSPC, "No space left on device")
        write_all(*args)

    monkeypatch.setattr(disk, "write_all", full_while_there_are_copies)
    with checkpoint.spilling(tmp_path, "1MiB", warn=warnings.append):
        save(tmp_path / "staged")
    own_saves.assert_same_files(tmp_path / "staged", tmp_path / "own")
    assert len(warnings) == 1
    assert "gathers its tensors in memory" in warnings[0]
    assert "No space left" in warnings[0]


def test_a_disk_without_room_for_the_file_fails_the_save(tmp_path):
    with checkpoint.spilling(tmp_path), pytest.raises(OSError, match="No space left"):
        torch.save(dict(gathered()), "/dev/full")


def test_other_threads_and_later_code_are_left_alone(tmp_path):
    originals, found = (torch.save, save_file), []
    weight = torch.ones(MIB)
    with checkpoint.spilling(tmp_path, "1MiB"):
        (thread := threading.Thread(target=lambda: found.append(weight.cpu()))).start()
        thread.join()
    assert found[0] is weight is weight.cpu()
    assert (torch.save, save_file) == originals


def test_a_copy_from_a_gpu_waits_for_the_work_on_it(tmp_path):
    with pretend_cuda.Cuda():
        weight = pretend_cuda.on_device(torch.ones(MIB)).add_(1)
        copy = FileBacked(MIB).copy_of(weight, torch.float32, tmp_path)
    assert_same(copy, torch.full((MIB,), 2.0))


@pytest.mark.slow
def test_experts_are_split_as_save_pretrained_splits_them(tmp_path):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 10}
    config = transformers.MixtralConfig(vocab_size=64, **sizes)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained(tmp_path / "own", max_shard_size="20MB")
    with own_saves.memory_growth() as growth, checkpoint.spilling(tmp_path, "4MiB"):
        state = {name: each.cpu() for name, each in model.state_dict().items()}
        model.save_pretrained(tmp_path / "staged", state_dict=state, max_shard_size="20MB")
    own_saves.assert_same_files(tmp_path / "staged", tmp_path / "own")
    assert growth[0] < 0.4 * 4 * model.num_parameters()
