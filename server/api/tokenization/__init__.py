"""vLLM's tokenizer API."""
