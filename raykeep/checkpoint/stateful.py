"""Objects that give and take their own state. Imports no torch."""


def is_stateful(value: object) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))
