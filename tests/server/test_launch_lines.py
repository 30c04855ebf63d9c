"""A launch line or a config file that was written for vLLM."""

import json
import shlex
import shutil

import pytest
from checkpoints import IM_END, checkpoint
from scripted import CHAT, COMPLETIONS, HELLO, RESPONSES, Api

from pagemill.engine.errors import StartupError
from pagemill.server.flags import read_settings, vllm
from pagemill.server.model import open_model
from pagemill.server.settings import Settings

YAML = """# café
model: org/name

served-model-name: [qwén, 3.10]
max_model_len: 32k  # a size
speculation: off
api-key: 0123
enable-prefix-caching: false
default-chat-template-kwargs:
  enable_thinking: false
speculative-config: '{"method": "eagle3", "num_speculative_tokens": 2}'
"""


def read(line, **environ):
    return read_settings(shlex.split(line), environ)


def opened(line):
    return open_model(read(f"{checkpoint('hybrid')} {line}")[0])


@pytest.mark.parametrize(
    ("line", "settings", "ignored"),
    [
        (
            "-tp 1 --max-model-len 262144 --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser x",
            {"max_model_len": 262144},
            "--reasoning-parser --enable-auto-tool-choice --tool-call-parser",
        ),
        (
            """--speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}'""",
            {"speculation": "mtp", "num_speculative_tokens": 2},
            "",
        ),
        (
            """-sc '{"method":"dflash","model":"z-lab/drafter","revision":"v2","num_speculative_tokens":15}'""",
            {"speculation": "dflash", "draft_model": "z-lab/drafter@v2", "num_speculative_tokens": 15},
            "",
        ),
        ("-sc.model z-lab/4B-DFlash", {"speculation": "dflash", "draft_model": "z-lab/4B-DFlash"}, ""),
        ("--spec-model z-lab/4B-DFlash", {"draft_model": "z-lab/4B-DFlash"}, ""),
        ("--spec-model maker/eagle", {}, "--spec-model"),
        (
            "-sc.method ngram -sc.num_speculative_tokens=16 -sc.prompt_lookup_max 4",
            {"speculation": "ngram", "num_speculative_tokens": 15},
            "prompt_lookup_max --speculative-config",
        ),
        (
            "-dp 8 --enable-expert-parallel --mm-processor-cache-type shm --max-cudagraph-capture-size 64 -O3",
            {"replicas": 8},
            "--enable-expert-parallel --mm-processor-cache-type --max-cudagraph-capture-size --optimization-level",
        ),
        ("--kv-cache-dtype bfloat16 -q auto_round", {"quantization": "auto_round"}, ""),
        ("--kv-cache-dtype bfloat16 --dtype half", {"dtype": "float16"}, "--kv-cache-dtype --dtype"),
        ("--mamba-ssm-cache-dtype bfloat16", {"mamba_ssm_cache_dtype": "float16"}, "float16"),
        (
            "--device-memory-utilization 0.5 --max-num-active-seqs 3 --no-enable-prefill-hold --tool-strict-level auto",
            {"gpu_memory_utilization": 0.5, "max_num_seqs": 3},
            "--no-enable-prefill-hold --tool-strict-level",
        ),
        ("--max-model-len -1 --load-format safetensors --runner auto", {}, "--runner"),
        ("--max-model-len auto --dtype half --seed -1", {"dtype": "float16", "seed": -1}, ""),
        ("""--allowed-origins '["a", "b"]' --allowed-methods '["*"]'""", {"allowed_origins": ["a", "b"]}, "methods"),
        (
            "--disable-log-requests --uvicorn-log-level warning --max-log-len 9",
            {"enable_log_requests": False, "disable_uvicorn_access_log": True},
            "--max-log-len",
        ),
    ],
)
def test_a_flag_is_honoured_or_gets_a_notice(line, settings, ignored):
    got, notices = read(f"org/name {line}")
    assert got.model_dump(exclude_defaults=True) == {"model": "org/name"} | settings
    assert bool(notices) == bool(ignored) and all(word in str(notices) for word in ignored.split())


def test_all_bad_flags_are_named_at_once():
    line = "--kv-cache-dtype int3 --ssl-cert-reqs 2 --middleware a.b --runner pooling --uds /a --prot 1 --port x"
    with pytest.raises(StartupError, match="7 mistakes") as caught:
        read(line)
    assert sorted(each.split()[0] for each in str(caught.value).splitlines()[1:]) == sorted(line.split()[::2])


