"""A model's files, config and vocabulary. This package imports no torch, since the server uses it too."""
