"""HTTP and text. Imports no torch, so it starts at once and never holds up the device."""
