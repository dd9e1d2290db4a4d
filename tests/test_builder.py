"""Small random decoders go through onnxruntime-genai's model builder, and run with the right logits."""

import functools
import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from model_builder import (
    PROMPT,
    SIZES,
    TOKENS,
    assert_can_be_tuned,
    assert_generates,
    assert_near,
    build,
    logits_of,
    on_cpu,
    on_mlx_alone,
    save_drawn,
)

pytestmark = pytest.mark.full

ROPE = {"rope_type": "default", "rope_theta": 1e6}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 24, "long_factor": [4.0] * 24}
FAMILIES = {
    "Qwen3": {"head_dim": 64, "tie_word_embeddings": True},
    "Qwen2": {},
    "Gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "Gemma3": {
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        # The builder reads these where transformers 4 had them.
        "rope_parameters": ROPE
        | {"rope_local_base_freq": 1e4}
        | dict.fromkeys(["sliding_attention", "full_attention"], ROPE),
    },
    "Llama": {},
    "GptOss": {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "Phi3": {"original_max_position_embeddings": 128},
    "Phi3 as in Phi-4-mini": {
        "hidden_size": 256,
        "head_dim": 64,
        "original_max_position_embeddings": 64,
        "partial_rotary_factor": 0.75,
        "rope_parameters": ROPE | LONG_ROPE | {"type": "longrope", "partial_rotary_factor": 0.75},
    },
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """For a family, its folder and the logits after the prompt and after each further token."""
    import torch
    import transformers

    @functools.cache
    def make(family):
        kind, folder = (
            getattr(transformers, f"{family.split()[0]}ForCausalLM"),
            tmp_path_factory.mktemp("source"),
        )
        config = kind.config_class(**SIZES | FAMILIES[family], attn_implementation="eager")
        with torch.no_grad():
            return folder, save_drawn(kind, config, folder)(torch.tensor([TOKENS])).logits[
                0, PROMPT - 1 :
            ].numpy()

    return make


@pytest.mark.parametrize("precision", ["int4", "fp16", "bf16"])
@pytest.mark.parametrize("provider", ["cpu", "webgpu", "cuda"])
def test_qwen3_gives_transformers_logits(provider, precision, source, tmp_path):
    folder, want = source("Qwen3")
    build(folder, tmp_path, provider, precision)
    assert_near(logits_of(model := on_mlx_alone(tmp_path)), want, provider, precision)
    assert_generates(tmp_path, model, provider, precision)


@pytest.mark.parametrize(("provider", "precision"), [("cpu", "fp32"), ("webgpu", "fp16"), ("cuda", "bf16")])
@pytest.mark.parametrize("family", list(FAMILIES)[1:])
def test_other_attention_gives_the_cpu_builds_logits(family, provider, precision, source, tmp_path):
    build(source(family)[0], tmp_path / "reference", "cpu", "fp32")
    build(source(family)[0], tmp_path, provider, precision)
    got, want = logits_of(on_mlx_alone(tmp_path)), logits_of(on_cpu(tmp_path / "reference"))
    assert_near(got, want, provider, precision)
    assert_generates(tmp_path, on_cpu(tmp_path / "reference"), provider, precision)


@pytest.mark.parametrize("granularity", ["tensor", "channel"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_cache_gives_the_cpu_providers_logits(bits, granularity, source, tmp_path):
    steps = np.random.default_rng(0).uniform(3, 5, (2, 2, 128 if granularity == "channel" else 1)) / 2 ** (
        bits - 1
    )
    (scales := tmp_path / "scales.json").write_text(
        json.dumps({"scales": dict(zip(["k_scales", "v_scales"], steps.tolist()))})
    )
    extra = [f"kv_cache_quant_scheme=int{bits}_per_{granularity}", f"kv_cache_scale_file={scales}"]
    build(source("Qwen3")[0], tmp_path, "cpu", "fp32", *extra)
    assert_near(logits_of(on_mlx_alone(tmp_path)), logits_of(on_cpu(tmp_path)), "cpu", "fp32")
    assert_generates(tmp_path, on_cpu(tmp_path), "cpu", "fp32")


def test_a_lora_adapter_applies_to_the_generators_that_ask_for_it(source, tmp_path):
    import onnxruntime_genai as og

    build(source("Llama")[0], tmp_path, "cpu", "fp32")
    model, rng, stored = onnx.load(tmp_path / "model.onnx"), np.random.default_rng(0), ort.AdapterFormat()
    place, product = next(it for it in enumerate(model.graph.node) if "o_proj" in it[1].name)
    result, product.output[0] = product.output[0], "base"
    steps = [
        ("MatMul", product.input[0], "a", "low"),
        ("MatMul", "low", "b", "up"),
        ("Add", "base", "up", result),
    ]
    for op, *inputs, output in reversed(steps):
        model.graph.node.insert(place + 1, onnx.helper.make_node(op, inputs, [output]))
    for name, shape in {"a": [128, "rank"], "b": ["rank", 128]}.items():
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        empty = np.zeros([0 if it == "rank" else it for it in shape], "f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(empty, name))
    onnx.save(model, tmp_path / "model.onnx")
    matrices = {"a": rng.standard_normal((128, 4), "f4"), "b": rng.standard_normal((4, 128), "f4") / 8}
    stored.set_parameters({name: ort.OrtValue.ortvalue_from_numpy(it) for name, it in matrices.items()})
    stored.export_adapter(path := str(tmp_path / "one.onnx_adapter"))

    def without_and_with(model):
        (adapters := og.Adapters(model)).load(path, "one")
        return [logits_of(model, adapter=it) for it in (None, (adapters, "one"), None)]

    got, want = without_and_with(on_mlx_alone(tmp_path)), without_and_with(on_cpu(tmp_path))
    assert np.abs(want[0] - want[1]).max() > 0.05 * np.abs(want[0]).max()
    assert_near(np.array(got), np.array(want), "cpu", "fp32")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_can_be_fine_tuned(source, family, tmp_path):
    build(source(family)[0], tmp_path / "model", "webgpu", "fp16" if family == "GptOss" else "int4")
    assert_can_be_tuned(tmp_path)
