"""`ort_mlx.finetune` learns, and the CPU provider gets the same losses from what it saves."""

import json

import numpy as np
import onnx
import ort_mlx
import pytest
from chat_models import CHARACTERS
from harness import assert_same, parse
from made_up_tasks import write
from ort_mlx.cli import report
from ort_mlx.training import _language, _partition
from small_decoders import Reference, assert_follows, build, load
from tuning import (
    ANSWERS,
    WORDS,
    OnCpu,
    decoder,
    encoder,
    finetune,
    in_4_bits,
    log_softmax,
    results_on_cpu,
    trained_weights,
)


def ids(text):
    return [CHARACTERS.index(it) for it in text]


def loss_on(session, texts):
    """A text is a list of parts, of which every second is learned. Each token has a run of its own."""
    reference, terms = Reference(session), []
    for parts in texts:
        tokens, marks = ids("".join(parts)), [n % 2 for n, it in enumerate(parts) for _ in it]
        scored = (at for at in range(1, len(tokens)) if marks[at])
        terms += [-log_softmax(reference.logits(tokens[:at]))[tokens[at]] for at in scored]
    return np.mean(terms)


def merged(model):
    """As optimum writes a decoder with and without a past."""
    inner = onnx.helper.make_graph(model.graph.node, "branch", [], model.graph.output)
    results = [it.name for it in model.graph.output]
    for node in inner.node:
        for names in node.input, node.output:
            names[:] = [f"inner.{it}" if it in results else it for it in names]
    for it in inner.output:
        it.name = f"inner.{it.name}"
    del model.graph.node[:]
    model.graph.node.append(
        onnx.helper.make_node("If", ["use_cache_branch"], results, then_branch=inner, else_branch=inner)
    )
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    )
    return model


