"""Constrained decoding: grammars, bad words, `min_tokens` and the reasoning budget, all enforced as token bitmasks.

The engine uses only `manager.StructuredOutputManager`. This file imports nothing, because the grammar processes import
the package and must stay free of torch and of numpy's threads.
"""
