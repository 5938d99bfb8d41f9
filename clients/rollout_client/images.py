"""The forms in which people hold an image."""

import io
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

from rollout_grpc.core.errors import InvalidRequestError

if TYPE_CHECKING:
    import PIL.Image

Image: TypeAlias = "bytes | bytearray | memoryview | PIL.Image.Image"

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def as_image_files(images: "Iterable[Image] | Image") -> tuple[bytes, ...]:
    """One image may stand for a list of one."""
    if isinstance(images, str | bytes | bytearray | memoryview) or not isinstance(images, Iterable):
        return (_as_file(0, images),)
    return tuple(_as_file(position, image) for position, image in enumerate(images))


def _as_file(position: int, image: object) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    # Whoever holds a PIL image has imported PIL, so nobody else needs it installed.
    pillow = sys.modules.get("PIL.Image")
    if pillow is None or not isinstance(image, pillow.Image):
        raise InvalidRequestError(
            f"Image {position} is {image!r:.60}. Give a PIL image, or the bytes of a PNG, JPEG or "
            "WebP file. Paths and URLs are not opened."
        )
    file = io.BytesIO()
    # Lossless, because the trainer computes its own logprobs from the same pixels.
    (image if image.mode in _PNG_MODES else image.convert("RGB")).save(
        file, "PNG", compress_level=1
    )
    return file.getvalue()
