"""Loading tokenizers, and classification's records."""

import json
import random
from dataclasses import replace

import datasets
import pytest
import tiny
from prepared import END, assistant, chatml, jsonl, prepared, recipe, rendered, schema_of, shown, user
from transformers import (
    AutoTokenizer,
    BertConfig,
    BertTokenizer,
    LlamaConfig,
    PreTrainedTokenizer,
    PreTrainedTokenizerFast,
    RobertaConfig,
)
from transformers.models.bert.tokenization_bert_legacy import BertTokenizerLegacy

from trainer.data.prepare import prepare
from trainer.data.render.tokenizer import TINYBERT, load_config, load_tokenizer, model_path, register_tokenizer
from trainer.errors import UserError
from trainer.recipe import ModelConfig

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "##s", "cafe", "猫", "好", ","]
BERT = BertConfig(vocab_size=32, max_position_embeddings=64)


def bert_folder(folder, words=WORDS, **config):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    (folder / "config.json").write_text(json.dumps({"vocab_size": 32, "type_vocab_size": 2, **config}))
    return str(folder)


def loaded(task="classify", template=None, ready=None, **model):
    return load_tokenizer(
        replace(recipe(task, chat_template=template), model=ModelConfig(**model)), ready, schema_of(task)
    )


def wordpiece():
    return BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def classified(tmp_path, records, model=BERT, **settings):
    return prepared(jsonl(tmp_path / "a.jsonl", records), wordpiece(), model, task="classify", **settings)


@pytest.mark.parametrize("cased", [False, True])
@pytest.mark.parametrize("setting", ["name", "tokenizer"])
def test_a_folder_with_only_a_vocabulary(tmp_path, cased, setting):
    folder = bert_folder(tmp_path, WORDS + ["Good", "Café"] * cased, model_type="bert")
    if setting == "tokenizer":
        (tmp_path / "config.json").unlink()
    tokenizer, pair = loaded(**{setting: folder}), ("Good films, Café", "猫好 bad")
    reference = BertTokenizerLegacy(str(tmp_path / "vocab.txt"), do_lower_case=not cased)
    encoded = tokenizer(*pair, return_offsets_mapping=True)
    assert tokenizer.is_fast and tokenizer.unk_token_id not in encoded["input_ids"]
    assert encoded["input_ids"] == reference(*pair)["input_ids"]
    assert encoded["token_type_ids"] == [0] * 7 + [1] * 4
    assert encoded["offset_mapping"][1:4] == [(0, 4), (5, 9), (9, 10)]


@pytest.mark.parametrize("preset", [None, *TINYBERT])
def test_tinybert_folders_and_presets(tmp_path, preset):
    folder = bert_folder(tmp_path, hidden_size=312)
    config, tokenizer = load_config(ModelConfig(name=folder)), loaded(name=folder, tokenizer=preset)
    assert (type(config), config.hidden_size) == (BertConfig, 312)
    assert (tokenizer.tokenize("GOOD猫"), tokenizer.model_max_length) == (["good", "猫"], 512)


def test_presets_stand_for_their_repositories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "huawei-noah").mkdir()
    bert_folder(tmp_path / "huawei-noah/TinyBERT_4L_zh", [*WORDS, "Good"])
    assert model_path(ModelConfig(name="tinybert-4l-312d-zh")) == "huawei-noah/TinyBERT_4L_zh"
    for name in ("tinybert-4l-312d-zh", "huawei-noah/TinyBERT_4L_zh"):
        assert loaded(name=name).tokenize("Good") == ["good"]
    for setting in ("name", "tokenizer"):
        with pytest.raises(UserError, match=r"Hub.*folder"):
            loaded(**{setting: "tinybert-6l-768d-v2"})


def test_what_cannot_be_loaded_is_one_clear_error(tmp_path):
    for name in (None, str(tmp_path), "nobody/nothing"):
        with pytest.raises(UserError, match=r"model\.name"):
            load_config(ModelConfig(name=name))
    BERT.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="no tokenizer files"):
        loaded(name=str(tmp_path))
    with pytest.raises(UserError, match=r"data\.chat_template cannot be read"):
        loaded(template=str(tmp_path / "none.jinja"), ready=tiny.tokenizer())
    with pytest.raises(UserError, match="line 1 of the chat template"):
        rendered({"question": "Q", "answer": "A"}, tiny.tokenizer("{% for %}"))


