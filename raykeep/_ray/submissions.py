"""Lets a kept actor's process see its calls to plain actors and tasks, and its waits for them."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, Protocol

from raykeep._ray import private

_patches = ExitStack()  # for the life of the process


class Observer(Protocol):
    def submit(self, label: str, arguments: list[Any], send: Callable[[], Any]) -> Any:
        """Return what a call returns. `send` really makes it."""

    def fetched(self) -> None:
        """A `ray.get` has returned."""


def _arguments(args: Any = None, kwargs: Any = None, *_: Any, **__: Any) -> list[Any]:
    return [*(args or ()), *(kwargs or {}).values()]


def _is_rays_own(name: str) -> bool:
    """Ray's libraries make calls of their own in each new process, which no journal could match."""
    return name.startswith("ray.") and not name.startswith("ray.util.queue")


@cache
def observe(current: Callable[[], Observer | None]) -> None:
    """Pass each submission and fetch in this process to the observer that `current` gives, if any.

    Calls to an actor that this process created are left alone. That actor dies with it, and only
    those calls can give its successor the same state.
    """

    def call(original: Any) -> Any:
        def replacement(handle: Any, method_name: str, *rest: Any, **options: Any) -> Any:
            send = partial(original, handle, method_name, *rest, **options)
            if (observer := current()) is None or vars(handle).get("_ray_original_handle"):
                return send()
            creation = vars(handle).get("_ray_actor_creation_function_descriptor")
            if _is_rays_own(getattr(creation, "module_name", "")):
                return send()
            return observer.submit(method_name, _arguments(*rest, **options), send)

        return replacement

    def task(original: Any) -> Any:
        def replacement(function: Any, *rest: Any, **options: Any) -> Any:
            send = partial(original, function, *rest, **options)
            name = str(getattr(function, "_function_name", "task"))
            if (observer := current()) is None or _is_rays_own(name):
                return send()
            return observer.submit(name.rpartition(".")[2], _arguments(*rest, **options), send)

        return replacement

    def get(original: Any) -> Any:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            values = original(*args, **kwargs)
            if (observer := current()) is not None:
                observer.fetched()
            return values

        return replacement

    _patches.enter_context(private.SUBMIT_CALL.replaced(call))
    _patches.enter_context(private.SUBMIT_TASK.replaced(task))
    _patches.enter_context(private.GET_OBJECTS.replaced(get))
