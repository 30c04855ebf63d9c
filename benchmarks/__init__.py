"""The load generator, experiments and plots. They are internal, so use them through `pagemill bench`."""
