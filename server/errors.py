"""The errors that a client is told about. Each API formats them in its own way."""


class ApiError(Exception):
    """An error for the client. `param` names the field at fault.

    A message may include the client's text only in quotes or after a colon, because what precedes those is logged.
    """

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        # A message may quote the client, and JSON lets a client send half of a surrogate pair.
        self.message = _encodable(message)
        self.status, self.param, self.code = status, param and _encodable(param), code
        super().__init__(self.message)

    def of_prompt(self, index: int) -> "ApiError":
        """Appends the index of the prompt at fault. It goes last, since clients match the start of a message."""
        self.message += f" (The prompt at index {index}.)"
        self.args = (self.message,)
        return self


class PromptTooLong(ApiError):
    """The prompt does not fit the context. `length` is None if tokenising stopped before its end.

    `attached` says how much of it is attachments, as in "300 tokens".
    """

    def __init__(self, limit: int, param: str, length: int | None = None, attached: str = "") -> None:
        size = f"has {length} tokens, which leaves no room for a reply" if length else "is far longer than that"
        advice = f"Its attachments take {attached}. Shorten it, or attach less." if attached else "Shorten it."
        message = f"This model's maximum context length is {limit} tokens, but the prompt {size}. {advice}"
        super().__init__(400, message, param, "context_length_exceeded")
        self.limit, self.length = limit, length


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
