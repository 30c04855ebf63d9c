"""The request fields that all APIs share, their validation, and their limits."""
