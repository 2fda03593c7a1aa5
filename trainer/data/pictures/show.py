"""Pictures as `inspect` and the report show them."""

import base64
import io
from collections.abc import Callable, Sequence

import numpy as np

from trainer.batch import Picture
from trainer.data.pictures.files import decoded

THUMBNAIL = (128, 128)


def spelled(
    ids: np.ndarray, pictures: Sequence[Picture], decode: Callable[[np.ndarray], str], name: Callable[[Picture], str]
) -> str:
    """The text, with a name in place of the tokens of each picture that lies within it."""
    texts = []
    done = 0
    for picture in pictures:
        if picture.start >= 0 and picture.end <= len(ids):
            texts += [decode(ids[done : picture.start]), name(picture)]
            done = picture.end
    return "".join(texts) + decode(ids[done:])


def thumbnail(picture: Picture) -> str:
    """A JPEG file, in base64."""
    image = decoded(picture.read())
    image.thumbnail(THUMBNAIL)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
