# GRPO on sums of two digits. Override any key on the command line: steps=30 training.clip=0.1
# docs/configuration.md has the other keys, and examples/own_task your own data and rewards.
recipe: grpo
run_dir: runs/grpo
steps: 12
seed: 0
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a name on the Hugging Face hub, or a folder

task:
  largest: 9    # the largest number in a sum
  held_out: 32  # prompts that are scored before and after, and never trained on
  system: ""    # the system message; null leaves it to the chat template

sampling:
  prompts: 2     # in each step
  group_size: 8  # completions of each prompt
  max_new_tokens: 10
  temperature: 1.0

training:
  learning_rate: 2.0e-5
  weight_decay: 0.0
  updates: 1  # on each batch; the clip matters from the second
  loss_type: grpo  # or dapo or dr_grpo
  clip: 0.2
  kl_weight: 0.01
  max_grad_norm: 1.0

# These may change on a resume. A role also takes num_cpus, num_gpus, resources, threads and
# call_timeout.
policy:
  ranks: 1  # above 1, it is sharded with FSDP2
  micro_batch: 16  # for each rank
reference:
  ranks: 1
  micro_batch: 16
rollout:
  replicas: 1
  micro_batch: 32
cluster:
  room_timeout: 1800  # seconds to wait for a node, when an actor has lost its own
checkpoint:
  budget: 64MiB  # of host memory, for each actor's save or load
  keep: 2
  local_dir: null  # for the fast tier, when memory is short; docs/fast-tier.md
snapshots:  # to roll back to, fork or export; docs/steering.md
  every: 0      # steps
  best: null    # a metric, such as reward
  mirror: null  # s3://bucket/path or a folder, from which another machine can go on
