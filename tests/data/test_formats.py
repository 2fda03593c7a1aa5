"""Every format gives the conversation that it describes, and a bad record gives its line."""

import json
import random

import pytest
import tiny
from prepared import END, EOS, assistant, chatml, jsonl, prepared, recipe, rendered, schema_of, shown, system, user

from trainer.data.render.renderer import Renderer
from trainer.data.render.tokenizer import load_tokenizer
from trainer.errors import UserError

ONE = [(chatml("user", "Q", "assistant", "A"), ["A" + END])]
TWO = [(chatml("system", "S", "user", "Q", "assistant", "A", "user", "R", "assistant", "B"), ["A" + END, "B" + END])]
TURNS = [user("Q"), assistant("A"), user("R"), assistant("B")]
GOOD = {"question": "Q", "answer": "A"}


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (GOOD, ONE),
        ({" Question": "Q", "ANSWER ": "A", "id": 7}, ONE),
        ({"input": "Q", "output": "A"}, ONE),
        ({"src": "Q", "tgt": "A"}, ONE),
        ({"prompt": "Q", "response": "A"}, ONE),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, ONE),
        ({"messages": TURNS[:2], "prompt": "Q"}, ONE),
        ({"messages": TURNS[:2], "answer": "4", "solution": "2 + 2"}, ONE),
        (GOOD | {"user": "u17"}, ONE),
        ({"messages": json.dumps(TURNS[:2])}, ONE),
        ({"messages": TURNS[:1], "response": "A"}, ONE),
        ({"messages": TURNS[:3]}, ONE),
        ({"messages": [user([{"type": "text", "text": "Q"}]), assistant([{"type": "text", "text": "A"}])]}, ONE),
        ({"prompt": TURNS[:1], "completion": TURNS[1:2], "label": True}, ONE),
        ({"messages": [system("S"), *TURNS]}, TWO),
        ({"messages": [{"role": "developer", "content": "S"}, *TURNS]}, TWO),
        ({"conversations": sharegpt("system", "S", "human", "Q", "gpt", "A", "Human", "R", "gpt", "B")}, TWO),
        ({"system": "S", "conversations": sharegpt("human", "Q", "gpt", "A", "human", "R", "gpt", "B")}, TWO),
        ({"system": "S", "instruction": "R", "output": "B", "history": [["Q", "A"]]}, TWO),
        ({"system": "S", "src": ["Q", "R"], "tgt": ["A", "B"]}, TWO),
        ({"conversation_id": 1, "system": "S", "tools": [""], "messages": TURNS}, TWO),
        ({"prompt": [system("S"), *TURNS[:3]], "completion": TURNS[3:]}, [(TWO[0][0], ["B" + END])]),
        ({"instruction": "Q", "input": "I", "output": 4}, [(chatml("user", "Q\n\nI", "assistant", "4"), ["4" + END])]),
        ({"context": "C", **GOOD}, [(chatml("user", "C\n\nQ", "assistant", "A"), ["A" + END])]),
        ({"prompt": "Q:", "completion": " A"}, [("Q: A" + EOS, [" A" + EOS])]),
        ({"prompt": "Q:", "completion": " A" + EOS}, [("Q: A" + EOS, [" A" + EOS])]),
        ({"text": "Q A"}, [("Q A" + EOS, [" A" + EOS])]),
    ],
)
def test_formats(record, expected):
    assert rendered(record) == expected


def test_columns_map_other_names_and_settle_two_readings():
    assert rendered({"Frage": "Q", "Antwort": "A"}, columns={"question": "frage", "answer": "Antwort"}) == ONE
    assert rendered({"prompt": "Q", "completion": "A"}, columns={"question": "prompt"}) == ONE
    assert rendered(GOOD | {"answer": "no", "solution": "A"}, columns={"answer": "solution"}) == ONE
    assert rendered(GOOD | {"text": "Q A"}, columns={"text": "text"}) == rendered({"text": "Q A"})
    assert rendered(GOOD | {"label": 0, "system": "S"}, columns={"label": "", "system": ""}) == ONE
    assert rendered({"prompt": "Q", "chosen": TURNS[:2], "rejected": []}, columns={"answer": "chosen"}) == ONE
    with pytest.raises(UserError, match="'Frage' is not ours"):
        rendered(GOOD, columns={"Frage": "question"})


def test_the_summary_says_which_reading_was_chosen(tmp_path):
    summary = prepared(jsonl(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "A", "text": "Q A"}])).summary()
    assert "Alpaca instruction/output" in summary and "not used: ['text']" in summary


