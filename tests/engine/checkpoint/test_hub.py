"""The real hub library against a mock hub: over a transport that opens no socket, and on loopback for signals."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
from adapters import adapter
from checkpoints import checkpoint
from drafters import drafter_config
from gguf_files import converted, tower, vocabulary
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http
from seeing import sighted
from servers import COMMAND

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.downloads import USUAL, HubRefused
from pagemill.engine.checkpoint.hub import fetch, fetch_adapter, pinned
from pagemill.engine.checkpoint.identity import checkpoint_identity
from pagemill.engine.errors import StartupError
from pagemill.server.model import find_drafter, find_model, open_model
from pagemill.server.settings import Settings

MODEL = "maker/model"
CONFIG = {"model_type": "llama", "vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 1, "max_position_embeddings": 8}
SHARDS = {
    "model.language_model.norm.weight": "text[1].safetensors",
    "mtp.fc.weight": "mtp.safetensors",
    "model.visual.norm.weight": "vision.safetensors",
}
SMALL = {"config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
NEEDED = SMALL | {"model.safetensors.index.json", "text[1].safetensors", "mtp.safetensors"}
UNNEEDED = {"vision.safetensors", "pytorch_model.bin", "onnx/tokenizer.json", "vocab.json", "merges.txt", "README.md"}


class Hub:
    def __init__(self):
        self.files = {name: name for name in NEEDED | UNNEEDED}
        self.files["config.json"] = json.dumps(CONFIG)
        self.files["model.safetensors.index.json"] = json.dumps({"weight_map": SHARDS})
        self.commit, self.requests, self.sent, self.failure = "a" * 40, 0, [], None
        self.limited = lambda request: False

    def __call__(self, request):
        self.requests += 1
        if isinstance(self.failure, Exception):
            raise self.failure
        if self.limited(request):
            return httpx2.Response(429, headers={"RateLimit": '"api";r=0;t=55'})
        if self.failure:
            return httpx2.Response(self.failure[0], headers={"X-Error-Code": self.failure[1]})
        path = request.url.path
        files = {name: data.encode() if isinstance(data, str) else data for name, data in self.files.items()}
        oids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if "/tree/" in path:
            entries = [{"type": "file", "path": n, "size": len(self.files[n]), "oid": oid} for n, oid in oids.items()]
            return httpx2.Response(200, json=entries)
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            return httpx2.Response(200, json={"id": MODEL, "sha": self.commit, "siblings": siblings})
        commit, _, name = path.partition("/resolve/")[2].partition("/")
        self.sent += [name] * (request.method == "GET")
        return httpx2.Response(200, content=files[name], headers={"X-Repo-Commit": commit, "ETag": oids[name]})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    hub.waits = []
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=hub.waits.append))
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def refusal(model=MODEL, **options):
    with pytest.raises(StartupError) as caught:
        fetch(model, **options)
    assert "\n" not in str(caught.value)
    return caught


def test_only_the_needed_files_are_fetched(hub):
    folder = fetch(MODEL)
    assert sorted(hub.sent) == sorted(NEEDED) == sorted(os.listdir(folder))
    assert folder.name == hub.commit


def test_a_drafter_is_fetched_only_if_it_is_used_and_of_a_known_kind(hub):
    hub.files = {"config.json": json.dumps(drafter_config("dflash")), "model.safetensors": "weights", "dflash.py": ""}
    assert find_drafter(Settings(draft_model=MODEL, speculation="off")) is None and not hub.requests
    assert sorted(os.listdir(find_drafter(Settings(draft_model=f"{MODEL}@main")))) == [
        "config.json",
        "model.safetensors",
    ]
    hub.files["config.json"], hub.sent = json.dumps({"architectures": ["DSpineDraftModel"]}), []
    with pytest.raises(StartupError, match="is DSpine"):
        find_drafter(Settings(draft_model="maker/other"))
    assert hub.sent == ["config.json"]


def test_a_download_goes_to_the_folder_that_is_named_and_is_found_there(hub, tmp_path):
    settings = Settings(model=MODEL, download_dir=tmp_path / "mine")
    folder = find_model(settings)[1]
    assert folder.is_relative_to(tmp_path / "mine") and set(os.listdir(folder)) == NEEDED
    hub.requests = 0
    assert find_model(settings)[1] == folder and not hub.requests and not (tmp_path / "cache").exists()


def test_a_checkpoint_is_known_by_its_commit_or_else_by_its_files(hub, tmp_path):
    assert checkpoint_identity(fetch(MODEL)) == hub.commit
    copy = shutil.copytree(fetch(MODEL), tmp_path / "copy")
    before = checkpoint_identity(copy)
    (copy / "README.md").write_text("Notes")
    assert checkpoint_identity(copy) == before
    os.utime(copy / "mtp.safetensors", (1, 1))
    assert checkpoint_identity(copy) != before


def push_adapter(hub, commit):
    hub.commit = commit * 40
    hub.files = {"adapter_config.json": "{}", "adapter_model.safetensors": commit, "chat_template.jinja": commit}


def test_each_load_of_an_adapter_asks_the_hub_unless_it_names_a_cached_commit(hub):
    for commit, name in (("a", MODEL), ("b", MODEL), ("c", f"{MODEL}@refs/pr/1"), ("d", f"{MODEL}@refs/pr/1")):
        push_adapter(hub, commit)
        assert {path.name: path.read_text() for path in fetch_adapter(name, USUAL).iterdir()} == hub.files
    hub.requests = 0
    assert fetch_adapter(f"{MODEL}@{'a' * 40}", USUAL).name == "a" * 40 and not hub.requests


def test_a_cached_adapter_is_used_only_at_the_start_or_offline(hub, monkeypatch, caplog):
    push_adapter(hub, "a")
    folder = fetch_adapter(MODEL, USUAL)
    hub.failure = httpx2.ConnectError("No route")
    with pytest.raises(StartupError, match="No route"):
        fetch_adapter(MODEL, USUAL)
    assert fetch_adapter(MODEL, USUAL, or_cached=True) == folder and hub.commit in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_adapter(MODEL, USUAL) == folder


def test_every_replica_gets_the_commit_of_an_adapter_that_the_front_found(hub):
    from pagemill.server.cluster.launch import _replica_settings

    push_adapter(hub, "a")
    settings = Settings(model=str(checkpoint("hybrid")), lora_modules=[f"a={MODEL}", f"b={MODEL}@v1"])
    pinned = _replica_settings(settings, open_model(settings)).lora_modules
    assert pinned == [f"{name}={MODEL}@{hub.commit}" for name in "ab"]


def test_an_adapters_name_is_checked(hub, tmp_path):
    for name in (f"{MODEL}@", f"{MODEL}@../main", "@main"):
        with pytest.raises(StartupError, match="does not exist"):
            fetch_adapter(name, USUAL)
    assert not hub.requests
    push_adapter(hub, "a")
    folder = shutil.copytree(fetch_adapter(MODEL, USUAL), tmp_path / "tuned@2")
    assert fetch_adapter(str(folder), USUAL) == folder
    hub.commit, hub.files = "b" * 40, {"adapter_model.safetensors": "b"}
    with pytest.raises(StartupError, match=r"no adapter_config\.json"):
        fetch_adapter(MODEL, USUAL)


def test_dummy_weights_fetch_no_shard(hub):
    fetch(MODEL, weights=False)
    assert set(hub.sent) == SMALL


def test_a_slow_tokenizer_and_a_single_file(hub):
    del hub.files["tokenizer.json"], hub.files["model.safetensors.index.json"]
    hub.files["model.safetensors"] = "weights"
    assert {"vocab.json", "merges.txt", "model.safetensors"} < set(os.listdir(fetch(MODEL)))


@pytest.mark.parametrize("listing", [True, False])
def test_a_cached_model_costs_no_request(hub, listing):
    folder = fetch(MODEL)
    if not listing:
        shutil.rmtree(folder.parents[1] / "trees")
    hub.requests = 0
    assert fetch(MODEL) == folder and hub.requests == 0


def test_what_images_need_is_fetched_if_the_hub_can_be_reached(hub):
    config = CONFIG | {"model_type": "qwen3_5", "full_attention_interval": 1, "vision_config": {"depth": 1}}
    hub.files |= {"config.json": json.dumps(config), "preprocessor_config.json": "{}"}

    def vision_files(**settings):
        _, folder = find_model(Settings(model=MODEL, **settings))
        return [(folder / name).exists() for name in ("preprocessor_config.json", "vision.safetensors")]

    assert vision_files(language_model_only=True) == [False, False]
    hub.failure = httpx2.ConnectError("no route")
    assert vision_files() == [False, False]
    hub.failure = None
    assert vision_files() == [True, True]
    before = hub.requests
    assert vision_files() == [True, True] and hub.requests == before


def test_a_half_cached_model_is_completed_at_its_own_revision(hub):
    folder = fetch(MODEL, weights=False)
    (folder / "chat_template.jinja").unlink()
    hub.commit = "b" * 40
    assert fetch(MODEL) == folder and set(os.listdir(folder)) == NEEDED
    assert fetch(MODEL, "next").name == hub.commit


@pytest.mark.parametrize(
    ("change", "words"), [({"model_type": "bert"}, "bert"), ({"quantization_config": {"quant_method": "hqq"}}, "hqq")]
)
def test_an_unsupported_model_costs_only_its_config(hub, change, words):
    hub.files["config.json"] = json.dumps(CONFIG | change)
    assert refusal().match(words) and hub.sent == ["config.json"]


@pytest.mark.parametrize("absent", ["config.json", "model.safetensors.index.json", "mtp.safetensors"])
def test_a_repository_that_lacks_a_file(hub, absent):
    del hub.files[absent]
    assert refusal().match(f"has no {absent.removesuffix('.index.json')}")


@pytest.mark.parametrize(
    ("failure", "kind", "words"),
    [
        ((401, "RepoNotFound"), HubRefused, "HF_TOKEN"),
        ((403, ""), HubRefused, "HTTP 403"),
        ((403, "GatedRepo"), HubRefused, "gated"),
        ((404, "RevisionNotFound"), StartupError, "no revision 'v2'"),
        ((503, ""), StartupError, "503"),
        (httpx2.ConnectError("No route"), StartupError, "No route"),
    ],
)
def test_failures_are_told_apart(hub, failure, kind, words):
    hub.failure = failure
    caught = refusal(revision="v2")
    assert caught.type is kind and caught.match(words)


@pytest.mark.parametrize("listing", [True, False])
def test_half_cached_with_no_network(hub, listing):
    folder = fetch(MODEL, weights=False)
    if not listing:
        shutil.rmtree(folder.parents[1] / "trees")
    hub.failure = httpx2.ConnectError("No route")
    assert refusal().match("network")


@pytest.mark.parametrize("where", ["GET /revision/", "HEAD mtp.safetensors", "GET mtp.safetensors"])
@pytest.mark.parametrize("times", [2, 100])
def test_a_rate_limit_is_waited_out_or_named(hub, where, times):
    fetch(MODEL, weights=False)
    (method, part), refusals = where.split(), iter([True] * times)
    hub.limited = lambda request: request.method == method and part in request.url.path and next(refusals, False)
    if times == 2:
        assert set(os.listdir(fetch(MODEL))) == NEEDED and 56 in hub.waits
    else:
        assert refusal().match(r"limits the rate .*HTTP 429.*HF_TOKEN")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_ends_a_download_that_would_never_end(tmp_path, number, status):
    hub, stalled, over = Hub(), threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = hub(httpx2.Request(self.command, f"http://127.0.0.1{self.path}"))
            self.send_response(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET" and self.path.endswith("mtp.safetensors"):
                stalled.set()
                over.wait()
            elif self.command == "GET":
                self.wfile.write(reply.content)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{mock.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        env |= {"HF_HUB_DOWNLOAD_TIMEOUT": "600", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        process = subprocess.Popen(
            [*COMMAND, "serve", MODEL, "--port", "0", "--device", "cpu"],
            env=env,
            # A background job would otherwise inherit SIG_IGN.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        try:
            assert stalled.wait(120) and list(tmp_path.rglob("*.incomplete"))
            process.send_signal(number)
            assert process.wait(30) == status
        finally:
            process.kill()
            over.set()
            mock.shutdown()
    assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.ENOSPC, "full"), "disk is full"),
        (RuntimeError("IO Error: No space left on device (os error 28)"), "disk is full"),
        (OSError(errno.EROFS, "read-only"), "cannot be written"),
    ],
)
def test_a_full_or_read_only_disk_is_named(hub, monkeypatch, error, words):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(file_download, "http_get", fail)
    assert refusal().match(words)


def test_a_cache_that_a_tokenizer_began_is_completed_and_then_needs_no_network(hub):
    hub.files["generation_config.json"] = "{}"
    for file in SMALL:
        huggingface_hub.hf_hub_download(MODEL, file)
    assert set(os.listdir(fetch(MODEL))) == NEEDED | {"generation_config.json"}
    hub.requests = 0
    assert fetch(MODEL) and hub.requests == 0


def test_a_format_is_refused_though_only_a_file_of_its_own_names_it(hub):
    hub.files["hf_quant_config.json"] = json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}})
    assert refusal().match("W4A8_AWQ") and hub.sent == ["config.json", "hf_quant_config.json"]


def test_folders_never_reach_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model.safetensors").touch()
    assert fetch(str(tmp_path)) == fetch("~") == tmp_path.resolve()
    assert refusal("~/model.safetensors").match("is a file")
    for mistyped in (str(tmp_path / "modle"), "./modle", "models/qwen/4B", "my model", ""):
        assert refusal(mistyped).match("does not exist")
    assert refusal("maker/mod--el").match("valid name") and hub.requests == 0


@pytest.fixture
def gguf_hub(hub, tmp_path, monkeypatch):
    """The Q8_0 has an MTP head, and the Q4_K_M needs the separate one."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    whole = converted("hybrid-wide").changed(vocabulary(sighted()))
    contents = {"m-Q8_0.gguf": whole, "m-Q4_K_M.gguf": whole.only(r"(?!blk\.2\.)"), "mmproj-F16.gguf": tower()}
    contents["mtp-m-Q8_0.gguf"] = whole.only(r"blk\.2\.")
    hub.files = {name: each.write(tmp_path / name, lambda _: "BF16").read_bytes() for name, each in contents.items()}
    hub.files["config.json"] = json.dumps(CONFIG)
    hub.cached = lambda: {path.name for path in (tmp_path / "cache").glob("*/snapshots/*/*")}
    return hub


