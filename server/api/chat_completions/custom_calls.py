"""Chat's wording of a call to a `custom` tool, which the model writes as a call to a function of one string."""

from typing import Any

from pagemill.server.api.common.tools import custom_input


class CustomCalls:
    """Of one choice. The string is known only when the arguments are whole, so a stream gets the call in one piece."""

    def __init__(self, names: set[str]) -> None:
        self._names = names
        self._held: list[dict[str, Any]] = []  # the deltas of an unfinished call

    def reword(self, message: dict[str, Any], last: bool) -> None:
        """Changes a whole message, or a delta of one, in place."""
        calls = []
        for call in message.pop("tool_calls", ()):
            name = call["function"].get("name")
            if name is not None:
                calls += self._release()
            (self._held if self._held or name in self._names else calls).append(call)
        if calls := calls + (self._release() if last else []):
            message["tool_calls"] = calls

    def _release(self) -> list[dict[str, Any]]:
        held, self._held = self._held, []
        if not held:
            return []
        text = custom_input("".join(each["function"]["arguments"] for each in held))
        name = held[0].pop("function")["name"]
        return [held[0] | {"type": "custom", "custom": {"name": name, "input": text}}]
