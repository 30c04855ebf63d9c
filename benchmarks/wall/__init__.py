"""`pagemill bench wall`: varies one setting at a time, and reports what limits a model on this machine."""
