"""Each protocol's bodies, as pydantic models, and their translation into a ChatRequest."""
