"""The one exception that reaches an operator without a traceback."""


class StartupError(Exception):
    """The server cannot start. The message is one line with the cause and the remedy."""
