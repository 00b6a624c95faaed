"""What generates completions: transformers, or vLLM."""
