"""A task's review of an evaluation, as part of the report's page."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jinja2
import numpy as np

from trainer.report.figures import svg

NUMBERED_CLASSES = 15  # with more, the cells are too small to hold their counts
NAME_LENGTH = 40

SECTIONS = """
{% if plot %}<h2>Confusion</h2>
<p class="note">A darker cell has a larger share of its row. {{ confusion.note }}</p>
<div style="max-width: {{ width }}em">{{ plot | safe }}</div>{% endif %}
{% for table in tables %}<h2>{{ table.title }}</h2>
{% if table.note %}<p class="note">{{ table.note }}</p>{% endif %}
{% set number = "text-align: right; white-space: nowrap" %}
<table style="table-layout: auto"><tr>{% for column in table.columns %}
<th style="{{ number if table.rows and table.rows[0][loop.index0] is number }}">{{ column }}</th>{% endfor %}</tr>
{% for row in table.rows %}<tr>
{% for value in row %}<td style="{{ number if value is number }}">{{ cell(value) }}</td>{% endfor %}</tr>
{% endfor %}</table>{% endfor %}
"""


def review_html(review: Mapping[str, Any]) -> str:
    """`review` is a `Review` as a dict."""
    confusion = review["confusion"]
    plot = ""
    inches = 0.0
    if confusion:
        inches = min(4 + 0.2 * len(confusion["classes"]), 13)
        draw = partial(_draw_confusion, confusion["classes"], np.array(confusion["counts"]))
        plot = svg(draw, inches, inches, bbox_inches="tight")
    return jinja2.Template(SECTIONS, autoescape=True).render(
        tables=review["tables"],
        confusion=confusion,
        plot=plot,
        width=round(9 * inches),
        cell=_cell,
    )


def _cell(value: str | int | float) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3g}" if 0 < abs(value) < 0.01 else f"{value:.3f}"


def _draw_confusion(classes: list[str], counts: np.ndarray, figure: Any) -> None:
    totals = counts.sum(axis=1, keepdims=True)
    shades = np.sqrt(counts / np.where(totals > 0, totals, 1))  # the root lets small shares show
    names = [name if len(name) <= NAME_LENGTH else f"{name[: NAME_LENGTH - 1]}…" for name in classes]
    numbered = len(classes) <= NUMBERED_CLASSES
    axes = figure.subplots()
    axes.imshow(shades, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set_xticks(range(len(names)), names, rotation=90)
    axes.set_yticks(range(len(names)), names)
    axes.tick_params(length=0, labelsize=9 if numbered else 8)
    axes.set_xlabel("predicted class")
    axes.set_ylabel("true class")
    if numbered:
        for row, column in np.argwhere(counts):
            colour = "white" if shades[row, column] > 0.6 else "black"
            axes.text(column, row, f"{counts[row, column]:,g}", color=colour, ha="center", va="center")
