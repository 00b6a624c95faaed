"""Runs a verl job's task runner in the command's own process, and takes over at its trainer.

Every main module, verl's or a project's, calls `ray.init`, makes a runner, and has that build a
trainer. Only the trainer's class shows what the job is, and only `raykeep.start` can start a Ray
that raykeep looks after. So while verl's config is at hand, the connection to Ray is put off until
the trainer is built or something else needs Ray. A program that builds no trainer runs as before.
"""

import asyncio
import copy
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import Any

import ray
import ray.util.client
from omegaconf import DictConfig, OmegaConf
from ray.actor import ActorClass
from ray.remote_function import RemoteFunction

from raykeep.integrations.patching import wrap
from raykeep.integrations.verl.patches import LEGACY_TRAINER, V1_TRAINER
from raykeep.launch.hook import when_imported
from raykeep.util.log import ignoring

# Ray's other functions connect by themselves, after asking `ray.is_initialized`.
_NEEDING_RAY = "nodes", "cluster_resources", "available_resources"


@cache
def attach() -> None:
    driver = _Driver()
    wrap(ray, "init", driver.init)
    wrap(ray, "is_initialized", driver.is_initialized)
    wrap(ray, "shutdown", driver.shutdown)
    wrap(ray, "timeline", driver.timeline)
    wrap(ray, "get", _get)
    for name in _NEEDING_RAY:
        wrap(ray, name, driver.connected)
    wrap(ActorClass, "_remote", driver.create_actor)
    wrap(RemoteFunction, "_remote", driver.call_task)
    for name in (V1_TRAINER, LEGACY_TRAINER):
        when_imported(name.partition(":")[0], partial(driver.watch, name))
    when_imported("transfer_queue", driver.put_off_the_queue)


def _config_among(values: Iterable[Any]) -> Any:
    configs = (each for each in values if type(each) is DictConfig)
    return next((c for c in configs if {"actor_rollout_ref", "trainer"} <= set(c.keys())), None)


def _config_at_hand() -> Any:
    """Return verl's config, if a caller has it in a variable. A Ray Client is no driver."""
    frame = None if ray.util.client.ray.is_connected() else inspect.currentframe()
    while frame is not None and (config := _config_among([*frame.f_locals.values()])) is None:
        frame = frame.f_back
    return config if frame is not None else None


def _is_called_by_ray() -> bool:
    return str(sys._getframe(3).f_globals.get("__name__")).startswith("ray.")


@dataclass(frozen=True)
class _Result:
    """Stands in for the ref of a runner's call, which has already ended."""

    value: Any


def _get(get: Callable[..., Any], object_refs: Any, **options: Any) -> Any:
    if isinstance(object_refs, _Result):
        return object_refs.value
    if isinstance(object_refs, list) and any(isinstance(each, _Result) for each in object_refs):
        return [_get(get, each, **options) for each in object_refs]
    return get(object_refs, **options)


