"""From what a record names to a picture file's bytes, and from those to an upright RGB image."""

import base64
import hashlib
import io
import os
import re
import stat
import urllib.parse
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trainer.data.read.records import BadRecord, quote
from trainer.data.read.sources import DATA_FOLDER
from trainer.errors import UserError, first_line

MAX_PIXELS = 80_000_000
MAX_BYTES = 256 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # of the others, EPS would start a program
DATA_URL = re.compile(r"data:[\w/+.-]*;base64,([A-Za-z0-9+/=\r\n]*)")
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_TOO_LARGE = f"has over {MAX_PIXELS:,} pixels. Scale it down."
_PATH_HINT = "Paths are relative to the data file, or to data.image_root if it is set."
_BIT_DEPTHS = (8, 10, 12, 16)

Origin = str | bytes  # a file's absolute path, or its content


def origin_of(named: Any, image_root: str | None = None, background: str = "white") -> Origin:
    """`named` is a path, a data URL, a file's bytes or an image. `background` is `model.image_background`."""
    if isinstance(named, bytes):
        return named
    if isinstance(named, Image.Image):
        return _encoded(named, background)
    if not isinstance(named, str | os.PathLike):
        raise BadRecord(f"the picture is {quote(named)}. Give a file's path or its bytes.")
    name = os.fspath(named).strip()
    if name.startswith("data:"):
        return _from_data_url(name)
    if name.startswith("file://"):
        name = urllib.parse.unquote(name.removeprefix("file://"))
    elif _ADDRESS.match(name):
        raise BadRecord(
            f"the picture {quote(name)} is a web address, which is never fetched. Download it first, and give its path."
        )
    name = os.path.expanduser(name.replace("\\", "/"))  # as written on Windows
    return os.path.abspath(os.path.join(os.path.expanduser(image_root) if image_root else DATA_FOLDER.get(), name))


def name_of(origin: Origin) -> str:
    return f"the picture {origin[:300]}" if isinstance(origin, str) else "a picture in the record"


def content_of(origin: Origin) -> bytes:
    if isinstance(origin, bytes):
        return origin
    try:
        status = os.stat(origin)
        if not stat.S_ISREG(status.st_mode):
            raise BadRecord(f"{name_of(origin)} is no file. {_PATH_HINT}")
        if status.st_size > MAX_BYTES:
            raise BadRecord(f"{name_of(origin)} has over {MAX_BYTES // 2**20} MiB. Scale it down.")
        with open(origin, "rb") as file:
            return file.read()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise BadRecord(f"{name_of(origin)} cannot be read ({reason}). {_PATH_HINT}") from None


def digest_of_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def read_again(origin: Origin, digest: str) -> bytes:
    """The content that a sample was prepared with."""
    try:
        content = content_of(origin)
    except BadRecord:
        content = b""
    if digest_of_content(content) != digest:
        raise UserError(f"Since the data was prepared, {name_of(origin)} has changed or gone. Put it back.")
    return content


def stamp(path: str) -> list[int] | None:
    """Changes with a file's content, even where its date is set back. None if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def without_pixels(value: Any) -> Any:
    """A record for JSON, with None for each picture that it holds as bytes or as an image."""
    if isinstance(value, dict):
        return {key: without_pixels(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_pixels, value))
    return None if isinstance(value, bytes | Image.Image) else value


def decoded(content: bytes, name: str = "a picture", background: str = "white") -> Image.Image:
    try:
        return _upright(Image.open(io.BytesIO(content), formats=FORMATS), name, background)
    except BadRecord:
        raise
    except Image.DecompressionBombError:
        raise BadRecord(f"{name} {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise BadRecord(f"{name} is in none of the formats {', '.join(FORMATS)}. Save it as one of them.") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadRecord(f"{name} is damaged ({first_line(error)}). Replace it.") from None


def _upright(image: Image.Image, name: str, background: str) -> Image.Image:
    """Applies the EXIF orientation and converts to 8-bit RGB. `background` is `model.image_background`."""
    if image.width * image.height > MAX_PIXELS:
        raise BadRecord(f"{name} {_TOO_LARGE}")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip the values to 0..255
        image = Image.fromarray(_scale_to_8_bits(np.asarray(image)))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    composite = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if background == "white":
        return composite
    opaque = image.convert("RGB")
    if opaque.getcolors(maxcolors=1) and not composite.getcolors(maxcolors=1):
        raise BadRecord(
            f"{name} has all its content in the alpha channel, which transformers discards when it loads an image. "
            "Flatten the file, or give --model.image_background white and composite on white at inference too."
        )
    return opaque


def _scale_to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Keeps the 8 most significant bits of the smallest usual bit depth that holds the values."""
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
        pixels = np.rint(pixels * 255 if np.abs(pixels).max() <= 1 else pixels)
    pixels = pixels.astype(np.int64)
    pixels -= min(pixels.min(), 0)
    bit_count = int(pixels.max()).bit_length()
    bit_depth = next((depth for depth in _BIT_DEPTHS if depth >= bit_count), bit_count)
    return (pixels >> (bit_depth - 8)).astype(np.uint8)


def _encoded(image: Image.Image, background: str) -> bytes:
    file = io.BytesIO()
    try:
        _upright(image, "an image in the record", background).save(file, "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise BadRecord(f"an image in the record is damaged ({first_line(error)}). Replace it.") from None
    return file.getvalue()


def _from_data_url(url: str) -> bytes:
    match = DATA_URL.fullmatch(url)
    try:
        if match:
            return base64.b64decode(match[1])
    except ValueError:
        pass
    raise BadRecord(f"the picture {quote(url)} is not valid base64. Write data:image/png;base64, and then all of it.")
