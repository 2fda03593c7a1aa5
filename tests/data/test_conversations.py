"""Nothing in a conversation that could change what is trained is passed over, and long ones cost what they must."""

import json
import tracemalloc
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import tiny
from prepared import END, EOS, assistant, chatml, jsonl, prepared, recipe, rendered, shown, system, user
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from trainer.data.render import masks
from trainer.data.render.renderer import Renderer
from trainer.data.render.template import Template
from trainer.data.render.tokenizer import load_tokenizer
from trainer.errors import UserError

ONE = [(chatml("user", "Q", "assistant", "A"), ["A" + END])]
TOOLS = [{"name": "tide", "description": "Height", "parameters": {"type": "object", "properties": {}}}]
CALLS = [{"name": "tide", "arguments": {"port": port}} for port in ("Brest", "Cork")]
REWRITING = tiny.CHATML.replace("{{ m.content }}", "{{ '<b>' if loop.last }}{{ m.content }}")


def named(template):
    return load_tokenizer(recipe(chat_template=template), tiny.tokenizer(None))


def real(name):
    if not (spec := find_spec("trl")):
        pytest.skip("TRL ships the real templates")
    tokenizer = tiny.tokenizer((Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8"))
    tokenizer.bos_token = "<s>"
    return tokenizer


def trained(record, tokenizer=None, **settings):
    return [run for _, runs in rendered(record, tokenizer, **settings) for run in runs]


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": False},
        {"loss_weight": 0.0},
        {"Loss": "False"},
        {"loss_scale": 0},
        {"train": False},
        {"training": False},
        {"masked": True},
        {"step_loss_mask": 0},
        {"train_detail": [{"begin_offset": 0, "end_offset": 4, "train": False}]},
        {"content": [{"type": "text", "text": "WRONG", "train": False}]},
    ],
)
def test_a_turn_marked_as_untrained_is_only_context(mark):
    turns = [user("Q") | {"loss_weight": 0}, assistant("WRONG") | mark, user("R"), assistant("B", loss_weight=1.0)]
    text = chatml("user", "Q", "assistant", "WRONG", "user", "R", "assistant", "B")
    assert rendered({"messages": turns}) == [(text, ["B" + END])]


@pytest.mark.parametrize(
    "answer",
    [
        assistant("one WRONG two", train_detail=[
            {"begin_offset": 0, "end_offset": 2, "train": True},
            {"begin_offset": 3, "end_offset": 8, "train": False},
            {"begin_offset": 9, "end_offset": 12, "train": True},
        ]),
        assistant([{"type": "text", "text": "one"}, {"text": " WRONG", "weight": 0}, {"type": "text", "text": " two"}]),
    ],
)  # fmt: skip
def test_part_of_a_turn_is_left_out(answer):
    expected = [(chatml("system", "S", "user", "Q", "assistant", "one WRONG two"), ["one", " two" + END])]
    assert rendered({"messages": [user("Q"), answer]}, system="S") == expected


@pytest.mark.parametrize(
    ("turns", "problem"),
    [
        ([user("Q"), assistant("A", compute_loss=False)], "'compute_loss' may say"),
        ([user("Q"), assistant("A", ignore=True)], "'ignore' may say"),
        ([user("Q"), assistant("A", mask=1)], "'mask' may say"),
        ([user("Q"), assistant("A", noLoss=True)], "'noloss' may say"),
        ([user("Q"), assistant([{"type": "text", "text": "A", "skip": True}])], "'skip' may say"),
        ([user("Q"), assistant("A", loss_scale=2.0)], "loss_scale is 2.0"),
        ([user("Q"), assistant("A", loss=False, train=True)], "contradict"),
        ([user("Q") | {"train": True}, assistant("A")], "no answer is marked to be trained"),
        ([user("Q"), assistant("A", train_detail=[{"train": False}])], "needs a begin_offset"),
        ([user("Q"), assistant("A"), {"role": "tool_call", "content": CALLS[0], "loss": False}], "Mark both alike"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_refused(turns, problem):
    with pytest.raises(UserError, match=problem):
        rendered({"messages": turns})


def test_what_is_not_used_is_named(tmp_path):
    turns = [user("Q") | {"name": "Ada"}, assistant("A", constraints="x")]
    summary = prepared(jsonl(tmp_path / "a.jsonl", [{"messages": turns}])).summary()
    assert "not used: ['constraints']" in summary and "names of speakers" in summary
    with pytest.raises(UserError, match="picture"):
        rendered({"messages": [user("<image>Q"), assistant("A")], "images": ["a.png"]})


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user([{"type": "text", "value": "Q"}]), assistant([{"type": "text", "value": "A"}])]},
        {"conversation": [{"human": "Q", "assistant": "A"}]},
        {"conversation": [{"system": "", "input": "Q", "output": "A"}]},
        {"segments": [{"label": n == 1, "text": text} for n, text in enumerate(ONE[0][0].partition("A" + END))]},
    ],
)  # fmt: skip
def test_other_trainers_layouts(record):
    assert rendered(record) == ONE


