"""`--replicas`: several engines on Ray Serve, behind one address. Ray places, routes and replaces them."""
