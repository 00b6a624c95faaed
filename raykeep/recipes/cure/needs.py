"""The actors are GRPO's."""

from raykeep.recipes.grpo.needs import needs

__all__ = ["needs"]
