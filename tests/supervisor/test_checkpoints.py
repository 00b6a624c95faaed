import json
import os

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from raykeep.supervisor.checkpoints import newest_finished


def like_a_trainer(folder):
    folder.mkdir()
    safetensors.torch.save_file({"w": torch.ones(500)}, folder / "model-1.safetensors")
    index = {"weight_map": {"w": "model-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    torch.save({"lr": 1}, folder / "training_args.bin")
    torch.save(torch.ones(500), folder / "optimizer.pt")
    (folder / "trainer_state.json").write_text('{"global_step": 1}')


def in_its_own_format(folder):
    folder.mkdir()
    for name in ("rank0", "rank1"):
        (folder / name).write_bytes(b"\1" * 1000)


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("write", "name", "spoil"),
    [
        (like_a_trainer, "trainer_state.json", os.unlink),
        (like_a_trainer, "trainer_state.json", halve),
        (like_a_trainer, "optimizer.pt", halve),
        (like_a_trainer, "optimizer.pt", lambda path: os.truncate(path, 0)),
        (like_a_trainer, "model-1.safetensors", halve),
        (like_a_trainer, "model-1.safetensors", os.unlink),
        (lambda path: dcp.save({"w": torch.ones(9)}, checkpoint_id=path), ".metadata", os.unlink),
        (in_its_own_format, "rank1", os.unlink),
        (in_its_own_format, "rank1", halve),
        (in_its_own_format, "rank1", lambda path: path.rename(f"{path}.tmp")),
        (lambda path: torch.save(torch.ones(500), path), "", halve),
    ],
)
def test_an_unfinished_one_is_passed_over(tmp_path, write, name, spoil):
    pattern = f"{tmp_path}/step-*"
    assert newest_finished(pattern) == (None, [])
    for step in (8, 9, 10):
        write(tmp_path / f"step-{step}")
    (tmp_path / "step-last").symlink_to("step-10")
    assert newest_finished(pattern)[0].path.name == "step-10"
    spoil(tmp_path / "step-10" / name)
    newest, (passed_over,) = newest_finished(pattern)
    assert (newest.path.name, "step-10 (" in passed_over) == ("step-9", True)
