"""`train.score number` on model-written references and completions."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from trainer import UserError
from trainer.generate import math_process
from trainer.generate.question import Question
from trainer.generate.scorers import Scorer


def build_question(reference):
    return Question(np.zeros(1), {}, reference, [], 1.0, "data.jsonl:7")


def compute_score(completion, reference):
    return Scorer("number")(completion, build_question(reference))["score"]


@pytest.mark.parametrize(
    ("reference", "correct", "incorrect"),
    [
        (r"\frac{2}{9}", [r"\boxed{\frac{4}{18}}", "2/9", r"It is $\frac{2}{9}$."], [r"\boxed{\frac{4}{9}}", "9"]),
        ("4", ["8/2", "<answer>4</answer>", "**4**", "4 cm^2", "4 m/s"], ["3/4", "3+4", "2^4", "3, 4", "4π", "4/0"]),
        ("25000", [r"\boxed{25{,}000}", r"\boxed{2.5\times10^4}", "2.5e4", r"25,\!000"], ["0", r"\boxed{25000"]),
        ("42", ["<think>41?</think>42", r"\boxed{x=42} in 3 steps"], ["<think>maybe it is 42", r"\boxed{42, 41}"]),
        ("18", ["$9 each, so $18", r"\[ \text{Cost} = 9 \times 2 = \$18 \]"], ["9 * 2", r"\(9 \times 2\)"]),
        (r"2\sqrt{3}", [r"It is $\sqrt{12}$.", r"It is 2\sqrt{3}.", "2√3"], ["2", "3", r"5\sqrt{3}"]),
        (r"\left( 3, \frac{\pi}{2} \right)", [r"\boxed{(3, \pi/2)}"], [r"\boxed{(2, \frac{\pi}{2})}", "2"]),
        (r"137 \frac{1}{2}", ["137.5", "137 1/2", r"about 137 \frac{1}{2} cups"], ["1/2"]),
        ("6 - 5i", [r"\boxed{-5i+6}"], ["5", "6"]),
        ("0.0000001", ["1e-7"], ["0.0000002", r"\boxed{2\times10^{-7}}"]),
    ],
)
def test_number_scorer_compares_values(reference, correct, incorrect):
    Scorer("number").check([build_question(reference)])
    scores = {completion: compute_score(completion, reference) for completion in correct + incorrect}
    assert scores == dict.fromkeys(correct, 1) | dict.fromkeys(incorrect, 0)


@pytest.mark.parametrize("reference", ["Paris", "1/0", r"\frac{2}{", r"\boxed{2 +}", "<think>42</think>None"])
def test_unparsable_reference_is_refused(reference):
    with pytest.raises(UserError, match=r"data\.jsonl:7: train\.score number needs a number"):
        Scorer("number").check([build_question(reference)])


def test_comparison_leaves_alarm_timer_running():
    previous_timer = signal.setitimer(signal.ITIMER_REAL, 1000)
    try:
        assert compute_score(r"\boxed{\frac{10}{2}}", "5") == 1
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 900
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)


def test_timeout_in_thread_scores_zero_and_next_comparison_works(monkeypatch):
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as executor:
        patch.setattr(math_process, "TIMEOUT_SECONDS", 0.5)
        assert executor.submit(compute_score, r"\boxed{9^{9^{9^9}}}", "4").result() == 0
    assert compute_score(r"\boxed{\frac{12}{3}}", "4") == 1
