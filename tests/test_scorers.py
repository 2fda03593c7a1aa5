"""Prompts from records, and what an answer to them is worth."""

import numpy as np
import pytest
import tiny

from trainer import DataConfig, Recipe, UserError
from trainer.generate.question import Question, question_of
from trainer.generate.scorers import Scorer
from trainer.tasks.prompts import Prompter, Prompts

TOOLS = (
    "{% for t in tools or [] %}{{ t.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SYSTEM = {"role": "system", "content": "Sum"}
ASK = {"role": "user", "content": "one plus two"}
SAY = {"role": "assistant", "content": "three"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
RESULT = {"role": "tool", "content": "3"}


def ask(record, schema=None, render=None, **data):
    prompter = Prompter(Recipe(data=DataConfig(**data)), tiny.tokenizer(TOOLS), schema or Prompts(), render)
    (sample,) = prompter(record)
    return question_of(sample)


def templated(turns, **options):
    return tiny.tokenizer(TOOLS).apply_chat_template(turns, add_generation_prompt=True, return_dict=False, **options)


@pytest.mark.parametrize(
    ("record", "data", "turns", "reference"),
    [
        ({"messages": [ASK, SAY]}, {}, [ASK], "three"),
        ({"messages": [ASK]}, {"system": "Sum"}, [SYSTEM, ASK], None),
        ({"messages": [ASK, SAY, ASK]}, {}, [ASK, SAY, ASK], None),
        ({"messages": [ASK, SAY, ASK, SAY]}, {"train_on": "all"}, [ASK, SAY, ASK], "three"),
        ({"prompt": [ASK], "answer": 3, "level": [1]}, {}, [ASK], "3"),
        ({"prompt": [ASK]}, {}, [ASK], None),
        ({"instruction": "one plus two", "output": ""}, {}, [ASK], None),
        ({"Frage": "one plus two"}, {"columns": {"question": "Frage", "answer": "Antwort"}}, [ASK], None),
        ({"question": "one plus two", "chosen": "three", "rejected": "four"}, {}, [ASK], "three"),
    ],
)
def test_the_prompt_is_the_templates(record, data, turns, reference):
    question = ask(record, **data)
    assert question.prompt.tolist() == templated(turns)
    assert question.reference == reference
    assert question.record == record


@pytest.mark.parametrize("record", [{"prompt": "It is"}, {"prompt": "It is", "completion": " two"}, {"text": "It is"}])
def test_text_that_training_left_untemplated_stays_so(record):
    assert ask(record).prompt.tolist() == tiny.tokenizer()("It is")["input_ids"]


def test_token_ids():
    assert ask({"input_ids": [5, 6, 7]}).prompt.tolist() == [5, 6, 7]
    assert ask({"input_ids": [5, 6, 7, 8], "labels": [-100, 6, -100, 8]}).prompt.tolist() == [5, 6, 7]


def test_a_conversation_is_asked_at_its_last_call():
    tools = [{"type": "function", "function": {"name": "add"}}]
    question = ask({"messages": [ASK, CALL, RESULT, SAY], "tools": tools}, Prompts(open_ended=False, to_last_call=True))
    assert question.prompt.tolist() == templated([ASK], tools=tools)
    assert question.calls == [("add", {"a": 1})]
    assert Scorer("tool_call")(question.reference, question) == {"score": 1.0}


def test_a_users_render_needs_no_answer():
    def render(record):
        prompt, answer = tiny.tokenizer()([record["q"], record["a"]])["input_ids"]
        return {"input_ids": [*prompt, *answer, 2], "labels": [-100] * len(prompt) + [*answer, 2]}

    assert ask({"q": "Hello", "a": "two"}, render=render).reference == "two"
    question = ask({"q": "Hello"}, render=render)
    assert (question.prompt.tolist(), question.reference) == (tiny.tokenizer()("Hello")["input_ids"], None)
    with pytest.raises(UserError, match="reads the prompt from a column"):
        ask({"other": "Hello"}, render=render)


def asked(reference, calls=()):
    return Question(np.zeros(1), {"id": 4}, reference, list(calls), 1.0, "data.jsonl:7")


ADD = '{"name": "add", "arguments": {"a": 1, "b": "x"}}'
TAGGED = "<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\nx\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("kind", "reference", "right", "wrong"),
    [
        ("exact", "pin", [" pin\n", "<think>hm</think>\npin"], ["Pin", "pin.", ""]),
        ("number", "9 * 2\n#### 1,800", ["So $1800.", "1,800.00", "5-1800"], ["1800 or 5", "-1800", "none", "1.8"]),
        ("number", "-0.5", ["-.5", "x = \N{MINUS SIGN}0.50"], ["0.5"]),
        ("number", "1/2", ["2/4", "0.5"], ["3/2", "2"]),
        (
            "tool_call",
            f"<call>{ADD}</call>",
            ['Sure. {"arguments": "{\\"b\\": \\"x\\", \\"a\\": 1.0}", "name": "add"}'],
            [ADD * 2, ADD.replace("add", "sub"), ADD.replace("1", "true"), ADD[:-1], "add"],
        ),
        ("tool_call", 'add{"a": 1, "b": "x"}', ['add {"b":"x","a":1}'], ['add2{"a": 1, "b": "x"}']),
        ("tool_call", TAGGED, [TAGGED.replace("\n", "")], [TAGGED.replace("x", "y")]),
        ("tool_call", "[add(a=1, b='x')]", ["[add(a=1,  b='x')] "], ["[add(a=2, b='x')]", "No."]),
    ],
)
def test_scorers(kind, reference, right, wrong):
    question = asked(reference, [("add", {"a": 1, "b": "x"})])
    scores = [Scorer(kind)(answer, question)["score"] for answer in right + wrong]
    assert scores == [1] * len(right) + [0] * len(wrong)


def test_no_call_is_right_where_the_record_has_none():
    assert [Scorer("tool_call")(text, asked("Which?"))["score"] for text in ("What?", ADD)] == [1, 0]


def test_the_hook_replaces_the_scorer():
    parts = Scorer("exact", lambda answer, record: {"long": len(answer), "even": np.bool_(record["id"] % 2 == 0)})
    assert parts("abc", asked(None)) == {"score": 4, "long": 3, "even": 1}
    for returned in (None, float("nan"), "1", {}):
        with pytest.raises(UserError, match=r"data\.jsonl:7: score"):
            Scorer(None, lambda *_, returned=returned: returned)("", asked(None))
