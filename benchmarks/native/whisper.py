"""All of whisper-tiny. Its caches stay on the device, and each token is built while the last is computed."""

import functools

import mlx.core as mx
import numpy as np

from . import export, whisper_encoder
from .layers import Layer, Run, attend, split_heads
from .whisper_encoder import EPSILON, HEADS, LAYERS, feed_forward, self_attention_heads

Heads = list[mx.array]


def convert(encoder: str, decoder: str) -> export.Stored:
    weights = export.read(decoder)
    export.join(weights, [f"self_attn.{it}_proj" for it in "qkv"], "qkv")
    export.join(weights, [f"encoder_attn.{it}_proj" for it in "kv"], "encoder_kv")
    return weights | whisper_encoder.convert(encoder)


def after_self_attention(layer: Layer, x: mx.array, attended: mx.array, audio: Heads) -> mx.array:
    x = x + (layer / "self_attn.out_proj").linear(attended)
    q = (layer / "encoder_attn.q_proj").linear((layer / "encoder_attn_layer_norm").norm(x, EPSILON))
    return feed_forward(
        layer, x + (layer / "encoder_attn.out_proj").linear(attend(*split_heads(q, HEADS, 1), *audio))
    )


def build(model: Layer) -> Run:
    decoder = model / "model.decoder"
    layers, words = [decoder / "layers" / n for n in range(LAYERS)], decoder["embed_tokens.weight"]
    # Only attention to the tokens so far changes shape, so the parts around it are compiled.
    befores = [mx.compile(functools.partial(self_attention_heads, layer)) for layer in layers]
    afters = [mx.compile(functools.partial(after_self_attention, layer)) for layer in layers]

    @mx.compile
    def listen(features: mx.array) -> list[Heads]:
        audio = whisper_encoder.encode(model, features)
        return [split_heads((layer / "encoder_kv").linear(audio), HEADS, 2) for layer in layers]

    def step(token: mx.array, position: int, audio: list[Heads], caches: list[Heads]) -> mx.array:
        x = words[token] + decoder["embed_positions.weight"][position]
        for before, after, heard, cache in zip(befores, afters, audio, caches):
            q, *rows = before(x)
            cache[:] = [mx.concatenate(both, 2) for both in zip(cache, rows)] or rows
            x = after(x, attend(q, *cache), heard)
        return (decoder / "layer_norm").norm(x, EPSILON) @ words.T

    def run(feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        audio, caches = listen(mx.array(feed["input_features"])), [[] for _ in layers]
        token = mx.array(feed["input_ids"])
        for position in range(int(feed["tokens"])):
            logits = step(token, position, audio, caches)
            earlier, token = token, logits.argmax(-1)
            mx.async_eval(token)
            # A real loop looks for the end of the text.
            earlier.item()
        return [np.array(logits)]

    return run
