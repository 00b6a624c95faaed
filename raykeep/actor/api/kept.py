"""Defines `KeptActor`, the class that users derive from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from raykeep import context
from raykeep.calls import directory, scope
from raykeep.errors import RaykeepError

DEFAULT_OPTIONS = "__raykeep_options__"  # of a class, as `wrap` takes them from `@ray.remote`


@dataclass(frozen=True)
class ClassWithOptions:
    """What `Class.options(...)` returns."""

    _cls: type
    _options: Mapping[str, Any]

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._create(0, args, kwargs)

    def group(self, size: int, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise RaykeepError(f"a group's size must be a whole number from 1, not {size!r}")
        return self._create(size, args, kwargs)

    def _create(self, size: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, here, key = self._cls.__name__, context.current(), None
        options = {**getattr(self._cls, DEFAULT_OPTIONS, {}), **self._options}
        request = directory.Create(self._cls, options, size, args, kwargs)
        if here is not None and here.next_child is not None:
            if (running := scope.current()) is None or not running.builds:
                raise RaykeepError(
                    f"a kept actor creates {name} in __init__ or a setup call, since no other "
                    "call is made again on a resume"
                )
            parent, count = here.next_child()
            request = request._replace(default_name=f"{parent}.{name}" + f"-{count}" * (count > 1))
            key = f"{parent} {count}"
        try:
            return directory.ask(request, key)
        except directory.NoRun as error:
            raise RaykeepError(
                f"{name} is a KeptActor, so it is created inside `with raykeep.start(...)`: {error}"
            ) from None

    def options(self, **options: Any) -> "ClassWithOptions":
        return ClassWithOptions(self._cls, {**self._options, **options})


class KeptActor:
    """A Ray actor that comes back from any death with no finished call lost.

    Whatever its calls change is kept, unless `transient` names it. A call is journalled and
    replayed unless its method is decorated otherwise.
    """

    transient: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (wrapped := vars(cls).get("__ray_actor_class__")) is not None:
            raise RaykeepError(
                f"{wrapped.__name__} is a KeptActor, and ray.remote would make it a plain actor "
                f"that keeps nothing. Remove it, and give its options to {wrapped.__name__}.options"
            )

    def __ray_ready__(self) -> bool:
        return True

    def __ray_call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    @classmethod
    def options(cls, **options: Any) -> ClassWithOptions:
        """Ray's actor options, such as `name` and `num_gpus`; `recovery` and the timeouts."""
        return ClassWithOptions(cls, options)

    @classmethod
    def remote(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Start the actor, and return its handle."""
        return ClassWithOptions(cls, {}).remote(*args, **kwargs)

    @classmethod
    def group(cls, size: int, /, *args: Any, **kwargs: Any) -> Any:
        """Start `size` ranks with `torch.distributed` set up. Returns a sequence of handles."""
        return ClassWithOptions(cls, {}).group(size, *args, **kwargs)
