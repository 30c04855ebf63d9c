"""`pagemill bench wall`: turn one knob at a time, and report what limits a model on this machine."""
