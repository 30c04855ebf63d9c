import dataclasses
from pathlib import Path

import pytest

from pagemill.engine.errors import StartupError
from pagemill.engine.options import EngineOptions
from pagemill.server.flags import flag_of, read_settings
from pagemill.server.settings import Settings

CONFIG = """# café
model = "org/name"
max-model-len = "32k"
port = 9
[default_chat_template_kwargs]
enable_thinking = false
"""


def read(*argv, **environ):
    return read_settings([str(word) for word in argv], environ)[0]


def test_the_defaults_are_the_engines_own():
    assert read("named").engine_options("folder") == EngineOptions("folder")
    assert {field.name for field in dataclasses.fields(EngineOptions)} - set(Settings.model_fields) == {
        "adapters",
        "given",
        "quantize_to_fit",
        "merged_adapter",
        "folder",
        "max_pixels",
        "min_pixels",
        "token_count",
    }


def test_flags_win_over_variables_which_win_over_the_file(tmp_path):
    (tmp_path / "c.toml").write_text('port = 1\nhost = "file"\ndtype = "half"\nenforce_eager = true\n')
    settings = read("--port", 3, PAGEMILL_CONFIG=str(tmp_path / "c.toml"), PAGEMILL_PORT="2", PAGEMILL_HOST="variable")
    assert (settings.port, settings.host, settings.dtype, settings.enforce_eager) == (3, "variable", "float16", True)


def test_vllms_spellings():
    argv = "my_model --max_model_len=32K --no-enable_prefix_caching --served-model-name a_b c --trust-remote-code -tp 2"
    settings, notices = read_settings(argv.split(), {})
    assert (settings.model, settings.max_model_len, settings.served_model_name) == ("my_model", 32768, ["a_b", "c"])
    assert not settings.enable_prefix_caching and settings.tensor_parallel_size == 2 and len(notices) == 1
    assert read("--model", "other").model == "other"


@pytest.mark.parametrize(
    ("text", "value"), [("32k", 32000), ("25.6k", 25600), ("1M", 2**20), ("4GB", 4 * 10**9), ("1.5 GiB", 3 * 2**29)]
)
def test_sizes(text, value):
    assert read("--kv-cache-memory-bytes", text).kv_cache_memory_bytes == value


def test_a_value_may_start_with_a_dash_and_repeated_flags_add_up():
    line = "--api-key -x_1 --api-key=--b --hf-overrides.a-b+ 1 --hf_overrides.a-b+=2 --port 1 --port 2 -- org/name"
    settings = read(*line.split())
    assert [key.get_secret_value() for key in settings.api_key] == ["-x_1", "--b"]
    assert (settings.hf_overrides, settings.port, settings.model) == ({"a-b": ["1", "2"]}, 2, "org/name")


def test_the_help_lists_the_settings_and_hides_vllms_other_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        read("--help")
    text = capsys.readouterr().out
    assert "--device {auto,cuda,cpu}" in text and "--no-enforce-eager" in text
    assert "--swap-space" not in text and "--trust-remote-code" not in text and "SUPPRESS" not in text


