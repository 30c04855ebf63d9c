"""The HTTP transport: the listening socket, connections and their limits, and the middleware around the app."""