def test_the_wrong_tokenizer_stops_the_run(tmp_path):
    records = [{"text": "ein guter film", "label": 1}, {"text": "schlecht", "label": 0}]
    with pytest.raises(UserError, match=r"75% of the text becomes the unknown token"):
        classified(tmp_path, records)
    for text in ("good", "猫"):
        with pytest.raises(UserError, match=r"8 embeddings"):
            classified(tmp_path, [{"text": text, "label": n} for n in (0, 1)], BertConfig(vocab_size=8))


class Letters(PreTrainedTokenizer):
    """Pure Python: a token for each ASCII character."""

    vocab_size = 128

    def get_vocab(self):
        return {chr(code): code for code in range(128)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return ord(token)

    def _convert_id_to_token(self, index):
        return chr(index)

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)

    def save_vocabulary(self, save_directory, filename_prefix=None):
        return ()


class Lowering(PreTrainedTokenizerFast):
    def _encode_plus(self, text, *more, **options):
        return super()._encode_plus(text.lower(), *more, **options)


@pytest.mark.parametrize("kind", [Letters, Lowering])
def test_a_registered_tokenizer_trains_with_right_masks_and_survives_saving(tmp_path, kind):
    config_class = type(f"{kind.__name__}Config", (LlamaConfig,), {"model_type": kind.__name__.lower()})
    register_tokenizer(config_class, kind)
    backend = {"tokenizer_object": tiny.tokenizer().backend_tokenizer} if kind is Lowering else {}
    kind(eos_token=END, extra_special_tokens=["<|im_start|>"], chat_template=tiny.CHATML, **backend).save_pretrained(
        tmp_path
    )
    config_class().save_pretrained(tmp_path)
    tokenizer = loaded("sft", name=str(tmp_path))
    assert type(tokenizer) is type(AutoTokenizer.from_pretrained(tmp_path)) is kind

    turns = [user("One"), assistant("Two"), user(f"a{END}"), assistant("b c")]
    data = prepared(
        jsonl(tmp_path / "a.jsonl", [{"messages": turns}]), tokenizer, load_config(ModelConfig(str(tmp_path)))
    )
    case = str.lower if kind is Lowering else str
    text = chatml("user", "One", "assistant", "Two", "user", f"a{END}", "assistant", "b c")
    assert shown(data.train, tokenizer) == [(case(text), [case("Two") + END, "b c" + END])]
    assert data.train[0].input_ids.tolist().count(tokenizer.eos_token_id) == 4


def test_registering_the_wrong_things():
    own = type("OwnConfig", (LlamaConfig,), {"model_type": "own"})
    for arguments, problem in (
        ((own,), "tokenizer class second"),
        ((own, dict), "tokenizer class second"),
        ((Letters, own), "PreTrainedConfig first"),
        ((BertConfig, Letters), "built into transformers"),
        ((type("Inheriting", (BertConfig,), {}), Letters), "built into transformers"),
        ((own, type("BertTokenizer", (Letters,), {})), "Rename"),
    ):
        with pytest.raises(UserError, match=problem):
            register_tokenizer(*arguments)