DECODERS = {
    "grouped": lambda: build("grouped"),
    "joined": lambda: build("joined"),
    "merged": lambda: merged(build("joined")),
    "hybrid": lambda: build("hybrid"),
    "4 bits": lambda: in_4_bits(build("grouped")),
    "4 bits in float16": lambda: in_4_bits(build("grouped", dtype="f2")),
    "last logits only": lambda: build("grouped", logits="last"),
    "capped logits": lambda: build("grouped", extra="c = Tanh(words_by_rows) logits = Mul(c, cap)", cap=9),
    "another last op": lambda: build("grouped", extra="logits = Selu(words_by_rows)"),
}


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_learns_and_its_saved_forms_agree(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(_language, "_LOGITS_AT_ONCE", 1)
    model, held = decoder(tmp_path / "model", DECODERS[kind]()), ANSWERS[:5]
    data, validation = write(tmp_path / "data", ANSWERS[5:]), write(tmp_path / "held", held)
    losses = finetune(model, data, tmp_path / "out", validation=validation, steps=12, batch_size=5)
    before, after = losses.validation.values()
    assert len(losses.training) == 12 and after < before / 2
    texts = [[f"u:{it['prompt']}\na:", f"{it['completion']}\n"] for it in held]
    got = [loss_on(it, texts) for it in results_on_cpu(tmp_path / "out")]
    assert got == pytest.approx([after, after, before], 2e-2 if "16" in kind else 1e-3)
    ops = [it.op_type for it in onnx.load(tmp_path / "out/fused/model.onnx").graph.node]
    assert ops.count("MatMulNBits") == 12 * ("bits" in kind)
    assert "bits" in kind or ops == [it.op_type for it in DECODERS[kind]().graph.node]
    reply = ort_mlx.generate(
        load(tmp_path / "out/fused"), prompt := ids("u:bee 1\na:"), max_tokens=3, logits=True
    )
    assert_follows(
        reply, Reference(results_on_cpu(tmp_path / "out")[1]), prompt, 2e-2 if "16" in kind else 1e-4
    )
    assert "<svg" in (tmp_path / "out/loss.svg").read_text()


def first_loss(tmp_path, record, **settings):
    model, data = decoder(tmp_path / "model", **settings), write(tmp_path / "data", [record])
    return finetune(model, data, tmp_path / "out", steps=1).training[0], OnCpu(model / "model.onnx")


def test_each_answer_of_a_conversation_counts_and_nothing_else(tmp_path):
    turns = [
        ("system", "hm"),
        ("user", "one"),
        ("assistant", "ab"),
        ("user", "two"),
        ("assistant", "c"),
        ("user", "x"),
    ]
    loss, model = first_loss(tmp_path, {"messages": [{"role": role, "content": it} for role, it in turns]})
    assert loss == pytest.approx(loss_on(model, [["s:hm\nu:one\na:", "ab\n", "u:two\na:", "c\n"]]), 1e-4)


@pytest.mark.parametrize(
    ("record", "parts"),
    [({"text": "a cat"}, ["", "a cat9"]), ({"prompt": "a", "completion": " cat"}, ["a", " cat9"])],
)
def test_a_plain_text_is_learned_with_its_end_token(tmp_path, record, parts):
    """That has the place of the 9."""
    loss, model = first_loss(tmp_path, record, template=None)
    assert loss == pytest.approx(loss_on(model, [parts]), 1e-4)


def test_accumulated_batches_are_one_large_batch(tmp_path):
    model, data = decoder(tmp_path / "model"), write(tmp_path / "data", ANSWERS)
    one = finetune(model, data, tmp_path / "one", batch_size=6)
    three = finetune(model, data, tmp_path / "three", batch_size=2, accumulate=3)
    assert three.training == pytest.approx(one.training, 1e-3) and one.training[2] < 0.9 * one.training[0]


def test_targets_choose_products_and_may_take_the_output_layer(tmp_path):
    model, data = decoder(tmp_path / "model"), write(tmp_path / "data", ANSWERS)
    for name, targets, want in [("all", [], 12), ("some", ["q?", "head"], 4)]:
        losses = finetune(
            model, data, tmp_path / name, targets=targets, validation=write(tmp_path / "held", ANSWERS[:1])
        )
        old, new = (
            onnx.load(it / "model.onnx").graph.initializer for it in (model, tmp_path / name / "fused")
        )
        changed = [a.name for a, b in zip(old, new) if a.raw_data != b.raw_data]
        assert len(changed) == want and ("head" in changed) == bool(targets)
        fused = results_on_cpu(tmp_path / name)[0]
        assert loss_on(fused, [["u:ant 0\na:", "no 0.\n"]]) == pytest.approx(losses.validation[3], 1e-3)
    with pytest.raises(
        ValueError, match='the target "q_proj" matches no matrix product, expected part of a name'
    ):
        finetune(model, data, tmp_path / "none", targets="q_proj")


def test_a_fused_model_can_be_tuned_again(tmp_path):
    model, data = decoder(tmp_path / "model", in_4_bits(build("grouped"))), write(tmp_path / "data", ANSWERS)
    first = finetune(model, data, tmp_path / "first")
    second = finetune(tmp_path / "first/fused", data, tmp_path / "second")
    assert (
        second.validation[0] == pytest.approx(first.validation[3], 1e-4)
        and second.validation[3] < first.validation[3]
    )


def test_the_logits_of_a_long_text_are_never_held_whole(tmp_path, monkeypatch):
    # MLX's queue holds several pieces this small, and on a GPU dozens.
    vocabulary, length = 16384, 8192 if ort_mlx.get_device() == "cpu" else 65536
    monkeypatch.setattr(_language, "_LOGITS_AT_ONCE", 64 * vocabulary)
    text = """g (int64[B,L] input_ids) => (float[B,L,V] logits) {
        e = Gather(words, input_ids) h = MatMul(e, w) n = LayerNormalization(h, gain) t = Transpose(words)
        logits = MatMul(n, t) }"""
    rng = np.random.default_rng(0)
    weights = {"words": rng.normal(size=(vocabulary, 8)), "w": rng.normal(size=(8, 8)), "gain": np.ones(8)}
    model = decoder(
        tmp_path / "model", parse(text, **{name: it.astype("f4") for name, it in weights.items()})
    )
    (model / "config.json").write_text(
        json.dumps({"vocab_size": vocabulary, "architectures": ["GPT2LMHeadModel"]})
    )
    with report.collecting() as events:
        data = write(tmp_path / "data", [{"text": "a" * length}])
        finetune(model, data, tmp_path / "out", steps=1, max_length=length)
    [peak] = [it["peak"] for it in report.of_kind(events, "whole")]
    assert 64 * vocabulary * 4 < peak < length * vocabulary * 4 / 3


def test_a_step_is_compiled_once(tmp_path):
    model, data = decoder(tmp_path / "model"), write(tmp_path / "data", ANSWERS[:3])
    with report.collecting() as events:
        finetune(model, data, tmp_path / "out", steps=6)
    assert [len(report.of_kind(events, it)) for it in ("whole graph", "whole")] == [1, 6]


def run_encoder(session, texts):
    return [session.run(None, {"input_ids": [ids(it)], "attention_mask": [[1] * len(it)]}) for it in texts]


@pytest.mark.parametrize("head", ["", "f = Gather<axis=1>(states, first) logits = MatMul(f, head)"])
def test_an_encoder_learns_classes(tmp_path, head):
    records = [{"text": it, "label": "early" if it < "f" else "late"} for it in WORDS]
    data = write(tmp_path / "data", records)
    losses = finetune(encoder(tmp_path / "model", head), data, tmp_path / "out", validation=data, steps=30)
    labels = json.loads((tmp_path / "out/fused/config.json").read_text())["label2id"]
    assert losses.validation[30] < losses.validation[0] / 3 and labels == {"early": 0, "late": 1}
    for session in results_on_cpu(tmp_path / "out")[:2]:
        logits = [it[-1][0] for it in run_encoder(session, WORDS)]
        terms = [-log_softmax(it)[labels[record["label"]]] for it, record in zip(logits, records)]
        assert np.mean(terms) == pytest.approx(losses.validation[30], 1e-3)


@pytest.mark.parametrize("scores", [None, [0.9, -0.2, 0.5, 0, 0.7]])
def test_an_encoder_learns_pairs(tmp_path, scores):
    # The last two share a text, so neither counts against the other.
    firsts, seconds = WORDS[:5], [*WORDS[5:9], WORDS[8]]
    records = [{"query": a, "positive": b} for a, b in zip(firsts, seconds)]
    data = write(
        tmp_path / "data", [it | {"score": n} for it, n in zip(records, scores)] if scores else records
    )
    losses = finetune(
        encoder(tmp_path / "model"), data, tmp_path / "out", validation=data, steps=8, batch_size=5
    )
    assert losses.validation[8] < losses.validation[0] / 2
    for session, step in zip(results_on_cpu(tmp_path / "out"), [8, 8, 0]):
        means = np.array([it[0][0].mean(0) for it in run_encoder(session, firsts + seconds)])
        left, right = np.split(means / np.linalg.norm(means, axis=1, keepdims=True), 2)
        cosines = left @ right.T
        cosines[[3, 4], [4, 3]] = -np.inf
        terms = (cosines.diagonal() - scores) ** 2 if scores else -log_softmax(20 * cosines).diagonal()
        assert terms.mean() == pytest.approx(losses.validation[step], 2e-3, 1e-6)


def test_a_step_is_adamw_with_its_schedule(tmp_path):
    """The first step moves each value by the rate, and A, whose gradient is still 0, only by its decay."""
    model, data = decoder(tmp_path / "model"), write(tmp_path / "data", ANSWERS)
    for name, decay in {"plain": 0, "decayed": 10}.items():
        finetune(model, data, tmp_path / name, steps=1, warmup=3, weight_decay=decay)
    plain, decayed = (trained_weights(tmp_path / it).reshape(12, 2, -1) for it in ("plain", "decayed"))
    assert np.median(np.abs(plain[:, 1])) == pytest.approx(1e-2 / 4, 1e-3)
    assert_same([decayed[:, 0]], [plain[:, 0] * np.float32(1 - 10 * 1e-2 / 4)])


@pytest.mark.parametrize("kind", ["grouped", "joined", "4 bits in float16"])
def test_a_forward_pass_that_is_done_again_in_parts_gives_the_same_steps(tmp_path, monkeypatch, kind):
    model, data = decoder(tmp_path / "model", DECODERS[kind]()), write(tmp_path / "data", ANSWERS)
    want = finetune(model, data, tmp_path / "whole").training
    monkeypatch.setattr(_partition, "_KEPT_BYTES", 0)
    assert finetune(model, data, tmp_path / "parts").training == pytest.approx(
        want, 1e-2 if "16" in kind else 1e-5
    )
