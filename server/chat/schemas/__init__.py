"""Turns JSON schemas into llguidance grammars, and into the parameter types that the tool parser needs."""
