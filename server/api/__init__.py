"""The HTTP APIs, one folder each. `router.py` gathers their routes, and `common/` holds what they share."""
