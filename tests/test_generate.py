"""`ort_mlx.generate` gives the CPU provider's tokens: alone, in a batch, rewound and with speculation."""

import gc
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ort_mlx
import pytest
from harness import ALL_ON_MLX, RUNTIME, session_options
from onnx import helper
from ort_mlx import generate
from ort_mlx.cli import report
from ort_mlx.generation._batches import DeviceBatch
from small_decoders import (
    CONTEXT,
    KINDS,
    VOCABULARY,
    WIDTH,
    Reference,
    assert_follows,
    build,
    drawn,
    load,
    save,
)

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def pair(tmp_path):
    """Makes a model of ours and its reference."""

    def make(kind, options=None, **form):
        model = build(kind, **form)
        folder = save(tmp_path / str(len(list(tmp_path.iterdir()))), model)
        return load(folder, **options or {}), Reference(model)

    return make


def newest_cache():
    return ort_mlx.memory()[-1]["cache"]


@each_kind
@pytest.mark.parametrize(("prompt", "piece"), [(1, 512), (9, 4), (8, 4), (250, 100)])
def test_alone(pair, kind, prompt, piece):
    model, reference = pair(kind, {"prefill_piece": piece})
    reply = generate(model, drawn(prompt), max_tokens=24, speculate=False)
    assert reply.tokens() == reference.greedy(drawn(prompt), 24)
    assert (reply.finish_reason, reply.steps) == ("length", -(-prompt // piece) + 23)


@pytest.mark.parametrize(
    "attributes", [", local_window_size = 5", ", local_window_size = 5, sliding_window_cache = 1"]
)
@pytest.mark.skipif(RUNTIME < (1, 30), reason="the attribute is newer")
def test_a_sliding_window_can_be_batched_and_rewound(pair, attributes):
    model, _ = pair("grouped", attributes=attributes)
    reference = Reference(build("grouped", attributes=", local_window_size = 5"))
    prompts = [drawn(12), drawn(3, 1)]
    replies = [generate(model, it, max_tokens=12 + len(it)) for it in prompts]
    assert [it.tokens() for it in replies] == [reference.greedy(it, 12 + len(it)) for it in prompts]
    generate(model, drawn(20), max_tokens=9).tokens()
    reply = generate(model, drawn(20)[:8], max_tokens=5)
    assert (reply.tokens(), reply.reused_tokens) == (reference.greedy(drawn(20)[:8], 5), 7)


@each_kind
def test_it_stops_at_an_end_token_and_at_the_context(tmp_path, kind):
    want = Reference(model := build(kind)).greedy(drawn(5), 12)
    end = want[6]
    reply = generate(ours := load(save(tmp_path, model, eos_token_id=[end])), drawn(5))
    assert (reply.tokens(), reply.finish_reason) == (want[: want.index(end)], "stop")
    reply = generate(ours, drawn(CONTEXT - 3), max_tokens=None, end_tokens=[])
    assert (len(reply.tokens()), reply.finish_reason) == (3, "length")


@each_kind
def test_sequences_join_and_leave_a_batch(pair, kind):
    model, reference = pair(kind, {"prefill_piece": 64})
    cases = [(drawn(7, 1), 40), (drawn(2, 2), 9), (drawn(240, 3), 30), (drawn(12, 4), 25), (drawn(1, 5), 1)]
    with report.collecting(count=True) as events:
        replies = [generate(model, prompt, max_tokens=count) for prompt, count in cases[:2]]
        dropped = generate(model, drawn(30, 6))
        for _ in range(4):
            next(replies[0])
        replies += [generate(model, prompt, max_tokens=count) for prompt, count in cases[2:]]
        for _ in range(9):
            next(dropped)
        dropped.close()
        got = [it.tokens() for it in replies]
    assert got == [reference.greedy(*it) for it in cases]
    assert (len(dropped.tokens()), dropped.finish_reason) == (9, "closed")
    assert len(report.of_kind(events, "cache")) < 0.6 * sum(map(len, got))


@each_kind
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-4), ("f2", 3e-2)])
def test_logits_alone_in_a_batch_and_of_guesses(pair, kind, dtype, tolerance):
    # Three layers of sharp attention magnify rounding.
    (model, reference), (twin, _) = pair(kind, dtype=dtype), pair(kind, dtype=dtype)
    for settings in {}, {"draft": twin}:
        reply = generate(model, drawn(6), max_tokens=12, logits=True, **settings)
        assert_follows(reply, reference, drawn(6), tolerance)
    prompts = [drawn(3, 1), drawn(17, 2), drawn(8, 3)]
    replies = [generate(model, it, max_tokens=len(it), logits=len(it) > 3) for it in prompts]
    assert [it.logits for it in replies[0]] == [None] * 3
    for reply, prompt in zip(replies[1:], prompts[1:]):
        assert_follows(reply, reference, prompt, tolerance)


