"""Sampled tokens come as often as their probabilities say, and depend on the seed alone."""

import numpy as np
import pytest
from ort_mlx import generate
from small_decoders import KINDS, VOCABULARY, WIDTH, Reference, build, drawn, load, save

DRAWS = 2000
LOGITS = np.random.default_rng(0).normal(0, 1.5, VOCABULARY)


def probabilities(temperature=1, top_k=VOCABULARY, top_p=1, min_p=0):
    weights, order = np.exp(LOGITS / temperature), np.argsort(-LOGITS)
    weights[order[top_k:]] = 0
    weights[order[np.cumsum(weights[order]) - weights[order] > top_p * weights.sum()]] = 0
    weights[weights < min_p * weights.max()] = 0
    return weights / weights.sum()


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """Its logits are the same after any text."""
    model = build(
        "grouped", extra="logits = Add(words_by_rows, odds)", head=np.zeros((WIDTH, VOCABULARY)), odds=LOGITS
    )
    return load(save(tmp_path_factory.mktemp("fixed"), model), max_batch=100)


def test_frequencies_in_a_batch_of_mixed_settings(fixed):
    cases = [
        {"temperature": 1},
        {"temperature": 0.5},
        {"temperature": 2, "top_k": 5},
        {"temperature": 1.5, "top_p": 0.7},
        {"temperature": 1, "min_p": 0.2},
        {"temperature": 3, "top_k": 20, "top_p": 0.8, "min_p": 0.6},
        {"temperature": 5, "top_p": 0},
    ]
    seeds = range(10)
    replies = [
        [generate(fixed, [0], max_tokens=DRAWS // len(seeds), seed=seed, **it) for seed in seeds]
        for it in cases
    ]
    greedy = generate(fixed, [0], max_tokens=50)
    for settings, group in zip(cases, replies):
        counts = np.bincount([token for it in group for token in it.tokens()], minlength=VOCABULARY)
        expected = DRAWS * probabilities(**settings)
        kept = expected > 0
        assert not counts[~kept].any(), settings
        assert counts[expected > 10].all(), settings
        # Pearson's statistic, within four of its deviations.
        freedom = kept.sum() - 1
        assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() <= freedom + 4 * (
            2 * freedom
        ) ** 0.5, settings
    assert greedy.tokens() == [LOGITS.argmax()] * 50


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_the_same_reply_alone_and_in_a_batch(tmp_path, kind):
    model = load(save(tmp_path, build(kind)))

    def start(seed):
        return generate(
            model, drawn(5), max_tokens=30, temperature=1.2, top_p=0.95, repetition_penalty=1.1, seed=seed
        )

    alone = [start(seed).tokens() for seed in (1, 2, None, None)]
    assert len(set(map(tuple, alone))) == 4
    together = [start(1), generate(model, drawn(11)), start(2)]
    assert [it.tokens() for it in together[::2]] == alone[:2]


@pytest.mark.parametrize("penalty", [0.7, 1.6])
@pytest.mark.parametrize("together", [False, True])
def test_repetition_penalty(tmp_path, penalty, together):
    def adjust(logits, tokens):
        seen = np.isin(range(VOCABULARY), tokens)
        return np.where(seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)

    ours, reference = load(save(tmp_path, model := build("grouped"))), Reference(model)
    replies = [
        generate(ours, drawn(4), max_tokens=30, repetition_penalty=it) for it in [penalty, 1][: 1 + together]
    ]
    want = [reference.greedy(drawn(4), 30, adjust), reference.greedy(drawn(4), 30)]
    assert want[0] != want[1]
    assert [it.tokens() for it in replies] == want[: len(replies)]
