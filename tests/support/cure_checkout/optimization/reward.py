"""Writes the data of the training's passes."""

import json
from pathlib import Path

import optimization_config
from stages import SAMPLES, point

rows = [row | {"reward": row["score"] - 0.4} for row in json.loads(SAMPLES.read_text())]
parts = {"rl_code_data": rows[:6], "rl_case_data": rows[6:]}
for name, part in (parts if optimization_config.separate_training else {"rl_data": rows}).items():
    Path(f"temp_data/{name}.json").write_text(json.dumps(part))
    point("reward")
