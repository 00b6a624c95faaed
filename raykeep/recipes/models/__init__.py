"""Finds, loads, shards and adapts a pretrained model."""
