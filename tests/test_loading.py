"""What a session keeps of its model's file."""

import onnx
import ort_mlx
import pytest
from harness import ALL_ON_MLX, assert_same, i64, normal, on_cpu, parse

SIDE = 1100


@pytest.mark.parametrize("is_external", [False, True])
def test_the_files_may_change_after_loading(is_external, tmp_path):
    model = parse(
        f"g (float[N,{SIDE}] x) => (y) {{ h = MatMul(x, w) y = Tanh(h) }}",
        w=normal(SIDE, SIDE, std=SIDE**-0.5),
    )
    reference, feed = on_cpu(model), {"x": normal(3, SIDE)}
    onnx.save(model, path := tmp_path / "módel one.onnx", save_as_external_data=is_external)
    session = ort_mlx.session(path, **ALL_ON_MLX)
    assert ort_mlx.memory()[-1]["weights"] >= 4 * SIDE**2
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    for _ in range(2):
        assert_same(session.run(None, feed), reference.run(None, feed))
        ort_mlx.release_memory()


@pytest.mark.parametrize(
    ("options", "share"), [({}, 1), ({"precision": "fp16"}, 1 / 2), ({"weights": "int8"}, 1 / 4)]
)
def test_a_large_tied_table_is_held_once(options, share, tmp_path):
    body = "e = Gather(table, ids) head = Transpose <perm = [1, 0]> (table) y = MatMul(e, head)"
    table, feed = normal(8200, 512, std=0.05), {"ids": i64([0, 8199])}
    onnx.save(model := parse(f"g (int64[N] ids) => (y) {{ {body} }}", table=table), tmp_path / "model.onnx")
    session = ort_mlx.session(tmp_path / "model.onnx", **ALL_ON_MLX, **options)
    assert ort_mlx.memory()[-1]["weights"] == pytest.approx(table.nbytes * share, rel=0.2)
    assert_same(session.run(None, feed), on_cpu(model).run(None, feed), 2e-2 if options else None)
