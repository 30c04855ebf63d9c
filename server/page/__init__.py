"""The live page at `/`, and the figures that it polls. They are only counts, and never a request's text."""

import base64
import dataclasses
import hashlib
import time
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse

from pagemill.server.page import markdown

# These files are joined in this order into one script, so each can use the top-level names of those before it.
SCRIPTS = ("common.js", "figures.js", "markdown.js", "attachments.js", "chat.js", "connection.js")

router = APIRouter()
router.include_router(markdown.router)


def _assemble() -> tuple[str, str]:
    """Returns the page as one document, with a Content-Security-Policy that allows only its own style and script.

    With no separate assets, neither a proxy nor the API key check needs a rule for them.
    """
    folder = files(__name__)
    html, style, *scripts = (folder.joinpath(name).read_text("utf-8") for name in ("page.html", "page.css", *SCRIPTS))
    script = "\n".join(scripts)
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    return html.replace("<script></script>", f'<script type="module">{script}</script>'), policy


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


HTML, POLICY = _assemble()


@router.get("/")
async def page() -> HTMLResponse:
    return HTMLResponse(HTML, headers={"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"})


@router.get("/live")
async def live(request: Request) -> JSONResponse:
    return reply(reading(request.app))


def reply(reading: dict[str, Any]) -> JSONResponse:
    return JSONResponse(reading, headers={"Cache-Control": "no-store"})


def reading(app: FastAPI) -> dict[str, Any]:
    """Returns the current counters. The page computes rates from two readings, so the server keeps no history."""
    link = app.state.link
    metrics = link.metrics
    latencies = {"first_token": metrics.first_token, "gap": metrics.inter_token, "total": metrics.end_to_end}
    status = "live" if link.engine.ready else "engine down"
    return {
        "status": "shutting down" if link.draining else status,
        "time": time.monotonic(),
        "model": app.state.names.base[0],
        "info": dataclasses.asdict(link.info),
        "stats": dataclasses.asdict(metrics.stats),
        "output_tokens": metrics.generation_tokens,
        "latency": {name: [each.percentile(0.5), each.percentile(0.99)] for name, each in latencies.items()},
    }
