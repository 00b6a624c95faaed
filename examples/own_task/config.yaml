# Teaches a model to answer with the city alone, with LoRA. From the top of the clone:
#     raykeep run examples/own_task/config.yaml
run_dir: runs/capitals
steps: 12
seed: 0
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  path: examples/own_task/capitals.csv
  prompt: question
  answer: city
reward:
  functions:
    - examples/own_task/rewards.py:names_the_city
    - examples/own_task/rewards.py:brevity
    - exact_match
  weights: [1.0, 2.0, 1.0]

task:
  system: ""
sampling:
  max_new_tokens: 12
lora:
  rank: 8
training:
  learning_rate: 1.0e-3
  schedule: cosine
  warmup_steps: 2
log:
  evaluate_every: 4
