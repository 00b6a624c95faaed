"""Generates with vLLM, whose engine lives in child processes of the actor."""

import os
import pickle
import random
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import psutil

import raykeep
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.engines.deaths import first_dead, on_death
from raykeep.recipes.engines.protocol import Completion
from raykeep.recipes.engines.updates import Update
from raykeep.recipes.models.pretrained import Pretrained

_TESTED = "0.32"
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # an engine keeps to one node
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # where the cause of a death is looked for
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


class EngineDeadError(RuntimeError):
    """raykeep knows this class by its name, and restarts the actor in place of raising it."""


class VllmEngine:
    def __init__(
        self, config: RecipeConfig, pretrained: Pretrained, stops: list[int], context: int
    ) -> None:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        from vllm import LLM, __version__
        from vllm.platforms import current_platform

        rollout = config.rollout
        self._config = config
        self._stops = stops
        self._update = Update.for_model(config, pretrained)
        self._held: str | None = None  # the checksum of the version that is in the workers
        self.patches = 0  # updates for which only the changes were read
        self._asleep = False
        self._thread = ThreadPoolExecutor(1, "vllm")
        settings = {
            "model": self._update.base,
            "dtype": "bfloat16" if config.training.bf16 else "float32",
            "max_model_len": context,
            "tensor_parallel_size": rollout.tensor_parallel,
            "enable_sleep_mode": rollout.colocate and current_platform.is_cuda_alike(),
            "gpu_memory_utilization": 0.4 if rollout.colocate else 0.85,
            "generation_config": "vllm",  # and not the model's own top-k or penalties
            "logprobs_mode": "processed_logprobs",  # after the temperature
            "worker_extension_cls": "raykeep.recipes.engines.vllm_worker.Extension",
            "use_tqdm_on_load": False,
        }
        if rollout.tensor_parallel > 1:
            settings["distributed_executor_backend"] = "mp"
        try:
            self._llm = LLM(**settings | rollout.vllm)
        except (TypeError, ValueError) as error:
            message = f"vLLM refuses its settings: {str(error)[:600]}"
            if not __version__.startswith(f"{_TESTED}."):
                message += f". This is vLLM {__version__}, and the engine is tested with {_TESTED}"
            raise raykeep.RaykeepError(message) from error
        workers = self._llm.collective_rpc("raykeep_follow", args=(os.getpid(),))
        self._processes = [psutil.Process(pid) for pids in workers for pid in pids]
        self._death = on_death(self._processes)
        self._watched(lambda: self._on_each_worker("raykeep_check", self._update))

    def _on_each_worker(self, method: str, update: Update) -> Any:
        return self._llm.collective_rpc(method, args=(pickle.dumps(update).hex(),))

    def load(self, version: raykeep.Version) -> None:
        self._update = replace(self._update, version=version)
        if self._asleep:
            version.checksum()  # so that it is this call which fails if the version is gone
        else:
            self._watched(self._reload)

    def sleep(self) -> None:
        if not self._asleep:
            self._watched(lambda: self._llm.sleep(level=2))  # its weights are on disk
            self._asleep, self._held = True, None

    def _reload(self) -> None:
        if self._asleep:
            self._llm.wake_up(tags=["weights"])
        update, self._held = replace(self._update, since=self._held), None
        patched = self._on_each_worker("raykeep_load", update)
        self._held = update.version.checksum() if update.version else None
        self.patches += all(patched)
        if self._asleep:
            self._llm.wake_up()
        self._asleep = False

    def _sample(self, inputs: list[Any], settings: list[Any]) -> Any:
        """Sample so that a repeat gives the same bits, which depend on how vLLM batches requests.

        Its engine would begin with those that happen to have arrived, and skip what it has cached.
        """
        if not self._llm.reset_prefix_cache():
            raise EngineDeadError("vLLM would not clear its prefix cache")
        self._llm.sleep(level=0)  # which only pauses its scheduler
        try:
            self._llm.enqueue(inputs, settings, use_tqdm=False)
        finally:
            self._llm.wake_up(tags=["scheduling"])
        return self._llm.wait_for_completion(use_tqdm=False)

    def generate(self, prompts: Sequence[list[int]], seed: int | None) -> list[Completion]:
        from vllm import SamplingParams

        sampling, seeds = self._config.sampling, random.Random(seed)
        settings = [
            SamplingParams(
                temperature=0.0 if seed is None else sampling.temperature,
                seed=None if seed is None else seeds.getrandbits(62),
                max_tokens=sampling.max_new_tokens,
                stop_token_ids=self._stops,
                logprobs=0,
                detokenize=False,
            )
            for _ in prompts
        ]
        if self._asleep:
            self._watched(self._reload)
        inputs = [{"prompt_token_ids": each} for each in prompts]
        replies = self._watched(lambda: self._sample(inputs, settings))
        outputs = [each.outputs[0] for each in replies]
        return [
            Completion(
                list(each.token_ids),
                [
                    at[token].logprob
                    for token, at in zip(each.token_ids, each.logprobs, strict=True)
                ],
            )
            for each in outputs
        ]

    def _watched(self, call: Callable[[], Any]) -> Any:
        """Make a call on another thread, since vLLM may wait for ever for a dead engine."""
        future = self._thread.submit(call)
        wait([future, self._death], return_when=FIRST_COMPLETED)
        error = future.exception() if future.done() else None
        if (error is not None or not future.done()) and (dead := first_dead(self._processes)):
            raise EngineDeadError(f"vLLM's process {dead.pid} has died") from error
        return future.result()
