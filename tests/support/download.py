"""Fetches the pretrained model of the default config, for tests that have no network."""

from omegaconf import OmegaConf

from raykeep.cli.config import locate
from raykeep.recipes.models.pretrained import Pretrained

if __name__ == "__main__":
    Pretrained.find(OmegaConf.load(locate("grpo")).model)