def test_reasoning_and_calls_as_parts():
    parts = [{"type": "reasoning", "value": "Why"}, {"type": "text", "value": "A"}]
    parts.append({"type": "tool_call", "value": json.dumps(CALLS[0])})
    expected = f"<think>Why</think>\nA\n<tool_call>{json.dumps(CALLS[0])}</tool_call>{EOS}"
    assert trained({"messages": [user("Q"), assistant(parts)]}, named("plain")) == [expected]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("Q"), assistant("A")], "rejected_response": "B"},
        {"messages": [user("Q"), assistant("A")], "rejected_messages": [user("Q"), assistant("B")]},
        {"query": "Q", "response": "A", "rejected_response": "B"},
        {"chosen_messages": [user("Q"), assistant("A")], "rejected_messages": [user("Q"), assistant("B")]},
        {"src": ["Q"], "tgt": [], "response": ["B", "A"], "sort": [0, 1]},
    ],
)
def test_other_trainers_preferences(record):
    assert rendered(record, task="dpo") == [*ONE, (chatml("user", "Q", "assistant", "B"), ["B" + END])]


def test_text_and_the_calls_after_it_are_one_answer():
    tokenizer = named("chatml")
    turns = [user("Q"), assistant("Let me look."), *({"role": "tool_call", "content": json.dumps(c)} for c in CALLS)]
    calls = "".join(f"\n<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in CALLS)
    assert trained({"messages": turns, "tools": TOOLS}, tokenizer) == [f"Let me look.{calls}{END}"]


@pytest.mark.parametrize("mark", [{}, {"weight": 0}])
def test_a_template_that_drops_a_second_call_is_an_error(tmp_path, mark):
    turns = [user("Q"), assistant(None, tool_calls=CALLS, **mark), {"role": "tool", "content": "2"}, assistant("A")]
    path = jsonl(tmp_path / "a.jsonl", [{"messages": turns if mark else turns[:2], "tools": TOOLS}])
    with pytest.raises(UserError, match=r"a\.jsonl:1: .*tool call 2 in turn 2"):
        prepared(path, real("gptoss"), model=tiny.model(vocab_size=400).config)


def test_a_think_block_that_the_prompt_opens_is_closed():
    tokenizer = real("deepseek_r1_distill")
    ((text, runs),) = rendered({"messages": [user("2+2?"), assistant("Four")]}, tokenizer)
    assert text.startswith(tokenizer.apply_chat_template([user("2+2?")], add_generation_prompt=True, tokenize=False))
    assert "<think>\n\n</think>\n\nFour" in text and runs[0].startswith("\n</think>\n\nFour")
    for answer in (assistant("<think>\nAdd.\n</think>\n\nFour"), assistant("Four", reasoning_content="Add.")):
        assert trained({"messages": [user("2+2?"), answer]}, tokenizer)[0].startswith("Add.\n</think>\n\nFour")


def test_an_answer_that_looks_like_messages_is_the_target():
    answer = json.dumps([user("Hi"), assistant("Hello")])
    expected = [(chatml("user", "As JSON\n\nA: Hi B: Hello", "assistant", answer), [answer + END])]
    assert rendered({"instruction": "As JSON", "input": "A: Hi B: Hello", "output": answer}) == expected
    assert trained({"prompt": [user("As JSON")], "completion": answer}) == [answer + END]
    with pytest.raises(UserError, match="no part of it"):
        rendered({"instruction": "As JSON", "output": json.loads(answer)})


@pytest.mark.parametrize("through_parquet", [False, True])
def test_messages_as_pandas_writes_them(tmp_path, through_parquet):
    prompt = [system('It\'s "S" } {'), user("array(Q\né")]
    records = [{"prompt": prompt, "completion": [assistant("A", tool_calls=CALLS)]}]
    frame = pd.DataFrame(records)
    if through_parquet:  # which turns lists into NumPy's arrays
        frame.to_parquet(tmp_path / "a.parquet")
        frame = pd.read_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    tokenizer = named("plain")
    assert shown(prepared(tmp_path / "a.csv", tokenizer).train) == rendered(records[0], tokenizer)


def test_a_default_system_prompt(tmp_path):
    expected = [(chatml("system", "S", "user", "Q", "assistant", "A"), ["A" + END])]
    talk = [user("Q"), assistant("A")]
    for record in ({"messages": talk}, {"prompt": "Q", "completion": "A"}, {"system": "", "messages": talk}):
        assert rendered(record, system="S") == expected
    for record in ({"messages": [system("S"), *talk]}, {"system": "S", "messages": talk}):
        assert rendered(record, system="other") == expected
    assert trained({"messages": [assistant("Hi"), *talk]}, system="S") == ["A" + END]
    assert "data.system is not used" in prepared(jsonl(tmp_path / "a.jsonl", [{"text": "Q"}]), system="S").summary()


def test_chatml_gives_a_base_model_its_tokens(tmp_path):
    backend = Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str().replace("|im_", "|un_"))
    settings = recipe(chat_template="chatml")
    tokenizer = load_tokenizer(settings, PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS))
    turns = [system("S"), user("Q"), assistant("A")]
    (sample,) = Renderer(settings, tokenizer)({"messages": turns})
    assert shown([sample], tokenizer) == [(chatml("system", "S", "user", "Q", "assistant", "A"), ["A" + END])]
    assert sample.input_ids.tolist() == tokenizer.apply_chat_template(turns)["input_ids"]
    assert tokenizer.decode(sample.input_ids[:1], skip_special_tokens=True) == ""
    assert replace(settings).model.add_tokens == ("<|im_start|>", END)


