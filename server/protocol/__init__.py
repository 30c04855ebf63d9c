"""The bodies of requests, as pydantic models, and the limits on them."""
