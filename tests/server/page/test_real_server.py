"""The live page on a real server, with a tiny model."""

from checkpoints import checkpoint
from servers import serve


def test_a_real_server_counts_a_request_but_shows_its_text_to_no_page_and_no_other_key():
    flags = ["--api-key", "swordfish", "other", "--hf-token", "swordfish", "--kernels", "torch"]
    with serve(checkpoint("hybrid"), *flags) as server:
        assert (server.http.get("/").status_code, server.http.get("/live").status_code) == (200, 401)
        server.http.headers["authorization"] = "Bearer swordfish"
        ask = {"prompt": "swordfish " * 40, "user": "swordfish", "max_tokens": 3, "ignore_eos": True}
        usages = [server.ok("/v1/completions", **ask)["usage"] for _ in range(3)]
        live = server.http.get("/live")
        server.http.headers["authorization"] = "Bearer other"
        assert server.ok("/v1/completions", **ask)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert (
            server.ok("/v1/completions", prompt="a", guided_choice=["swordfish"])["choices"][0]["text"] == "swordfish"
        )
        paths = [path for path, methods in server.http.get("/openapi.json").json()["paths"].items() if "get" in methods]
        for path in [*paths, "/health", "/metrics", "/version", "/openapi.json"]:
            reply = server.http.get(path.replace("{model}", "m"))
            assert reply.status_code == 200 and "swordfish" not in reply.text
    assert "/live" in paths
    assert (live.json()["status"], live.json()["output_tokens"]) == ("live", 9)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached and live.json()["stats"]["prefilled_tokens"] == 3 * usages[0]["prompt_tokens"] - cached
    assert all(p99 >= p50 > 0 for p50, p99 in live.json()["latency"].values())
