"""The base of raykeep's callbacks for the Trainer, which needs no import of transformers."""

from collections.abc import Callable


class Callback:
    """It does nothing at the events that a subclass has no method for."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None
