#!/usr/bin/env bash
# A project in the style of DAPO, started as its authors would. Its arguments are overrides.
set -xeu
export PYTHONPATH="$(dirname "$0"):$PYTHONPATH"
python3 -m main_dapo \
    actor_rollout_ref.model.lora_rank=4 \
    actor_rollout_ref.rollout.multi_turn.function_tool_path="$(dirname "$0")/tools.py" \
    "$@" 2>&1 | tee train.log
