"""Train one attention block through ONNX Runtime on MLX: each position learns to recall the previous token.

One run of the model is a whole step: the forward pass, the loss and the gradients of the weights.
"""

import argparse
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx.parser
import onnxruntime as ort
import ort_mlx

BATCH, LENGTH, TOKENS, HEADS, HEAD = 8, 16, 16, 2, 32
FEATURES, WIDTH = TOKENS + LENGTH, HEADS * HEAD

STEP = f"""
<ir_version: 11, opset_import: ["" : 23]>
step (float[B, {LENGTH}, {FEATURES}] x, float[B, {LENGTH}, {TOKENS}] wanted,
      float[3, {HEADS}, {FEATURES}, {HEAD}] inward, float[{HEADS}, {HEAD}, {TOKENS}] outward)
    => (float loss,
        float[3, {HEADS}, {FEATURES}, {HEAD}] by_inward, float[{HEADS}, {HEAD}, {TOKENS}] by_outward)
    <float share = {{{1 / (BATCH * LENGTH)}}}> {{
    projected = Einsum <equation = "blf,phfd->bhlpd"> (x, inward)
    side_by_side = Constant <value_ints = [0, 0, 0, -1]> ()
    qkv = Reshape(projected, side_by_side)
    q, k, v = Split <axis = 3, num_outputs = 3> (qkv)
    y = Attention <is_causal = 1> (q, k, v)
    logits = Einsum <equation = "bhld,hdt->blt"> (y, outward)
    log_odds = LogSoftmax(logits)
    hits = Mul(log_odds, wanted)
    total = ReduceSum <keepdims = 0> (hits)
    gain = Mul(total, share)
    loss = Neg(gain)

    odds = Exp(log_odds)
    misses = Sub(odds, wanted)
    by_logits = Mul(misses, share)
    by_outward = Einsum <equation = "bhld,blt->hdt"> (y, by_logits)
    by_y = Einsum <equation = "blt,hdt->bhld"> (by_logits, outward)
    by_q, by_k, by_v = ort_mlx.AttentionGrad <is_causal = 1> (q, k, v, y, by_y)
    by_qkv = Concat <axis = 3> (by_q, by_k, by_v)
    dims = Shape(projected)
    by_projected = Reshape(by_qkv, dims)
    by_inward = Einsum <equation = "blf,bhlpd->phfd"> (x, by_projected)
}}"""


def draw_batch(rng: np.random.Generator) -> dict[str, np.ndarray]:
    tokens = np.eye(TOKENS, dtype="f4")[rng.integers(TOKENS, size=(BATCH, LENGTH))]
    places = np.broadcast_to(np.eye(LENGTH, dtype="f4"), (BATCH, LENGTH, LENGTH))
    previous = np.concatenate([tokens[:, :1], tokens[:, :-1]], axis=1)
    return {"x": np.concatenate([tokens, places], axis=2), "wanted": previous}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rate", type=float, default=0.02)
    args = parser.parse_args()

    options, rng = ort.SessionOptions(), np.random.default_rng(0)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ort_mlx.session(
        ort_mlx.functions.attach(onnx.parser.parse_model(STEP)).SerializeToString(), options
    )
    weights = {it.name: rng.normal(0, 0.2, it.shape).astype("f4") for it in session.get_inputs()[2:]}
    squares = dict.fromkeys(weights, 0.0)
    print(f"Training on {ort_mlx.get_device()}")
    for step in range(args.steps + 1):
        loss, *gradients = session.run(None, draw_batch(rng) | weights)
        for name, gradient in zip(weights, gradients):
            # RMSProp
            squares[name] = 0.9 * squares[name] + 0.1 * gradient**2
            weights[name] -= args.rate * gradient / (np.sqrt(squares[name]) + 1e-8)
        if step % 25 == 0:
            print(f"step {step:4}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
