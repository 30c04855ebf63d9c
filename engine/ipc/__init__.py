"""The messages between the server and an engine, and the process and socket that carry them. It needs no torch."""
