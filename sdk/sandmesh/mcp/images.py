"""Checks that a guest's image is what it claims to be, and small enough to show to a model.

A model's API refuses a whole conversation for one image that it cannot decode. No decoder is run
here, since those are large programs in C and the bytes are untrusted.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from sandmesh.mcp import limits

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# By colour type: the samples in a pixel, and the bits that a sample may have.
_PNG_COLOURS = {
    0: (1, (1, 2, 4, 8, 16)),
    2: (3, (8, 16)),
    3: (1, (1, 2, 4, 8)),
    4: (2, (8, 16)),
    6: (4, (8, 16)),
}
# The first column and row of each interlaced pass, and its steps.
_ADAM7 = (
    *((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4)),
    *((0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)),
)
# Each row begins with the number of its filter.
_LAST_PNG_FILTER = 4
_ROWS_AT_ONCE = 128
_JPEG_FRAMES, _JPEG_SCAN = (0xC0, 0xC1, 0xC2), 0xDA


@dataclass(frozen=True)
class Image:
    """An image that has passed `check`."""

    mime_type: str
    data: bytes


def check(mime_type: str, data: bytes) -> Image:
    """Returns the image, or raises `ValueError` with why it cannot be shown."""
    if len(data) > limits.MAX_IMAGE_BYTES:
        raise ValueError(f"it is larger than {limits.MAX_IMAGE_BYTES >> 10} KiB")
    try:
        is_valid = TYPES[mime_type](data)
    except (struct.error, zlib.error):
        is_valid = False
    if not is_valid:
        raise ValueError(f"it is not a valid {mime_type}")
    return Image(mime_type, data)


def _check_size(width: int, height: int) -> None:
    if not (0 < width <= limits.MAX_IMAGE_PIXELS and 0 < height <= limits.MAX_IMAGE_PIXELS):
        raise ValueError(
            f"it is {width} by {height} pixels, and a side may have {limits.MAX_IMAGE_PIXELS}"
        )


def _is_png(data: bytes) -> bool:
    if not data.startswith(_PNG_SIGNATURE):
        return False
    chunks = list(_png_chunks(data))
    kinds = [kind for kind, _ in chunks]
    if kinds[:1] != [b"IHDR"] or kinds[-1] != b"IEND":
        return False
    width, height, bits, colour, methods, interlace = struct.unpack(">IIBBHB", chunks[0][1])
    _check_size(width, height)
    samples, depths = _PNG_COLOURS.get(colour, (0, ()))
    if bits not in depths or methods or interlace > 1 or (colour == 3 and b"PLTE" not in kinds):
        return False
    inflater = zlib.decompressobj()
    rest = b"".join(body for kind, body in chunks if kind == b"IDAT")
    for left, top, across, down in _ADAM7 if interlace else [(0, 0, 1, 1)]:
        columns = len(range(left, width, across))
        size = 1 + (columns * samples * bits + 7) // 8
        rows = len(range(top, height, down)) if columns else 0
        for done in range(0, rows, _ROWS_AT_ONCE):
            wanted = size * min(rows - done, _ROWS_AT_ONCE)
            pixels, rest = inflater.decompress(rest, wanted), inflater.unconsumed_tail
            if len(pixels) < wanted or max(pixels[::size]) > _LAST_PNG_FILTER:
                return False
    return not inflater.decompress(rest, 1) and inflater.eof


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = len(_PNG_SIGNATURE)
    while offset < len(data):
        length, kind = struct.unpack_from(">I4s", data, offset)
        body = data[offset + 8 : offset + 8 + length]
        if struct.unpack_from(">I", data, offset + 8 + length) != (zlib.crc32(kind + body),):
            raise zlib.error("a chunk's checksum is wrong")
        yield kind, body
        offset += length + 12


def _is_jpeg(data: bytes) -> bool:
    """Checks the segments before the first scan, and that the file is not cut short."""
    offset, has_frame = 2, False
    while data.startswith(b"\xff\xd8") and data[offset : offset + 1] == b"\xff":
        marker, length = struct.unpack_from(">BH", data, offset + 1)
        if marker == _JPEG_SCAN:
            return has_frame and data.endswith(b"\xff\xd9")
        if marker in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", data, offset + 5)
            _check_size(width, height)
            has_frame = True
        offset += 2 + length
    return False


TYPES = {"image/png": _is_png, "image/jpeg": _is_jpeg}
