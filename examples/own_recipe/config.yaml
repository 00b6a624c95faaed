# Teaches a model to use a calculator, over several turns. From the top of the clone:
#     raykeep run examples/own_recipe/config.yaml
recipe: examples/own_recipe/calculator.py:train
run_dir: runs/calculator
steps: 12
model: HuggingFaceTB/SmolLM2-135M-Instruct
turns: 2  # the recipe's own key

task:
  largest: 99  # with no data.path, the problems are sums
  system: ""
sampling:
  max_new_tokens: 12
