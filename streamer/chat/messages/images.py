"""A request's images. Only inline data is read: never a URL, and never a path."""

from __future__ import annotations

import binascii
import io
import re
import secrets

import deepseek_recipe as recipe

from dsv41_stream.common.json_data import PIECE_BYTES
from dsv41_stream.errors import InputError
from dsv41_stream.vision.images import Image, ImageReader

from .content import Media

# Stands for an image while a prompt is rendered. It is secret, so no user's text can contain it.
PLACEHOLDER = f"<image {secrets.token_hex(16)}>"
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_NOT_BASE64 = re.sub(rb"[A-Za-z0-9+/=]", b"", bytes(range(256)))


class ImageToken(str):
    """The image token in a rendered prompt. `number` indexes the request's images."""

    number: int

    @classmethod
    def of(cls, source: recipe.ImageSource) -> ImageToken:
        token = cls("<｜image｜>")
        token.number = int(source.path)
        return token


class ImageSet:
    """Collects one request's images. `reader` is None if the model has no image encoder."""

    def __init__(self, reader: ImageReader | None = None, context_length: int = 0) -> None:
        self.images: list[Image] = []
        self.notices: list[str] = []  # why images were left out
        # The server takes large data out of a body before parsing it, and leaves these keys.
        self.set_aside: dict[str, bytes | memoryview] = {}
        self._reader = reader
        self._positions_left = context_length

    def add(self, media: Media) -> recipe.ImageSource | InputError:
        """Add an image, or return why it cannot be used. Raises if the total passes a limit."""
        reader = self._reader
        data = self._base64_of(media)
        if reader is None:
            return InputError(
                "Without an encoder this engine reads text only, not images. Name one with "
                "--vision FILE (`vision=`), or send the request without them."
            )
        try:
            image = reader.read(_decoded(data), media.low_detail)
        except InputError as error:
            return self._left_out(error)
        reader.check_amount([*self.images, image])
        self._positions_left -= len(image)
        if self._positions_left > 0:  # else the prompt is too long, and need not be decoded
            try:
                reader.check([image])
            except InputError as error:
                return self._left_out(error)
        self.images.append(image)
        return recipe.BytesImageSource(b"", path=str(len(self.images) - 1))

    def _left_out(self, error: InputError) -> InputError:
        notice = f"an image was left out: {error}".encode("unicode_escape").decode()
        if notice not in self.notices:
            self.notices.append(notice)
        return error.with_traceback(None)  # the frames would keep the file in memory

    def _base64_of(self, media: Media) -> str | bytes | memoryview | None:
        text = media.data if isinstance(media.data, str) else ""
        if url := _DATA_URL.match(text):
            text = text[url.end() :]
        elif media.is_url and text not in self.set_aside:
            return None
        return self.set_aside.pop(text, text)


def _decoded(data: str | bytes | memoryview | None) -> bytes:
    if not data:
        raise InputError(
            "An image is not given inline, and no URL or file is ever opened. Send its bytes in "
            "base64, as in data:image/png;base64,..."
        )
    try:
        decoded = io.BytesIO()
        rest = b""  # an incomplete group of four characters
        for at in range(0, len(data), PIECE_BYTES):
            piece = data[at : at + PIECE_BYTES]
            piece = piece.encode("ascii") if isinstance(piece, str) else bytes(piece)
            piece = rest + piece.translate(None, _NOT_BASE64)
            whole = len(piece) - len(piece) % 4
            decoded.write(binascii.a2b_base64(piece[:whole]))
            rest = piece[whole:]
        decoded.write(binascii.a2b_base64(rest))
        return decoded.getvalue()
    except ValueError as error:
        raise InputError(f"An image is not valid base64: {error}. Encode it again.") from None
