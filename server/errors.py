"""A refusal or a failure, before a dialect words it."""


class ApiError(Exception):
    """The client is told about it. `param` names the field at fault.

    A message gives the client's words only in quotes or after a colon, because what comes before those is logged.
    """

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        # A message may quote the client, and JSON lets a client send half of a surrogate pair.
        self.message = _encodable(message)
        self.status, self.param, self.code = status, param and _encodable(param), code
        super().__init__(self.message)

    def of_prompt(self, index: int) -> "ApiError":
        """Says which of a batch's prompts it is about. That comes last, since clients match a message's start."""
        self.message += f" (The prompt at index {index}.)"
        self.args = (self.message,)
        return self


class PromptTooLong(ApiError):
    """`length` is None for a prompt that was not tokenised to its end."""

    def __init__(self, limit: int, param: str, length: int | None = None) -> None:
        size = f"has {length} tokens, which leaves no room for a reply" if length else "is far longer than that"
        message = f"This model's maximum context length is {limit} tokens, but the prompt {size}. Shorten it."
        super().__init__(400, message, param, "context_length_exceeded")
        self.limit, self.length = limit, length


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