def test_max_batch_lets_the_others_wait(pair):
    model, reference = pair("grouped", {"max_batch": 2})
    replies = [generate(model, drawn(4, seed), max_tokens=6) for seed in range(5)]
    next(replies[0])
    assert [it.steps > 0 for it in replies] == [True, True, False, False, False]
    assert [it.tokens() for it in replies[::-1]] == [
        reference.greedy(drawn(4, it), 6) for it in range(5)[::-1]
    ]


@each_kind
def test_threads_share_a_model(pair, kind):
    model, reference = pair(kind)
    cases = [(drawn(1 + 5 * seed, seed), 8 + seed) for seed in range(12)]

    def answer(case):
        next(generate(model, case[0]))
        return generate(model, case[0], max_tokens=case[1]).tokens()

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(answer, cases)) == [reference.greedy(*it) for it in cases]


@each_kind
def test_a_prompt_rewinds_the_last_cache_to_what_they_share(pair, kind):
    model, reference = pair(kind)
    text = drawn(20) + generate(model, drawn(20), max_tokens=10).tokens()
    other = (text[13] + 1) % VOCABULARY
    for prompt, reused in ([*text, 1, 2], 29), ([*text[:13], other, 5], 13), (text[:13], 12), (text[:1], 0):
        reply = generate(model, prompt, max_tokens=10)
        assert (reply.tokens(), reply.reused_tokens) == (reference.greedy(prompt, 10), reused)


@each_kind
def test_caches_are_counted_and_given_back(pair, kind):
    model, reference = pair(kind, {"compile": "never"})
    reply, rows = generate(model, drawn(600), max_tokens=6), 2 * 3 * WIDTH * 4
    next(reply)
    ort_mlx.release_memory()
    assert 600 * rows <= newest_cache() <= 1024 * rows
    assert reply.tokens() == reference.greedy(drawn(600), 6)
    ort_mlx.release_memory()
    assert newest_cache() == 0
    again = generate(model, drawn(600), max_tokens=6)
    assert (again.tokens(), again.reused_tokens) == (reply.tokens(), 0)

    sessions = len(ort_mlx.memory())
    next(abandoned := generate(model, drawn(9)))
    gc.disable()
    try:
        del model, reply, again, abandoned
        assert len(ort_mlx.memory()) == sessions - 1
    finally:
        gc.enable()


@each_kind
@pytest.mark.parametrize("logits", ["all", "last", "hidden last"])
def test_speculation_from_the_prompt(pair, kind, logits):
    # Without positions, a text soon comes round again.
    still = {
        "places": np.zeros((CONTEXT, WIDTH)),
        "cos": np.ones((CONTEXT, 32)),
        "sin": np.zeros((CONTEXT, 32)),
    }
    model, reference = pair(kind, logits=logits, **still)
    reply = generate(model, drawn(6), max_tokens=120)
    assert reply.tokens() == reference.greedy(drawn(6), 120)
    assert reply.steps == 121 if logits == "hidden last" else reply.steps < 100


