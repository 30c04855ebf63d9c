"""The server's side of the engine's process."""
