"""A decoder that is split among processes on loopback gives one process's logits."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import llama_graph
import numpy as np
import onnx
import ort_mlx
import pytest
from harness import MICROSOFT
from launching import assert_one_process_agrees, on_ranks, rank, reply
from onnx import helper, numpy_helper
from ort_mlx._model_file import ModelFile
from ort_mlx.cli import report
from small_decoders import LAYERS, WIDTH, build, drawn, load, save
from tuning import in_4_bits

PROMPTS = [drawn(19), drawn(4, 1)]


def with_experts(model, is_quantized):
    """After each layer's attention."""
    rng, graph = np.random.default_rng(0), model.graph
    weights = {
        "router": rng.normal(size=(WIDTH, 4)),
        "b1": rng.normal(size=(4, 256)),
        "b2": rng.normal(size=(4, WIDTH)),
    }
    for name, outputs, inputs in [("1", 256, WIDTH), ("2", WIDTH, 128)]:
        weights[f"w{name}"] = rng.normal(0, 0.05, (4, outputs, inputs))
        if is_quantized:
            weights[f"w{name}"] = rng.integers(0, 256, (4, outputs, inputs // 2), "u1")
            weights[f"s{name}"] = rng.uniform(-0.02, 0.02, (4, outputs, inputs // 32))
    stored = {name: it.astype("f4" if it.dtype.kind == "f" else it.dtype) for name, it in weights.items()}
    graph.initializer.extend(numpy_helper.from_array(it, name) for name, it in stored.items())
    graph.initializer.append(numpy_helper.from_array(np.array([-1, 4]), "in_rows"))
    settings = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1} | (
        {"block_size": 32} if is_quantized else {}
    )
    for n in range(LAYERS):
        place, node = next(it for it in enumerate(graph.node) if it[1].output[0] == f"x{n + 1}")
        node.output[0], matrices = (
            f"r{n}",
            [it for it in ("w1", "s1", "b1", "w2", "s2", "b2") if it in weights],
        )
        nodes = [
            helper.make_node("LayerNormalization", [f"r{n}", "gain"], [f"m{n}"]),
            helper.make_node("MatMul", [f"m{n}", "router"], [f"l{n}"]),
            helper.make_node("Reshape", [f"l{n}", "in_rows"], [f"p{n}"]),
            helper.make_node(
                "Q" * is_quantized + "MoE",
                [f"m{n}", f"p{n}", *matrices],
                [f"e{n}"],
                domain=MICROSOFT,
                **settings,
            ),
            helper.make_node("Add", [f"r{n}", f"e{n}"], [f"x{n + 1}"]),
        ]
        for offset, it in enumerate(nodes, 1):
            graph.node.insert(place + offset, it)
    return model


def with_a_large_residual():
    """It is beyond float16's range between the layers, and so between the ranks."""
    return build("grouped", dtype="f2", o0=np.random.default_rng(0).normal(0, 9000, (WIDTH, WIDTH)))


# With the sums in a step of a tensor split, and a tolerance.
DECODERS = {
    "grouped": (lambda: build("grouped", heads=4), 3, 1e-5),
    "joined": (lambda: build("joined"), 3, 1e-5),
    "hybrid": (lambda: build("hybrid"), 3, 1e-5),
    "4 bits": (lambda: in_4_bits(build("grouped", heads=4)), 3, 1e-5),
    "experts": (lambda: with_experts(build("grouped", heads=4), False), 6, 1e-5),
    "4-bit experts": (lambda: with_experts(build("grouped", heads=4), True), 6, 1e-5),
    "overflowing": (with_a_large_residual, 3, 1e-2),
}


def compare_all(scratch, *kinds):
    for kind in kinds:
        _, sums, tolerance = DECODERS[kind]
        for way in "pipeline", "tensor":
            print(kind, way, file=sys.stderr)
            assert_one_process_agrees(folder := Path(scratch, kind), way, tolerance, PROMPTS)
        next(tokens := reply(load(folder, split="tensor"), PROMPTS[0], speculate=False))
        with report.collecting(count=True) as events:
            next(tokens)
        counts = [Counter(it["primitives"]) for it in report.of_kind(events, "evaluation")]
        assert max(sum(n for name, n in it.items() if "AllReduce" in name) for it in counts) == sums


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.full)])
def test_each_kind_of_decoder_gives_one_processs_logits(tmp_path, ranks):
    kinds = list(DECODERS) if ranks == 2 else ["experts", "4-bit experts"]
    for kind in kinds:
        save(tmp_path / kind, DECODERS[kind][0]())
    on_ranks(ranks, compare_all, tmp_path, *kinds)


