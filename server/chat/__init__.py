"""Conversations: `prompts/` renders them, `schemas/` constrains the reply, and `parsing/` reads the reply."""
