"""Conversations on their way in, and thoughts and tool calls on their way out."""
