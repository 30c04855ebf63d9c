"""Formats calls to `custom` tools, which the model writes as calls to a function with one string parameter."""

from typing import Any

from pagemill.server.api.common.tools import custom_input


class CustomCalls:
    """Rewrites the custom tool calls of one choice.

    The input string is known only when the arguments are complete, so a stream gets each such call in one piece.
    """

    def __init__(self, names: set[str]) -> None:
        self._names = names
        # These are the deltas of the unfinished custom tool call.
        self._held: list[dict[str, Any]] = []

    def rewrite(self, message: dict[str, Any], last: bool) -> None:
        """Changes a whole message, or a delta of one, in place."""
        calls = []
        for call in message.pop("tool_calls", ()):
            name = call["function"].get("name")
            if name is not None:
                calls += self._release()
            if self._held or name in self._names:
                self._held.append(call)
            else:
                calls.append(call)
        if last:
            calls += self._release()
        if calls:
            message["tool_calls"] = calls

    def _release(self) -> list[dict[str, Any]]:
        held, self._held = self._held, []
        if not held:
            return []
        text = custom_input("".join(each["function"]["arguments"] for each in held))
        name = held[0].pop("function")["name"]
        return [held[0] | {"type": "custom", "custom": {"name": name, "input": text}}]
