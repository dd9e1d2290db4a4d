"""Real models and the builder's families, on two to four ranks."""

import json
from pathlib import Path

import pytest
import test_builder
import test_builder_hybrids
from commands import task
from harness import CORPUS
from launching import assert_one_process_agrees, on_ranks
from model_builder import SIZES, build, save_drawn

pytestmark = pytest.mark.full

PROMPTS = [[464, 379, 318, 257, 13, 198, 40, 41, 42, 43], [7, 9]]
# Twelve heads and blocks, which divide among two, three and four.
DIVISIBLE = {
    "hidden_size": 384,
    "intermediate_size": 384,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
}


def compare(folder, tolerance, count, *ways):
    return [assert_one_process_agrees(Path(folder), it, float(tolerance), PROMPTS, int(count)) for it in ways]


def assert_splits(folder, ranks, is_divisible, tolerance, count=3):
    plan = json.loads(task("check", folder, "--ranks", ranks, "--json").stdout)
    assert plan["split"] == ("tensor" if is_divisible else "pipeline"), plan["obstacle"]
    shares = on_ranks(ranks, compare, folder, tolerance, count, "pipeline", "tensor", seconds=900)[0]
    print("the logits differ by {:.1e} as a pipeline, and by {:.1e} tensor parallel".format(*shares))
    return plan


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_smollm2_in_4_bits(ranks):
    """With two and four, its nine heads stay whole and only its feed-forward layers are divided."""
    plan = assert_splits(CORPUS / "smollm2-int4", ranks, ranks == 3, 1e-4, count=2)
    assert [it["sums"] for it in plan["ranks"]] == [60 * (ranks == 3)] * ranks


@pytest.mark.parametrize(
    ("name", "ranks"), [("distilgpt2", 2), ("distilgpt2", 3), ("distilgpt2", 4), ("smollm2-optimum", 3)]
)
def test_optimums_exports(tmp_path, name, ranks):
    (tmp_path / "model.onnx").symlink_to(CORPUS / name / "model.onnx")
    (tmp_path / "config.json").write_text('{"architectures": ["ForCausalLM"]}')
    assert assert_splits(tmp_path, ranks, True, 1e-4)["ranks"][0]["sums"] == (
        12 if name == "distilgpt2" else 60
    )


def built(tmp_path, family, settings, *form):
    import transformers

    kind = getattr(transformers, family)
    save_drawn(kind, kind.config_class(**settings), tmp_path / "source")
    build(tmp_path / "source", tmp_path / "model", *form, "exclude_embeds=false")
    return tmp_path / "model"


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_mixture_of_experts(tmp_path, ranks):
    settings = SIZES | DIVISIBLE | test_builder.FAMILIES["GptOss"]
    plan = assert_splits(built(tmp_path, "GptOssForCausalLM", settings, "cpu", "fp32"), ranks, True, 1e-4)
    assert plan["ranks"][0]["sums"] == 4


@pytest.mark.parametrize("family", ["Qwen3", "Qwen2", "Gemma2", "Gemma3", "Phi3", "Phi3 as in Phi-4-mini"])
def test_each_family_in_float16_and_4_bits(tmp_path, family):
    settings = SIZES | test_builder.FAMILIES[family]
    assert_splits(
        built(tmp_path, f"{family.split()[0]}ForCausalLM", settings, "webgpu", "int4"), 2, True, 8e-3
    )


@pytest.mark.parametrize("family", ["Qwen3_5MoeForConditionalGeneration", "Lfm2ForCausalLM"])
def test_a_hybrid_keeps_its_recurrent_layers_whole(tmp_path, family):
    assert_splits(
        built(tmp_path, family, test_builder_hybrids.FAMILIES[family], "cpu", "int4"), 2, False, 1e-4
    )
