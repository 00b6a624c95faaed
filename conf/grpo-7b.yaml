# GRPO on GSM8K with a 7B model, for eight GPUs of 80 GB. It needs the vllm extra.
# The sizes are worked out, and have not been run: see docs/guarantees.md.
recipe: grpo
run_dir: runs/grpo-7b
steps: 500
seed: 0
model: Qwen/Qwen2.5-7B-Instruct

data:
  path: openai/gsm8k
  subset: main
  eval_split: test
  prompt: question
  answer: answer
  max_prompt_tokens: 512
task:
  held_out: 256
  system: Reason step by step, and put the final answer in \boxed{}.
reward:
  functions: [math]

sampling:
  prompts: 64
  group_size: 8
  max_new_tokens: 1024

training:
  learning_rate: 1.0e-6
  schedule: cosine
  warmup_steps: 10
  kl_weight: 0.001
  bf16: true
  gradient_checkpointing: true
log:
  evaluate_every: 25

policy:
  ranks: 4  # 16 bytes a parameter: 30 GB on each
  micro_batch: 4
  call_timeout: 3600
  collective_timeout: 600  # a hung NCCL collective keeps a core busy, so it looks like work
reference:
  ranks: 2
  micro_batch: 8
  call_timeout: 3600
  collective_timeout: 600
rollout:
  engine: vllm
  replicas: 2
checkpoint:
  budget: 1GiB
