"""Serves GGUF files, by translating their headers into a small folder that looks like any other checkpoint.

The folder has the usual config, tokenizer and template files, so the rest of the program reads it as usual. In place of
weights it has an index, which gives each tensor's place in the GGUF files. `folder.py` is the place to start.
"""
