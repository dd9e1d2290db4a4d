"""Names of models on the Hugging Face Hub, and fetching their files."""

import fnmatch
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

_NAME = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/({_NAME})"
    r"(?:/(?:tree|blob|resolve)/([^/?#]+)(?:/([^?#]*))?)?/?(?:[?#].*)?"
)


class OnHub(NamedTuple):
    repository: str
    revision: str | None = None
    path: str = ""


def on_hub(name: str) -> OnHub | None:
    """From a URL, REPO or REPO:PATH."""
    found = _URL.fullmatch(name.strip()) or re.fullmatch(rf"({_NAME})()(?::([^/].*))?", name)
    if not found or ".." in (path := PurePosixPath(unquote(found[3] or "").strip("/"))).parts:
        return None
    return OnHub(found[1], unquote(found[2] or "") or None, "/".join(path.parts))


class Snapshot:
    """A repository's folder in the client's cache. Without a network, it holds what was fetched before."""

    def __init__(self, hub: OnHub) -> None:
        from huggingface_hub import list_repo_files, snapshot_download

        self._hub = hub
        try:
            self._files = list_repo_files(hub.repository, revision=hub.revision)
            small = next((it for it in self._files if it.endswith("config.json")), self._files[0])
            self.top = self._download(small).parents[small.count("/")]
        except Exception as error:  # noqa: BLE001
            try:
                kept = snapshot_download(
                    hub.repository, revision=hub.revision, local_files_only=True, allow_patterns="config.json"
                )
            except OSError:
                cause = next((it for it in str(error).splitlines() if it), type(error).__name__)
                raise FileNotFoundError(
                    f"{hub.repository} is no folder, and the Hub did not give it: {cause}"
                ) from error
            self._files, self.top = [], Path(kept)

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self._hub.repository, file, revision=self._hub.revision))

    def fetch(self, folder: Path, patterns: list[str]) -> None:
        for file in self._files:
            if (path := self.top / file).is_relative_to(folder) and not path.exists():
                within = path.relative_to(folder).as_posix()
                if any(fnmatch.fnmatchcase(within, it) for it in patterns):
                    self._download(file)