def test_no_setting_is_also_listed_as_missing():
    assert not vllm.FLAGS.keys() & Settings.model_fields.keys()


def test_vllms_key_counts_unless_another_source_gives_one():
    def keys(line, **environ):
        return [key.get_secret_value() for key in read(line, VLLM_API_KEY="open sesame", **environ)[0].api_key]

    assert [keys(""), keys("--api-key a"), keys("", PAGEMILL_API_KEY="b")] == [["open sesame"], ["a"], ["b"]]
    assert "VLLM_API_KEY" in read("", VLLM_API_KEY="")[1][0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_yaml_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "c.YML").write_text(YAML, encoding, newline=newline)
    assert read(f"--config {tmp_path}/c.YML --max-model-len 9")[0] == Settings(
        model="org/name",
        served_model_name=["qwén", "3.10"],
        max_model_len=9,
        speculation="off",
        api_key=["0123"],
        enable_prefix_caching=False,
        default_chat_template_kwargs={"enable_thinking": False},
        num_speculative_tokens=2,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\nport: 2", "twice (at line 2)"),
        ("port: 1\n---\nhost: a", "line 2"),
        ("api-key:secret", "no keys with values"),
        ("api-key:\xa0secret", "no-break"),
        ("api-key: *secret", "not YAML"),
        ("api-key: [secret", "not YAML"),
        ("api-key:", "api-key in"),
        ("api-key: #secret", "api-key in"),
        ("server:\n  port: 1", "top level"),
        ("default-chat-template-kwargs:\n\tenable_thinking: false", "line 2"),
        ("default-chat-template-kwargs:\nenable_thinking: false", "'enable_thinking'"),
        ("max-model-len: 32,768", "max-model-len in"),
        ("enforce-eager: maybe", "enforce-eager in"),
        ("runner: pooling", "cannot be honoured"),
        ("port: 1\nmodel: caf\udce9", "not UTF-8 (at line 2)"),
    ],
)
def test_bad_yaml_is_named_and_not_quoted(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(StartupError) as caught:
        read(f"--config {tmp_path}/c.yaml")
    assert words in str(caught.value) and "secret" not in str(caught.value)


def test_the_tokenizer_and_its_template_come_from_their_own_folder(tmp_path):
    shutil.copytree(checkpoint("hybrid"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "chat_template.jinja").write_text("Other: {{ messages[0].content }}")
    model = opened(f"--tokenizer {tmp_path}")
    assert Api(model.text).prompt(messages=HELLO).startswith("Other: ")
    assert (model.options.folder, model.options.tokenizer) == (str(checkpoint("hybrid")), str(tmp_path))


def test_the_generation_config_is_the_models_or_none_or_a_folders(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    texts = [opened(f"--generation-config {source}").text for source in ("auto", "vllm", tmp_path)]
    assert [text.chat_defaults[True].get("top_k") for text in texts] == [20, None, 3]
    assert all(IM_END in text.end_tokens for text in texts)
    with pytest.raises(StartupError, match="does not exist"):
        opened(f"--generation-config {tmp_path}/absent")


@pytest.mark.parametrize(("cap", "raised"), [("", 99), ("--max-output-tokens 9", 9)])
def test_a_request_can_raise_max_new_tokens_but_not_the_cap(cap, raised):
    api = Api(opened(f"--override-generation-config.max_new_tokens 5 {cap}").text)
    for route, body, field in [
        (CHAT, {"messages": HELLO}, "max_tokens"),
        (COMPLETIONS, {"prompt": "a"}, "max_tokens"),
        (RESPONSES, {"input": "a"}, "max_output_tokens"),
    ]:
        for asked, expected in ((None, 5), (99, raised)):
            api.ok(route, **body, **{field: asked})
            assert api.request.max_tokens == expected


def test_a_formats_name_only_checks_the_checkpoint():
    awq = json.dumps({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}})
    assert opened(f"--hf-overrides '{awq}' -q awq_marlin").options.quantization is None
    for line, words in ((f"--hf-overrides '{awq}' -q gptq", "quantised with awq"), ("-q awq", "is not quantised")):
        with pytest.raises(StartupError, match=words):
            opened(line)
