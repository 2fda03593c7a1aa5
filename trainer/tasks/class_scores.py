"""How well the predicted classes match the true ones, over all classes and for each.

Labels are held as sets, so time and memory are linear in the samples and in the classes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product

import numpy as np

from trainer.tasks.review import Confusion, Table

PLOTTED_CLASSES = 100
LISTED_CONFUSIONS = 10

LabelSets = Sequence[frozenset[int]]  # each sample's class indices
Mistakes = dict[tuple[int, int], float]  # the weighted record count of each (true class, predicted class)


@dataclass(frozen=True)
class ClassScores:
    classes: list[str]
    true: LabelSets
    predicted: LabelSets
    copies: np.ndarray  # [samples]

    @property
    def right(self) -> np.ndarray:
        """[samples] whether exactly the true classes were predicted."""
        return np.array([true == predicted for true, predicted in zip(self.true, self.predicted, strict=True)])

    @cached_property
    def _hits(self) -> np.ndarray:
        return self._count([true & predicted for true, predicted in zip(self.true, self.predicted, strict=True)])

    def metrics(self) -> dict[str, float]:
        mentions = self._count(self.true) + self._count(self.predicted)
        f1 = _share(2 * self._hits, mentions)
        return {
            "accuracy": float(np.average(self.right, weights=self.copies)),
            "macro_f1": float(_share(f1.sum(), (mentions > 0).sum())),
            "micro_f1": float(_share(2 * self._hits.sum(), mentions.sum())),
        }

    def by_class(self) -> Table:
        true = self._count(self.true)
        predicted = self._count(self.predicted)
        precision = _share(self._hits, predicted)
        recall = _share(self._hits, true)
        f1 = _share(2 * self._hits, true + predicted)
        rows: list[list[str | int | float]] = [
            [self.classes[n], _tidy(true[n]), _tidy(predicted[n]), float(precision[n]), float(recall[n]), float(f1[n])]
            for n in np.argsort(f1, kind="stable")
            if true[n] or predicted[n]
        ]
        columns = ["Class", "Records", "Predicted", "Precision", "Recall", "F1"]
        return Table("Scores for each class", columns, rows, "The lowest F1 comes first.")

    def count_mistakes(self) -> Mistakes:
        """With multiple labels, each missed class is paired with each wrongly added one."""
        mistakes: Mistakes = defaultdict(float)
        for true, predicted, weight in zip(self.true, self.predicted, self.copies.tolist(), strict=True):
            for pair in product(true - predicted, predicted - true):
                mistakes[pair] += weight
        return mistakes

    def confusion_plot(self, mistakes: Mistakes) -> Confusion:
        mistake_counts = np.zeros(len(self.classes))
        for pair, count in mistakes.items():
            mistake_counts[list(pair)] += count
        plotted = np.sort(np.argsort(-mistake_counts, kind="stable")[:PLOTTED_CLASSES]).tolist()
        counts = np.array([[mistakes.get((true, predicted), 0.0) for predicted in plotted] for true in plotted])
        note = f"The {len(plotted)} classes with the most mistakes." if len(plotted) < len(self.classes) else ""
        return Confusion([self.classes[n] for n in plotted], (counts + np.diag(self._hits[plotted])).tolist(), note)

    def most_confused(self, mistakes: Mistakes) -> Table:
        pairs = sorted(mistakes, key=lambda pair: (-mistakes[pair], pair))
        rows: list[list[str | int | float]] = [
            [self.classes[true], self.classes[predicted], _tidy(mistakes[true, predicted])]
            for true, predicted in pairs[:LISTED_CONFUSIONS]
        ]
        return Table("The most common mistakes", ["True class", "Predicted class", "Records"], rows)

    def never_predicted(self) -> dict[str, int | float]:
        """Each such class, with the records that have it."""
        true = self._count(self.true)
        return {self.classes[n]: _tidy(true[n]) for n in np.flatnonzero(self._count(self.predicted) == 0)}

    def _count(self, label_sets: LabelSets) -> np.ndarray:
        """[classes] records."""
        indices = np.fromiter(chain.from_iterable(label_sets), int)
        weights = np.repeat(self.copies, [len(labels) for labels in label_sets])
        return np.bincount(indices, weights, minlength=len(self.classes)).astype(float)


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """A share of nothing is 0."""
    return part / np.where(whole > 0, whole, 1)


def _tidy(count: float) -> int | float:
    """Weights can make a count fractional."""
    return int(count) if count.is_integer() else float(count)
