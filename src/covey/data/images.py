"""Decodes images a batch at a time, as a viewer shows them: upright, on white, and scaled by their bit depth."""

import io
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from covey.errors import DataError

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}

MODES = ("L", "F", "RGB")
"""Pillow's names for what a column decodes to: 8-bit grey, deeper grey and colour. Each can stand for those before."""

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")  # not those that Pillow hands to other programs
_LARGEST_PIXELS = 2**26
_FAILURES = (OSError, ValueError, SyntaxError, Image.DecompressionBombError, ImageCms.PyCMSError)


def is_image(content: bytes) -> bool:
    is_webp = content[:4] == b"RIFF" and content[8:12] == b"WEBP"
    return is_webp or content.startswith((b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*"))


def widest(modes: Iterable[str]) -> str:
    return max(modes, key=MODES.index)


def common_mode(sources: Iterable[bytes | str | None], least: str = "L") -> str:
    """Returns the first of `MODES`, from `least` on, that can stand for all the images. It reads only headers."""
    for source in sources:
        if least == "RGB":
            break
        with suppress(*_FAILURES), _open(source) as image:  # a bad one is named when a batch needs it
            least = widest([least, _mode_of(image)])
    return least


def encode(image: Image.Image) -> bytes:
    """Encodes an image upright and without loss: as PNG, or as TIFF if PNG cannot hold its mode."""
    fits_png = image.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
    ImageOps.exif_transpose(image).save(stream := io.BytesIO(), "PNG" if fits_png else "TIFF")
    return stream.getvalue()


def decode(
    sources: Sequence[bytes | str],
    mode: str,
    size: tuple[int, int] | None,
    where: Callable[[int], str],
    *,
    drops_colour: bool = False,
) -> Tensor:
    """Decodes bytes or files to the shape (n, height, width, 3), without the last axis if they are grey.

    The pixels are uint8, or in the mode "F" float32 from 0 to 1.
    """
    batch = np.empty(0, np.uint8)
    for row, source in enumerate(sources):
        try:
            with _open(source) as image:
                if image.width * image.height > _LARGEST_PIXELS:
                    raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is 64 million")
                shown = _converted(_as_shown(image), mode, drops_colour)
                pixels = np.asarray(shown.resize(size[::-1], Image.Resampling.BILINEAR) if size else shown)
        except _FAILURES as error:
            why = "it is not an image of a known format" if isinstance(error, UnidentifiedImageError) else error
            place = source if isinstance(source, str) else where(row)
            raise DataError(f"{place}: the image cannot be decoded ({why}). Replace or remove it.") from None
        if row == 0:
            batch = np.empty((len(sources), *pixels.shape), pixels.dtype)
        elif pixels.shape != batch.shape[1:]:
            raise DataError(
                f"{source if isinstance(source, str) else where(row)}: this image is {pixels.shape[:2]} and another is "
                f"{batch.shape[1:3]}. Set image_size = [height, width] to resize them all."
            )
        batch[row] = pixels
    return torch.from_numpy(batch)


def _open(source: bytes | str | None) -> Image.Image:
    return Image.open(Path(source) if isinstance(source, str) else io.BytesIO(source or b""), formats=_FORMATS)


def _mode_of(image: Image.Image) -> str:
    return "L" if image.mode in ("1", "L", "LA") else "F" if image.mode.startswith(("I", "F")) else "RGB"


def _as_shown(image: Image.Image) -> Image.Image:
    """Returns what a viewer shows, in one of `MODES`."""
    ImageOps.exif_transpose(image, in_place=True)
    mode = _mode_of(image)
    if mode == "F":
        return Image.fromarray(_brightness(image))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _brightness(image: Image.Image) -> NDArray[np.float32]:
    """Scales grey of more than 8 bits to [0, 1]. Pillow's own conversion would clip it at 255, to white."""
    levels, tags, white = np.asarray(image), getattr(image, "tag_v2", {}), 1
    if image.mode != "F":
        bits, is_signed = tags.get(ExifTags.Base.BitsPerSample, [16])[0], tags.get(ExifTags.Base.SampleFormat) == (2,)
        if bits == 32 and not is_signed:
            levels = levels.view(np.uint32)
        # 16-bit levels are often saved as 32-bit integers, on whose scale they would all be black.
        white = 2**16 - 1 if bits == 32 and levels.max() < 2**16 else 2 ** (bits - is_signed) - 1
    brightness: NDArray[np.float32] = (levels / white).astype(np.float32)
    if not -0.01 <= brightness.min() <= brightness.max() <= 1.01:  # resampling overshoots a little
        raise ValueError(
            f"its levels run from {levels.min():g} to {levels.max():g}, and should be from 0, black, to {white}, white"
        )
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white, as in many radiographs
        brightness = 1 - brightness
    if "transparency" in image.info:
        brightness[levels == image.info["transparency"]] = 1
    return brightness.clip(0, 1)


def _converted(image: Image.Image, mode: str, drops_colour: bool) -> Image.Image:
    """Converts between `MODES`."""
    if image.mode == mode:
        return image
    if image.mode == "RGB" and not drops_colour and np.ptp(np.asarray(image), axis=2).any():
        raise ValueError("it is in colour, and the first images are grey; `covey data import` makes them all colour")
    if image.mode == "F":
        image = Image.fromarray((np.asarray(image) * 255).round().astype(np.uint8))
    return Image.fromarray(np.asarray(image.convert("L"), np.float32) / 255) if mode == "F" else image.convert(mode)
