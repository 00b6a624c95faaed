"""Recognises objects that have `state_dict` and `load_state_dict`, without importing torch."""


def is_stateful(value: object) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))