def test_tool_calls_in_every_spelling_render_alike():
    tokenizer = load_tokenizer(recipe(chat_template="plain"), tiny.tokenizer())
    tool, function = {"name": "f", "parameters": {}}, {"name": "f", "arguments": {"x": 1}}
    textual = {"name": "f", "arguments": '{"x": 1}'}
    wrapped, call = [{"type": "function", "function": tool}], json.dumps(function)
    result = {"role": "tool", "content": "2"}
    turns = [user("Q"), assistant("", tool_calls=[{"function": function}]), result, assistant("A")]
    text = tokenizer.apply_chat_template(turns, wrapped, tokenize=False)
    spellings = [
        (assistant(None, tool_calls=[{"id": "1", "type": "function", "function": textual}]), result, wrapped),
        (assistant(None, function_call=textual), {"role": "function", "name": "f", "content": "2"}, [tool]),
        (*sharegpt("function_call", call, "observation", "2"), json.dumps([tool])),
        ({"role": "function", "content": call}, {"role": "observation", "content": 2}, [json.dumps(tool)]),
    ]
    for calling, answer, tools in spellings:
        record = {"messages": [user("Q"), calling, answer, assistant("A")], "tools": tools}
        assert rendered(record, tokenizer) == [(text, [f"<tool_call>{call}</tool_call>{EOS}", "A" + EOS])]


