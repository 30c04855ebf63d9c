"""What an operator reads: the start's summary, a line for each request, and the throughput. Never a request's text."""
