"""`packtune evaluate`: a model's metrics on the evaluation data."""

import json
from dataclasses import replace

from trainer.commands.trained import trainer_for
from trainer.console import is_first_rank, printable, say
from trainer.loop import Trainer
from trainer.recipe import Recipe
from trainer.report.comparison import side, with_interval
from trainer.report.metrics import plain


def evaluate(recipe: Recipe, kind: type[Trainer] | None, as_json: bool, reference_name: str | None = None) -> None:
    recipe = replace(recipe, train=replace(recipe.train, best_by=None))
    trainer = trainer_for(recipe, kind)
    say(trainer.data.summary())
    if trainer.evaluator:  # building it validates the settings before any weights load
        trainer.load_reference_scores(reference_name)
    found = trainer.evaluation()
    for remark in found.review["remarks"] if found.review else ():
        say(remark)
    if not is_first_rank():
        return
    metrics = plain(found.metrics)
    if as_json:
        print(json.dumps({"step": 0} | metrics))
        return
    width = max(map(len, metrics), default=0)
    for name in metrics:
        print(printable(f"{name:<{width}}   {with_interval(side(metrics, plain(found.intervals), name))}"))