def test_variables():
    kubernetes = {"PAGEMILL_PORT": "tcp://10.0.0.1:8000", "PAGEMILL_SERVICE_PORT": "8000", "PAGEMILL_SERVICE_HOST": "x"}
    given = {"PAGEMILL_API_KEY": "one two\n", "PAGEMILL_DTYPE": "", "PAGEMILL_DETERMINISTIC": "1"}
    settings, notices = read_settings([], kubernetes | given | {"PAGEMILL_MAX_MODEL_LENGTH": "5"})
    assert (settings.port, settings.dtype, settings.deterministic) == (8000, "auto", True)
    assert [key.get_secret_value() for key in settings.api_key] == ["one", "two"] and "two" not in repr(settings)
    assert notices == ["PAGEMILL_MAX_MODEL_LENGTH is not a setting. Did you mean PAGEMILL_MAX_MODEL_LEN?"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_file_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "c.toml").write_text(CONFIG, encoding, newline=newline)
    wanted = Settings(
        model="org/name", max_model_len=32000, port=9, default_chat_template_kwargs={"enable_thinking": False}
    )
    assert read("--config", tmp_path / "c.toml") == wanted


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_modle_len = 5", "Did you mean max_model_len?"),
        ("[server]\nport = 5", "above any [table]"),
        ("port: 5", "line 1"),
        ("port =\xa05", "no-break"),
        ('port = "many"', "port in"),
        ("max-num-seqs = 1\nmax_num_seqs = 2", "twice"),
        ("max_num_seqs = true", "not be true or false"),
        ("api_key = secret", "not TOML"),
        ('api_key = ["secret", 5]', "api_key in"),
    ],
)
def test_a_bad_config_file_gets_one_line(tmp_path, text, words):
    (tmp_path / "c.toml").write_text(text, "utf-8")
    with pytest.raises(StartupError) as caught:
        read("--config", tmp_path / "c.toml")
    assert words in str(caught.value) and "\n" not in str(caught.value) and "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--api-keys=secret"], "Did you mean --api-key?"),
        (["model", "--apikey", "secret"], "--apikey is not a flag"),
        (["--api-key", ""], "should not be empty"),
        (["--pipeline-parallel-size", "2"], "--tensor-parallel-size"),
        (["--gpu-memory-utilization", "90"], "less than or equal to 1"),
        (["--target-step-ms", "nan"], "finite"),
        (["--override-generation-config", "[1]"], "dictionary"),
        (["--config", "no/such.toml"], "cannot be read"),
        (["one", "secret"], "More than one model"),
    ],
)
def test_a_bad_flag_gets_one_line(argv, words):
    with pytest.raises(StartupError) as caught:
        read(*argv)
    assert words in str(caught.value) and "secret" not in str(caught.value)


def test_an_empty_key_variable_does_not_leave_the_server_open():
    with pytest.raises(StartupError, match="PAGEMILL_API_KEY should not be empty"):
        read(PAGEMILL_API_KEY="")


def test_an_empty_config_file_gets_a_notice(tmp_path):
    (tmp_path / "c.toml").touch()
    assert "holds no settings" in read_settings(["--config", str(tmp_path / "c.toml")], {})[1][0]


def test_every_flag_is_documented():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text().replace("--no-", "--")
    assert [name for name in Settings.model_fields if f"`{flag_of(name)}" not in page] == []


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--api-key secret org/name", "after --api-key looks like a model"),
        ("--served-model-name qwen .", "after --served-model-name looks like a model"),
        ("org/name --enforce-eager true", "A switch takes no true or false"),
        ("--enforce-eager False", "A switch takes no true or false"),
        ("--enforce-eager=false", "--enforce-eager is a switch"),
        ("--port --host a", "--port needs a value"),
        ("--max-num 5", "--max-num is not a flag"),
    ],
)
def test_a_slip_on_the_command_line_is_named(argv, words):
    with pytest.raises(StartupError, match=words):
        read(*argv.split())


def test_a_flag_turns_a_files_quantization_off_and_true_is_no_port(tmp_path):
    (tmp_path / "c.toml").write_text('quantization = "int4"\nport = true\n')
    assert read("--config", tmp_path / "c.toml", "--port", 1, "--quantization", "none").quantization is None
    with pytest.raises(StartupError, match="should not be true or false"):
        read("--config", tmp_path / "c.toml")


@pytest.mark.parametrize("variable", ["VLLM_USE_V1", "PAGEMILL_CONFG"])
def test_a_variable_that_is_not_read_gets_a_notice(variable):
    (notice,) = read_settings([], {variable: "secret"})[1]
    assert variable in notice and "secret" not in notice


@pytest.mark.parametrize(
    ("line", "fits"), [("", True), ("named", False), ("-q none", False), ("-q int4", False), ("named -q auto", True)]
)
def test_only_the_default_model_is_quantised_unasked(line, fits):
    options = read(*line.split()).engine_options("folder")
    assert options.quantize_to_fit == fits and options.quantization != "auto"