def talk(answers):
    turns = [system("S")]
    for number in range(answers):
        turns += [user(f"Q{number}"), assistant(f"A{number}", weight=int(number % 7 != 3))]
    return {"messages": turns}


@pytest.mark.parametrize(
    "template",
    [
        tiny.CHATML,
        REWRITING,
        tiny.CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index }}"),
        tiny.CHATML.replace("in messages", "in messages[-45:]").replace("{% for", "{{ messages[0].content }}{% for"),
    ],
)
def test_rendering_by_windows_changes_nothing(monkeypatch, template):
    monkeypatch.setattr(Template, "check_context", lambda *arguments: None)
    quick = rendered(talk(50), tiny.tokenizer(template))
    monkeypatch.setattr(masks, "WINDOW", 1000)
    assert quick == rendered(talk(50), tiny.tokenizer(template))


@pytest.mark.parametrize("template", [tiny.CHATML, REWRITING])
def test_ten_times_the_turns_cost_no_more_than_ten_times_as_much(tmp_path, monkeypatch, template):
    render = Template.render
    written = []

    def counted(self, messages, *more, **options):
        written[-1] += len(messages)
        return render(self, messages, *more, **options)

    monkeypatch.setattr(Template, "render", counted)
    found = []
    peaks = []
    for answers in (99, 990):
        written.append(0)
        path = jsonl(tmp_path / "a.jsonl", [talk(answers)])
        tracemalloc.start()
        found.append(shown(prepared(path, tiny.tokenizer(template)).train))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert found[0] == found[1]  # both are cut at the model's context
    assert written[1] < 12 * written[0] and peaks[1] < 12 * peaks[0]
