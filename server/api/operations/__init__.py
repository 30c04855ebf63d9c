"""The operator's routes: health, metrics, profiling, the list of models, and LoRA adapters."""
