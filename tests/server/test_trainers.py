"""What TRL's trainers need: their launch line, the development routes, and the fields for logprobs."""

import shlex
import shutil

import pytest
from adapters import adapter
from checkpoints import VOCAB_SIZE, checkpoint
from scripted import CHAT, COMPLETIONS, HELLO, Api
from servers import serve

from pagemill.server.flags import read_settings
from pagemill.server.text import load_text

LINE = """--weight-transfer-config '{"backend": "nccl"}' --logprobs-mode processed_logprobs --max-logprobs 100
    --enable-scale-out --enable-lora"""
VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def api_with(line):
    return Api(load_text(checkpoint("hybrid"), read_settings(shlex.split(line), {})[0]))


def test_a_trainers_calls_against_its_launch_line(tmp_path):
    # The named adapter's rank is 20, which is above the default for adapters that are loaded at run time.
    flags = [*shlex.split(LINE), "--lora-modules", f"wide={adapter('uneven')[0]}", "--hf-token", "a-secret"]
    with serve(checkpoint("hybrid"), *flags, env=VARIABLES) as server:
        reply = server.http.get("/server_info?config_format=json")
        config = reply.json()["vllm_config"]
        assert "secret" not in reply.text and config["weight_transfer_config"] is None
        assert config["lora_config"] == {"max_loras": 8, "max_lora_rank": 32}
        assert config["parallel_config"]["data_parallel_size"] == 1
        assert [config["model_config"][key] for key in ("logprobs_mode", "quantization")] == [
            "processed_logprobs",
            None,
        ]

        path = shutil.copytree(adapter("all")[0], tmp_path / "v1")
        assert server.post("/v1/load_lora_adapter", lora_name="v1", lora_path=str(path)).status_code == 200
        assert server.ok("/reset_prefix_cache") == server.ok("/reset_encoder_cache") == {"success": True}
        fields = {"model": "v1", "prompt": [[5, 6, 7]], "max_tokens": 1, "top_k": 1, "logprobs": 0}
        [choice] = server.ok(COMPLETIONS, **fields, prompt_logprobs=100)["choices"]
        assert choice["logprobs"]["token_logprobs"] == [0]
        assert sorted(each["rank"] for each in choice["prompt_logprobs"][1].values())[:100] == list(range(1, 101))


def test_the_development_routes_are_off_by_default():
    http = api_with("").http
    for reply in (http.get("/server_info"), http.post("/reset_encoder_cache")):
        assert reply.status_code == 404 and "--server-dev-mode" in reply.text


@pytest.mark.parametrize("flag, most", [("", 20), ("--max-logprobs 5", 5), ("--max-logprobs -1", 1024)])
def test_the_most_alternatives_follow_the_flag(flag, most):
    api, chat = api_with(flag), {"messages": HELLO, "logprobs": True}
    for route, body, name in [
        (CHAT, chat, "top_logprobs"),
        (CHAT, chat, "prompt_logprobs"),
        (COMPLETIONS, {"prompt": "a"}, "logprobs"),
        (COMPLETIONS, {"prompt": "a"}, "prompt_logprobs"),
    ]:
        api.ok(route, **body, **{name: most})
        error = api.post(route, **body, **{name: most + 1}).json()["error"]
        assert error["param"] == name and "--max-logprobs" in error["message"]


def test_listed_tokens_are_the_alternatives_of_output_tokens():
    api, fields = api_with(""), {"logprob_token_ids": [70, 71, 70], "return_tokens_as_token_ids": True}
    [choice] = api.ok(COMPLETIONS, prompt=[40, 41], logprobs=0, echo=True, max_tokens=1, **fields)["choices"]
    assert (api.request.logprobs, api.request.logprob_token_ids) == (2, [70, 71])
    _, echoed, output = choice["logprobs"]["top_logprobs"]
    assert list(echoed) == ["token_id:41"] and list(output)[:2] == ["token_id:70", "token_id:71"]
    for body in (
        {"logprob_token_ids": [1]},
        *({"logprobs": True, "logprob_token_ids": x} for x in ([VOCAB_SIZE], [1] * 129)),
    ):
        assert api.post(CHAT, messages=HELLO, **body).json()["error"]["param"] == "logprob_token_ids"
