hydra:
  searchpath:
    - pkg://verl.trainer.config

defaults:
  - ppo_trainer
  - _self_

algorithm:
  filter_groups: {enable: true, metric: reward}

actor_rollout_ref:
  actor: {clip_ratio_low: 0.2, clip_ratio_high: 0.28}
  rollout:
    agent: {default_agent_loop: tool_agent}
    multi_turn: {enable: true, format: plus, max_assistant_turns: 3}