@pytest.mark.parametrize(
    ("tag", "images", "needed"),
    [(":Q8_0", True, {"m-Q8_0.gguf", "mmproj-F16.gguf"}), ("", False, {"m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"})],
)
def test_only_the_needed_gguf_files_are_fetched_and_only_once(gguf_hub, tag, images, needed):
    folder = fetch(MODEL + tag, images=images)
    assert gguf_hub.cached() == needed and read_config(folder).mtp_blocks
    assert pinned(MODEL + tag, folder) == (MODEL + tag, gguf_hub.commit)
    assert checkpoint_identity(folder) == f"{gguf_hub.commit}/{min(needed)}"
    gguf_hub.requests = 0
    assert fetch(MODEL + tag, images=images) == folder and not gguf_hub.requests


def test_ollamas_spellings_of_a_hub_name(gguf_hub):
    names = f"{MODEL}:Q4_K_M", f"hf.co/{MODEL}:q4_k_m", f"hf.co/{MODEL}", f"huggingface.co/{MODEL}:latest"
    assert len({fetch(name, weights=False) for name in names}) == 1


def test_a_plan_downloads_no_gguf_file(gguf_hub):
    config = json.loads((fetch(f"{MODEL}:Q4_K_M", weights=False, images=True) / "config.json").read_text())
    assert config["vision_config"] and config["has_mtp_head"] and not gguf_hub.cached()


