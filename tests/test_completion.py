"""Completions are parsed by their chat template's rules. The real templates come from TRL's package."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
import tiny

from trainer import ModelConfig, Recipe, UserError
from trainer.generate.completion import CompletionParser
from trainer.generate.question import question_of
from trainer.generate.sampler import Answer
from trainer.generate.scorers import Scorer
from trainer.tasks.prompts import Prompter, Prompts

SPECIAL_TOKEN = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]')
USER_MESSAGE = {"role": "user", "content": "What is the sum"}
PARAMETERS = {"type": "object", "properties": {"day": {"type": "integer", "description": "Day"}}}
TOOLS = [{"type": "function", "function": {"name": "get_price", "description": "Price", "parameters": PARAMETERS}}]
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<plan>", "close": "</plan>"},
        "tool_calls": {
            "open_pattern": r"<run (?P<name>\w+)>",
            "close": "</run>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}


def build_tokenizer(template_name):
    trl = importlib.util.find_spec("trl") or pytest.skip("needs trl")
    template = (Path(trl.origin).parent / "chat_templates" / f"{template_name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer(template)
    tokenizer.bos_token = tokenizer.eos_token
    tokenizer.add_tokens(sorted(set(SPECIAL_TOKEN.findall(template))), special_tokens=True)
    return tokenizer


def build_question(tokenizer, message, recipe=None, **columns):
    record = {"messages": [USER_MESSAGE, {"role": "assistant", **message}], **columns}
    (sample,) = Prompter(recipe or Recipe(), tokenizer, Prompts())(record)
    return question_of(sample)


def build_answer(tokenizer, text, stopped=True):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return Answer(np.array([*tokens, tokenizer.eos_token_id] if stopped else tokens), stopped)


def compute_score(score_name, tokenizer, text, question):
    parser = CompletionParser(tokenizer)
    scorer = Scorer(score_name, parser=parser)
    scorer.check([question])
    return scorer(parser.parse_tokens(build_answer(tokenizer, text), question.prompt), question)["score"]


@pytest.mark.parametrize(
    "template_name",
    ["gptoss", "qwen3", "qwen3_5_think", "glm4_7", "gemma4_v10", "mistral_large_4", "inkling", "muse_glimmer"],
)
def test_reasoning_is_separated_from_content(template_name):
    tokenizer = build_tokenizer(template_name)
    question = build_question(tokenizer, {"content": "It is 42", "thinking": "Maybe 7"})
    parser = CompletionParser(tokenizer)
    completion = parser.parse_tokens(build_answer(tokenizer, question.reference), question.prompt)
    assert (completion, completion.reasoning, completion.tool_calls) == ("It is 42", "Maybe 7", [])
    assert compute_score("exact", tokenizer, question.reference.replace("Maybe 7", "Or 9"), question) == 1
    assert compute_score("exact", tokenizer, question.reference.replace("42", "41"), question) == 0

    truncated_text = question.reference.partition("7")[0] + "42"
    truncated = parser.parse_tokens(build_answer(tokenizer, truncated_text, stopped=False), question.prompt)
    assert (truncated, truncated.reasoning, truncated.has_unfinished_reasoning) == ("", "Maybe 42", True)
    assert compute_score("number", tokenizer, truncated_text, question) == 0


def test_harmony_channels_as_gpt_oss_generates_them():
    tokenizer = build_tokenizer("gptoss")
    analysis = "<|channel|>analysis<|message|>Maybe 7<|end|><|start|>assistant"
    final = analysis + "<|channel|>final<|message|>42"
    assert CompletionParser(tokenizer).parse_tokens(build_answer(tokenizer, final)) == "42"
    assert compute_score("exact", tokenizer, final, build_question(tokenizer, {"content": "42"})) == 1
    call = analysis + '<|channel|>commentary to=functions.get_price <|constrain|>json<|message|>{"day": 3}'
    assert CompletionParser(tokenizer).parse_tokens(build_answer(tokenizer, call)).tool_calls == [
        ("get_price", {"day": 3})
    ]


@pytest.mark.parametrize(
    "template_name",
    [
        *("gptoss", "qwen3", "qwen3_coder", "llama3_1", "glm4_7", "gemma4", "mistral_nemo", "mistral_large_4"),
        *("lfm2_2_5", "olmo3_instruct", "deepseekv4_1_flash"),
    ],
)
def test_tool_calls_round_trip_through_template(template_name):
    tokenizer = build_tokenizer(template_name)
    arguments = {"day": 3, "item": "tea,{hot:1}", "sizes": [1, 2], "fresh": True}
    if template_name == "qwen3_coder":  # it writes `True`, which only the tool's schema tells from a string
        del arguments["fresh"]
    message = {"content": "", "tool_calls": [{"function": {"name": "get_price", "arguments": arguments}}]}
    question = build_question(tokenizer, message, tools=TOOLS)
    completion = CompletionParser(tokenizer).parse_text(question.reference, question.prompt)
    assert completion.tool_calls == [("get_price", arguments)]
    assert compute_score("tool_call", tokenizer, question.reference.replace("tea", "ale"), question) == 0

    without_call = build_question(tokenizer, {"content": "Which item?"}, tools=TOOLS)
    scorer = Scorer("tool_call", parser=CompletionParser(tokenizer))
    texts = [without_call.reference.replace("item", "{} item"), question.reference]
    assert [scorer(text, without_call)["score"] for text in texts] == [1, 0]


@pytest.mark.parametrize(
    ("text", "call_count"),
    [
        ("Use {} for an empty dict.", 0),
        ('The user is {"name": "Ada", "age": 36}.', 0),
        ('A dict starts with {"key": ', 0),
        ('{"name": "add", "arguments": {"a": ', 1),
        ("<tool_call>add", 1),
    ],
)
def test_json_in_plain_content_is_no_call(text, call_count):
    assert len(CompletionParser().parse_text(text).tool_calls) == call_count


def test_special_token_labels_are_compared():
    tokenizer = tiny.tokenizer()
    labels = ["<yes>", "<no>"]
    tokenizer.add_tokens(labels, special_tokens=True)
    question = build_question(tokenizer, {"content": "<yes>"}, Recipe(model=ModelConfig(add_tokens=labels)))
    assert [compute_score("exact", tokenizer, text, question) for text in ("<yes>", "<no>", "")] == [1, 0, 0]

    # A custom render can make the label the stop token.
    yes_id, no_id = tokenizer.convert_tokens_to_ids(labels)
    prompter = Prompter(Recipe(), tokenizer, Prompts(), lambda _: {"input_ids": [9, yes_id], "labels": [-100, yes_id]})
    question = question_of(prompter({})[0])
    completions = [
        CompletionParser(tokenizer).parse_tokens(Answer(np.array([index]), True)) for index in (yes_id, no_id)
    ]
    assert [Scorer("exact")(completion, question)["score"] for completion in completions] == [1, 0]


def test_only_generated_message_delimiters_are_removed():
    tokenizer = tiny.tokenizer()
    assert CompletionParser(tokenizer).parse_tokens(build_answer(tokenizer, " one<|im_start|> two")) == " one two"
    tokens = tokenizer.encode("<|im_start|>", split_special_tokens=True)
    assert CompletionParser(tokenizer).parse_tokens(Answer(np.array(tokens), False)) == "<|im_start|>"


def test_response_template_of_tokenizer_is_used():
    tokenizer = tiny.tokenizer()
    tokenizer.response_template = RESPONSE_TEMPLATE
    parser = CompletionParser(tokenizer)
    prompt = build_question(tokenizer, {"content": "42"}).prompt
    completion = parser.parse_text("<plan>Maybe 7</plan>42", prompt)
    assert (completion, completion.reasoning) == ("42", "Maybe 7")
    unfinished = parser.parse_text("<plan>Maybe 42", prompt)
    assert (unfinished, unfinished.has_unfinished_reasoning) == ("", True)
    assert parser.parse_text('<run add>{"a": 1}</run>', prompt).tool_calls == [("add", {"a": 1})]
    assert parser.parse_text('<run add>{"a": ', prompt).tool_calls == [("", '<run add>{"a":')]
    assert parser.parse_text(" two", np.array(tokenizer.encode("It is"))) == " two"


def test_response_template_of_replaced_chat_template_is_ignored():
    tokenizer = tiny.tokenizer(
        tiny.CHATML.replace("{{ m.role }}\n", "{{ m.role }}: ").replace("assistant\n", "assistant: ")
    )
    tokenizer.response_template = RESPONSE_TEMPLATE
    assert CompletionParser(tokenizer).parse_tokens(build_answer(tokenizer, "42")) == "42"


def test_reference_with_unfinished_reasoning_is_refused():
    question = build_question(tiny.tokenizer(), {"content": "<think>Maybe 42"})
    with pytest.raises(UserError, match="ends inside its reasoning"):
        Scorer("exact").check([question])
