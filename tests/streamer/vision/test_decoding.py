"""Image files as people have them, against Pillow used in the plainest way."""

import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from picturing import noise, saved
from PIL import Image, ImageOps, PngImagePlugin

from dsv41_stream import InputError
from dsv41_stream.memory.image_limits import ImageLimits, file_room
from dsv41_stream.runtime.models.deepseek_v41.vision.config import VisionConfig
from dsv41_stream.vision import decoding
from dsv41_stream.vision.images import ImageReader

PUBLISHED = VisionConfig(32, 1024, 16, 2816, 14, 3, 1e4, 1e-6, 1024, 295936, 5120)
SMALL = PUBLISHED._replace(max_positions=24, min_pixels=3600)
LARGEST = ImageLimits.within(16 * file_room(1), 1)
SMALLEST = ImageLimits.within(file_room(1), 1)


@pytest.fixture
def reader_with():
    readers = []

    def make(config=SMALL, limits=LARGEST):
        readers.append(ImageReader(config, b"encoder", limits))
        return readers[-1]

    yield make
    for reader in readers:
        reader.close()


@pytest.fixture
def canvas(reader_with):
    reader = reader_with()

    def of(data):
        image = reader.read(data)
        reader.check([image])
        return reader.decode(image).result()

    return of


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    size = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", size) + chunk(b"IDAT", zlib.compress(b"\0"))


@pytest.mark.parametrize(("size", "positions"), [((640, 480), 206), ((1920, 1080), 968)])
def test_the_published_positions(reader_with, size, positions):
    assert len(reader_with(PUBLISHED).read(png_header(*size))) == positions


def test_no_size_takes_more_than_the_most_positions():
    sides = [1, 2, 13, 14, 43, 300, 544, 1343, 4000, 8192]
    for config in (PUBLISHED, SMALL, SMALL._replace(cell_size=1, max_positions=4)):
        for width in sides:
            for height in sides:
                patches = config.patches(width, height)
                assert min(patches) >= 1
                assert config.positions(patches) <= config.max_positions


def test_low_detail_is_sized_as_512_pixels(reader_with):
    reader = reader_with(PUBLISHED)
    low = reader.read(png_header(2048, 1024), low_detail=True)
    assert low.canvas == reader.read(png_header(512, 256)).canvas
    assert low.ids[1] != reader.read(png_header(2048, 1024)).ids[1]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_and_strips_change_no_byte(canvas, monkeypatch, orientation):
    for kind in ("JPEG", "PNG", "WEBP"):
        data = saved(noise(301, 170), kind, exif=exif(orientation))
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        whole = canvas(saved(np.asarray(upright)))
        with monkeypatch.context() as patch:
            patch.setattr(decoding, "STRIP_PIXELS", 9000)
            np.testing.assert_array_equal(canvas(data), whole)
        np.testing.assert_array_equal(canvas(data), whole)


def test_every_mode_gives_the_colours_that_a_viewer_shows(canvas):
    colours = noise(84, 84)
    grey = colours[..., 0]
    as_grey = np.dstack([grey] * 3)
    hidden = grey < 100
    alpha = np.where(hidden, 0, 255).astype(np.uint8)
    palette = Image.fromarray(colours).quantize(16)
    indexed = np.asarray(palette.convert("RGB"))
    flat = Image.new("RGB", (84, 84), (200, 30, 90))
    deep = grey.astype(np.uint16) * 257

    def over_white(picture, mask):
        return np.where(mask[..., None], 253, picture)

    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "history " * 300_000, zip=True)
    frames = {"save_all": True, "append_images": [flat]}
    cases = {
        "grey": (saved(grey), as_grey),
        "one bit": (saved(hidden), np.dstack([hidden * 255] * 3)),
        "16 bits": (saved(deep), as_grey),
        "16 bits, keyed": (
            saved(deep, transparency=int(deep[0, 0])),
            over_white(as_grey, grey == grey[0, 0]),
        ),
        "alpha": (saved(np.dstack([colours, alpha])), over_white(colours, hidden)),
        "grey with alpha": (saved(np.dstack([grey, alpha])), over_white(as_grey, hidden)),
        "palette": (saved(palette), indexed),
        "palette, keyed": (
            saved(palette, transparency=3),
            over_white(indexed, np.asarray(palette) == 3),
        ),
        "GIF animation": (saved(palette, "GIF", **frames), indexed),
        "PNG animation": (saved(colours, **frames), colours),
        "WebP animation": (saved(colours, "WEBP", lossless=True, **frames), colours),
        "an editor's long notes": (saved(colours, pnginfo=notes), colours),
        "damaged EXIF": (saved(colours, exif=b"Exif\0\0nonsense"), colours),
    }
    for name, (data, want) in cases.items():
        np.testing.assert_array_equal(canvas(data), want, name)
    cmyk = saved(flat.convert("CMYK"), "JPEG", progressive=True)
    np.testing.assert_allclose(canvas(cmyk), np.asarray(flat), atol=2)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not a JPEG"),
        (saved(noise(9, 9), "BMP"), "not a JPEG"),
        (b"RIFF\0\0\0\0WAVEfmt ", "damaged"),
        (png_header(8193, 1), "8,192 a side"),
        (png_header(60000, 60000), "8,192 a side"),
        (b"GIF89a\x10\x27\x10\x27" + bytes(20), "8,192 a side"),
        (b"GIF89a\1\0\1\0\0\0\0!\xf9\4\x08\0\0\0\0,\0\0\0\0\x10\x27\x10\x27\0\2", "a side"),
        (png_header(4000, 3000), "to decode.*--mem-budget"),
        (png_header(9, 9) + bytes(4 << 20), "larger than the limit"),
    ],
    ids=range(9),
)
def test_refused_from_the_header(reader_with, data, words):
    with warnings.catch_warnings(action="error"), pytest.raises(InputError, match=words):
        reader_with(limits=SMALLEST).read(data)


def test_the_largest_image_fits_the_largest_limits(reader_with):
    assert len(reader_with(PUBLISHED).read(png_header(8192, 8192))) <= 1024


def test_too_many_images_or_bytes(reader_with):
    reader = reader_with(limits=SMALLEST)
    with pytest.raises(InputError, match="601 images"):
        reader.check([reader.read(png_header(9, 9))] * 601)
    with pytest.raises(InputError, match="Leave some out"):
        reader.check([reader.read(png_header(9, 9) + bytes(3 << 20))] * 2)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_damaged_file_is_refused_or_decodes(canvas, kind):
    data = saved(noise(40, 30), kind)
    with pytest.raises(InputError, match="cut short"):
        canvas(data[: len(data) // 2])
    rng = np.random.default_rng(0)
    for _ in range(60):
        spoiled = bytearray(data)
        spoiled[rng.integers(4, 200)] = rng.integers(256)
        try:
            assert canvas(bytes(spoiled)).dtype == np.uint8
        except InputError as error:
            assert "image" in str(error)
