"""Calls each role from the driver, whether it is one actor, a group or several replicas."""

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from torch import Tensor

import raykeep
from raykeep.recipes.config import RecipeConfig, Role
from raykeep.recipes.engines.samples import Samples
from raykeep.recipes.gpu_shares import gpu_share
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.policy import AdapterPolicy, Policy
from raykeep.recipes.roles.reference import Reference
from raykeep.recipes.roles.rollout import Rollout
from raykeep.recipes.tasks.problems import Problem, Prompt

_MEASURED_AT_ONCE = 4096


class Learner:
    """The policy, with the reference if there is a KL term."""

    def __init__(self, config: RecipeConfig, pretrained: Pretrained) -> None:
        cls, config = AdapterPolicy if config.lora.rank else Policy, config.for_actors()
        self._policy, self._reference = _ranks_of(cls, "policy", config, pretrained), None
        self._version: raykeep.Version | None = None  # that the last update has published
        if config.training.kl_weight:
            self._reference = _ranks_of(Reference, "reference", config, pretrained)
        if config.rollout.colocate:  # an engine sizes itself by the memory that it finds
            for role in filter(None, (self._policy, self._reference)):
                ray.get(role.ready.remote())

    def train(
        self,
        samples: Samples,
        advantages: Tensor,
        learning_rate: float,
        *,
        then_publish: bool = False,
    ) -> dict[str, float]:
        """Update the policy, with one advantage for each sample, and return the statistics.

        With `then_publish` the same call makes the version that `publish` returns, which is faster.
        """
        if getattr(advantages, "shape", None) != (len(samples),):
            raise raykeep.RaykeepError(
                f"{len(samples)} samples need a tensor of as many advantages: {advantages!r:.80}"
            )
        logprobs = self._reference.logprobs.remote(samples) if self._reference else []
        reference = logprobs[0] if logprobs else None
        trained = self._policy.train.remote(
            samples, advantages, reference, learning_rate, then_publish
        )
        stats, *_ = ray.get([*trained, *logprobs])
        self._version = stats.pop("version", None)
        return {**stats, "learning_rate": learning_rate}

    def publish(self) -> raykeep.Version:
        version, self._version = self._version, None
        return version or ray.get(self._policy.publish.remote())[0]

    def save_model(self, run_folder: Path) -> None:
        ray.get(self._policy.save_model.remote(run_folder))


def _ranks_of(
    cls: type[raykeep.KeptActor], name: str, config: RecipeConfig, pretrained: Pretrained
) -> Any:
    """Start a group, or for one rank a lone actor that is called in the same way."""
    configured, size = (
        cls.options(name=name, **_options(config, name)),
        getattr(config, name).ranks,
    )
    if size > 1:
        seconds = getattr(config, name).collective_timeout
        return configured.options(collective_timeout=seconds).group(size, config, pretrained)
    return _AsGroup(configured.remote(config, pretrained))


class _AsGroup:
    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, method: str) -> "_AsGroup":
        return _AsGroup(getattr(self._wrapped, method))

    def remote(self, *args: Any) -> list[Any]:
        return [self._wrapped.remote(*args)]


class Rollouts:
    """The rollout replicas, which are lone actors and restart apart."""

    def __init__(self, config: RecipeConfig, pretrained: Pretrained) -> None:
        self._shares_gpus = config.rollout.colocate
        count, configured = (
            config.rollout.replicas,
            Rollout.options(**_options(config, "rollout")),
        )
        names = [f"rollout/{n}" for n in range(count)] if count > 1 else ["rollout"]
        self._replicas = [
            configured.options(name=name).remote(config.for_actors(), pretrained, n)
            for n, name in enumerate(names)
        ]

    def generate(self, problems: Sequence[Problem | Prompt], *, greedy: bool = False) -> Samples:
        """Sample one completion for each problem, text or list of messages."""
        return self.collect(self.begin(problems, greedy=greedy))

    def begin(self, problems: Sequence[Problem | Prompt], *, greedy: bool = False) -> list[Any]:
        """Have a completion sampled for each problem, and return the refs for `collect`.

        Each replica has a fixed share. Giving work to whichever is free would let a restart change
        who samples what.
        """
        count = len(self._replicas)
        prompts = [each.prompt if isinstance(each, Problem) else each for each in problems]
        if not prompts:
            raise raykeep.RaykeepError("there is no prompt to generate from")
        shares = (
            prompts[len(prompts) * n // count : len(prompts) * (n + 1) // count]
            for n in range(count)
        )
        pairs = zip(self._replicas, shares, strict=True)
        return [each.generate.remote(share, greedy=greedy) for each, share in pairs if share]

    def collect(self, refs: list[Any]) -> Samples:
        return Samples.joined(ray.get(refs))

    def measure(self, problems: Sequence[Problem]) -> tuple[Sequence[int], int]:
        """Return each prompt's count of tokens, and the limit. Refuse one that has none."""
        found, limit = array("Q"), 0
        for start in range(0, len(problems), _MEASURED_AT_ONCE):
            some = list(problems[start : start + _MEASURED_AT_ONCE])
            measuring = self._replicas[0].measure.remote([each.prompt for each in some])
            lengths, limit = ray.get(measuring)
            for problem, length in zip(some, lengths, strict=True):
                if isinstance(length, str):
                    raise problem.row.error(f"the prompt cannot be used: {length}")
            found.extend(lengths)
        return found, limit

    def release_gpus(self) -> None:
        """Free the engines' GPU memory for the policy, if they share GPUs."""
        if self._shares_gpus:
            ray.get([replica.sleep.remote() for replica in self._replicas])

    def load_weights(self, version: raykeep.Version) -> None:
        ray.get([replica.load_weights.remote(version) for replica in self._replicas])


def _options(config: RecipeConfig, name: str) -> dict[str, Any]:
    role: Role = getattr(config, name)
    gpus = role.num_gpus
    if gpus is None:
        gpus = gpu_share(config, name, int(min(raykeep.cluster_resources().get("GPU", 0), 1 << 30)))
    return {
        "num_cpus": role.num_cpus,
        "num_gpus": gpus,
        "resources": dict(role.resources),
        "call_timeout": role.call_timeout,
        "retry_errors": True,
    }
