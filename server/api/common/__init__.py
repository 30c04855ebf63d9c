"""What the APIs share: reading a body, limiting a reply's size, running a request and sending its reply."""
