"""A decoder's inputs for each step, and what its form allows the loop to do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._native import TYPE_CODES, Handle, Tensor, generating
from ._folder import Folder, renamed
from ._followers import Followers
from ._graph import Feed, Graph
from ._ranks import gather

# What optimum calls the inputs that only some of its exports have.
HAS_PAST, CACHE_POSITIONS = "use_cache_branch", "cache_position"
ENCODED_MASK = "encoder_attention_mask"


class Cache(NamedTuple):
    past: str
    present: str
    dtype: str
    heads: int
    width: int
    # Otherwise it is cross-attention's, which the first step makes.
    grows: bool

    def described(self) -> tuple[str, str, dict[str, Any]]:
        return self.past, self.present, self._asdict() | {"dtype": TYPE_CODES[self.dtype]}


class State(NamedTuple):
    past: str
    present: str
    dtype: str
    # For one sequence.
    dims: list[int]

    def described(self) -> tuple[str, str, dict[str, Any]]:
        return self.past, self.present, {"dtype": TYPE_CODES[self.dtype], "dims": self.dims}


class Decoder:
    def __init__(self, graph: Graph, folder: Folder, device: str, prefill_piece: int) -> None:
        self.graph, self.names, self.device = graph, folder.names, device
        self.states = [_state(graph, folder, name) for name in graph.inputs if self.names.next_state(name)]
        others = [name for name in graph.inputs if not self.names.next_state(name)]
        self.caches = [_cache(graph, folder, name) for name in others if renamed(name, self.names.caches)]
        if not self.caches and not self.states:
            raise ValueError(f"{graph.path} takes no cache, expected an export with past keys and values")
        known = [self.names.tokens, self.names.mask, self.names.positions, HAS_PAST, CACHE_POSITIONS]
        if folder.encoder:
            known += [
                ENCODED_MASK,
                *(it for it in graph.inputs if it.startswith(tuple(self.names.encoded.values()))),
            ]
        graph.require_only(known + [it.past for it in self.caches] + [it.past for it in self.states])

        # A merged decoder's half for later steps may take one token only, and any other branch may be on the
        # text's length, as LongRoPE's is. Such models get their prompt whole, and then one token at a time.
        branches = graph.branches or HAS_PAST in graph.inputs
        self.takes_any_step = not branches and (graph.counts_rows or not folder.has_square_mask)
        # A recurrent state cannot give up a token that it has seen.
        self.can_rewind = self.takes_any_step and not self.states
        self.prefill_piece = prefill_piece if self.takes_any_step else None
        self.handle, self.can_batch = None, False
        self.is_split = graph.own_caches is not None
        # The ranks that do as this one says, unless each runs the same program.
        self.followers: Followers | None = None
        if (own := graph.own_caches) is not None:
            self.caches = [
                it._replace(heads=it.heads // own[it.past]) for it in self.caches if it.past in own
            ]
            self.states = [it for it in self.states if it.past in own]
        if graph.partition:
            caches, states = [it.described() for it in self.caches], [it.described() for it in self.states]
            made = generating("decoder", model=graph.partition, caches=caches, states=states)
            self.handle = Handle(made["id"])
            are_paired = all(gather(made["are_paired"])[1]) if self.is_split else made["are_paired"]
            places_rows = are_paired if graph.counts_rows else self.names.positions in graph.inputs
            mask = graph.inputs.get(self.names.mask)
            is_open = mask and not isinstance(mask.shape[0], int) and CACHE_POSITIONS not in graph.inputs
            self.can_batch = bool(self.takes_any_step and places_rows and is_open and not folder.encoder)

    def first_row(self, held: int, longest: int) -> int:
        """Where a sequence begins in a batch's cache. Without a length for each, all must end together."""
        return 0 if self.graph.counts_rows else longest - held

    def feed(self, held: list[int], added: int, tokens: list[list[int]] | None, fixed: Feed) -> Feed:
        """All but the caches, for sequences that each get `added` tokens."""
        longest, names = max(held), self.names

        def mask() -> Tensor:
            rows = np.zeros((len(held), longest + added), np.int64)
            for index, count in enumerate(held):
                first = self.first_row(count, longest)
                rows[index, first : first + count + added] = 1
            return rows

        def positions() -> Tensor:
            # A model for images too gives each token a place in time, height and width. Text has them equal.
            places = np.add.outer(held, np.arange(added))
            return np.stack([places] * 3) if len(self.graph.inputs[names.positions].shape) == 3 else places

        makers: dict[str, Callable[[], Tensor]] = {
            names.mask: mask,
            names.positions: positions,
            CACHE_POSITIONS: lambda: np.arange(longest, longest + added),
            HAS_PAST: lambda: np.array([longest > 0]),
        }
        feed = {**fixed, **{name: make() for name, make in makers.items() if name in self.graph.inputs}}
        if tokens is not None:
            feed[names.tokens] = np.array(tokens)
        return self.graph.typed(feed)


def _state(graph: Graph, folder: Folder, past: str) -> State:
    (dtype, shape), present = graph.inputs[past], folder.names.next_state(past)
    dims = [it for it in shape[1:] if isinstance(it, int)]
    if len(dims) + 1 == len(shape) and present in graph.outputs and dtype in TYPE_CODES:
        return State(past, present, dtype, dims)
    raise ValueError(
        f'the input "{past}" of {graph.path} is {dtype} {shape}, '
        f'expected a state of a fixed size for each sequence that goes on in "{present}"'
    )


def _cache(graph: Graph, folder: Folder, past: str) -> Cache:
    (dtype, shape), present = graph.inputs[past], renamed(past, folder.names.caches)
    if len(shape) == 4 and not isinstance(shape[2], int) and present in graph.outputs and dtype in TYPE_CODES:
        heads, width = shape[1], shape[3] if isinstance(shape[3], int) else folder.head_size
        if isinstance(heads, int) and width:
            return Cache(past, present, dtype, heads, width, ".encoder." not in past)
    raise ValueError(
        f'the input "{past}" of {graph.path} is {dtype} {shape}, '
        f'expected a cache [batch, heads, length, width] of any length that goes on in "{present}"'
    )
