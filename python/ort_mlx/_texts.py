"""Reads users' text."""

import io


def decoded(data: bytes, name: str) -> str:
    """Without a byte-order mark, and with plain line ends."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{name} has the byte {data[error.start]:#x}, expected text saved as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{name} has zero bytes, as UTF-16 does, expected text saved as UTF-8")
    return text