def test_ready_tokens_are_kept_faithfully(tmp_path):
    records = [
        {"input_ids": [5, 6, 7], "labels": [-100, 9, -100]},
        {"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
    ]
    data = prepared(jsonl(tmp_path / "a.jsonl", records))
    assert [(sample.input_ids.tolist(), sample.labels.tolist()) for sample in data.train] == [
        ([5, 6, 7], [-100, 9, -100]),
        ([5, 6, 0], [5, 6, 0]),
        ([5, 6, 7], [-100, -100, 7]),
    ]
    assert data.train.target_counts.tolist() == [1, 2, 1] and data.stop_tokens == []


def test_answers_marked_bad_are_never_trained(tmp_path):
    bad = assistant("bad", weight=0)
    records = [
        {"prompt": "Q", "completion": "bad", "label": False},
        {"question": "Q", "answer": "bad", "label": "FALSE"},
        {"question": "Q", "answer": "bad", "kto_tag": 0},
        {"messages": [user("Q"), bad]},
        {"messages": [user("Q"), bad, user("R"), assistant("B", weight=1)]},
    ]
    path = jsonl(tmp_path / "a.jsonl", records)
    data = prepared(path)
    assert [trained for _, trained in shown(data.train)] == [["B" + END]]
    assert data.counts.dropped == 4 and "the label is false" in data.summary()
    with pytest.raises(UserError, match=r":4: .*weight 0"):
        prepared(path, train_on="all")


BAD = [
    ({"messages": [user("Q"), {"role": "asistant", "content": "A"}]}, "turn 2: unknown role 'asistant'"),
    ({"messages": [user("Q")]}, "no answer"),
    ({"messages": []}, "no answer"),
    ({"messages": None}, "list of objects"),
    ({"messages": [user("Q"), "A"]}, "turn 2"),
    ({"messages": [user("Q"), assistant(" ")]}, "answer is empty"),
    ({"messages": [user([{"type": "image_url"}]), assistant("A")]}, "only text"),
    ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "weight is 0.5"),
    ({"messages": [user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": "{"}])]}, "not valid JSON"),
    ({"messages": TURNS * 501}, "over 2,000 turns"),
    ({"question": "Q"}, "columns are"),
    (GOOD | {"answer": None}, "answer is empty"),
    (GOOD | {"answer": float("nan")}, "answer is empty"),
    (GOOD | {"answer": ["A", "B"]}, "not text"),
    (GOOD | {"answer": "\ud83d"}, "surrogate"),
    (GOOD | {"solution": "B"}, "could be the answer"),
    (GOOD | {"label": 0}, "may mark a bad answer"),
    (GOOD | {"extra": json.loads("[" * 70 + "]" * 70)}, "nested over 64"),
    ({"prompt": "Q", "text": "A"}, "could be plain text"),
    ({"prompt": "Q", "completion": ""}, "answer is empty"),
    ({"src": ["Q", "R"], "tgt": ["A"]}, "number of turns"),
    ({"input_ids": [1, 2], "labels": [2]}, "unshifted"),
    ({"input_ids": [1, -2]}, "negative"),
    ({"input_ids": [[1], [2, 3]]}, "flat list"),
    ("just text", "Give an object"),
]


@pytest.mark.parametrize(("record", "problem"), BAD, ids=[problem for _, problem in BAD])
def test_a_bad_record_names_its_line(tmp_path, record, problem):
    with pytest.raises(UserError, match=rf"a\.jsonl:2: .*{problem}"):
        prepared(jsonl(tmp_path / "a.jsonl", [GOOD, record]))


def test_skipped_records_are_counted_and_listed(tmp_path):
    data = prepared(jsonl(tmp_path / "a.jsonl", [*(record for record, _ in BAD), GOOD]), bad_records="skip")
    assert shown(data.train) == ONE and data.counts.skipped == len(BAD)
    assert all(f"a.jsonl:{line}: " in data.summary(most=100) for line in range(1, len(BAD) + 1))
    with pytest.raises(UserError, match=r"no record is left.*asistant"):
        prepared(jsonl(tmp_path / "a.jsonl", [BAD[0][0]]), bad_records="skip")


def test_a_message_cannot_steer_the_terminal(tmp_path):
    with pytest.raises(UserError) as caught:
        prepared(jsonl(tmp_path / "\x1b[2J.jsonl", [{"messages": [{"role": "\x1b[31m", "content": "A"}]}]))
    assert "\x1b" not in str(caught.value) and r"\x1b[31m" in str(caught.value)


ASKED, YES, NO = [system("S"), *TURNS[:3]], assistant("yes"), assistant("no")
PREFERENCES = [
    {"prompt": ASKED, "chosen": [YES], "rejected": [NO]},
    {"chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
    {"prompt": "R", "chosen": [*ASKED, YES], "rejected": [*ASKED, NO], "messages": [*ASKED, YES]},
    {"input": {"messages": ASKED}, "preferred_output": [YES], "non_preferred_output": [NO]},
    {
        "conversations": sharegpt("system", "S", "human", "Q", "gpt", "A", "human", "R"),
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
    {
        "chosen": {"system": "S", "messages": [*TURNS[:3], YES]},
        "rejected": {"system": "S", "messages": [*TURNS[:3], NO]},
    },
    {"system": "S", "history": [["Q", "A"]], "instruction": "R", "chosen": "yes", "rejected": "no"},
]


@pytest.mark.parametrize("record", PREFERENCES)
def test_preference_formats(tmp_path, record):
    path = jsonl(tmp_path / "a.jsonl", [record, record])
    data = prepared(path, task="dpo")
    pair = [(TWO[0][0].replace("\nB", "\n" + answer), [answer + END]) for answer in ("yes", "no")]
    assert shown(data.train) == pair * 2 and data.train.groups.tolist() == [0, 0, 1, 1]
    with pytest.raises(UserError, match=r"a\.jsonl:1: .*--task dpo"):
        prepared(path, bad_records="skip")


@pytest.mark.parametrize(
    "record",
    [{"prompt": "It is", "chosen": " six", "rejected": " seven"}, {"chosen": "It is six", "rejected": "It is seven"}],
)
def test_preferences_as_strings(record):
    assert rendered(record, task="dpo") == [(f"It is {n}{EOS}", [f" {n}{EOS}"]) for n in ("six", "seven")]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"chosen": [user("Q"), YES], "rejected": [user("R"), NO]}, "differ before"),
        ({"chosen": [user("Q"), YES], "rejected": [user("Q")]}, "end with an assistant"),
        ({"chosen": "yes", "rejected": "no"}, "Add a prompt"),
        (GOOD, "needs chosen and rejected"),
    ],
)
def test_bad_preferences(record, problem):
    with pytest.raises(UserError, match=problem):
        rendered(record, task="dpo")


@pytest.mark.parametrize("task", ["sft", "dpo", "classify"])
def test_a_damaged_record_gives_samples_or_a_user_error(task):
    call = {"id": "1", "function": {"name": "f", "arguments": {"x": 1}}}
    calling = [user([{"type": "text", "text": "Q"}]), assistant("", tool_calls=[call], weight=1, thinking="T")]
    sound = [record for record, _ in BAD if len(str(record)) < 200] + PREFERENCES
    sound += [{"messages": calling, "tools": [{"name": "f"}], "chat_template_kwargs": {}}, {"text": "Q", "label": 1}]
    junk = [None, "", " ", "x", "{}", "[]", "null", 0, 1.5, 10**30, True, [], {}, [[]], [{}], [None], ["x"], {"x": 1}]
    junk += [[1, 2], {"messages": None}, {"messages": []}, TURNS, system("S")]
    chance, outcomes = random.Random(0), set()
    render = Renderer(recipe(task), load_tokenizer(recipe(chat_template="plain"), tiny.tokenizer()), schema_of(task))

    def damaged(value):
        if not value or not isinstance(value, dict | list) or chance.random() < 0.2:
            return chance.choice(junk)
        copy, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = damaged(value[key])
        return copy

    for _ in range(3000):
        try:
            outcomes.add(all(len(sample) == len(sample.labels) for sample in render(damaged(chance.choice(sound)))))
        except UserError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
