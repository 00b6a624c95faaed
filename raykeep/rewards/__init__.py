"""Offers the built-in rewards, which are called as TRL calls a reward function."""

from raykeep.rewards.final_answers import final_answer
from raykeep.rewards.matching import exact_match, math

__all__ = ["exact_match", "final_answer", "math"]
