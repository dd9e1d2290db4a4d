"""What a token costs in `ort_mlx.generate`, counted on the CPU device so that all machines agree."""

import pytest
import small_decoders
from ort_mlx import generate
from ort_mlx.cli import report
from small_decoders import CACHES, KINDS, WIDTH, Reference, build, drawn, load, save

TOKENS = 8
ROW_BYTES = len(CACHES) * WIDTH * 4


def spelled(events):
    return "".join(it["event"] + " " for it in events)


def steady_events(model, contexts):
    replies = [generate(model, drawn(it), speculate=False) for it in contexts]
    while min(it.steps for it in replies) < 12:
        next(replies[0])
    list(zip(range(replies[0].steps), replies[0]))
    with report.collecting(count=True) as events:
        before = replies[0].steps
        while replies[0].steps < before + TOKENS:
            next(replies[0])
    return [it for it in events if it["event"] != "graph"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("others", [[], [5, 9]])
def test_a_token_waits_once_and_copies_no_cache_at_any_context(tmp_path, kind, others):
    model = load(save(tmp_path, build(kind)), device="cpu")
    short, long = (steady_events(model, [context, *others]) for context in (20, 1500))
    assert report.of_kind(short, "evaluation") == report.of_kind(long, "evaluation")
    # Scores and masks grow, but by less than a copy of one layer's keys would.
    peak = max(it["peak"] for it in report.of_kind(long, "cache"))
    assert peak < 1500 * WIDTH * 4 * (1 + len(others))
    # The wait is for the step before, so that each step runs while the caller takes a token.
    assert spelled(long) == "wait cache evaluation " * TOKENS
    assert [it["copied"] for it in report.of_kind(long, "cache")] == [0] * TOKENS
    primitives = report.of_kind(long, "evaluation")[0]["primitives"]
    writes = (
        {"Scatter" if others else "SliceUpdate": len(CACHES) // 2}
        if kind == "grouped"
        else {"SliceUpdate": len(CACHES)}
    )
    assert {
        name: primitives[name] for name in ("Scatter", "SliceUpdate", "Pad") if name in primitives
    } == writes


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_step_starts_before_the_last_has_ended_and_copies_no_cache(tmp_path, kind, monkeypatch):
    prompt, caches = drawn(9), [f"{layer}.{side}" for layer in range(16) for side in ("key", "value")]
    # The large output layer keeps each step running while the next is started.
    for name, value in {"VOCABULARY": 100_000, "LAYERS": 16, "CACHES": caches}.items():
        monkeypatch.setattr(small_decoders, name, value)
    ours = load(save(tmp_path, model := build(kind)), device="cpu")
    assert generate(ours, prompt, max_tokens=8, speculate=False).tokens() == Reference(model).greedy(
        prompt, 8
    )
    for context in 20, 600:
        events = steady_events(ours, [context])
        assert spelled(events) == "wait evaluation wait cache evaluation evaluation " * TOKENS
        assert [it["copied"] for it in report.of_kind(events, "cache")] == [0] * TOKENS


def test_small_heads_are_padded_once_and_not_for_each_token(tmp_path):
    ours = load(save(tmp_path, model := build("grouped", heads=4)), device="cpu")
    assert generate(ours, drawn(9), max_tokens=12).tokens() == Reference(model).greedy(drawn(9), 12)
    assert max(it["peak"] for it in report.of_kind(steady_events(ours, [1500]), "cache")) < 1500 * WIDTH * 4


@pytest.mark.parametrize("kind", KINDS)
def test_growing_copies_a_few_rows_for_each_token(tmp_path, kind):
    model, length = load(save(tmp_path, build(kind)), device="cpu", prefill_piece=16), 2300
    with report.collecting(count=True) as events:
        generate(model, drawn(length), max_tokens=1).tokens()
    assert (
        length * ROW_BYTES
        < sum(it["copied"] for it in report.of_kind(events, "cache"))
        < 5 * length * ROW_BYTES
    )
