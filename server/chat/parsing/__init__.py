"""Splits generated text into reasoning, content and tool calls while it streams."""
