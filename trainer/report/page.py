"""`report.html`: one page that needs no other file, no script and no network."""

from dataclasses import asdict
from functools import partial
from typing import Any

import jinja2
import numpy as np

from trainer.report.comparison import compared
from trainer.report.figures import svg
from trainer.report.progress import in_words, shown
from trainer.report.review import review_html
from trainer.state import History
from trainer.tasks.review import Review

POINTS = 400  # a longer curve is drawn as the means of this many stretches
PLOTS = {"loss": "Loss", "lr": "Learning rate", "grad_norm": "Gradient norm", "tokens_per_second": "Tokens per second"}

PAGE = """<!doctype html>
{% macro asked(row) %}<td>{% for picture in row.pictures %}<img alt="" src="data:image/jpeg;base64,{{ picture }}">
{%- endfor %}{% if row.pictures %}<br>{% endif %}{{ row.prompt }}<div class="note">{{ row.source }}</div></td>
{%- endmacro -%}
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
{% if status == "running" %}<meta http-equiv="refresh" content="30">{% endif %}
<title>{{ title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 64em; margin: 2em auto;
       padding: 0 1em }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin-top: 1.6em } svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; table-layout: fixed }
th, td { text-align: left; vertical-align: top; padding: .4em .6em; border-bottom: 1px solid #ddd }
td { white-space: pre-wrap; overflow-wrap: anywhere } .note { color: #666 }
.number { text-align: right; white-space: nowrap; width: 1%; font-variant-numeric: tabular-nums }
table.sized { table-layout: auto } .sized td:not(.number) { min-width: 8em } .wide { overflow-x: auto }
.bar { height: 1.1em; background: #1f77b4 } img { margin: 0 .3em .3em 0; border: 1px solid #ddd }
</style></head><body>
<h1>{{ title }}</h1>
<p>Step {{ count(history.step) }} of {{ count(history.steps) }}, {{ status }}.
{% if history.best %}{{ "Lowest" if history.lower_is_better else "Highest" }} {{ best_by }}:
{{ shown(history.best.value) }} at step {{ count(history.best.step) }}.{% endif %}</p>
{% if scores %}<h2>Evaluation</h2>
<div class="wide"><table class="sized" style="width: auto"><tr><th></th>
{% for when in ("Before", "After") %}<th class="number">{{ when }}</th><th class="number note">95% interval</th>
{% endfor %}</tr>
{% for row in scores %}<tr><th>{{ row.name }}</th>
{% for side in (row.before, row.after) %}<td class="number">{{ side.value }}</td>
<td class="number note">{{ side.interval }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}
{% for remark in (history.review or {}).remarks %}<p>{{ remark }}</p>{% endfor %}
{{ plots | safe }}
{% if history.worse %}{% set worse = history.worse %}<h2>Records that got worse</h2>
<p>By {{ worse.metric }}, {{ count(worse.lost) }} of {{ count(worse.compared) }} records got worse, and
{{ count(worse.gained) }} better.{% if worse.lost > worse.rows | length %} These lost most.{% endif %}</p>
{% if worse.rows %}{% set first = worse.rows[0] %}<div class="wide"><table class="sized">
<tr><th class="number">Before</th><th class="number">After</th><th>Prompt</th><th>Expected</th>
{% if "before" in first %}<th>Answer before</th>{% endif %}
{% if "after" in first %}<th>Answer after</th>{% endif %}</tr>
{% for row in worse.rows %}<tr><td class="number">{{ shown(row.was) }}</td><td class="number">{{ shown(row.now) }}</td>
{{ asked(row) }}<td>{{ row.expected }}</td>
{% for when in ("before", "after") if when in row %}<td>{{ row[when] }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}{% endif %}
{{ progress | safe }}
{{ review | safe }}
{% if history.tokens %}<h2>Where the tokens went</h2>
<table><col style="width: 6em"><col style="width: 8em"><col style="width: 35%">
{% for name, number, meaning in tokens %}<tr><th>{{ name }}</th><td class="number">{{ count(number) }}</td>
<td><div class="bar" style="width: {{ 100 * number // most }}%"></div></td><td class="note">{{ meaning }}</td></tr>
{% endfor %}</table>{% endif %}
{% if history.examples %}<h2>Before and after</h2>
<table><tr><th>Prompt</th><th>Expected</th><th>Before</th><th>After</th></tr>
{% for row in history.examples %}<tr>{{ asked(row) }}
<td>{{ row.expected }}</td><td>{{ row.before }}</td><td>{{ row.after }}</td></tr>
{% endfor %}</table>{% endif %}
{% if history.worst %}<h2>Evaluation records with the highest loss</h2>
<div class="wide"><table class="sized"><tr><th class="number">Loss</th><th>Prompt</th><th>Expected</th></tr>
{% for row in history.worst %}<tr><td class="number">{{ shown(row.loss) }}</td>
{{ asked(row) }}<td>{{ row.expected }}</td></tr>
{% endfor %}</table></div>{% endif %}
<h2>Recipe</h2><details><summary>All settings</summary><table>
{% for name, value in history.settings.items() %}<tr><th>{{ name }}</th><td>{{ value }}</td></tr>
{% endfor %}</table></details>
</body></html>
"""