@each_kind
@pytest.mark.parametrize("settings", [{}, {"temperature": 0.9, "seed": 1, "repetition_penalty": 1.2}])
def test_speculation_from_a_draft(pair, kind, settings):
    (model, _), (twin, _), (stranger, _) = pair(kind), pair(kind), pair("grouped", seed=1)
    contrary, _ = pair(kind, extra="logits = Neg(words_by_rows)")
    want = generate(model, drawn(6), max_tokens=100, **settings, speculate=False).tokens()
    for draft, most_steps, most_draft_steps in (
        (twin, 20, 80),
        (stranger, 100, 400),
        (contrary, 100, 400 if settings else 50),
    ):
        with report.collecting(count=True) as events:
            reply = generate(model, drawn(6), max_tokens=100, **settings, draft=draft)
            assert reply.tokens() == want
        assert reply.steps <= most_steps
        assert len(report.of_kind(events, "cache")) - reply.steps <= most_draft_steps


@each_kind
def test_a_model_of_several_partitions_goes_through_run(tmp_path, kind):
    folder = save(tmp_path, model := build(kind))
    ours = ort_mlx.load_model(folder, session_options(), cpu_nodes="y1", prefill_piece=4, **ALL_ON_MLX)
    reference = Reference(model)
    assert not ours.keeps_cache_on_device
    prompts = [drawn(9), drawn(3, 1)]
    with report.collecting(count=True) as events:
        replies = [generate(ours, it, max_tokens=20, draft=ours) for it in prompts]
        assert [it.tokens() for it in replies] == [reference.greedy(it, 20) for it in prompts]
    assert any("Matmul" in it["primitives"] for it in report.of_kind(events, "evaluation"))
    reply = generate(ours, [*drawn(3, 1), 7, 7], max_tokens=5)
    assert reply.tokens() == reference.greedy([*drawn(3, 1), 7, 7], 5)


@pytest.mark.skipif(RUNTIME < (1, 27), reason="the bodies are partitions of their own")
def test_a_model_that_branches_on_the_length_gets_its_prompt_whole(pair):
    # The cache of a long prompt differs from that of its pieces, as with LongRoPE.
    branch = """is_long = Greater(length, one)
        logits = If(is_long) <then_branch = t () => (float[B, R, V] a) { a = Neg(words_by_rows) },
                              else_branch = e () => (float[B, R, V] b) { b = Identity(words_by_rows) }>"""
    model, reference = pair("grouped", {"prefill_piece": 2}, extra=branch)
    prompts = [drawn(1), drawn(9, 1)]
    replies = [generate(model, it, max_tokens=6) for it in prompts]
    assert [it.tokens() for it in replies] == [reference.greedy(it, 6) for it in prompts]
    assert [it.steps for it in replies] == [6, 6]


def test_a_model_that_looks_at_its_last_position_gets_its_prompt_whole(tmp_path):
    # LongRoPE, for providers that have no If.
    model = build("joined")
    lookup = next(it for it in model.graph.node if it.output == ["place"])
    lookup.input[1] = "moved"
    model.graph.node.insert(0, helper.make_node("Add", ["position_ids", "greatest"], ["moved"]))
    model.graph.node.insert(0, helper.make_node("ReduceMax", ["position_ids"], ["greatest"]))
    ours, reference = load(save(tmp_path, model), prefill_piece=2), Reference(model)
    for prompt in drawn(9), drawn(7):
        assert_follows(generate(ours, prompt, max_tokens=1, logits=True), reference, prompt, 1e-4)


def test_a_model_that_gives_a_batch_one_length_is_not_batched(tmp_path):
    model = build("grouped")
    counting = next(it for it in model.graph.node if it.output == ["count"])
    counting.input[0] = "whole"
    model.graph.node.insert(0, helper.make_node("Max", ["attention_mask", "one"], ["whole"]))
    ours, prompts = load(save(tmp_path, model)), [drawn(9), drawn(3, 1)]
    replies = [generate(ours, it, max_tokens=8) for it in prompts]
    assert [it.tokens() for it in replies] == [Reference(model).greedy(it, 8) for it in prompts]


