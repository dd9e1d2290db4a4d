"""Finds strings in a text that comes in pieces."""

from collections.abc import Sequence


class Until:
    """Passes text on up to the first of the marks, and holds back what may be the beginning of one."""

    def __init__(self, marks: Sequence[str]) -> None:
        self._marks, self.held, self.is_reached = marks, "", False

    def add(self, piece: str) -> str:
        text = self.held + piece
        found = [0] if self.is_reached else [text.index(it) for it in self._marks if it in text]
        begun = (at for at in range(len(text)) if any(it.startswith(text[at:]) for it in self._marks))
        end = min(found) if found else next(begun, len(text))
        self.held, self.is_reached = text[end:], bool(found)
        return text[:end]
