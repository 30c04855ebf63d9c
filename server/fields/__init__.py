"""What the bodies of all protocols share: how one is read, the sampling fields, and the limits."""
