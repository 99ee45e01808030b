"""Decodes, rotates, resizes and pads an image file for the encoder, with Pillow."""

from __future__ import annotations

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ImageFile import ImageFile

from dsv41_stream.errors import InputError
from dsv41_stream.memory.image_limits import MAX_SIDE
from dsv41_stream.runtime.models.encoder import Pixels

Size = tuple[int, int]  # width, height

CANVAS_COLOUR = (127, 127, 127)
BEHIND_TRANSPARENCY = (253, 253, 253)  # as DeepSeek's service has it
STRIP_PIXELS = 1 << 19
# Not `Image.open`, which knows dozens of formats, and prints a warning for a large header.
_FORMATS: dict[bytes, type[ImageFile]] = {
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
_COMPRESSED_CHUNKS = (b"zTXt", b"iTXt", b"iCCP")
_PILLOW_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    LookupError,
    ArithmeticError,
    TypeError,
    struct.error,
    Image.DecompressionBombError,
)


class _Orientation(NamedTuple):
    """How to set an image upright, and where its upright rows lie in the file."""

    transpose: Image.Transpose | None = None
    rows_are_columns: bool = False
    last_row_first: bool = False


_ORIENTATIONS = {  # by EXIF's numbers
    2: _Orientation(Image.Transpose.FLIP_LEFT_RIGHT),
    3: _Orientation(Image.Transpose.ROTATE_180, last_row_first=True),
    4: _Orientation(Image.Transpose.FLIP_TOP_BOTTOM, last_row_first=True),
    5: _Orientation(Image.Transpose.TRANSPOSE, rows_are_columns=True),
    6: _Orientation(Image.Transpose.ROTATE_270, rows_are_columns=True),
    7: _Orientation(Image.Transpose.TRANSVERSE, rows_are_columns=True, last_row_first=True),
    8: _Orientation(Image.Transpose.ROTATE_90, rows_are_columns=True, last_row_first=True),
}


class Header(NamedTuple):
    size: Size  # upright
    decoded_bytes: int  # the decoder's peak memory


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[ImageFile]:
    """Open an image, reading only its header. An animation gives its first frame."""
    reader = next((kind for magic, kind in _FORMATS.items() if data.startswith(magic)), None)
    if reader is None:
        raise InputError("An image is not a JPEG, PNG, GIF or WebP file. Convert it to one.")
    try:
        if reader is GifImagePlugin.GifImageFile:
            _check_gif_sides(data)
        if reader is PngImagePlugin.PngImageFile:
            data = _without_compressed_metadata(data)
        with contextlib.closing(reader(io.BytesIO(data))) as image:
            _check_sides(image.size)
            yield image
    except InputError:
        raise
    except _PILLOW_ERRORS as error:
        raise InputError(
            f"An image is damaged or cut short ({str(error)[:80]}). Save it again."
        ) from error


def _check_sides(size: Size) -> None:
    if max(size) > MAX_SIDE:
        raise InputError(
            f"An image is {size[0]:,} x {size[1]:,} pixels, and the limit is {MAX_SIDE:,} a side. "
            "Make it smaller."
        )


def _check_gif_sides(data: bytes) -> None:
    """Check the screen's and first frame's size: Pillow may allocate them on opening the file."""
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    _check_sides((width, height))
    at = 13 + (6 << (flags & 7) if flags & 0x80 else 0)  # past the palette
    while data[at] == ord("!"):  # an extension: a label, then pieces up to an empty one
        at += 2
        while data[at]:
            at += 1 + data[at]
        at += 1
    if data[at] != ord(","):
        raise ValueError("it has no frame")
    left, top, width, height = struct.unpack_from("<4H", data, at + 1)
    _check_sides((left + width, top + height))


def _without_compressed_metadata(png: bytes) -> bytes:
    """Drop compressed text and colour profiles: Pillow refuses a file that has long ones."""
    if not any(kind in png for kind in _COMPRESSED_CHUNKS):
        return png
    kept = io.BytesIO()
    at = kept.write(png[:8])
    while at + 8 <= len(png):
        size, kind = struct.unpack_from(">I4s", png, at)
        end = at + 12 + size  # with its checksum
        if kind not in _COMPRESSED_CHUNKS:
            kept.write(memoryview(png)[at:end])
        at = end
    return kept.getvalue()


