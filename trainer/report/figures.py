"""Matplotlib's figures as part of a page. Importing it takes half a second, so that waits for something to draw."""

import io
import warnings
from collections.abc import Callable
from typing import Any

STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False, "font.size": 9}


def svg(draw: Callable[[Any], None], width: float, height: float, **options: Any) -> str:
    """`draw` gets a `Figure` of this size in inches, and `options` go to its `savefig`."""
    import matplotlib
    from matplotlib.figure import Figure

    file = io.StringIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        figure = Figure((width, height))
        draw(figure)
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")), **options)
    document = file.getvalue()
    return document[document.index("<svg") :]
