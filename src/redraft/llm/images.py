"""Opens an image, and says how many tokens a model may count for it."""

from __future__ import annotations

import asyncio
import hashlib
import io
import math
from pathlib import Path
from typing import NamedTuple

from redraft.core.errors import InvalidInput
from redraft.core.images import bytes_in, data_url
from redraft.core.validation import clip

LARGEST = (4096, 4096)
"""The size to allow for, where an image's own is not known."""
_MOST_BYTES, _FETCH_SECONDS = 20 * 1024 * 1024, 60
_TAKEN_BY_ALL, _CONVERTED = ("PNG", "JPEG", "GIF", "WEBP"), ("BMP", "TIFF", "AVIF")
_LEAST_TOKENS, _MOST_TOKENS, _PATCH = 2400, 16_400, 16


class OpenedImage(NamedTuple):
    """An image that is ready to be sent."""

    url: str
    """A data URL."""
    size: tuple[int, int]
    hash: str
    """Of the bytes that were read."""


async def open_image(reference: str) -> OpenedImage:
    """Raises `InvalidInput` if there is no image, and `OSError` if its server fails for now."""
    return await asyncio.to_thread(_decoded, await _read(reference), reference)


async def hash_of(reference: str) -> str | None:
    """The `hash` that an image has now, or None if it cannot be read from here."""
    try:
        return _hash(await _read(reference))
    except (InvalidInput, OSError):
        return None


def is_url(reference: str) -> bool:
    """Whether it names an image on a server."""
    return reference.lower().startswith(("http://", "https://"))


def most_tokens(model: str, size: tuple[int, int]) -> int:
    """An upper bound on the input tokens of one image.

    No known model counts more than one token for 16 by 16 pixels, but some have a flat price and
    all have a ceiling. gpt-4o-mini is apart: it counts 5,667 for each tile of 512 pixels.
    """
    if "4o-mini" in model:
        scale = min(1, 2048 / max(size), 768 / min(size))
        return 2833 + 5667 * math.prod(math.ceil(side * scale / 512) for side in size)
    patches = math.prod(math.ceil(side / _PATCH) for side in size)
    return min(max(patches, _LEAST_TOKENS), _MOST_TOKENS)


async def _read(reference: str) -> bytes:
    if is_url(reference):
        content = await _fetched(reference)
    else:
        try:
            content = await asyncio.to_thread(_stored, reference)
        except (OSError, ValueError) as error:
            raise _unusable(reference, getattr(error, "strerror", None) or str(error)) from None
    if len(content) > _MOST_BYTES:
        raise _unusable(reference, "it is larger than 20 MB")
    return content


def _stored(reference: str) -> bytes:
    if reference.startswith("data:"):
        return bytes_in(reference)
    with Path(reference).expanduser().open("rb") as file:
        return file.read(_MOST_BYTES + 1)


async def _fetched(url: str) -> bytes:
    import aiohttp

    timeout, content = aiohttp.ClientTimeout(_FETCH_SECONDS), bytearray()
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, trust_env=True, raise_for_status=True) as http,
            http.get(url) as response,
        ):
            while len(content) <= _MOST_BYTES and (part := await response.content.readany()):
                content += part
    except aiohttp.InvalidURL:
        raise _unusable(url, "that is not a valid URL") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        status = getattr(error, "status", 0)
        if 400 <= status < 500 and status not in (408, 429):
            raise _unusable(url, f"its server answers HTTP {status}") from None
        why = f"HTTP {status}" if status else str(error) or "no answer"
        raise ConnectionError(f"Cannot fetch the picture {clip(url, 200)}: {why}.") from None
    return bytes(content)


def _decoded(content: bytes, reference: str) -> OpenedImage:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(content), formats=(*_TAKEN_BY_ALL, *_CONVERTED)) as image:
            sent = io.BytesIO(content)
            image.load()  # or a file that was cut short would be paid for
            if image.format in _CONVERTED:
                sent = io.BytesIO()
                image.convert("RGBA").save(sent, "PNG")
            return OpenedImage(data_url(sent.getvalue()), image.size, _hash(content))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        why = "it is damaged, or not a PNG, JPEG, GIF, WebP, BMP, TIFF or AVIF"
        raise _unusable(reference, why) from None


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _unusable(reference: str, why: str) -> InvalidInput:
    named = "that was given as bytes" if reference.startswith("data:") else clip(reference, 200)
    return InvalidInput(f"Cannot use the picture {named}: {why}.")
