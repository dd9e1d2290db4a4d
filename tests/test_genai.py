"""Real models generate text through onnxruntime-genai."""

import re
import subprocess
import sys

import ort_mlx
import pytest
from harness import CORPUS, check, normal, parse

pytestmark = pytest.mark.full

NO_FALLBACK = '{"model": {"decoder": {"session_options": {"session.disable_cpu_ep_fallback": "1"}}}}'


@pytest.fixture
def og():
    import onnxruntime_genai

    return onnxruntime_genai


def on_mlx_alone(og, name, **options):
    config = og.Config(str(CORPUS / name))
    config.overlay(NO_FALLBACK)
    return ort_mlx.genai_model(config, **options)


def start(og, model, question, shared=True):
    settings = og.GeneratorParams(model)
    settings.set_search_options(max_length=200, past_present_share_buffer=shared)
    generator, text = (
        og.Generator(model, settings),
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n",
    )
    generator.append_tokens(og.Tokenizer(model).encode(text))
    return generator


def greedy(generator, steps):
    tokens = []
    while len(tokens) < steps and not generator.is_done():
        generator.generate_next_token()
        tokens.append(int(generator.get_next_tokens()[0]))
    return tokens


@pytest.mark.parametrize("name", ["smollm2-int4", "smollm2-int4-fp16"])
def test_a_4_bit_model_answers(og, name):
    model = on_mlx_alone(og, name)
    generator = start(og, model, "What is the capital of France?")
    # A session of the other copy of ONNX Runtime runs in between.
    check(parse("g (float[N] x) => (y) { y = Neg(x) }"), {"x": normal(3)})
    assert "Paris" in og.Tokenizer(model).decode(greedy(generator, 12))


def test_provider_options_are_for_one_model(og):
    config = og.Config(str(CORPUS / "smollm2-int4"))
    config.overlay(NO_FALLBACK)
    with pytest.raises(RuntimeError, match="fallback to CPU"):
        ort_mlx.genai_model(config, cpu_nodes="GroupQueryAttention")
    ort_mlx.genai_model(config)


def test_genai_notices_a_node_on_the_cpu(og):
    with pytest.raises(RuntimeError, match="fallback to CPU EP has been explicitly disabled"):
        on_mlx_alone(og, "smollm2-int4", cpu_nodes="Sigmoid")


@pytest.mark.parametrize(("kv_cache", "shared"), [("device", True), ("host", True), ("device", False)])
def test_float32_gives_the_cpu_providers_tokens(og, kv_cache, shared):
    def tokens(model):
        story, sum_ = (
            start(og, model, it, shared) for it in ("Tell a long story about a fox.", "Explain rain.")
        )
        made = greedy(story, 32) + greedy(sum_, 3) + greedy(story, 32)
        story.rewind_to(20)
        story.append_tokens([260, 2767])
        return made + greedy(story, 4)

    want = tokens(og.Model(str(CORPUS / "smollm2-fp32")))
    assert len(want) == 71
    assert tokens(on_mlx_alone(og, "smollm2-fp32", kv_cache=kv_cache)) == want


@pytest.mark.parametrize("name", ["smollm2-int4", "smollm2-int4-fp16"])
def test_a_4_bit_model_stays_near_its_file_size(name):
    code = "import sys, onnxruntime as ort, ort_mlx\n"
    code += "options = ort.SessionOptions()\noptions.log_severity_level = 1\n"
    command = [
        sys.executable,
        "-c",
        code + "ort_mlx.session(sys.argv[1], options)",
        CORPUS / name / "model.onnx",
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    held, stored = (
        int(re.search(r"MLX holds (\d+) bytes", log)[1]),
        sum(it.stat().st_size for it in (CORPUS / name).glob("model.onnx*")),
    )
    print(f"{held} bytes for {stored}")
    assert stored <= held <= 1.3 * stored
