"""Reward functions as TRL calls them: each argument has one entry for each completion."""


def names_the_city(completions: list[str], city: list[str], **_: object) -> list[float]:
    return [float(name in text) for text, name in zip(completions, city, strict=True)]


def brevity(completions: list[str], **_: object) -> list[float]:
    return [1 / (1 + len(text.split())) for text in completions]
