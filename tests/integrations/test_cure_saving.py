"""Under one limit on memory, CURE's way of saving is killed, and the launched job finishes.

Without a GPU, training takes host memory too, and Adam's state would dwarf any save. So nearly all
of this model is frozen, which leaves the save as the job's peak, as it is on the host of a GPU.
"""

import json
import shutil
import time

import psutil
import pytest
import safetensors.torch
import torch
import transformers

from raykeep.util import memory
from tests.support.cure_job import Checkout
from tests.support.node_memory import limit_rays_memory
from tests.support.runs import incidents, status
from tests.support.tiny_model import write_tiny_model

GIB = 1 << 30
# The model has 1.25 GiB. With it the job takes under 3 GiB, and CURE's save two more copies of it.
ROOM = 4.1 * GIB
TRAINED = "model.norm.weight"
AS_ON_A_GPU = f"""

@after_import("train_utils.openrlhf_deepspeed")
def _little_memory_for_training(module):
    from cpu_hooks import before

    def freeze(model, **_):
        for name, each in model.named_parameters():
            each.requires_grad = name == "{TRAINED}"

    before(module.deepspeed, "initialize", freeze)
    kept_whole = "max_live_parameters", "max_reuse_distance", "prefetch_bucket_size"
    module.ZERO["zero_optimization"] |= {{f"stage3_{{each}}": 0 for each in kept_whole}}
"""


def write_large_model(folder, layers=40):
    """Write it a layer to a file, so that neither this process nor a loading rank holds it all."""
    config = transformers.AutoConfig.from_pretrained(write_tiny_model(folder))
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 512}
    config.update(sizes | {"num_hidden_layers": layers})
    config.save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.tie_weights()
    weights, files = list(model.named_parameters()), {}
    values = (torch.randn(5 << 20) / 50).bfloat16()
    for start in range(0, len(weights), 9):
        shard = {
            name: values[start : start + each.numel()].view(each.shape).clone()
            for name, each in weights[start : start + 9]
        }
        file = f"part-{start}.safetensors"
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return files


def checkout_with_data(path, model):
    checkout = Checkout(path, model, separate_training=False)
    with (checkout.optimization / "cpu_cure.py").open("a") as file:
        file.write(AS_ON_A_GPU)
    rows = [{"prompt": "What is", "response": f"{n} + {n}", "reward": n} for n in (1, 2)]
    (checkout.optimization / "temp_data").mkdir(exist_ok=True)
    (checkout.optimization / "temp_data/rl_data.json").write_text(json.dumps(rows))
    return checkout


def peak_of(job):
    """Wait for its end, and return the most GiB that it added to the node's memory in use."""
    start = most = memory.of_node(None).used
    while job.process.poll() is None:
        most = max(most, memory.of_node(None).used)
        time.sleep(0.05)
    return round((most - start) / GIB, 2)


@pytest.mark.cure
@pytest.mark.alone
@pytest.mark.timeout(600)
def test_the_save_that_ray_kills_finishes_under_launch(tmp_path, monkeypatch):
    if psutil.virtual_memory().available < 2 * ROOM:
        pytest.skip("needs more free memory")
    files = write_large_model(model := tmp_path / "model")
    plain, launched = (checkout_with_data(tmp_path / n, model) for n in ("plain", "launched"))
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # a layer that is freed leaves the rank
    monkeypatch.setenv("RAY_memory_usage_threshold", "")  # to have it put back
    limit_rays_memory(ROOM)

    with launched.launch("python", "-m", "train", folder="optimization") as job:
        print("launched, GiB:", peak_of(job))
        job.finish()
    assert status(launched.run_dir)["state"] == "finished"
    assert incidents(launched.run_dir, "cause") == []
    with safetensors.safe_open(launched.ckpt / "optimized/model.safetensors", "pt") as saved:
        assert set(saved.keys()) == set(files)
        for name, file in files.items():
            with safetensors.safe_open(model / file, "pt") as base:
                assert saved.get_tensor(name).equal(base.get_tensor(name)) == (name != TRAINED)
    shutil.rmtree(launched.path)

    with plain.python("-m", "train", folder="optimization") as job:
        print("plain, GiB:", peak_of(job))
        assert "OutOfMemoryError" in job.finish(1).stderr
    assert "async_save_model" in job.stderr
    assert plain.passes("saved") == 0
    shutil.rmtree(tmp_path)  # pytest would keep these gigabytes
