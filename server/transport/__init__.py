"""From the listening socket to the app: connections, their limits, and what every request passes through."""
