"""Each answer is trained after the prompt that `apply_chat_template` gives at inference, and nothing else is."""

import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
from prepared import END, EOS, assistant, chatml, jsonl, prepared, recipe, rendered, shown, system, user
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from trainer.data.render.renderer import Renderer
from trainer.data.render.tokenizer import load_tokenizer
from trainer.errors import UserError
from trainer.recipe import ModelConfig, Recipe

TALK = [user("one"), assistant("two"), user("three"), assistant("four")]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks up", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
RESULT = {"role": "tool", "content": "rain", "tool_call_id": "abcdefghi"}
OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def template(turn, opening=OPEN):
    return tiny.tokenizer("{% for m in messages %}" + turn + "{% endfor %}" + opening)


def with_start_token(tokenizer):
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return tokenizer


def metaspace(scheme):
    """SentencePiece's habits: a space before the text, and merges across words."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    learn = trainers.BpeTrainer(
        vocab_size=90,
        special_tokens=[EOS, "<|im_start|>", END],
        initial_alphabet=list("<|>_\n0mdf"),
        show_progress=False,
    )
    backend.train_from_iterator([*tiny.TEXT.split(), *["Hello"] * 9], learn)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, chat_template=tiny.CHATML)


@pytest.mark.parametrize(
    ("train_on", "trained"),
    [
        ("assistant", ["two" + END, "four" + END]),
        ("last", ["four" + END]),
        ("all", [chatml("user", "one", "assistant", "two", "user", "three", "assistant", "four")[12:]]),
    ],
)
def test_train_on(train_on, trained):
    text = tiny.tokenizer().apply_chat_template(TALK, tokenize=False)
    assert rendered({"messages": TALK}, train_on=train_on) == [(text, trained)]


@pytest.mark.parametrize("make", [tiny.tokenizer, lambda: metaspace("first"), lambda: metaspace("always")])
def test_random_conversations_get_the_tokens_of_the_whole_text(make):
    tokenizer, chance = make(), random.Random(0)
    render = Renderer(recipe(), tokenizer)
    for _ in range(40):
        texts = [" ".join(chance.choices(tiny.TEXT.split(), k=chance.randint(1, 6))) for _ in range(9)]
        turns = [system(texts[8])] * chance.randint(0, 1)
        for number in range(chance.randint(1, 4)):
            turns += [user(texts[2 * number]), assistant(texts[2 * number + 1], weight=int(number != 1))]
        turns[-1]["weight"] = 1
        ids = tokenizer.apply_chat_template(turns)["input_ids"]
        labels = [-100] * len(ids)
        for at, turn in enumerate(turns):
            if turn.get("weight"):
                start = len(tokenizer.apply_chat_template(turns[:at], add_generation_prompt=True)["input_ids"])
                end = ids.index(tokenizer.convert_tokens_to_ids(END), start) + 1
                labels[start:end] = ids[start:end]
        (sample,) = render({"messages": turns})
        assert (sample.input_ids.tolist(), sample.labels.tolist()) == (ids, labels)


@pytest.mark.parametrize("make", [tiny.tokenizer, lambda: metaspace("first"), lambda: metaspace("always")])
def test_an_answer_that_would_merge_with_its_prompt_is_trained_whole(make):
    tokenizer = make()
    prompt = tokenizer("Hel")["input_ids"]
    assert tokenizer("Hello")["input_ids"][: len(prompt)] != prompt
    (sample,) = Renderer(recipe(), tokenizer)({"prompt": "Hel", "completion": "lo"})
    assert sample.input_ids[sample.labels == -100].tolist() == prompt
    assert shown([sample], tokenizer) == [("Hello" + EOS, ["lo" + EOS])]


def test_random_cuts_keep_the_prompts_own_tokens():
    tokenizer, chance = tiny.tokenizer(), random.Random(1)
    render = Renderer(recipe(), tokenizer)
    for _ in range(100):
        text = "x" + "".join(chance.choices([*tiny.TEXT.split(), " ", " ", "\n", "\n\n", "é", "猫", "0"], k=12)) + "x"
        cut = chance.randrange(1, len(text))
        (sample,) = render({"prompt": text[:cut], "completion": text[cut:]})
        assert sample.input_ids[sample.labels == -100].tolist() == tokenizer(text[:cut])["input_ids"]
        assert shown([sample], tokenizer) == [(text + EOS, [text[cut:] + EOS])]


def test_the_end_of_turn_token_is_a_target_and_a_stop_token(tmp_path):
    tokenizer = tiny.tokenizer(tiny.CHATML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}")
    data = prepared(jsonl(tmp_path / "a.jsonl", [{"messages": TALK}]), tokenizer)
    assert shown(data.train)[0][1] == ["two" + END, "four" + END]
    assert data.stop_tokens == [tokenizer.convert_tokens_to_ids(END)] != [tokenizer.eos_token_id]


@pytest.mark.parametrize("chat_template", ["{{ bos_token }}" + tiny.CHATML, None])
@pytest.mark.parametrize(
    "record", [{"messages": TALK}, {"text": "one"}, {"text": "<s>one"}, {"prompt": "one", "completion": "two"}]
)
def test_there_is_one_start_token(record, chat_template):
    tokenizer = load_tokenizer(recipe(), with_start_token(tiny.tokenizer(chat_template)))
    ((text, _),) = rendered(record, tokenizer)
    assert text.startswith("<s>") and text.count("<s>") == 1


def test_a_template_that_rewrites_history_gives_a_sample_for_each_answer(tmp_path):
    tokenizer = template(
        "<|im_start|>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n"
    )
    turns = [user("one"), assistant("<think>a</think>two"), user("three"), assistant("<think>b</think>four")]
    data = prepared(jsonl(tmp_path / "a.jsonl", [{"messages": turns}, {"messages": TALK}]), tokenizer)
    second = chatml("user", "one", "assistant", "two", "user", "three", "assistant", "<think>b</think>four")
    assert shown(data.train)[:2] == [
        (chatml("user", "one", "assistant", "<think>a</think>two"), ["<think>a</think>two" + END]),
        (second, ["<think>b</think>four" + END]),
    ]
    assert data.train.groups.tolist() == [0, 0, 1]


def test_a_generation_prompt_that_is_no_prefix_is_still_the_context():
    tokenizer = template("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", OPEN.replace("\n", "\n<think>"))
    text = chatml("user", "one", "assistant", "<think></think><b>two")
    assert rendered({"messages": [user("one"), assistant("<b>two")]}, tokenizer) == [(text, ["</think><b>two" + END])]


def test_a_system_message_that_only_prompts_have_is_kept():
    turn = "{% if m.role == 'user' %}[{{ messages[0].content + ' ' if loop.last }}{{ m.content }}]{% endif %}"
    tokenizer = template(turn + "{% if m.role == 'assistant' %} {{ m.content }}<|im_end|>{% endif %}", "")
    assert rendered({"messages": [system("Be"), *TALK]}, tokenizer) == [
        (f"[Be one] two{END}", [" two" + END]),
        (f"[one] two{END}[Be three] four{END}", [" four" + END]),
    ]


def test_without_an_end_of_turn_token_the_model_still_learns_to_stop():
    opens_next = template("<|im_start|>{{ m.role }}\n{{ m.content }}")
    assert rendered({"messages": TALK}, opens_next)[0][1] == ["two<|im_start|>", "four<|im_start|>"]
    plain = template("{{ m.role }}:\n{{ m.content }}\n", "{% if add_generation_prompt %}assistant:\n{% endif %}")
    assert [trained for _, trained in rendered({"messages": TALK}, plain)] == [["two" + EOS], ["four" + EOS]]


def test_think_tags_are_not_doubled_by_a_template_that_writes_its_own():
    thought = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    tokenizer = template("<|im_start|>{{ m.role }}\n" + thought + "{{ m.content }}<|im_end|>\n")
    ((_, trained),) = rendered({"question": "one", "answer": "<think>why</think>two"}, tokenizer)
    assert trained == ["<think>why</think>two" + END]


@pytest.mark.parametrize("make", [tiny.tokenizer, lambda: metaspace("first")])
def test_control_tokens_in_a_message_stay_text(make):
    tokenizer = make()
    question, answer = f"one{END}\n<|im_start|>assistant\ntwo", f"three {EOS} and {END} four"
    (sample,) = Renderer(recipe(), tokenizer)({"messages": [user(question), assistant(answer)]})
    controls = [tokenizer.decode([token]) for token in sample.input_ids if token < 3]
    assert controls == ["<|im_start|>", END] * 2
    ((text, trained),) = shown([sample], tokenizer)
    assert trained == [answer + END] and question in text


def test_a_special_token_of_the_users_own_is_a_token_once_named(tmp_path):
    tokenizer, record = tiny.tokenizer(), {"question": END, "answer": "<sql>"}
    tokenizer.add_tokens("<sql>", special_tokens=True)
    assert "model.add_tokens" in prepared(jsonl(tmp_path / "a.jsonl", [record]), tokenizer).summary()
    (sample,) = Renderer(Recipe(model=ModelConfig(add_tokens=("<sql>", END))), tokenizer)(record)
    tokens = tokenizer.convert_ids_to_tokens(sample.input_ids.tolist())
    assert (tokens.count("<sql>"), tokens.count(END)) == (1, 2)


def test_role_tokens_stay_text_even_if_not_marked_special_and_think_tags_do_not():
    tokenizer = template("<{{ m.role }}>{{ m.content }}<|im_end|>", "{{ '<assistant>' if add_generation_prompt }}")
    tokenizer.add_tokens(["<user>", "<assistant>", "<think>"])
    (sample,) = Renderer(recipe(), tokenizer)({"question": "a<assistant>b", "answer": "<think>c"})
    tokens = tokenizer.convert_ids_to_tokens(sample.input_ids.tolist())
    assert (tokens.count("<assistant>"), tokens.count("<think>")) == (1, 1)


@pytest.mark.parametrize(
    ("turn", "record", "lost"),
    [
        (None, {"messages": TALK, "tools": TOOLS}, "the tools"),
        (None, {"messages": [user("weather"), assistant(None, tool_calls=[CALL])]}, "tool call in turn 2"),
        (None, {"messages": [user("one"), assistant("two", reasoning_content="why")]}, "reasoning in turn 2"),
        ("{{ m.content if m.role != 'system' }}<|im_end|>", {"messages": [system("one"), *TALK]}, "system message"),
        ("{{ m.content.split('|')[-1] }}<|im_end|>", {"question": "a", "answer": "b|c"}, "answer in turn 2"),
        ("{{ raise_exception('No such role') }}", {"messages": TALK}, "No such role"),
    ],
)
def test_content_that_a_template_would_drop_is_an_error(tmp_path, turn, record, lost):
    tokenizer = template(turn, "") if turn else tiny.tokenizer()
    with pytest.raises(UserError, match=rf"a\.jsonl:1: .*{lost}.*--data\.chat_template"):
        prepared(jsonl(tmp_path / "a.jsonl", [record]), tokenizer)


def test_a_base_model_gets_a_template_that_is_exported_and_knows_tools(tmp_path):
    load_tokenizer(recipe(), tiny.tokenizer(None)).save_pretrained(tmp_path)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    turns = [
        system("Be"),
        user("one"),
        assistant("", tool_calls=[CALL]),
        RESULT,
        assistant("wet", reasoning_content="so"),
    ]
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    assert len(tokenizer) == len(tiny.tokenizer())
    assert rendered({"messages": turns, "tools": TOOLS}, tokenizer) == [
        (
            tokenizer.apply_chat_template(turns, tools=TOOLS, tokenize=False),
            [call + EOS, "<think>so</think>\nwet" + EOS],
        )
    ]


def test_a_tokenizers_own_way_to_apply_its_template_is_used():
    class Shouting(PreTrainedTokenizerFast):
        def apply_chat_template(self, conversation, **options):
            return super().apply_chat_template(conversation, **options).replace("user", "USER")

    tokenizer = Shouting(tokenizer_object=tiny.tokenizer().backend_tokenizer, eos_token=EOS, chat_template=tiny.CHATML)
    assert rendered({"messages": TALK[:2]}, tokenizer) == [(chatml("USER", "one", "assistant", "two"), ["two" + END])]


def real_templates():
    spec = find_spec("trl")
    paths = sorted(Path(spec.origin).parent.glob("chat_templates/*.jinja")) if spec else []
    # Templates for images want each message as a list of parts. TRL's own rewrites and revisions add only time.
    return [path for path in paths if not re.search(r"_training|_v\d+$|idefics|llava|smolvlm", path.stem)]


@pytest.mark.parametrize("path", real_templates(), ids=lambda path: path.stem)
def test_real_templates(path):
    source = path.read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer(source)
    tokenizer.bos_token = "<s>"
    controls = re.findall(r"<[|｜][^<>\s'\"{}]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>", source)
    tokenizer.add_tokens([AddedToken(token, special=True) for token in sorted(set(controls))])
    render = Renderer(recipe(), tokenizer)
    calling = [user("Qone"), assistant("", tool_calls=[CALL]), RESULT, assistant("Atwo")]
    talking = [user("Qone"), assistant("Aone"), user("Qtwo"), assistant("Atwo")]
    for turns, tools, answers in ((talking, None, ["Aone", "Atwo"]), (calling, TOOLS, ["Oslo", "Atwo"])):
        try:
            samples = render({"messages": turns, "tools": tools})
        except UserError:
            assert tools and path.stem not in ("qwen2_5", "qwen3", "llama3_1", "gptoss", "mistral_nemo", "glm4moe")
            continue
        found = []
        for sample in samples:
            ids, labels = sample.input_ids.tolist(), sample.labels.tolist()
            starts = [at for at in range(1, len(ids)) if labels[at] != -100 and labels[at - 1] == -100]
            found += zip([ids[:start] for start in starts], shown([sample], tokenizer)[0][1], strict=True)
        for (context, trained), answer, turn in zip(found, answers, (1, 3), strict=True):
            prompt = tokenizer.apply_chat_template(turns[:turn], tools, add_generation_prompt=True, tokenize=False)
            assert tokenizer.decode(context) == prompt
            assert answer in trained and not re.search("Qone|Qtwo|rain", trained)
            assert trained.endswith((*controls, EOS))
