"""Load generator, experiments and plots. Internal: use them through `pagemill bench`."""