def test_a_bad_gguf_file_is_refused_before_it_is_downloaded(gguf_hub):
    gguf_hub.files["m-Q8_0.gguf"] = gguf_hub.files["m-Q8_0.gguf"][:-100]
    gguf_hub.files["m-Q4_K_M.gguf"] = gguf_hub.files["m-Q4_K_M.gguf"].replace(b"qwen35", b"gemma3")
    assert refusal(f"{MODEL}:Q8_0").match("truncated") and refusal(MODEL).match("gemma3")
    assert refusal(f"{MODEL}:Q2_K").match("These tags do: Q4_K_M, Q8_0") and not gguf_hub.cached()


def test_a_cached_gguf_model_starts_without_the_network_or_its_mmproj(gguf_hub, caplog):
    folder = fetch(f"{MODEL}:Q8_0")
    gguf_hub.failure = httpx2.ConnectError("No route")
    assert read_config(fetch(f"{MODEL}:Q8_0", images=True)) == read_config(folder)
    assert "served without" in caplog.text and refusal(f"{MODEL}:Q4_K_M").match("cannot be downloaded")


def test_an_adapter_on_the_hub_is_merged_into_its_base_and_starts_again_offline(hub):
    from pagemill.server.cluster.launch import _replica_settings

    hub.files = {path.name: path.read_bytes() for path in adapter("attention")[0].iterdir()}
    model = open_model(settings := Settings(model=MODEL))
    assert (model.options.folder, model.merged.folder.name) == (str(checkpoint("hybrid")), hub.commit)
    pinned_to = _replica_settings(settings, model)
    assert (pinned_to.model, pinned_to.revision, pinned_to.base_model) == (MODEL, hub.commit, model.options.folder)
    hub.failure = httpx2.ConnectError("no network")
    assert open_model(settings).options == open_model(pinned_to).options == model.options
