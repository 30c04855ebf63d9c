"""A refusal or a failure, before a dialect words it."""


class ApiError(Exception):
    """The client is told about it. `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        # A message may quote the client, and JSON lets a client send half of a surrogate pair.
        self.message = _encodable(message)
        self.status, self.param, self.code = status, param and _encodable(param), code
        super().__init__(self.message)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