@pytest.mark.parametrize("others", [0, 2])
def test_an_overflow_of_float16_is_computed_again(pair, others):
    rng = np.random.default_rng(0)
    words, values, mixing = rng.normal(size=(VOCABULARY, WIDTH)), np.eye(WIDTH), np.eye(WIDTH)
    words[:, 0], values[0, 0], mixing[0, 0] = 0, 20_000, 1e-5
    form = {"words": words, "places": np.zeros((CONTEXT, WIDTH)), "v0": values, "o0": mixing}
    early = Reference(build("joined", **form)).greedy(drawn(5), 8)
    late = next(it for it in early[2:] if it not in drawn(5) + early[:2])
    # The first layer's values overflow for that token alone.
    words[late, 0] = 1000
    model, reference = pair("joined", {"precision": "fp16"}, **form)
    prompts = [drawn(5), *(drawn(5)[it:] for it in range(1, 1 + others))]
    replies = [generate(model, it, max_tokens=12) for it in prompts]
    next(replies[0])
    assert not replies[0]._sequence.precautions["keeps_range"]
    assert [it.tokens() for it in replies] == [reference.greedy(it, 12) for it in prompts]
    assert replies[0]._sequence.precautions["keeps_range"]


@each_kind
def test_any_order_of_opening_reading_and_closing(pair, kind, seeds):
    (model, _), (draft, _), (alone, _) = (
        pair(kind, {"prefill_piece": 5, "max_batch": 3}),
        pair(kind),
        pair(kind),
    )
    for seed in seeds[::5]:
        rng, replies = random.Random(seed), []
        for turn in range(40):
            action = rng.choice(["open", "close", "release", *["read"] * 7]) if replies else "open"
            if action == "open":
                prompt = drawn(rng.randint(0, 9)) + drawn(rng.randint(1, 4), turn) * rng.randint(1, 3)
                settings = {
                    "max_tokens": rng.randint(1, 12),
                    "end_tokens": [rng.randrange(VOCABULARY)],
                    "seed": turn,
                }
                settings |= rng.choice([{}, {"temperature": 1, "top_k": 4}, {"repetition_penalty": 1.3}])
                reply = generate(model, prompt, draft=rng.choice([None, draft]), **settings)
                replies.append((reply, generate(alone, prompt, speculate=False, **settings).tokens()))
            elif action == "release":
                ort_mlx.release_memory()
            elif action == "close":
                rng.choice(replies)[0].close()
            else:
                next(rng.choice(replies[-4:])[0], None)
        for reply, want in replies:
            got = reply.tokens()
            assert got == want[: len(got)], f"seed {seed}"
            assert len(got) == len(want) or not reply._close.alive, f"seed {seed}"


def test_an_interrupt_leaves_the_replies_whole(pair, monkeypatch):
    model, reference = pair("grouped")
    replies = [generate(model, drawn(4 + it, it), max_tokens=15) for it in range(2)]
    for _ in range(5):
        next(replies[0])
    advance = DeviceBatch.advance

    def interrupted(batch, step):
        advance(batch, step)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DeviceBatch, "advance", interrupted)
        replies[0].tokens()
    assert [it.tokens() for it in replies] == [reference.greedy(drawn(4 + it, it), 15) for it in range(2)]


def test_the_process_may_exit_while_a_step_runs(tmp_path):
    code = "import sys, ort_mlx\nreply = ort_mlx.generate(sys.argv[1], [1, 2])\nprint(next(reply).id)"
    folder = save(tmp_path, model := build("grouped"))
    printed = subprocess.check_output([sys.executable, "-c", code, folder], text=True)
    assert [int(printed)] == Reference(model).greedy([1, 2], 1)