def test_added_tokens(tmp_path):
    (tmp_path / "chat.jinja").write_text(tiny.CHATML.replace(END, "<|stop|>"))
    new = ("<|stop|>", "<sql>", "Hello")
    settings = recipe(path=jsonl(tmp_path / "a.jsonl", [{"question": "Q", "answer": "<sql>"}]))
    loaded("sft", tmp_path / "chat.jinja", tiny.tokenizer(), add_tokens=new).save_pretrained(tmp_path / "saved")
    tokenizer, size = AutoTokenizer.from_pretrained(tmp_path / "saved"), len(tiny.tokenizer())
    data = prepare(replace(settings, model=ModelConfig(add_tokens=new)), tokenizer, LlamaConfig(vocab_size=size))
    labels = data.train[0].labels
    assert labels[labels != -100].tolist() == [size + 1, size] and data.stop_tokens == [size]
    assert len(tokenizer) == size + 2 and tokenizer.decode([size + 1, size], skip_special_tokens=True) == "<sql>"
    with pytest.raises(UserError, match=r"model\.add_tokens"):
        prepare(settings, tokenizer, LlamaConfig(vocab_size=size))
    assert loaded(ready=wordpiece(), add_tokens=("BluRay",)).tokenize("good BLURAY")[1].lower() == "bluray"


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        (["pos", "neg", " pos"], ["neg", "pos"], [1, 0, 1]),
        ([10, "2", 1.0], ["1", "2", "10"], [2, 1, 0]),
        ([True, False, True], ["false", "true"], [1, 0, 1]),
        (["None", "N/A", "007"], ["007", "N/A", "None"], [2, 1, 0]),
    ],
)
def test_classes(tmp_path, labels, classes, numbers):
    data = classified(tmp_path, [{"text": "good films", "category": label} for label in labels])
    assert data.classes == classes and data.train.target_counts.tolist() == [1] * 3
    assert [sample.labels.tolist() for sample in data.train] == [[number] + [-100] * 4 for number in numbers]
    assert data.train[0].input_ids.tolist() == wordpiece()("good films")["input_ids"]


def test_a_models_or_a_datasets_own_class_order_is_kept(tmp_path):
    records = [{"text": "good", "label": "pos"}, {"text": "bad", "label": "neg"}]
    trained = BertConfig(id2label={0: "pos", 1: "neg"})
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["pos", "neg"]))
    dataset = datasets.Dataset.from_list(records, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    for data in (
        classified(tmp_path, records, trained),
        prepared(None, wordpiece(), BERT, task="classify", train_dataset=dataset),
        prepared(tmp_path / "a.parquet", wordpiece(), BERT, task="classify"),
    ):
        assert data.classes == ["pos", "neg"] and [sample.labels[0] for sample in data.train] == [0, 1]


def test_labels_that_cannot_be_learned(tmp_path):
    records = [{"text": "good", "label": "pos"}, {"text": "bad", "label": "neg"}]
    held = jsonl(tmp_path / "b.jsonl", [records[0], {"text": "film", "label": "meh"}])
    with pytest.raises(UserError, match=r"b\.jsonl:2: the label 'meh' is not in the training data"):
        classified(tmp_path, records, eval_path=held)
    with pytest.raises(UserError, match="two or more"):
        classified(tmp_path, records[:1])
    for label in (None, 2.5):
        with pytest.raises(UserError, match=r"a\.jsonl:1: the label "):
            classified(tmp_path, [{"text": "good", "label": label}])


def test_pairs_are_truncated_as_the_tokenizer_would(tmp_path):
    chance, tokenizer = random.Random(0), wordpiece()
    pairs = [[" ".join(chance.choices(WORDS[5:8], k=chance.randint(1, 12))) for _ in "ab"] for _ in range(50)]
    records = [{"sentence1": a, "sentence2": b, "label": n % 2} for n, (a, b) in enumerate(pairs)]
    data = classified(tmp_path, records, max_length=13)
    assert data.counts.truncated == sum(len(tokenizer(*pair)["input_ids"]) > 13 for pair in pairs) > 0
    for number, (sample, pair) in enumerate(zip(data.train, pairs, strict=True)):
        expected = tokenizer(*pair, truncation=True, max_length=13)
        assert sample.input_ids.tolist() == expected["input_ids"] and sample.labels[0] == number % 2
        assert sample.extras["token_type_ids"].tolist() == expected["token_type_ids"]


def test_robertas_first_positions_are_not_for_tokens(tmp_path):
    records = [{"text": "good " * 30, "label": label} for label in (0, 1)]
    data = classified(tmp_path, records, RobertaConfig(max_position_embeddings=18))
    assert data.max_length == 16 and data.train[0].input_ids[[0, -1]].tolist() == [2, 3]
