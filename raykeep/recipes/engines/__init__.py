"""Generates completions, with transformers or with vLLM."""
