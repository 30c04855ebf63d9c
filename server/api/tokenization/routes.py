"""/tokenize, /detokenize and /tokenizer_info, as vLLM has them."""

from fastapi import APIRouter, Request, Response

from pagemill.engine.ipc.messages import EngineInfo
from pagemill.server.api.common.bodies import openapi_body, prepare
from pagemill.server.api.common.serving import json_response
from pagemill.server.api.common.sizes import MAX_ECHOED_BYTES, tokenize_within_limit
from pagemill.server.api.tokenization.body import DetokenizeBody, TokenizeBody
from pagemill.server.chat.prompts.render import chat_prompt
from pagemill.server.errors import ApiError
from pagemill.server.submission import check_tokens
from pagemill.server.text import NAMED_TOKENS, Text

router = APIRouter()


@router.post("/tokenize", openapi_extra=openapi_body(TokenizeBody))
async def tokenize(http: Request) -> Response:
    return (await prepare(http, TokenizeBody, _tokenize))[1]


@router.post("/detokenize", openapi_extra=openapi_body(DetokenizeBody))
async def detokenize(http: Request) -> Response:
    return (await prepare(http, DetokenizeBody, _detokenize))[1]


@router.get("/tokenizer_info")
async def tokenizer_info(http: Request) -> Response:
    text = http.app.state.text
    named = {name: text.named_tokens.get(name) for name in NAMED_TOKENS}
    return json_response(named | {"chat_template": text.template and text.template.source})


def _tokenize(body: TokenizeBody, text: Text, info: EngineInfo) -> Response:
    if (body.prompt is None) == (not body.messages):
        raise ApiError(400, "Give either prompt or messages.", "prompt")
    if (prompt := body.prompt) is None:
        tokens = tokenize_within_limit(lambda limit: chat_prompt(text, body.chat_request(), limit).tokens, "messages")
    else:
        tokens = tokenize_within_limit(
            lambda limit: text.tokenizer.encode(prompt, limit, body.add_special_tokens), "prompt"
        )
    labels = list(map(text.tokenizer.label, tokens)) if body.return_token_strs else None
    reply = {"count": len(tokens), "max_model_len": info.max_model_len, "tokens": tokens, "token_strs": labels}
    return json_response(reply)


def _detokenize(body: DetokenizeBody, text: Text, info: EngineInfo) -> Response:
    check_tokens(body.tokens, info, "tokens")
    if text.tokenizer.decoded_bytes(body.tokens) > MAX_ECHOED_BYTES:
        raise ApiError(400, f"The text would have more than {MAX_ECHOED_BYTES:,} bytes. Send it in parts.", "tokens")
    return json_response({"prompt": text.tokenizer.decode(body.tokens)})
