"""Turns a conversation into the tokens and images of a prompt."""
