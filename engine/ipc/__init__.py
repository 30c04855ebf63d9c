"""What passes between the server and an engine, and the socket that carries it. No torch."""
