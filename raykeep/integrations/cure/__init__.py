"""Keeps the training process of CURE under `raykeep launch`, with none of its files edited."""

NAME = "CURE"
KEPT = "CURE's training. A death in another stage starts the command again"
EXAMPLE = "examples/cure/run.py in raykeep's repository goes on at the stage that was cut off"