def page(history: History, status: str, lines: list[dict[str, Any]], cut_share: float, progress: Review) -> str:
    """`cut_share` is the tokens lost to the length limit, for each one kept. `progress` shows the latest step."""
    real = history.tokens.get("real", 0)
    trained = history.tokens.get("trained", 0)
    computed = history.tokens.get("computed", 0)
    padding = history.tokens.get("padding", 0)
    tokens = [
        ("trained", trained, "targets, which the loss is taken on"),
        ("prompt", real - trained, "read, but not trained on"),
        ("padding", padding, "computed to fill rows"),
        ("shared", real + padding - computed, "in a common prefix, so not computed again"),
        ("cut", round(real * cut_share), "lost to the length limit"),
    ]
    return jinja2.Template(PAGE, autoescape=True).render(
        title=history.recipe["output_dir"],
        history=history,
        status=status,
        scores=compared(history),
        best_by=in_words(history.best_by),
        review=review_html(history.review) if history.review else "",
        progress=review_html(asdict(progress)),
        plots=svg(partial(_plots, lines), 10, 5.6) if lines else "",
        tokens=tokens,
        most=max(1, *(number for _, number, _ in tokens)),
        shown=shown,
        count="{:,}".format,
    )


def is_page(content: bytes) -> bool:
    """Whether `page` wrote this."""
    return content.startswith(b"<!doctype html>") and b"<h2>Recipe</h2><details><summary>All settings" in content


def _plots(lines: list[dict[str, Any]], figure: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    held_out = dict.fromkeys(name for line in lines for name in line if name.startswith("eval_loss"))
    titles = PLOTS
    if any("reward" in line for line in lines):  # such a run's loss says little
        titles = {
            "reward": "Reward",
            "answer_length": "Answer length",
            "entropy": "Entropy",
            "grad_norm": PLOTS["grad_norm"],
        }
    margins = {"left": 0.07, "right": 0.98, "top": 0.94, "bottom": 0.08, "hspace": 0.4, "wspace": 0.2}
    for axes, (name, title) in zip(figure.subplots(2, 2, gridspec_kw=margins).flat, titles.items(), strict=True):
        axes.plot(*_curve(lines, name), marker="." if len(lines) < 30 else "", linewidth=1.2, label="training")
        if name == "loss" and held_out:
            for key in held_out:
                label = key.replace("eval_loss", "evaluation", 1).replace("/", " ", 1)
                axes.plot(*_curve(lines, key), marker="o", markersize=4, label=label)
            axes.legend(frameon=False, loc="upper right")
        axes.set_title(title, y=1, loc="left", fontweight="bold")
        axes.set_xlabel("step")
        axes.set_ylim(bottom=None if name in ("loss", "reward") else 0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.spines[["top", "right"]].set_visible(False)


def _curve(lines: list[dict[str, Any]], name: str) -> np.ndarray:
    """[2, points]: steps and values."""
    points = np.array([(line["step"], line[name]) for line in lines if line.get(name) is not None]).reshape(-1, 2)
    if len(points) > POINTS:
        points = np.array([stretch.mean(0) for stretch in np.array_split(points, POINTS)])
    return points.T
