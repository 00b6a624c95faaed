import pytest
import torch
import torch.distributed.checkpoint as dcp

from raykeep import checkpoint
from raykeep.checkpoint import StagedReader, StagedWriter
from tests.support.runs import run_python
from tests.support.states import assert_same, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SAVERS = {
    "plug-in": lambda state, path: dcp.save(state, storage_writer=StagedWriter(path, "1MiB")),
    "save": checkpoint.save,
    "async": lambda state, path: dcp.async_save(state, storage_writer=StagedWriter(path)).result(),
}
LOADERS = {
    "plug-in": lambda state, path: dcp.load(state, storage_reader=StagedReader(path, "1MiB")),
    "load": checkpoint.load,
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("loader", LOADERS)
def test_either_way_of_saving_is_read_by_either_way_of_loading(tmp_path, saver, loader):
    def state(seed):
        model, optimizer, _ = trained(seed, steps=seed + 1)
        extras = {"big": [torch.randn(700, 1000)], "step": seed, "sizes": [seed, 2], "none": {}}
        return {"model": model, "optimizer": optimizer, **extras}

    def plain(state):
        return {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}

    saved, loaded = state(0), state(1)
    SAVERS[saver](saved, tmp_path / "c")
    LOADERS[loader](loaded, tmp_path / "c")
    assert_same(plain(loaded), plain(saved))


RANKS = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from raykeep.checkpoint import StagedReader, StagedWriter, commit

folder, whole = sys.argv[1], torch.arange(1001 * 700.0).view(1001, 700)

staged, write_shards = [], commit.write_shards
def spy(folder, shards, budget, **options):
    staged.append(budget)
    return write_shards(folder, shards, budget, **options)
commit.write_shards = spy

caching = {"enable_plan_caching": True} if torch.__version__ >= "2.7" else {}

def work(rank, ranks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meet{ranks}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    if ranks == 2:
        state = {"w": distribute_tensor(whole, mesh, [Shard(0)]), "everywhere": torch.ones(3)}
        planner = dcp.DefaultSavePlanner(**caching)
        for budget in ("8MiB", "1MiB"):  # to share, and to take turns with
            dcp.save(state, storage_writer=StagedWriter(f"{folder}/c", budget), planner=planner)
        assert staged == [4 << 20, 1 << 20], staged
    else:
        state = {"w": distribute_tensor(whole * 0, mesh, [Shard(1)])}
        dcp.load(state, storage_reader=StagedReader(f"{folder}/c", "1MiB"))
        assert torch.equal(state["w"].full_tensor(), whole)
    # No destroy_process_group: in torch 2.6 it holds the GIL and joins a thread that may need it.

for ranks in (2, 3):
    torch.multiprocessing.start_processes(work, (ranks,), ranks, start_method="fork")
"""


@pytest.mark.slow
def test_two_ranks_save_what_three_or_one_load(tmp_path):
    run_python(tmp_path, "-c", RANKS, tmp_path, env={"OMP_NUM_THREADS": "1"})
    state = checkpoint.load({}, tmp_path / "c")
    assert_same(state["w"], torch.arange(1001 * 700.0).view(1001, 700))
    assert_same(state["everywhere"], torch.ones(3))
