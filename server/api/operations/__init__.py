"""The operator's routes: health, metrics, profiling, the list of models, LoRA adapters, and those for trainers."""