class _Later:
    """Stands in for what a call that was put off would have returned, and makes it when used."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    @cached_property
    def _real(self) -> Any:
        return self._make()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __getitem__(self, key: str) -> Any:
        return self._real[key]

    def __reduce__(self) -> Any:
        return copy.copy, (self._real,)

    def __enter__(self) -> "_Later":
        return self

    def __exit__(self, *_: object) -> None:
        ray.shutdown()


class _Driver:
    def __init__(self) -> None:
        self._ray_init: dict[str, Any] | None = None  # of the call that has been put off
        self._put_off: list[Callable[[], object]] = []  # until Ray is connected
        self._connect: Callable[..., Any] = ray.init
        self._runner: ExitStack | None = None  # while one runs here
        self._as_given: Any = None  # its config, before it has changed that
        self._bases: dict[str, type] = {}
        self._job: Any = None
        self._timeline: str | None = None  # that a job has written before it left Ray

    def init(self, init: Callable[..., Any], address: str | None = None, **given: Any) -> Any:
        given |= {"address": address} if address else {}
        is_plain = self._job or self._ray_init is not None or _is_called_by_ray()
        is_plain = is_plain or (address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://")
        if is_plain or ray.is_initialized() or _config_at_hand() is None:
            return self.connected(init, **given)
        self._ray_init = given
        return _Later(partial(self.connected, self._connect, ignore_reinit_error=True))

    def is_initialized(self, is_initialized: Callable[[], bool]) -> bool:
        if self._ray_init is not None and not _is_called_by_ray():
            return True
        return bool(self.connected(is_initialized))

    def connected(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make the calls that have been put off, as the program gave them, and then this one."""
        given, self._ray_init = self._ray_init, None
        if given is not None:
            self._connect(**given)
            self._catch_up()
        return function(*args, **kwargs)

    def _catch_up(self) -> None:
        while self._put_off:
            self._put_off.pop(0)()

    def shutdown(self, shutdown: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._ray_init, self._put_off = None, []
        shutdown(*args, **kwargs)

    def timeline(self, timeline: Callable[..., Any], filename: str | None = None) -> Any:
        is_written = filename is not None and filename == self._timeline
        return None if is_written else self.connected(timeline, filename)

    def put_off_the_queue(self) -> None:
        """verl's V1 runner starts its queue before it builds the trainer."""
        import transfer_queue

        def init(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._ray_init is None:
                return init(*args, **kwargs)
            return self._put_off.append(lambda: transfer_queue.init(*args, **kwargs))

        wrap(transfer_queue, "init", init)

    def create_actor(
        self, create: Any, actor_class: Any, args: Any = None, kwargs: Any = None, **options: Any
    ) -> Any:
        cls, args, kwargs = actor_class.__ray_actor_class__, args or (), kwargs or {}
        make = partial(create, actor_class, args, kwargs, **options)
        if self._job is not None:
            return make()
        config = _config_among([*args, *kwargs.values()])
        if config is not None and self._runner and issubclass(cls, (*self._bases.values(),)):
            self._take_over(cls, config, is_here=False)
            return make()
        if self._runner or not inspect.isfunction(getattr(cls, "run", None)):
            return make()
        if _config_at_hand() is None:
            return make()
        handle: Any = _Later(make)
        self._put_off.append(need := lambda: handle._real)

        def run(*more: Any, **named: Any) -> Any:
            given = config if config is not None else _config_among([*more, *named.values()])
            if given is None or "_real" in vars(handle):
                return handle._real.run.remote(*more, **named)
            self._put_off = [each for each in self._put_off if each is not need]
            return self._run_here(lambda: cls(*args, **kwargs).run(*more, **named), given, options)

        handle.run = SimpleNamespace(remote=run, options=lambda **_: handle.run)
        return handle

    def call_task(
        self, call: Any, function: Any, args: Any = None, kwargs: Any = None, **options: Any
    ) -> Any:
        """An older project's runner is a function, whose only argument is the config."""
        given = [*(args or ()), *(kwargs or {}).values()]
        if self._job or self._runner or len(given) != 1 or _config_among(given) is None:
            return call(function, args, kwargs, **options)
        run = partial(function._function, *(args or ()), **(kwargs or {}))
        return self._run_here(run, given[0], options)

    def _run_here(self, run: Callable[[], Any], config: Any, options: dict[str, Any]) -> _Result:
        from raykeep.launch.training import ending_plainly

        if variables := (options.get("runtime_env") or {}).get("env_vars"):
            self._add_variables(dict(variables))
        os.environ.update(((self._ray_init or {}).get("runtime_env") or {}).get("env_vars") or {})
        self._as_given, result = copy.deepcopy(config), None
        try:
            with ending_plainly(), ExitStack() as self._runner:
                result = run()
                if inspect.iscoroutine(result):
                    result = asyncio.run(result)
        finally:
            self._runner = self._as_given = None
        return _Result(result)

    def _add_variables(self, variables: dict[str, str]) -> None:
        """The actors that a runner creates inherit its variables."""
        os.environ.update(variables)
        if self._ray_init is not None:
            environment = dict(self._ray_init.get("runtime_env") or {})
            environment["env_vars"] = {**(environment.get("env_vars") or {}), **variables}
            self._ray_init["runtime_env"] = environment

    def watch(self, name: str) -> None:
        """Take over when one of that class is built. A subclass need not call its `__init__`."""

        def new(cls: type, *args: Any, **kwargs: Any) -> Any:
            config = _config_among([*args, *kwargs.values()])
            if config is not None and self._job is None:
                self._take_over(cls, config, is_here=True)
            return object.__new__(cls)

        with ignoring(AttributeError):
            base = self._bases[name] = pkgutil.resolve_name(name)
            base.__new__ = staticmethod(new)

    def _take_over(self, cls: type, config: Any, *, is_here: bool) -> None:
        from raykeep.integrations.verl.main import Job
        from raykeep.launch.training import ending_plainly

        is_v1 = V1_TRAINER in self._bases and issubclass(cls, self._bases[V1_TRAINER])
        ray_init, self._ray_init = self._ray_init, None
        as_given = config if self._as_given is None else self._as_given
        job = self._job = Job(cls, config, as_given, is_v1=is_v1, is_here=is_here)
        with ending_plainly(), ExitStack() as stack:
            stack.callback(vars(self).update, _job=None, _ray_init=ray_init)
            stack.enter_context(job.running(dict(ray_init or {})))
            stack.callback(self._write_the_timeline, config)
            self._catch_up()
            rest = stack.pop_all()
        if self._runner is not None:
            self._runner.enter_context(rest)
            return

        def fit(fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with ending_plainly(), rest:
                return fit(*args, **kwargs)

        wrap(cls, "fit", fit)  # with no runner, the job ends where the training does

    def _write_the_timeline(self, config: Any) -> None:
        """verl asks for it after the runner's end, when the job has left Ray."""
        if sys.exc_info()[0] is None:
            if path := OmegaConf.select(config, "ray_kwargs.timeline_json_file"):
                ray.timeline(filename=path)
            self._timeline = path
