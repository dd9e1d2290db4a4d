"""The first half of a model that transcribes or translates. It runs once for each prompt."""

import numpy as np

from .._native import Handle, Tensor, hold
from ._decoder import ENCODED_MASK, Decoder
from ._folder import Folder, renamed
from ._graph import Feed, Graph


class Encoder:
    def __init__(self, graph: Graph, folder: Folder, decoder: Decoder) -> None:
        self._graph, self._names, self._decoder = graph, folder.names, decoder
        self.takes_audio = self._names.features in graph.inputs
        graph.require_only(
            [self._names.features] if self.takes_audio else [self._names.tokens, self._names.mask]
        )

    @property
    def bands(self) -> int | None:
        """Of the spectrogram, if the model declares them."""
        declared = self._graph.inputs[self._names.features].shape[1:2]
        return next((it for it in declared if isinstance(it, int)), None)

    def hear(self, features: Tensor) -> Feed:
        return self._for_decoder({self._names.features: features})

    def read(self, tokens: list[int]) -> Feed:
        mask = np.ones((1, len(tokens)), np.int64)
        feed = {self._names.tokens: np.array([tokens]), self._names.mask: mask}
        return {**self._for_decoder(feed), ENCODED_MASK: mask}

    def _for_decoder(self, feed: Feed) -> Feed:
        def placed(value: Tensor | Handle) -> Tensor | Handle:
            return hold(value) if self._decoder.handle and isinstance(value, np.ndarray) else value

        results = {renamed(name, self._names.encoded): it for name, it in self._graph.call(feed).items()}
        return {name: placed(it) for name, it in results.items() if name in self._decoder.graph.inputs}
