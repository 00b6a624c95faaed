import pytest
import torch

from raykeep import checkpoint
from raykeep.checkpoint.commit import write_checkpoint
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.stored import StoredSource, StoredTensor
from tests.support.states import assert_same


@pytest.mark.parametrize(
    "view",
    [
        lambda flat: flat,
        lambda flat: flat[1001:][: 7 * 500 * 300].view(7, 500, 300).permute(2, 0, 1),
    ],
)
def test_a_stored_tensor_larger_than_the_budget_is_cast_in_pieces(tmp_path, view):
    flat = torch.randn(1_200_000)
    checkpoint.save({"flat": flat}, tmp_path / "from")
    wanted = view(flat)
    stored = StoredTensor(
        "flat", "float32", tuple(wanted.shape), wanted.storage_offset(), wanted.stride()
    )
    source = StoredSource(Checkpoint(tmp_path / "from"), stored, "bfloat16", 1 << 20)
    write_checkpoint(tmp_path / "to", {"x": source}, {"tree": {"tensor": "x"}}, 1 << 20)
    assert_same(checkpoint.load(None, tmp_path / "to"), wanted.bfloat16())
