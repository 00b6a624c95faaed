"""Keeps a command that `raykeep doctor` runs from starting a supervised job of its own."""

from typing import NoReturn

from raykeep.errors import RaykeepError


def launch(_: object) -> NoReturn:
    raise RaykeepError("give doctor the trainer's own command, with no `raykeep` inside it")


alert_urls = launch