def _orientation(image: ImageFile) -> _Orientation:
    """The EXIF orientation, or none if that is damaged. `getexif` would decode a whole PNG."""
    with contextlib.suppress(*_PILLOW_ERRORS):
        exif = Image.Exif()
        exif.load(image.info.get("exif", b""))
        return _ORIENTATIONS.get(exif.get(ExifTags.Base.Orientation, 1), _Orientation())
    return _Orientation()


def _upright_size(image: ImageFile, orientation: _Orientation) -> Size:
    return (image.height, image.width) if orientation.rows_are_columns else image.size


def _bytes_per_pixel(image: ImageFile, data: bytes) -> int:
    """The decoder's memory for one pixel: Pillow's 4 bytes, and more for some formats."""
    if isinstance(image, WebPImagePlugin.WebPImageFile):
        return 20
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        components = len(image.getbands())
        # Unless each scan is of every component and the only one, all coefficients are kept.
        partial_scans = (b"\xff\xda" + (6 + 2 * n).to_bytes(2) for n in range(1, components))
        if image.info.get("progressive") or any(scan in data for scan in partial_scans):
            return 4 + 2 * components
        return 4
    return 8 if getattr(image, "is_animated", False) and image.format == "PNG" else 4


def read_header(data: bytes) -> Header:
    with _opened(data) as image:
        pixel_bytes = _bytes_per_pixel(image, data)
        size = _upright_size(image, _orientation(image))
        return Header(size, image.width * image.height * pixel_bytes)


def fitted(size: Size, canvas: Size) -> Size:
    """The largest size with the aspect ratio of `size` that fits in `canvas`."""
    width, height = size
    canvas_width, canvas_height = canvas
    if width / height > canvas_width / canvas_height:
        return canvas_width, max(round(height / width * canvas_width), 1)
    return max(round(width / height * canvas_height), 1), canvas_height


def check_decodes(data: bytes) -> None:
    with _opened(data) as image:
        image.load()
        _as_rgb(image.crop((0, 0, 1, 1)))


def decode(data: bytes, canvas: Size) -> Pixels:
    """The image upright, resized once, and centred on the canvas."""
    with _opened(data) as image:
        orientation = _orientation(image)
        size = fitted(_upright_size(image, orientation), canvas)
        picture = _resized(image, orientation, size)
    padded = Image.new("RGB", canvas, CANVAS_COLOUR)
    left = round((padded.width - picture.width) / 2)
    top = round((padded.height - picture.height) / 2)
    padded.paste(picture, (left, top))
    return np.asarray(padded)


def _resized(image: ImageFile, orientation: _Orientation, size: Size) -> Image.Image:
    """Pillow resizes across and then down. Going across in strips needs no full-size copy."""
    width, height = _upright_size(image, orientation)
    bicubic = Image.Resampling.BICUBIC
    if width * height <= 2 * STRIP_PIXELS:
        return _upright_rows(image, orientation, 0, height).resize(size, bicubic)
    resized_across = Image.new("RGB", (size[0], height))
    strip_rows = STRIP_PIXELS // width
    for top in range(0, height, strip_rows):
        strip = _upright_rows(image, orientation, top, min(top + strip_rows, height))
        resized_across.paste(strip.resize((size[0], strip.height), bicubic), (0, top))
    return resized_across.resize(size, bicubic)


def _upright_rows(image: ImageFile, orientation: _Orientation, start: int, end: int) -> Image.Image:
    _, height = _upright_size(image, orientation)
    first = height - end if orientation.last_row_first else start
    last = first + end - start
    if orientation.rows_are_columns:
        strip = image.crop((first, 0, last, image.height))
    else:
        strip = image.crop((0, first, image.width, last))
    strip = _as_rgb(strip)
    return strip if orientation.transpose is None else strip.transpose(orientation.transpose)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
        levels = np.asarray(image)
        grey = Image.fromarray((levels >> 8).astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(levels != image.info["transparency"]).convert("L"))
        image = grey
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    blended = Image.new("RGB", image.size, BEHIND_TRANSPARENCY)
    blended.paste(image, mask=image)
    return blended
