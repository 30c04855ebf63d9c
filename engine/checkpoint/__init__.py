"""A model's files, config and vocabulary. No torch, since the server reads them too."""
