"""An image as text, which is how it is stored: a path, a URL, or its bytes as a data URL."""

from __future__ import annotations

import base64
import io
import os
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel

from redraft.core.errors import InvalidInput
from redraft.core.ids import digest

PROMPT_IMAGES = "prompt_images"
"""The field of a built-in job's input with its images. One called `images` may well be data."""
_SIGNATURES = re.compile(
    rb"(?s)(?P<png>\x89PNG\r\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)"
    rb"|(?P<bmp>BM.{4}\0{4})|(?P<tiff>II\*\0|MM\0\*)|(?P<avif>.{4}ftypavi[fs])"
)
_BARE_BASE64 = re.compile(r"(?a)[\w+/-]{16}[\w+/=\s-]{48,}")


def data_url(image: bytes) -> str:
    """An image's bytes as text."""
    signature = _SIGNATURES.match(image)
    kind = signature.lastgroup if signature else "other"
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def embedded(value: Any) -> str | None:
    """The data URL of a value that holds an image itself: bytes, base64 or a Pillow image."""
    if isinstance(value, bytes | bytearray | memoryview):
        return data_url(bytes(value)) if _SIGNATURES.match(value) else None
    if isinstance(value, str):
        if value.startswith("data:image/"):
            return value
        is_bare = _BARE_BASE64.fullmatch(value) and _SIGNATURES.match(bytes_in(f",{value[:16]}"))
        return f"data:image/other;base64,{value}" if is_bare else None
    if type(value).__module__.startswith("PIL."):
        image = value if value.mode in ("RGB", "RGBA", "L", "P") else value.convert("RGB")
        file = io.BytesIO()
        image.save(file, "JPEG" if value.format == "JPEG" else "PNG")
        return data_url(file.getvalue())
    return None


def bytes_in(url: str) -> bytes:
    """The reverse of `data_url`. Raises `ValueError` if it is not base64."""
    return base64.b64decode(url.partition(",")[2].replace("-", "+").replace("_", "/") + "==")


def references(images: Any) -> tuple[str, ...]:
    """What a job has given as one image or several, as text."""
    found = []
    for image in images if isinstance(images, list | tuple) else [images]:
        if url := embedded(image):
            found.append(url)
        elif isinstance(image, bytes | bytearray):
            found.append(embedded(image.decode("latin-1")) or data_url(bytes(image)))  # as base64
        elif isinstance(image, str | os.PathLike):
            found.append(os.fspath(image).strip())
        elif image is not None:
            raise InvalidInput(
                f"An image must be a path, a URL or bytes, not {type(image).__name__}."
            )
    return tuple(filter(None, found))


def short_name(reference: str) -> str:
    """The path or the URL, or a hash in place of a data URL."""
    return f"picture:{digest(reference, 8)}" if reference.startswith("data:") else reference


def images_in(value: Any) -> list[str]:
    """The data URL of each image that a value holds, at any depth."""
    found: list[str] = []
    _replaced(value, found.append)
    return found


def without_images(value: Any) -> Any:
    """A value with a few words in place of each image that it holds, to be put in a prompt."""
    return _replaced(value, lambda _: "(a picture)") if images_in(value) else value


def _replaced(value: Any, by: Callable[[str], Any]) -> Any:
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, dict):
        return {name: _replaced(each, by) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(each, by) for each in value]
    return by(url) if (url := embedded(value)) else value


def with_bytes(value: Any) -> Any:
    """A typed input whose `bytes` fields have their images back, which were stored as data URLs."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, bytes) and value.startswith(b"data:image/"):
        return bytes_in(value.decode())
    if type(value) in (list, tuple):
        return type(value)(map(with_bytes, value))
    if isinstance(value, BaseModel | dict) or is_dataclass(value):
        held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        held.update({name: with_bytes(each) for name, each in held.items()})
    return value
