"""The builder's models that carry a state beside their cache, or give a token three positions."""

import ast
import re
from pathlib import Path

import pytest
from model_builder import (
    SIZES,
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

ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
HYBRID = SIZES | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
FAMILIES = {
    "Qwen3_5ForConditionalGeneration": {"text_config": HYBRID, "vision_config": VISION},
    "Qwen3_5MoeForConditionalGeneration": {
        "text_config": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64},
        "vision_config": VISION,
    },
    "Qwen3VLForConditionalGeneration": {
        "text_config": SIZES | {"rope_parameters": ROPE | {"mrope_section": [6, 5, 5]}},
        "vision_config": VISION | {"deepstack_visual_indexes": []},
    },
    "Lfm2ForCausalLM": SIZES | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


@pytest.mark.parametrize(
    ("provider", "precision"), [("cpu", "fp32"), ("cpu", "int4"), ("webgpu", "fp16"), ("webgpu", "int4")]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_one_partition_gives_the_cpu_builds_logits(family, provider, precision, tmp_path):
    import transformers

    kind, (source, reference, built) = getattr(transformers, family), (tmp_path / it for it in "abc")
    save_drawn(kind, kind.config_class(**FAMILIES[family]), source)
    build(source, reference, "cpu", "fp32", "exclude_embeds=false")
    build(source, built, provider, precision, "exclude_embeds=false")
    assert_near(logits_of(on_mlx_alone(built)), logits_of(on_cpu(reference)), provider, precision)
    assert_generates(built, on_cpu(reference), provider, precision)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_can_be_fine_tuned(family, tmp_path):
    import transformers

    kind = getattr(transformers, family)
    save_drawn(kind, kind.config_class(**FAMILIES[family]), tmp_path / "source")
    build(tmp_path / "source", tmp_path / "model", "webgpu", "int4", "exclude_embeds=false")
    assert_can_be_tuned(tmp_path)


def test_the_manual_lists_the_builders_ops_that_we_lack():
    import onnxruntime_genai as og

    written = set()
    for file in (Path(og.__file__).parent / "models").rglob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "make_node":
                written |= {it.value for it in call.args[:1] if isinstance(it, ast.Constant)}
    docs = Path(__file__).parent.parent / "docs"
    ours = set(re.findall(r"^\| (\w+) \|", (docs / "operators.md").read_text(), re.MULTILINE))
    listed = re.search(r"can also write ([^.]+)\.", (docs / "decoding.md").read_text())[1]
    assert len(written) > 40 and written - ours - {"Constant"} == set(re.findall(r"`(\w+)`", listed))
