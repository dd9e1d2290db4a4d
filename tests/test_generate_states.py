"""`ort_mlx.generate` with a recurrent state beside the cache, which cannot be rewound."""

import ort_mlx
import pytest
from harness import ALL_ON_MLX, RUNTIME, session_options
from ort_mlx import generate
from ort_mlx.cli import report
from small_decoders import Reference, assert_follows, build, drawn, load, save

pytestmark = pytest.mark.skipif(RUNTIME < (1, 28), reason="the ops are newer")


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path, build("hybrid"))


@pytest.fixture
def reference():
    return Reference(build("hybrid"))


@pytest.mark.parametrize(("prompt", "piece"), [(1, 512), (9, 2), (40, 17)])
def test_alone(folder, reference, prompt, piece):
    reply = generate(load(folder, prefill_piece=piece), drawn(prompt), max_tokens=12, logits=True)
    assert_follows(reply, reference, drawn(prompt))


def test_a_repeating_text_is_not_guessed_at(folder, reference):
    model, prompt = load(folder), drawn(5) * 4
    reply = generate(model, prompt, max_tokens=30)
    assert (reply.tokens(), reply.steps) == (reference.greedy(prompt, 30), 30)
    with pytest.raises(ValueError, match="has a recurrent state, so it cannot speculate"):
        generate(model, prompt, draft=model)


def test_sequences_join_and_leave_a_batch(folder, reference):
    model, prompts = load(folder, max_batch=3, prefill_piece=8), [drawn(n, n) for n in (12, 3, 20, 7, 1)]
    replies = [generate(model, it, max_tokens=4 + len(it)) for it in prompts]
    assert [it.tokens() for it in replies] == [reference.greedy(it, 4 + len(it)) for it in prompts]
    assert model._decoder.can_batch


@pytest.mark.parametrize("ending", ["length", "stop", "closed"])
def test_only_a_text_that_goes_on_reuses_the_state(folder, reference, ending):
    model, prompt = load(folder), drawn(9)
    want = reference.greedy(prompt, 12)
    last = next(n for n in range(3, 12) if want[n] not in want[:n])
    settings = {"max_tokens": last + 1} if ending == "length" else {"end_tokens": [want[last]]}
    with generate(model, prompt, **settings) as first:
        list(zip(range(2) if ending == "closed" else range(99), first))
    assert first.finish_reason == ending

    longer = [*prompt, *want, *drawn(3, 1)]
    for text, is_reused in (longer, True), (longer[:-2], False), ([*longer[:4], *drawn(30, 2)], False):
        reply = generate(model, text, max_tokens=5)
        assert (reply.tokens(), reply.reused_tokens > 0) == (reference.greedy(text, 5), is_reused)


def test_through_run(folder, reference):
    model = ort_mlx.load_model(
        folder, session_options(), cpu_nodes="LinearAttention", prefill_piece=4, **ALL_ON_MLX
    )
    assert not model.keeps_cache_on_device
    assert_follows(generate(model, drawn(9), max_tokens=6, logits=True), reference, drawn(9))


def test_a_state_of_no_fixed_size_is_named(tmp_path):
    model = build("hybrid")
    model.graph.input[-1].type.tensor_type.shape.dim[2].dim_param = "free"
    with pytest.raises(ValueError, match=r'"past.3.recurrent".*expected a state of a fixed size'):
        load(save(tmp_path, model))


def test_in_float16_the_states_keep_their_type_and_are_not_watched(tmp_path):
    model = build("hybrid", dtype="f2")
    ours, prompt = load(save(tmp_path, model)), drawn(9)
    assert_follows(generate(ours, prompt, max_tokens=5, logits=True), Reference(model), prompt, 8 * 2**-11)
    counts = []
    for it in ours, load(save(tmp_path / "plain", build("grouped", dtype="f2"))):
        with report.collecting(count=True) as events:
            generate(it, drawn(3, 1), max_tokens=4, speculate=False).tokens()
        counts.append(report.of_kind(events, "evaluation")[-1]["primitives"]["Max"])
    assert counts[0] == counts[1]