def disagree(scratch):
    """Each fault ends in the same error on both ranks, which then go on together."""
    folder, other, results = Path(scratch, "0"), Path(scratch, str(rank())), []
    with pytest.raises(ValueError, match="rank 1 has another model than rank 0"):
        load(other, split="auto")
    with (
        mock.patch("ort_mlx.generation._ranks.version", return_value=f"1.{rank()}"),
        pytest.raises(ValueError, match="rank 1 has another release than rank 0"),
    ):
        load(folder, split="auto")
    with pytest.raises(RuntimeError, match="rank 1: expected a folder"):
        load(folder / "missing" if rank() else folder, split="auto")
    for way in "pipeline", "tensor":
        model = load(folder, split=way)
        with pytest.raises(RuntimeError, match="ranks 0 and 1 were given different steps"):
            reply(model, [1, 2, 3][: 2 + rank()]).tokens()
        with pytest.raises(RuntimeError, match=r"rank 0: .*index 77 is out of range"):
            reply(model, [1, 77]).tokens()
        if rank():
            ort_mlx.release_memory()
            ort_mlx.set_memory_budget(1000, 0)
        with pytest.raises(RuntimeError, match=r"rank 1: .*budget"):
            reply(model, [1, 2]).tokens()
        ort_mlx.set_memory_budget(None, None)
        results.append(reply(model, PROMPTS[0], 12, temperature=2).tokens())
    return results


def test_ranks_that_differ_or_fail_stay_in_step(tmp_path):
    for seed in range(2):
        save(tmp_path / str(seed), build("grouped", seed), vocab_size=99)
    first, second = on_ranks(2, disagree, tmp_path)
    assert first == second and len(set(first[0])) > 3


def peak_of(folder, way, budget=""):
    """What the process grows by at most, beyond its start-up cost."""
    from ort_mlx.cli.bench import peak_bytes

    options = {"split": way} if way else {}
    reply(load(Path(folder, "tiny"), **options), [1, 2], 2).tokens()
    before = peak_bytes()
    if budget:
        ort_mlx.set_memory_budget(int(budget), 0)
    try:
        reply(load(Path(folder), **options), [1], 2).tokens()
    except Exception as error:  # noqa: BLE001
        return str(error)
    return peak_bytes() - before


@pytest.mark.parametrize(
    ("size", "ranks", "most"),
    [
        (llama_graph.Architecture(40, 8, 8, 4096), 2, 0.65),
        pytest.param(llama_graph.ARCHITECTURES["1.7B"], 4, 0.35, marks=pytest.mark.full),
    ],
)
def test_a_rank_holds_only_its_share(tmp_path, size, ranks, most):
    """Against one process that maps its weights, which takes least. The ranks get them all in one file."""
    if ort_mlx.get_device().startswith("gpu (CUDA"):
        pytest.skip("the weights are not in the process's memory")
    (mapped := tmp_path / "mapped").mkdir()
    llama_graph.save(size, llama_graph.draw_matrices(size), tmp_path)
    (mapped / "genai_config.json").write_bytes((tmp_path / "genai_config.json").read_bytes())
    onnx.save(onnx.load(tmp_path / "model.onnx"), mapped / "model.onnx", save_as_external_data=True)
    for it in tmp_path, mapped:
        save(it / "tiny", with_experts(build("grouped", heads=4), True))
    stored, [whole] = (tmp_path / "model.onnx").stat().st_size, on_ranks(1, peak_of, mapped, "")
    for way in "pipeline", "tensor":
        peaks = on_ranks(ranks, peak_of, tmp_path, way)
        print(
            f"{way}: {[it >> 20 for it in peaks]} MiB; one process: {whole >> 20}; the file: {stored >> 20}"
        )
        assert max(peaks) <= most * whole and max(peaks) < stored
    budget = stored * 7 // 8
    assert "does not fit" in on_ranks(1, peak_of, mapped, "", budget)[0]
    assert all(isinstance(it, int) for it in on_ranks(2, peak_of, tmp_path, "auto", budget))


def test_a_file_read_in_place_is_the_same_model(tmp_path):
    onnx.save(model := in_4_bits(build("joined")), path := tmp_path / "model.onnx")
    file = ModelFile.read(path, in_place=True)
    assert file.proto.ByteSize() < model.ByteSize() / 10 and file.proto.graph.node == model.graph.node
    assert all(
        np.array_equal(file.array(a), numpy_helper.to_array(b))
        for a, b in zip(file.proto.graph.initializer, model.graph.initializer)
    )
    path.write_bytes(path.read_bytes()[:-50000])
    with pytest.raises(ValueError, match="is cut short or damaged"):
        ModelFile.read(path, in_place=True)


def test_a_process_that_is_no_rank_is_told_so(tmp_path):
    with pytest.raises(RuntimeError, match=r"expected a program that mlx\.launch started"):
        load(save(tmp_path, build("grouped")), split="auto")


def test_mlxs_launcher_starts_a_program(tmp_path):
    if not (launcher := Path(sys.executable).with_name("mlx.launch")).exists():
        pytest.skip("the mlx package is not installed")
    folder, program = save(tmp_path / "model", build("grouped")), tmp_path / "program.py"
    call = f"ort_mlx.generate(ort_mlx.load_model({str(folder)!r}, split='auto'), [1, 2], max_tokens=4)"
    program.write_text(f"import ort_mlx\nprint({call}.tokens())")
    command = [
        launcher,
        "-n",
        "2",
        "--backend",
        "ring",
        "--starting-port",
        "42323",
        "--python",
        sys.executable,
        program,
    ]
    said = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120
    ).stdout
    assert (
        list(map(json.loads, re.findall(r"\[[\d, ]+\]", said)))
        == [reply(load(folder), [1, 2], 4).tokens()] * 2
    )
