"""Lets a process see its own calls to actors and tasks, and its waits for them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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

    def call(original: Any, handle: Any, method_name: str, *rest: Any, **options: Any) -> Any:
        send = partial(original, handle, method_name, *rest, **options)
        if (observer := current()) is None or vars(handle).get("_ray_original_handle"):
            return send()
        creation = vars(handle).get("_ray_actor_creation_function_descriptor")
        if _is_rays_own(getattr(creation, "module_name", "")):
            return send()
        return observer.submit(method_name, _arguments(*rest, **options), send)

    def task(original: Any, function: Any, *rest: Any, **options: Any) -> Any:
        send = partial(original, function, *rest, **options)
        name = str(getattr(function, "_function_name", "task"))
        if (observer := current()) is None or _is_rays_own(name):
            return send()
        return observer.submit(name.rpartition(".")[2], _arguments(*rest, **options), send)

    def get(original: Any, *args: Any, **kwargs: Any) -> Any:
        values = original(*args, **kwargs)
        if (observer := current()) is not None:
            observer.fetched()
        return values

    _patches.enter_context(private.SUBMIT_CALL.wrapped(call))
    _patches.enter_context(private.SUBMIT_TASK.wrapped(task))
    _patches.enter_context(private.GET_OBJECTS.wrapped(get))


@contextmanager
def calls_watched(
    on_submit: Callable[[str, list[Any], Any], None], but: tuple[str, ...] = ()
) -> Iterator[None]:
    """Show the driver each call with its arguments and refs, `but` to actors of those modules."""

    def call(original: Any, handle: Any, method_name: str, *rest: Any, **options: Any) -> Any:
        refs = original(handle, method_name, *rest, **options)
        creation = vars(handle).get("_ray_actor_creation_function_descriptor")
        module, label = getattr(creation, "module_name", ""), options.get("name") or method_name
        is_ours = ".watchdog." in module or ".@" in label or module in but
        if not _is_rays_own(module) and not is_ours:
            on_submit(label, _arguments(*rest, **options), refs)
        return refs

    def task(original: Any, function: Any, *rest: Any, **options: Any) -> Any:
        refs = original(function, *rest, **options)
        if not _is_rays_own(name := str(getattr(function, "_function_name", "task"))):
            on_submit(name.rpartition(".")[2], _arguments(*rest, **options), refs)
        return refs

    with private.SUBMIT_CALL.wrapped(call), private.SUBMIT_TASK.wrapped(task):
        yield


@contextmanager
def watched(
    on_submit: Callable[[str, list[Any], Any], None], on_fetch: Callable[[Any, Any], Any]
) -> Iterator[None]:
    """Show the driver each call with its arguments and refs, and each value that a ref gives.

    What `on_fetch` returns takes the place of that value, for `ray.get` and `await` alike.
    """

    def deserialize(
        original: Any, worker: Any, serialized: Any, refs: Any, *rest: Any, **more: Any
    ) -> Any:
        values = original(worker, serialized, refs, *rest, **more)
        return [on_fetch(ref, value) for ref, value in zip(refs, values, strict=True)]

    with calls_watched(on_submit), private.DESERIALIZE.wrapped(deserialize):
        yield
