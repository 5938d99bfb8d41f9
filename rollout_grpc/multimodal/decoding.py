"""Decodes an image that a caller sent, or says why not."""

import io

from PIL import (
    Image,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    UnidentifiedImageError,
    WebPImagePlugin,
)

from rollout_grpc.core.errors import InvalidRequestError

MAX_PIXELS = 64_000_000
"""Of one request's images together."""

_FORMATS = [
    PngImagePlugin.PngImageFile.format,
    JpegImagePlugin.JpegImageFile.format,
    WebPImagePlugin.WebPImageFile.format,
]


def decode_images(files: tuple[bytes, ...]) -> list[Image.Image]:
    """Upright and in RGB. Nothing is decoded before the sizes in the headers have been checked."""
    images: list[Image.Image] = []
    room = MAX_PIXELS
    for index, file in enumerate(files):
        try:
            image = Image.open(io.BytesIO(file), formats=_FORMATS)
            room -= image.width * image.height
            if room < 0:
                raise Image.DecompressionBombError(f"It is {image.width} by {image.height}.")
            images.append(_rgb(ImageOps.exif_transpose(image)))
        except UnidentifiedImageError:
            raise InvalidRequestError(
                f"images[{index}] is not a PNG, JPEG or WebP file. Send the file's own bytes, "
                "not a path, a URL or base64."
            ) from None
        except Image.DecompressionBombError as error:
            raise InvalidRequestError(
                f"images[{index}] is too large: a request's images may have {MAX_PIXELS:,} "
                f"pixels together. Scale it down. {error}"
            ) from None
        except Exception as error:  # Pillow's decoders share no base class.
            raise InvalidRequestError(f"images[{index}] is damaged: {error}") from error
    return images


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which a conversion would clip to white.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
