"""GroupQueryAttention's cache in buffers that the caller binds, as onnxruntime-genai does."""

import ctypes
import mmap

import numpy as np
import onnxruntime as ort
import pytest
from harness import RUNTIME, assert_same, check_error, normal, on_cpu, on_mlx, parse

HEADS, KEY_HEADS, HEAD = 4, 2, 16
WIDTH, PACKED = HEADS * HEAD, (HEADS + 2 * KEY_HEADS) * HEAD
CACHES = ["k0", "v0", "k1", "v1"]
both_modes = pytest.mark.parametrize("mode", ["host", "device"])


def decoder(attributes="", also=""):
    """Two layers, with the lengths computed from a mask as genai's model builder does."""
    cache = f"float[B, {KEY_HEADS}, ?, {HEAD}]"
    layers = "".join(
        f"""qkv{n} = MatMul(x{n}, in{n})
        a{n}, k{n}_new, v{n}_new = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {KEY_HEADS}, do_rotary = 1 {attributes}>
            (qkv{n}, "", "", k{n}, v{n}, last, total, cos, sin)
        o{n} = MatMul(a{n}, out{n})
        t{n} = Tanh(o{n})
        x{n + 1} = Add(x{n}, t{n})
        """
        for n in range(2)
    )
    angles = np.arange(600)[:, None] * 0.7 ** np.arange(HEAD // 2)
    return parse(
        f"""g (float[B, S, {WIDTH}] x0, int64[B, T] mask, {", ".join(f"{cache} {it}" for it in CACHES)})
            => (float[B, S, {WIDTH}] x2, {", ".join(f"{cache} {it}_new" for it in CACHES)})
            <int64[1] axes = {{1}}, int64 one = {{1}}> {{
            count = ReduceSum<keepdims = 0>(mask, axes)
            last64 = Sub(count, one)
            last = Cast<to = 6>(last64)
            dims = Shape(mask)
            total64 = Gather(dims, one)
            total = Cast<to = 6>(total64)
            {layers} {also}
        }}""",
        cos=np.cos(angles).astype("f4"),
        sin=np.sin(angles).astype("f4"),
        **{f"in{n}": normal(WIDTH, PACKED, std=0.15) for n in range(2)},
        **{f"out{n}": normal(WIDTH, WIDTH, std=0.15) for n in range(2)},
    )


def buffers(capacity, batch=1, fill=0):
    return [np.full([batch, KEY_HEADS, capacity, HEAD], fill, "f4") for _ in CACHES]


def feed_for(x, lengths):
    lengths = np.atleast_1d(lengths)
    return {"x0": x, "mask": (np.arange(max(*lengths, x.shape[1])) < lengths[:, None]).astype("i8")}


def run_shared(session, caches, x, lengths):
    binding = session.io_binding()
    for name, value in feed_for(x, lengths).items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("x2")
    for name, cache in zip(CACHES, caches):
        value = ort.OrtValue.ortvalue_from_numpy(cache)
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(f"{name}_new", value)
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()


class Pair:
    """One generator on MLX and its twin on the CPU provider."""

    def __init__(self, sessions, capacity, batch=1, ours=None):
        self.sessions, self.batch = sessions, batch
        self.ours, self.theirs = ours or buffers(capacity, batch), buffers(capacity, batch)

    def run(self, new, lengths):
        x = normal(self.batch, new, WIDTH)
        return [run_shared(*it, x, lengths) for it in zip(self.sessions, (self.ours, self.theirs))]

    def step(self, new, lengths, valid=None):
        got, want = self.run(new, lengths)
        for row, length in enumerate(np.atleast_1d(lengths)):
            ours, theirs = (
                [it[row, :, : valid or length] for it in side] for side in (self.ours, self.theirs)
            )
            assert_same([got[row, :length], *ours], [want[row, :length], *theirs])

    def generate(self, prompt, end):
        self.step(prompt, prompt)
        for length in range(prompt + 1, end + 1):
            self.step(1, length)

    def is_mirrored(self, length):
        """Spoils the buffer for one step, which only a run that reads it notices."""
        for cache in self.ours:
            cache[:, :, 0] += 100
        got, want = self.run(1, length)
        for ours, theirs in zip(self.ours, self.theirs):
            ours[:] = theirs
        return np.allclose(got, want, atol=1e-4)


def sessions_for(model, mode, **options):
    return on_mlx(model, kv_cache=mode, **options), on_cpu(model)


@both_modes
@pytest.mark.parametrize("attributes", ["", ", local_window_size = 5"])
def test_a_generation_that_outgrows_its_first_device_copy(mode, attributes):
    Pair(sessions_for(decoder(attributes), mode), 600).generate(250, 262)


def test_a_generation_with_fused_kernels():
    Pair(sessions_for(decoder(), "device", compile="always"), 16).generate(1, 5)


@both_modes
def test_rewinds_and_later_prompts(mode):
    pair = Pair(sessions_for(decoder(), mode), 40)
    pair.generate(6, 12)
    for new, length in [(1, 8), (1, 9), (4, 13), (1, 14), (3, 5), (1, 6), (1, 14), (7, 7), (1, 8)]:
        pair.step(new, length)


@both_modes
def test_a_padded_batch_ignores_what_earlier_use_left_behind(mode):
    pair = Pair(sessions_for(decoder(), mode), 40, batch=3)
    run_shared(pair.sessions[0], pair.ours, np.full([3, 20, WIDTH], np.nan, "f4"), [20] * 3)
    pair.step(8, [8, 3, 5])
    for step in range(1, 5):
        pair.step(1, np.array([8, 3, 5]) + step)
    run_shared(pair.sessions[0], pair.ours, np.full([3, 1, WIDTH], np.nan, "f4"), [13, 8, 10])
    pair.step(1, [12, 4, 6])


@both_modes
def test_more_generators_than_mirrors_take_turns(mode):
    sessions = sessions_for(decoder(), mode)
    pairs = [Pair(sessions, 20) for _ in range(11)]
    for turn in range(4):
        for prompt, pair in enumerate(pairs, 2):
            pair.step(1 if turn else prompt, prompt + turn)


@both_modes
def test_a_buffers_address_is_reused(mode):
    sessions, memory = sessions_for(decoder(), mode), buffers(24)
    Pair(sessions, 24, ours=memory).generate(9, 12)
    Pair(sessions, 24, ours=memory).generate(3, 6)
    halves = [it.reshape(2, KEY_HEADS, 12, HEAD) for it in memory]
    pair = Pair(sessions, 12, batch=2, ours=halves)
    pair.step(4, [4, 4])
    pair.step(1, [5, 5])


@pytest.mark.parametrize("other_mode", ["host", "device"])
def test_another_session_writes_the_buffer(other_mode):
    model = decoder()
    first = Pair(sessions_for(model, "device"), 20)
    first.generate(6, 8)
    second = Pair(sessions_for(model, other_mode), 20, ours=first.ours)
    second.step(4, 4)
    first.theirs = second.theirs
    first.step(1, 5)


@pytest.mark.parametrize("order", [[1, 0, 2, 3], [0, 3, 2, 1]])
def test_buffers_that_change_places_are_read(order):
    """Keys and values have one mirror, which serves only the same two buffers in the same roles."""
    pair = Pair(sessions_for(decoder(), "device"), 20)
    pair.generate(6, 8)
    pair.ours, pair.theirs = ([side[it] for it in order] for side in (pair.ours, pair.theirs))
    pair.step(1, 9)


def test_a_separate_buffer_at_a_mirrored_address_is_read():
    pair = Pair(sessions_for(decoder(), "device"), 20)
    pair.generate(6, 8)
    for cache in pair.ours:
        cache[:] = normal(*cache.shape)
    feed = feed_for(normal(1, 1, WIDTH), 9) | dict(zip(CACHES, pair.ours))
    assert_same(*(session.run(None, feed) for session in pair.sessions))


def test_the_default_mode_reads_a_buffer_that_the_caller_rewrote():
    model = decoder()
    pair = Pair((on_mlx(model), on_cpu(model)), 20)
    pair.generate(6, 8)
    for ours, theirs in zip(pair.ours, pair.theirs):
        ours[:, :, 3] = theirs[:, :, 3] = normal(HEAD)
    pair.step(1, 9)


def test_the_least_recently_used_mirror_goes_first():
    sessions = sessions_for(decoder(), "device")
    pairs = [Pair(sessions, 20) for _ in range(9)]
    for pair in pairs[:8]:
        pair.step(3, 3)
    pairs[0].step(1, 4)
    pairs[8].step(3, 3)
    assert [pairs[n].is_mirrored(4) for n in (0, 2, 8, 1)] == [True, True, True, False]


@both_modes
def test_rows_beyond_the_valid_length_are_never_touched(mode):
    """Each head's later rows lie in pages that kill the process when they are read or written."""
    rows = mmap.PAGESIZE // (HEAD * 4)
    caches = [np.frombuffer(mmap.mmap(-1, KEY_HEADS * 2 * mmap.PAGESIZE), "f4") for _ in CACHES]
    caches = [it.reshape(1, KEY_HEADS, 2 * rows, HEAD) for it in caches]
    for head in (head for cache in caches for head in cache[0]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(head[rows:].ctypes.data), mmap.PAGESIZE, 0) == 0
    Pair(sessions_for(decoder(), mode), 2 * rows, ours=caches).generate(rows - 4, rows)


@both_modes
def test_a_failed_step_leaves_the_generator_usable(mode):
    pair = Pair(sessions_for(decoder(), mode), 600)
    pair.generate(4, 6)
    with pytest.raises(Exception, match="total_sequence_length is 700, and the past holds 600"):
        run_shared(pair.sessions[0], pair.ours, normal(1, 1, WIDTH), 700)
    pair.step(1, 7)


@both_modes
@pytest.mark.parametrize("also", ["", "peak = ReduceMax(k0_new)  x3 = Add(x2, peak)"])
def test_separate_buffers_that_grow(mode, also):
    """With `also`, a present is read inside the model, so it is an ordinary value."""
    model = decoder(also=also)
    model.graph.output[0].name = "x3" if also else "x2"
    ours, reference = sessions_for(model, mode)
    caches, length = buffers(0), 0
    for new in [5, 1, 1, 3, 1]:
        length += new
        feed = feed_for(normal(1, new, WIDTH), length) | dict(zip(CACHES, caches))
        want = reference.run(None, feed)
        assert_same(ours.run(None, feed), want)
        caches = want[1:]


@both_modes
@pytest.mark.skipif(RUNTIME < (1, 30), reason="the attribute is newer")
@pytest.mark.parametrize("capacity", [4, 7])
@pytest.mark.parametrize("prompts", [[2], [11], [9, 9], [3, 2]])
def test_a_sliding_window_cache(mode, capacity, prompts):
    model = decoder(", local_window_size = 4, sliding_window_cache = 1")
    pair, lengths = Pair(sessions_for(model, mode), capacity, len(prompts)), np.array(prompts)
    pair.step(max(prompts), [max(prompts)] * len(prompts), valid=2)
    for new in [1] * 9 + [3, 9, 1, 1] * (len(prompts) == 1):
        lengths += new
        pair.step(new, lengths, valid=3)


@both_modes
def test_nothing_is_built_or_compiled_for_later_tokens(mode, graphs):
    pair = Pair(sessions_for(decoder(), mode), 300)
    pair.generate(3, 5)
    assert "compiled" in [it["way"] for it in graphs()]
    for length in range(6, 270):
        pair.run(1, length)
    assert not graphs()


def test_keys_and_values_of_different_lengths_are_refused():
    feed = feed_for(normal(1, 1, WIDTH), 4) | dict(zip(CACHES, buffers(3))) | {"v0": buffers(2)[0]}
    check_error(on_mlx(decoder()), feed, "past_value has shape [1, 2, 2, 16], expected [1, 2, 3, 16]")
