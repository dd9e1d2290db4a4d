"""Loads one rank's share of a decoder, in agreement with the other ranks."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime as ort

from .._aliases import version
from .._model_file import ModelFile
from .._native import request
from .._options import OptionValue
from .._session import session
from ._folder import Folder, renamed
from ._graph import Graph

T = TypeVar("T")
WAYS = ("auto", "pipeline", "tensor")


def gather(value: object) -> tuple[int, list[Any]]:
    """This rank's number, and every rank's value. The first call waits for them to start."""
    answer = request("gather", text=json.dumps(value))
    return answer["rank"], list(map(json.loads, answer["texts"]))


def together(work: Callable[[], T]) -> T:
    """If it fails on one rank, it fails on all, so that none waits for another."""
    try:
        result = work()
    except Exception as error:
        raise _first_failure(gather(str(error) or type(error).__name__)[1]) from error
    if any(failures := gather(None)[1]):
        raise _first_failure(failures)
    return result


def _first_failure(failures: list[str | None]) -> RuntimeError:
    rank, message = next((n, it) for n, it in enumerate(failures) if it)
    where = "" if all(it == message for it in failures) else f"rank {rank}: "
    return RuntimeError(f"ort-mlx: {where}{message.rpartition('ort-mlx: ')[2]}")


class Splitter:
    def __init__(self, folder: Folder, way: str) -> None:
        if way not in WAYS:
            raise ValueError(f"split is {way!r}, expected {', '.join(WAYS)}")
        if folder.encoder:
            raise ValueError(f"{folder.path} has an encoder, expected a decoder alone to be split")
        self.folder, self._way, self.file = folder, way, ModelFile.read(folder.decoder, in_place=True)

    def identity(self) -> dict[str, object]:
        """What must be the same on every rank."""
        return {"release": version(), "model": self.file.sampled_digest(), "split": self._way}

    def wanted(self, rank: int, ranks: int) -> dict[str, Any]:
        """A `Split` of `src/ranks/mod.rs`."""
        names, inputs = self.folder.names, [it.name for it in self.file.proto.graph.input]
        caches = [
            (it, present) for it in inputs if (present := names.next_state(it) or renamed(it, names.caches))
        ]
        return {
            "rank": rank,
            "ranks": ranks,
            "way": None if self._way == "auto" else self._way,
            "caches": caches,
        }

    def open_session(
        self, settings: ort.SessionOptions | None, options: Mapping[str, OptionValue]
    ) -> ort.InferenceSession:
        self.file.add_folder_to(settings := settings or ort.SessionOptions())
        return session(self.file.proto.SerializeToString(), settings, **options)

    def plans(self, ranks: int) -> list[dict[str, Any]]:
        """Each rank's `Share`, without reading a weight."""
        names, shares, settings = self.folder.names, [], ort.SessionOptions()
        settings.log_severity_level = 4
        split = {"split": self.wanted(0, ranks), "only_plans": True}
        request("begin_loading", result=names.logits, is_logits=True, prefixes=names.presents, **split)
        try:
            self.open_session(settings, {"device": "cpu"})
        except Exception:
            if not (shares := request("end_loading")["traits"]["shares"]):
                raise
        finally:
            request("end_loading")
        if not shares:
            raise ValueError(f'{self.folder.decoder} has no output "{names.logits}" on MLX')
        return list(shares)


def load_share(
    read: Callable[[], Folder],
    way: str,
    settings: ort.SessionOptions | None,
    options: Mapping[str, OptionValue],
) -> tuple[Folder, Graph]:
    splitter = together(lambda: Splitter(read(), way))
    rank, identities = gather(together(splitter.identity))
    for other, identity in enumerate(identities):
        if different := [it for it in identity if identity[it] != identities[0][it]]:
            raise ValueError(
                f"rank {other} has another {different[0]} than rank 0, expected the same on every rank"
            )
    folder, split = splitter.folder, splitter.wanted(rank, len(identities))

    def open_session(_: Path) -> ort.InferenceSession:
        return splitter.open_session(settings, options)

    names = folder.names
    return folder, together(
        lambda: Graph(folder.decoder, open_session, names.logits, names.presents, True, split)
    )
