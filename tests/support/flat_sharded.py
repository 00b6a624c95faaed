"""Ranks that train several tiny models at once, each under DeepSpeed or FSDP1 in another way."""

import os

import ray
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

import raykeep
from tests.support.exports import command
from tests.support.runs import incidents, status
from tests.support.states import assert_same

ON_CPUS = {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}


def llama(width=24, layers=2):
    """Its sizes do not divide by the number of ranks."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=37,
        hidden_size=width,
        intermediate_size=4 * width + 1,
        num_hidden_layers=layers,
        num_attention_heads=2,
        attention_dropout=0.1,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


class Zero:
    """It holds all that `deepspeed.initialize` returns, and the model too, as trainers do."""

    def __init__(self, model, stage, *, to_host=False, between_calls=False, fp32_grads=False):
        os.environ.update(ON_CPUS)
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # `offload_states` insists on this class, which would have to be compiled.
        deepspeed.ops.adam.fused_adam.FusedAdam = torch.optim.AdamW
        zero = {"stage": stage, "stage3_param_persistence_threshold": 30}
        zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 4000)
        if to_host:
            zero |= {"offload_optimizer": {"device": "cpu"}}
            zero |= {"offload_param": {"device": "cpu"}} if stage == 3 else {}
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": 3,  # so that steps end with gradients pending
            "gradient_clipping": 1.0,
            "bf16": {"enabled": True},
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "data_types": {"grad_accum_dtype": "fp32" if fp32_grads else None},
        }
        by_rank = [
            [p for p in model.parameters() if p.dim() == n and p.requires_grad] for n in (1, 2)
        ]
        adam = torch.optim.AdamW([{"params": each} for each in by_rank], lr=1e-2)
        schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda n: 1 / (n + 1))
        self.engine, self.optimizer, _, self.schedule = deepspeed.initialize(
            model=model, optimizer=adam, lr_scheduler=schedule, config=config
        )
        self.model, self.between_calls = model, between_calls

    def train(self, batches):
        if self.between_calls:
            self.engine.reload_states()
        for batch in batches:
            self.engine.backward(loss := self.engine(batch, labels=batch).loss)
            self.engine.step()
        if self.between_calls:  # as CURE does
            moved = ["optim_states", "contiguous_grad_buffer", "hp_params"]
            self.optimizer.offload_states(include=moved, pin_memory=False)
        return loss.item(), self.engine.global_steps, self.schedule.get_last_lr()

    def gathered(self):
        import deepspeed

        # One by one: of several, DeepSpeed 0.16 waits only for the last, which races on gloo.
        whole = {}
        for name, each in self.model.named_parameters():
            with deepspeed.zero.GatheredParameters([each]):
                whole[name] = each.detach().clone()
        return whole


class Fsdp1:
    def __init__(self, model, **options):
        from torch.distributed import fsdp

        policy = fsdp.wrap.ModuleWrapPolicy({type(model.model.layers[0])})
        self.engine = fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
        )
        self.optimizer = torch.optim.AdamW(self.engine.parameters(), lr=1e-2)
        self.batches = 0

    def train(self, batches):
        for batch in batches:
            (loss := self.engine(batch, labels=batch).loss).backward()
            self.batches += 1
            if self.batches % 3 == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
        return loss.item()

    def gathered(self):
        with self.engine.summon_full_params(self.engine):
            return {name: each.detach().clone() for name, each in self.engine.named_parameters()}


class Trainers(raykeep.KeptActor):
    """`ways` has each trainer's class and options, by name."""

    transient = ("faults",)

    def __init__(self, ways, faults, **sizes):
        self.faults = faults.of(dist.get_rank())
        self.faults.hook()
        self.trainers = {name: cls(llama(**sizes), **more) for name, (cls, more) in ways.items()}

    def train(self, step):
        seeded = torch.Generator().manual_seed(2 * step + dist.get_rank())
        batches = torch.randint(37, (2, 2, 5), generator=seeded)
        results = {name: each.train(batches) for name, each in self.trainers.items()}
        if step == 2:
            self.faults.make_dear()
        self.faults.trip(f"trained-{step}")
        return results

    @raykeep.readonly
    def score(self):
        batch = torch.arange(10).view(2, 5)
        with torch.no_grad():  # which leaves some weights gathered
            return {n: t.engine(batch, labels=batch).loss.item() for n, t in self.trainers.items()}

    @raykeep.readonly
    def export(self, folder, **options):
        for name, each in self.trainers.items():
            raykeep.checkpoint.export(each.engine, folder / name, **options)

    @raykeep.readonly
    def gathered(self):
        return {name: each.gathered() for name, each in self.trainers.items()}


def assert_survives_kills(ways, folder, faults):
    """Kill a rank in a call and one in a save, resume the run, and compare with a calm one."""

    def play(name, steps):
        results = []
        with raykeep.start(folder / name) as run:
            group = Trainers.options(name="policy").group(2, ways, faults)
            for step in run.steps(steps, progress=False):
                results.append(ray.get(group.train.remote(step) + group.score.remote()))
                if name == "killed" and step == 3:
                    faults.of(0).arm("after-shard-write")
                if name == "killed" and step in (1, 3):
                    assert run.checkpoint()
            ray.get(group.export.remote(folder / f"{name}-models"))
            return results, ray.get(group.gathered.remote())[0]

    expected, weights = play("calm", 7)
    faults.of(1).arm("trained-3")
    first, _ = play("killed", 5)
    second, after_kills = play("killed", 7)
    assert first + second == expected
    assert_same(after_kills, weights)
    assert faults.armed() == []
    assert incidents(folder / "killed", "actor", "outcome", "check") == [
        ("policy/1", "recovered", "identical"),
        ("policy/0", "recovered", "identical"),
    ]
    first, second = incidents(folder / "killed", "done")
    assert "from the fast tier and replayed 0 calls" in first
    assert "from the fast tier and replayed 2 calls" in second
    assert "while saving" in incidents(folder / "killed", "doing")[1]
    assert status(folder / "killed")["check"] == "identical"
    for name, whole in weights.items():
        stored = safetensors.torch.load_file(folder / "killed-models" / name / "model.safetensors")
        assert_same(dict(sorted(stored.items())), dict(sorted(whole.items())), name)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "killed-models" / name)
        assert model.config.architectures == ["LlamaForCausalLM"]
        words = folder / "killed", folder / "out", "--step", 7, "--key", f"trainers.{name}.engine"
        command("export", *words, "--base", folder / "killed-models" / name)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "out", torch_dtype="auto"
        )
        assert_same({key: model.state_dict()[key] for key in whole}, whole, name)
