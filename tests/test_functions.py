"""`functions.attach`, and the models that it makes."""

import re
import subprocess
import sys
from pathlib import Path

import kernel_cases as cases
import numpy as np
import onnx
import onnxruntime as ort
import ort_mlx
import pytest
from harness import EXAMPLES, assert_same, check, normal, on_cpu, on_mlx, parse, placement, with_fallback
from ort_mlx.functions import attach

HEADS = ", ".join(f"float[B,H,L,D] {name}" for name in ("Q", "K", "V", "Y", "dY"))
FEED = {name: normal(1, 2, 3, 8) for name in ("Q", "K", "V", "Y", "dY")}


def calling(body, inputs="", opset=22):
    return parse(f"g ({HEADS}{inputs}) => (float[B,H,L,D] a) {{ {body} }}", opset)


def definitions(model):
    return [(it.name, it.overload) for it in model.functions]


@pytest.mark.parametrize("opset", [15, 17, 18, 21, 23])
def test_the_bodies_are_valid_at_the_models_opset(opset):
    body = """g, b, c = ort_mlx.AttentionGrad(Q, K, V, Y, dY) q, s, o = ort_mlx.BlockwiseQuantize(g)
        a = ort_mlx.BlockwiseDequantize(q, s)"""
    model = calling(body, opset=opset)
    model.ir_version = 8
    assert attach(model) is model
    onnx.checker.check_model(model, full_check=True)
    check(model, FEED)
    assert placement(with_fallback(model)) == (
        [["AttentionGrad", "BlockwiseDequantize", "BlockwiseQuantize"]],
        [],
    )


def test_each_mask_gets_its_overload_and_attaching_twice_changes_nothing():
    model = calling(
        """p, b, c = ort_mlx.AttentionGrad(Q, K, V, Y, dY, "")
        keep = Greater(bias, zero)
        r, d, e = ort_mlx.AttentionGrad(p, K, V, Y, dY, keep)
        a = If(yes) <then_branch = t () => (float[B,H,L,D] u) {
                         u, f, h = ort_mlx.AttentionGrad(r, K, V, Y, dY, bias) },
                     else_branch = o () => (float[B,H,L,D] v) { v = Neg(r) }>""",
        ", float[L,L] bias, float zero, bool yes",
    )
    once = attach(model).SerializeToString()
    assert definitions(model) == [("AttentionGrad", it) for it in ("", "additive_mask", "boolean_mask")]
    assert attach(model).SerializeToString() == once
    check(model, FEED | {"bias": normal(3, 3), "zero": np.array(0, "f4"), "yes": np.array(True)})


def test_a_model_saved_with_version_1_still_runs_whole():
    """The file is never made again: its stored bodies define what version 1 means."""
    model = onnx.load(Path(__file__).parent / "cases/functions_version_1.onnx")
    check(model, FEED | {"bias": normal(3, 3), "keep": np.tri(3, k=-1, dtype=bool)})
    calls = ["AttentionGrad"] * 3 + ["BlockwiseDequantize", "BlockwiseQuantize"]
    assert placement(with_fallback(model)) == ([calls], [])


def test_a_model_without_calls_is_left_alone():
    model = calling("a = Neg(Q)", opset=11)
    before = model.SerializeToString()
    assert attach(model).SerializeToString() == before


def test_the_default_optimizations_keep_a_call_whole():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    model = attach(calling("a, b, c = ort_mlx.AttentionGrad(Q, K, V, Y, dY)"))
    assert placement(ort_mlx.session(model.SerializeToString(), options)) == ([["AttentionGrad"]], [])


def test_a_declined_call_runs_as_its_body():
    model = attach(calling("a, b, c = ort_mlx.AttentionGrad(Q, K, V, Y, dY)"))
    session = with_fallback(model, cpu_nodes="AttentionGrad")
    assert "Softmax" in placement(session)[0][0]
    assert_same(session.run(None, FEED), on_cpu(model).run(None, FEED))


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("a, b, c = ort_mlx.AttentionGrad(Q, K, V, Y, dY)", 14, "opset 14, and ort_mlx's functions need 15"),
        ("a = ort_mlx.Attention(Q)", 22, "valid functions: AttentionGrad, BlockwiseQuantize"),
        ("m = other.Op(Q) a, b, c = ort_mlx.AttentionGrad(Q, K, V, Y, dY, m)", 22, 'the mask "m" is unknown'),
    ],
)
def test_what_cannot_be_attached_is_named(body, opset, message):
    model = calling(body, opset=opset)
    model.opset_import.append(onnx.helper.make_opsetid("other", 1))
    with pytest.raises(ValueError, match=message):
        attach(model)


def test_the_training_example_learns():
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "train_attention.py", "--steps", "150"], text=True
    )
    losses = [float(it) for it in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 4


@pytest.mark.full
@pytest.mark.parametrize("mask", [None, "bool", "additive"])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_gradient_matches_pytorch(mask, causal, host_runner):
    import torch

    feed, _ = cases.attention_case(3, (2, 4, 2, 45, 70, 64, 64), mask=mask, causal=causal)
    q, k, v = (torch.tensor(feed[name], requires_grad=True) for name in "QKV")
    given = torch.tensor(feed["mask"]) if mask else None
    if mask and causal:
        given = given.where(torch.ones(45, 70, dtype=torch.bool).tril(), False if mask == "bool" else -np.inf)
    y = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, given, is_causal=causal and not mask, enable_gqa=True
    )
    y.backward(torch.tensor(feed["dY"]))
    feed["Y"], model = y.detach().numpy(), cases.model_of("AttentionGrad", feed, "abc", is_causal=causal)
    for session in on_mlx(model), on_cpu(model):
        for got, want in zip(session.run(None, feed), (it.grad.numpy() for it in (q, k, v))):
            assert np.abs(got - want).max() <= 1e-4 * np.abs(want).max()
    assert not host_runner or (host_runner.launches and not host_runner.findings)
