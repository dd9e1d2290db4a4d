"""The loops that applications put around sessions. Each returns what the engines' results are compared by."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import onnxruntime as ort

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], list[np.ndarray]]


def once(session: ort.InferenceSession) -> Run:
    return lambda feed: session.run(None, feed)


def _empty_past(decoder: ort.InferenceSession) -> Feed:
    pasts = [it for it in decoder.get_inputs() if it.name.startswith("past_key_values")]
    return {it.name: np.zeros((1, it.shape[1], 0, it.shape[3]), np.float32) for it in pasts}


def _greedy_step(decoder: ort.InferenceSession, names: list[str], feed: Feed) -> np.ndarray:
    """Leaves the next token and the cache in `feed`."""
    logits, *presents = decoder.run(["logits", *names], feed)
    feed.update({name.replace("present", "past_key_values"): it for name, it in zip(names, presents)})
    feed["input_ids"] = logits[:, -1:].argmax(-1)
    return logits[:, -1:]


def _presents(decoder: ort.InferenceSession) -> list[str]:
    return [it.name for it in decoder.get_outputs() if it.name.startswith("present")]


def generate(decoder: ort.InferenceSession) -> Run:
    """For a decoder as optimum exports it."""
    names, empty = _presents(decoder), _empty_past(decoder)

    def run(case: Feed) -> list[np.ndarray]:
        feed, prompt = {"input_ids": case["input_ids"], **empty}, case["input_ids"].shape[1]
        for length in range(prompt, prompt + int(case["tokens"])):
            feed["attention_mask"] = np.ones((1, length), np.int64)
            feed["position_ids"] = np.arange(length)[None, -feed["input_ids"].shape[1] :]
            logits = _greedy_step(decoder, names, feed)
        return [logits]

    return run


def transcribe(encoder: ort.InferenceSession, decoder: ort.InferenceSession) -> Run:
    names, empty = _presents(decoder), _empty_past(decoder)
    # The cross-attention cache is computed once. Later steps return placeholders for it.
    growing = [name for name in names if ".encoder." not in name]

    def run(case: Feed) -> list[np.ndarray]:
        [audio] = encoder.run(None, {"input_features": case["input_features"]})
        feed = {"input_ids": case["input_ids"], "encoder_hidden_states": audio, **empty}
        for position in range(int(case["tokens"])):
            feed["use_cache_branch"] = np.array([position > 0])
            logits = _greedy_step(decoder, growing if position else names, feed)
        return [logits]

    return run


def detect_speech(session: ort.InferenceSession) -> Run:
    def run(case: Feed) -> list[np.ndarray]:
        state, rate = np.zeros((2, case["pieces"].shape[1], 128), np.float32), np.array(16000)
        for piece in case["pieces"]:
            chance, state = session.run(None, {"input": piece, "state": state, "sr": rate})
        return [chance, state]

    return run


class SharedCache:
    """A decoder of `llama_graph`, with one buffer for past and present, as onnxruntime-genai binds it."""

    def __init__(self, session: ort.InferenceSession, max_length: int) -> None:
        self.session, self.binding, self.buffers = session, session.io_binding(), []
        logits, *presents = session.get_outputs()
        self.mask, self.logits = (
            np.ones((1, max_length), np.int64),
            np.zeros((1, *logits.shape[1:]), np.float16),
        )
        self.binding.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(self.logits))
        for present in presents:
            self.buffers.append(np.zeros((1, present.shape[1], max_length, present.shape[3]), np.float16))
            value = ort.OrtValue.ortvalue_from_numpy(self.buffers[-1])
            self.binding.bind_ortvalue_input(present.name.replace("present", "past"), value)
            self.binding.bind_ortvalue_output(present.name, value)

    def run(self, ids: np.ndarray, length: int) -> np.ndarray:
        self.binding.bind_cpu_input("input_ids", ids[None])
        self.binding.bind_cpu_input("attention_mask", self.mask[:, :length])
        self.session.run_with_iobinding(self.binding)
        return self.logits[0, 0]

    def prefill(self, prompt: np.ndarray) -> np.ndarray:
        return self.run(prompt, len(prompt))

    def tokens(self, context: int, count: int) -> Iterator[None]:
        """Rewinds to `context`, and yields after each later token."""
        token = np.zeros(1, np.int64)
        for length in range(context + 1, context + count + 1):
            # Positive floats order as their bits do, and NumPy is slow on float16.
            token[0] = self.run(token, length).view(np.int16).argmax()
            yield

    def step_seconds(self, context: int, tokens: int) -> list[float]:
        return list(np.diff([time.perf_counter() for _ in self.tokens(context, tokens + 2)])[1:])


def generate_in_place(decoder: ort.InferenceSession) -> Run:
    """Returns the prompt's logits, since 4-bit models soon pick different tokens on different engines."""
    generator = SharedCache(decoder, 2048)

    def run(case: Feed) -> list[np.ndarray]:
        [prompt] = case["input_ids"]
        logits = generator.prefill(prompt).copy()
        list(generator.tokens(len(prompt), int(case["tokens"]) - 1))
        return [logits]

    return run
