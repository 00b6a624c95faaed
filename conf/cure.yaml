# CURE: one policy writes programs and unit tests for small tasks. It needs bubblewrap (bwrap).
# Every key of GRPO's applies, other than `reward` and `sampling.group_size`.
recipe: cure
run_dir: runs/cure
steps: 10
seed: 0
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: null  # tasks in CURE's format; null for the twenty that come with raykeep
task:
  held_out: 4
  system: ""

cure:
  programs: 16  # sampled for each task
  tests: 16
  true_tests: 8  # the most that a program is judged by
sampling:
  prompts: 1  # tasks in each step
  max_new_tokens: 16
  temperature: 0.8

training:
  learning_rate: 1.0e-5
  kl_weight: 0.01

sandbox:
  memory_mib: 512  # for each process
  processes: 8
  output_mib: 4
