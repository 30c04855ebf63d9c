"""Drafts change how many steps a reply takes, and nothing else."""

import pytest
import torch
from checkpoints import oracle, tensors_of
from engines import assert_greedy, engine_for, finish, options_for, prompt_of, request_for
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.sequence import EngineSequence
from pagemill.engine.start import startup
from pagemill.engine.step_input import step_input
from pagemill.kernels.reference.deltanet import State
from pagemill.scheduler.plan import Plan, Row
from pagemill.scheduler.sequence import Sequence

# The first block boundary comes six tokens after this prompt.
PROMPT = prompt_of(58)
SEEDED = Sampling(temperature=0.9, top_k=30, top_p=0.95, presence_penalty=1.5, frequency_penalty=0.3, seed=5)


class OneSlot:
    """Runs a sequence without the scheduler, so that a test can dictate the drafts."""

    def __init__(self, kernels):
        self.runner = startup.start(
            options_for(
                "hybrid", kernels=kernels, speculation="ngram", num_speculative_tokens=15, kv_cache_memory_bytes=2**24
            )
        ).runner

    def begin(self, sampling):
        self.runner.pool.words.fill_(torch.nan)
        request = request_for(PROMPT, 99, sampling)
        self.record = EngineSequence(0, request, sampling.seed, salt="", plain=False, scored=None, final_shift=0)
        self.sequence, self.logprobs = Sequence(0, list(PROMPT), 99, slot=0), []
        states = [(0, index, 3 + index) for index in range(self.runner.limits.state_blocks)]
        row = Row(self.sequence, 0, 0, len(PROMPT), samples=True)
        self._run(Plan(prefill=[row], admitted=[self.sequence], state_edits=states, kv_edits=[(0, 0, 2), (0, 1, 1)]))

    def decode(self, ngram_drafts=()):
        row = Row(
            self.sequence, 0, 10**6, 1 + len(ngram_drafts), samples=True, known=False, ngram_drafts=tuple(ngram_drafts)
        )
        return self._run(Plan(decode=[row]))

    def state(self):
        """Returns the last layer's state matrix, with its update buffer applied."""
        slots, pool = self.runner.tables.slots, self.runner.pool
        state = State(pool.layout.state_layers - 1, 0, slots, pool)
        matrix = state.matrix
        for entry in range(int(slots.num_updates[0])):
            key, correction = state.updates[:, entry].unbind(1)
            matrix = matrix * state.decays[:, entry, None, None] + key[:, :, None] * correction[:, None]
        return matrix

    def _run(self, plan):
        samples = self.runner.sample(self.runner.forward(step_input(plan, {0: self.record}, ())), {})
        (tokens,) = samples.tokens()
        self.sequence.tokens += tokens
        self.logprobs += [logprob.top_values for logprob in samples.logprobs(0, len(tokens))]
        return tokens


@pytest.mark.parametrize("kernels", ["torch", "cpu", "triton"])
def test_every_count_of_accepted_drafts_leaves_the_state_and_logits_of_plain_decoding(kernels):
    plain, states = OneSlot("torch"), {}
    plain.begin(SEEDED)
    for _ in range(68):
        plain.decode()
        states[len(plain.sequence.tokens)] = plain.state()

    drafted = OneSlot(kernels)
    drafted.begin(SEEDED)
    rounds = [(3, 2), (0, 0), (15, 12), (3, 0), (1, 1), (3, 1)]
    # Triton's interpreter is too slow for this part.
    if kernels != "triton":
        rounds += [(0, 0)] * 5 + [(depth, right) for depth in (1, 2, 3) for right in range(depth + 1)] + [(15, 15)]
    for depth, right in rounds:
        truth = plain.sequence.tokens[len(drafted.sequence.tokens) :][: depth + 1]
        ngram_drafts = [token + (index == right) for index, token in enumerate(truth[:depth])]
        assert drafted.decode(ngram_drafts) == truth[: right + 1]
        torch.testing.assert_close(drafted.state(), states[len(drafted.sequence.tokens)], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(drafted.logprobs, plain.logprobs[: len(drafted.logprobs)], atol=2e-4, rtol=0)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    "kind, method", [("hybrid", "mtp"), ("hybrid", "ngram"), ("llama", "ngram"), ("hybrid", "auto")]
)
def test_greedy_and_seeded_text_is_the_same_with_drafts(kind, method, overlaps):
    # At this temperature the noise decides each token, so even a random MTP head drafts correctly.
    hot = Sampling(temperature=30, seed=1)
    cases = [(prompt_of(30) * 2, Sampling(temperature=0)), (prompt_of(61), SEEDED), (prompt_of(5), hot)]
    # This bias makes the text repeat, so n-gram drafts are accepted too.
    cases.append(([5, 6] * 9, Sampling(temperature=1, seed=2, logit_bias={5: 30.0, 6: 30.0})))
    requests = [request_for(prompt, 37, sampling) for prompt, sampling in cases]
    engine = engine_for(kind, overlaps, speculation=method)
    replies, expected = finish(engine, requests), finish(engine_for(kind), requests)
    assert_greedy(kind, requests[0], replies[0])
    for reply, plain in zip(replies, expected):
        assert reply.tokens == plain.tokens
        assert reply.values == pytest.approx(plain.values, abs=1e-3)
    stats = engine.stats()
    assert method == "auto" or stats.accepted_tokens > 0


