"""Fetches the pretrained model of the default config, for tests that have no network."""

from omegaconf import OmegaConf

from raykeep.job.config import locate
from raykeep.recipes.grpo.pretrained import Pretrained

if __name__ == "__main__":
    Pretrained.find(OmegaConf.load(locate("grpo")).model)
