"""Converts the events of a /v1/responses stream to the equivalent chat chunks, for the load generator."""

from typing import Any


def as_chunk(event: dict[str, Any]) -> dict[str, Any]:
    kind, response = event.get("type", ""), event.get("response") or {}
    if kind in ("error", "response.failed") or event.get("error"):
        return {"error": response.get("error") or event.get("error") or event}
    if kind.endswith(".delta"):
        return {"choices": [{"delta": {"content" if kind == "response.output_text.delta" else kind: event["delta"]}}]}
    if kind == "response.output_item.added" and event["item"]["type"].endswith("_call"):
        return {"choices": [{"delta": {"tool_calls": [event["item"]]}}]}
    if kind not in ("response.completed", "response.incomplete"):
        return {}
    chunk: dict[str, Any] = {"choices": [{"finish_reason": kind}]}
    if usage := response.get("usage"):
        chunk["usage"] = {
            "prompt_tokens": usage.get("input_tokens"),
            "prompt_tokens_details": usage.get("input_tokens_details"),
            "completion_tokens": usage["output_tokens"],
        }
    return chunk