def test_logits_come_in_bounded_slabs_and_every_row_keeps_its_drafts(monkeypatch):
    hot = [Sampling(temperature=30, seed=seed, logit_bias={seed: 60.0}) for seed in range(5)]
    requests = [request_for(prompt_of(4 + index), 9, sampling) for index, sampling in enumerate(hot)]
    expected, engine, sizes = finish(engine_for("hybrid"), requests), engine_for("hybrid", speculation="mtp"), []
    sampler = engine.runner._sampler
    draw = sampler._draw
    monkeypatch.setattr("pagemill.engine.runner.sampler.LOGIT_ROWS", 9)
    monkeypatch.setattr(sampler, "_draw", lambda logits, *rest: sizes.append(len(logits)) or draw(logits, *rest))
    for reply, plain in zip(finish(engine, requests), expected):
        assert reply.tokens == plain.tokens and reply.values == pytest.approx(plain.values, abs=1e-3)
    assert sizes[1:4] == [8, 8, 4] and max(sizes) <= 9


def test_a_stop_token_among_accepted_drafts_ends_the_reply_there():
    hot, engine = Sampling(temperature=1000, seed=3), engine_for("hybrid", overlaps=True, speculation="mtp")
    (whole,) = finish(engine, [request_for(prompt_of(9), 12, hot)])
    assert engine.stats().accepted_tokens >= 6
    for stop in whole.tokens[1:6]:
        (reply,) = finish(engine, [request_for(prompt_of(9), 12, hot, stop_tokens=[stop])])
        assert (reply.tokens, reply.finish) == (whole.tokens[: whole.tokens.index(stop) + 1], "stop")
        assert len(reply.logprobs) == len(reply.tokens)


def test_the_mtp_head_drafts_as_its_definition_says(monkeypatch):
    """The oracle is transformers' own layer, fed `fc(embedding of token t + 1, hidden state t)` from position 0."""
    model, tensors = oracle("hybrid").model, {name: value.float() for name, value in tensors_of("hybrid").items()}
    layer = qwen.Qwen3_5DecoderLayer(model.config, model.config.layer_types.index("full_attention")).eval()
    layer.load_state_dict({name: tensors[f"mtp.layers.0.{name}"] for name in layer.state_dict()})

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + tensors[f"mtp.{name}.weight"], 1e-6)

    @torch.no_grad()
    def head(tokens, hidden):
        embedded = norm(model.embed_tokens(torch.tensor(tokens)), "pre_fc_norm_embedding")
        x = (torch.cat((embedded, norm(hidden, "pre_fc_norm_hidden")), -1) @ tensors["mtp.fc.weight"].T)[None]
        angles = model.rotary_emb(x, torch.arange(len(tokens)).expand(3, 1, -1))
        mask = torch.full((len(tokens),) * 2, -torch.inf).triu(1)[None, None]
        return norm(layer(x, position_embeddings=angles, attention_mask=mask)[0, -1:], "norm")

    engine = engine_for(
        "hybrid", kernels="torch", speculation="mtp", num_speculative_tokens=2, max_num_batched_tokens=50
    )
    mtp, drafted = engine.runner.drafters["mtp"], []
    original = type(mtp).forward
    monkeypatch.setattr(type(mtp), "forward", lambda *args: drafted.append(original(*args)) or drafted[-1])
    prompt = prompt_of(140)
    # In the second run, the hidden state before the first token comes from the prefix cache.
    for cached in (0, 128):
        drafted.clear()
        (reply,) = finish(engine, [request_for(prompt, 6, hints=[128])])
        assert reply.cached_tokens == cached
        with torch.no_grad():
            hidden = model(torch.tensor([prompt])).last_hidden_state[0]
        first = head(prompt[1:] + reply.tokens[:1], hidden)
        torch.testing.assert_close(drafted[0], first, atol=1e-3, rtol=0)
        guess = int(
            engine.runner.kernels.linear(drafted[0], engine.runner.draft_head.rest)[
                0, : engine.runner.token_count
            ].argmax()
        )
        second = head([*prompt[1:], reply.tokens[0], guess], torch.cat((hidden, first)))
        torch.testing.assert_close(drafted[1], second, atol=1e-3, rtol=0)
