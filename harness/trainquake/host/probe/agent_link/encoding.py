"""A rank encodes four events a step, with cold caches. msgspec does that in a quarter of `json`'s time."""

from __future__ import annotations

from collections.abc import Callable

from trainquake.host.protocol import Fields
from trainquake.host.protocol.connection import encode


def quickest_encoder() -> Callable[[Fields], bytes]:
    """Its lines mean what `connection.encode`'s do. A user's image may not have msgspec."""
    try:
        from msgspec.json import encode as quick
    except ImportError:
        return encode

    def encode_quickly(message: Fields) -> bytes:
        try:
            line = quick(message)
        except Exception:
            # Lone surrogates, say, or NumPy's floats.
            return encode(message)
        # It writes a NaN as null.
        return encode(message) if b"null" in line else line + b"\n"

    return encode_quickly
