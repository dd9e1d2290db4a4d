"""A decoder's large inputs stay on the device while they stay the same."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ort_mlx
import pytest
from harness import assert_same, normal, on_cpu, on_mlx, parse

ROWS, WIDTH = 5000, 128
SIZE = 4 * ROWS * WIDTH
STEP = """{present} = Concat <axis = 1> (past, x) seen = ReduceMean({present}, one)
    shifted = Add(audio, seen) {y} = Tanh(shifted)"""
INPUTS = f"float[1,1,{WIDTH}] x, float[1,P,{WIDTH}] past, float[1,R,C] audio"
BRANCH = "() => (float[?,?,?] p, float[?,?,?] q) { " + STEP.format(present="p", y="q") + " }"
BODIES = {
    "plain": STEP.format(present="present", y="y"),
    "in a branch": f"present, y = If(yes) <then_branch = a {BRANCH}, else_branch = b {BRANCH}>",
}


def off_a_page_boundary(values):
    """Metal would read it in place otherwise."""
    room = np.empty(values.size + 1, values.dtype)
    result = room[int(room.ctypes.data % 4096 == 0) :][: values.size].reshape(values.shape)
    result[...] = values
    return result


class Decoder:
    def __init__(self, body=BODIES["plain"], outputs="present, y"):
        model = parse(f"g ({INPUTS}) => ({outputs}) {{ {body} }}", one=np.int64([1]), yes=np.array(True))
        self.ours, self.reference = on_mlx(model), on_cpu(model)
        self.id, self.audio = ort_mlx.memory()[-1]["id"], off_a_page_boundary(normal(1, ROWS, WIDTH))

    def step(self, audio=None):
        """Returns the bytes that are kept afterwards."""
        feed = {"x": normal(1, 1, WIDTH), "past": normal(1, 3, WIDTH)}
        feed["audio"] = self.audio if audio is None else audio
        assert_same(self.ours.run(None, feed), self.reference.run(None, feed))
        return self.kept()

    def kept(self):
        return next(it["cache"] for it in ort_mlx.memory() if it["id"] == self.id)


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_an_input_is_kept_from_its_second_run_until_it_changes(body):
    decoder = Decoder(body)
    assert [decoder.step() for _ in range(4)] == [0, SIZE, SIZE, SIZE]
    assert decoder.step(off_a_page_boundary(decoder.audio)) == SIZE
    decoder.audio *= 2
    assert [decoder.step() for _ in range(2)] == [0, SIZE]
    assert decoder.step(decoder.audio.reshape(1, -1, 1)) == 0


@pytest.mark.parametrize("index", [0, 1, ROWS * WIDTH // 2 + 1, -1])
def test_one_element_written_in_place_is_seen(index):
    decoder = Decoder()
    assert [decoder.step() for _ in range(3)][-1] == SIZE
    decoder.audio.flat[index] += 1
    assert decoder.step() == 0
    assert [decoder.step() for _ in range(5)][-1] == SIZE


def test_an_input_that_always_changes_a_little_is_seldom_kept():
    decoder, kept = Decoder(), []
    for _ in range(30):
        decoder.audio.flat[1] += 1
        kept.append(decoder.step())
    assert kept.count(SIZE) == 3


def test_a_kept_input_may_be_an_output():
    decoder = Decoder(BODIES["plain"] + " same = Identity(audio)", "present, y, same")
    assert [decoder.step() for _ in range(4)][-1] == SIZE


def test_it_is_given_back():
    decoder = Decoder()
    assert [decoder.step() for _ in range(2)][-1] == SIZE
    before = ort_mlx.process_memory()["active"]
    ort_mlx.release_memory()
    assert decoder.kept() == 0
    assert ort_mlx.process_memory()["active"] <= before - SIZE
    assert [decoder.step() for _ in range(2)] == [0, SIZE]


def test_generators_in_threads_get_their_own_inputs():
    decoder = Decoder()
    audios = [decoder.audio.copy() for _ in range(3)]
    for index, audio in enumerate(audios):
        audio.flat[1] = index
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(decoder.step, [it for it in audios for _ in range(8)] * 2)) <= {0, SIZE}


def test_other_models_keep_nothing():
    decoder = Decoder(BODIES["plain"], "y")
    assert [decoder.step() for _ in range(4)] == [0] * 4
