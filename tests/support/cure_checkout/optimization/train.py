"""Trains the model of --pretrain on the files in temp_data, and saves it in ckpt."""

import argparse
import asyncio
import os
from types import SimpleNamespace

import optimization_config as given
from train_utils.base_exp import BasePPOExp

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--pretrain", default=given.pretrained_model)
    names = "optimized_model_name", "separate_training", "total_num_nodes", "actor_learning_rate"
    config = SimpleNamespace(
        **{name: getattr(given, name) for name in names},
        **{name: f"temp_data/{name}.json" for name in ("rl_data", "rl_code_data", "rl_case_data")},
        pretrain=parser.parse_args().pretrain,
        save_path="ckpt",
    )
    os.makedirs(config.save_path, exist_ok=True)
    asyncio.run(BasePPOExp(config).run())
