"""Pictures in the data: each way to give one, what its pixels become, and what is refused."""

import base64
import io
import json
import os
import struct
import zlib
from importlib.util import find_spec
from pathlib import Path

import datasets
import exact
import numpy as np
import pandas
import pytest
import seeing
import tiny
from PIL import Image, ImageOps
from transformers.image_utils import load_image

from trainer import Trainer, UserError, main
from trainer.data.pictures.files import decoded

QUESTION = "What is it?"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return seeing.save("smolvlm", tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def picture(tmp_path):
    return tmp_path / seeing.draw(tmp_path, "a.png")


def prepared(folder, source, data=(), kind=Trainer, dataset=None, **settings):
    return kind(seeing.recipe(folder, source, data, **settings), train_dataset=dataset).data


def asking(*images, question=f"<image>{QUESTION}"):
    return {"messages": seeing.turns(question, "one"), "images": list(images)}


def in_parts(part):
    return {"messages": seeing.turns([part, {"type": "text", "text": QUESTION}], [{"type": "text", "text": "one"}])}


def data_url(path):
    return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()


def assert_all_show(data, source, picture):
    expected = seeing.inputs(seeing.processor(source), picture.parent, asking()["messages"], [picture.name])
    assert len(data.train)
    for sample in data.train:
        assert sample.input_ids.tolist() == expected["input_ids"][0].tolist()
        (own,) = sample.pictures
        assert np.array_equal(decoded(own.read()), Image.open(picture))


def test_each_spelling_gives_the_processor_s_tokens(tmp_path, source, picture, monkeypatch):
    monkeypatch.chdir("/")
    talk = [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": "one"}]
    records = [
        asking("a.png"),
        asking(str(picture)),
        asking(picture.as_uri()),
        asking(f"..\\{tmp_path.name}\\a.png"),
        asking({"path": "a.png", "bytes": None}),
        asking(data_url(picture)),
        asking("a.png", question=QUESTION),
        {"conversations": talk, "image": "a.png"},
        {"prompt": QUESTION, "completion": "one", "images": ["a.png"]},
        in_parts({"type": "image"}) | {"images": ["a.png"]},
        in_parts({"type": "image", "image": "a.png"}),
        in_parts({"type": "image_url", "image_url": {"url": data_url(picture), "detail": "low"}}),
        in_parts({"type": "input_image", "image_url": "a.png"}),
    ]
    data = prepared(tmp_path, source, records)
    assert len(data.train) == len(records)
    assert_all_show(data, source, picture)


@pytest.mark.parametrize("form", ["parquet", "dataset", "parts", "list", "transform", "csv", "xlsx"])
def test_each_container_gives_the_same_and_the_cache_holds_no_pixels(tmp_path, source, picture, form):
    image = Image.open(picture).copy()
    rows = [asking(image), asking(image)]
    given = {}
    if form == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
        given = {"data__path": tmp_path / "a.parquet"}
    elif form in ("csv", "xlsx"):
        table = pandas.DataFrame({"question": [QUESTION] * 3, "answer": "one"})
        table["images"] = [" a.png", ["a.png"], data_url(picture)]
        given = {"data__path": tmp_path / f"a.{form}"}
        (table.to_csv if form == "csv" else table.to_excel)(given["data__path"], index=False)
    elif form == "parts":
        given = {"dataset": datasets.Dataset.from_list([in_parts({"type": "image", "bytes": picture.read_bytes()})])}
    elif form == "transform":
        dataset = datasets.Dataset.from_list([asking("gone.png")])
        given = {"dataset": dataset.with_transform(lambda batch: batch | {"images": [[image]]})}
    else:
        given = {"dataset": rows if form == "list" else datasets.Dataset.from_list(rows)}
    for _ in range(2):  # the second time from the cache
        assert_all_show(prepared(tmp_path, source, **given), source, picture)
    if form == "dataset":
        assert isinstance(given["dataset"][0]["images"][0], Image.Image)  # the user's own is left as it was
    cached = sum(os.path.getsize(f"{root}/{f}") for root, _, fs in os.walk(os.environ["PACKTUNE_CACHE"]) for f in fs)
    assert cached < picture.stat().st_size or form in ("list", "transform")


def test_a_render_hook_gets_images_and_can_change_them(tmp_path, source, picture):
    class Mirrored(Trainer):
        def render(self, record):
            return super().render(record | {"images": [ImageOps.mirror(record["images"][0])]})

    dataset = datasets.Dataset.from_list([asking(ImageOps.mirror(Image.open(picture)))])
    assert_all_show(prepared(tmp_path, source, kind=Mirrored, dataset=dataset), source, picture)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_a_picture_is_what_a_viewer_shows():
    upright = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    exif = Image.Exif()
    exif[274] = 6  # to be turned clockwise
    assert np.array_equal(decoded(saved(Image.fromarray(np.rot90(upright)), exif=exif)), upright)

    grey = upright[..., 0]
    assert np.array_equal(decoded(saved(Image.fromarray(grey))), np.dstack([grey] * 3))
    assert np.array_equal(decoded(saved(Image.fromarray(grey.astype(np.uint16) * 257))), np.dstack([grey] * 3))

    ink_on_nothing = np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)
    palette = Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([0] * 6)
    for content in (
        saved(Image.fromarray(ink_on_nothing)),
        saved(palette, transparency=1),
        saved(palette, "GIF", transparency=1),
    ):
        assert np.asarray(decoded(content)).tolist() == [[[0, 0, 0], [255, 255, 255]]]
    assert decoded(saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")).getpixel((0, 0)) == (0, 255, 255)


def claiming(side):
    """A small PNG file whose header claims a square of that side."""
    content = bytearray(saved(Image.new("1", (1, 1))))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (asking("gone.png"), "gone.png cannot be read.*relative to the data file"),
        (asking("."), "is no file"),
        (asking("cut.png"), "cut.png is damaged"),
        (asking("text.png"), "text.png is in none of the formats"),
        (asking("large.png"), "large.png has over 80,000,000 pixels"),
        (asking("bomb.png"), "bomb.png has over 80,000,000 pixels"),
        (asking("https://example.invalid/a.png"), "never fetched. Download it first"),
        (in_parts({"type": "image_url", "image_url": {"url": "http://example.invalid/a"}}), "Download it first"),
        (asking("data:image/png;base64,abcde"), "not valid base64"),
        (asking(7), "Give a file's path"),
        (asking("a.png", "a.png"), "number 1, and the pictures 2"),
        (asking("a.png", question="<image><image>"), "number 2, and the pictures 1"),
        ({"question": "<image>", "answer": "one"}, "Add an images column"),
        (in_parts({"type": "image"}), "number 1, and the pictures 0"),
        ({"messages": seeing.turns("Draw", [{"type": "image", "image": "a.png"}])}, "an answer can only be text"),
    ],
)
def test_a_bad_picture_is_named_with_its_line_or_skipped(tmp_path, source, picture, record, problem):
    (tmp_path / "cut.png").write_bytes(picture.read_bytes()[:500])
    (tmp_path / "text.png").write_text("<html>Not found</html>")
    (tmp_path / "large.png").write_bytes(claiming(9_000))
    (tmp_path / "bomb.png").write_bytes(claiming(100_000))
    records = [asking("a.png"), record, asking("a.png")]
    with pytest.raises(UserError, match=rf"\.jsonl:2: .*{problem}"):
        prepared(tmp_path, source, records)
    data = prepared(tmp_path, source, records, data__bad_records="skip")
    assert data.counts.skipped == 1
    assert_all_show(data, source, picture)


@pytest.mark.parametrize(
    "record", [asking("a.png"), asking("a.png", question="Hi"), in_parts({"type": "image", "url": "a"})]
)
def test_a_model_that_cannot_see_refuses_pictures_even_when_skipping(tmp_path, picture, record):
    with pytest.raises(UserError, match=r"\.jsonl:1: .*cannot see"):
        prepared(tmp_path, tiny.save(tmp_path / "blind"), [record], data__bad_records="skip")


@pytest.mark.parametrize(
    ("record", "settings", "problem"),
    [
        ({"text": "One", "image": "a.png"}, {}, "only a conversation"),
        ({"text": "One", "label": "a", "images": ["a.png"]}, {"task": "classify"}, "only a conversation"),
        (asking("a.png"), {"data__chat_template": "plain"}, "does not write <image>"),
        (asking("a.png"), {"batch__mode": "blocks", "data__train_on": "all"}, "batch.mode pack"),
        (asking("a.png"), {"model__image_processor": {"splitting": False}}, "do_image_splitting"),
    ],
)
def test_what_would_lose_a_picture_is_refused(tmp_path, source, picture, record, settings, problem):
    with pytest.raises(UserError, match=problem):
        prepared(tmp_path, source, [record], **settings)


def test_a_placeholder_without_its_picture_is_refused(tmp_path, source, picture):
    class Rebuilt(Trainer):
        def render(self, record):
            (sample,) = super().render(record)
            return {name: getattr(sample, name) for name in record["fields"]}

    with pytest.raises(UserError, match=r"\.jsonl:1: .*no picture for it"):
        prepared(tmp_path, source, [{"text": "An <image> tag"}])
    with pytest.raises(UserError, match="return its sample's pictures"):
        prepared(tmp_path, source, [asking("a.png") | {"fields": ["input_ids"]}], Rebuilt)
    data = prepared(tmp_path, source, [asking("a.png") | {"fields": ["input_ids", "pictures"]}], Rebuilt)
    assert_all_show(data, source, picture)


def test_an_ignored_column_leaves_marks_as_text(tmp_path, source):
    trainer = Trainer(seeing.recipe(tmp_path, source, [asking("gone.png")], data__columns={"images": ""}))
    (sample,) = trainer.data.train
    assert f"<image>{QUESTION}" in trainer.tokenizer.decode(sample.input_ids)
    assert trainer.config.image_token_id not in sample.input_ids and not trainer.data.has_pictures


@pytest.mark.parametrize("overlong", ["truncate", "split"])
def test_no_cut_goes_through_a_picture_and_no_picture_is_a_target(tmp_path, source, picture, overlong):
    record = {"messages": seeing.turns("<image>", "one", "<image>", "two"), "images": ["a.png"] * 2}
    trainer = Trainer(seeing.recipe(tmp_path, source, [record], data__train_on="all"))
    (whole,) = trainer.data.train
    placeholder = trainer.config.image_token_id
    assert placeholder not in whole.labels
    first, second = whole.pictures
    for limit, kept in [(second.start + 1, 1), (second.end - 1, 1), (second.end, 2), (first.end - 1, 0)]:
        settings = {"batch__max_length": limit, "batch__overlong": overlong, "data__train_on": "all"}
        (sample,) = prepared(tmp_path, source, [record], **settings).train
        assert len(sample.pictures) == kept and (sample.input_ids == placeholder).sum() == kept * first.tokens


def test_the_cache_follows_the_pictures_and_the_processor(tmp_path, source, picture):
    records = [asking("a.png"), asking("b.png")]

    def state(**settings):
        data = prepared(tmp_path, source, records, data__bad_records="skip", **settings)
        return list(data.digests.values()), data.counts.pictures, data.counts.picture_tokens

    first = state()
    assert state() == first
    before = picture.stat()
    ImageOps.mirror(Image.open(picture)).save(picture)
    os.utime(picture, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert state()[0] != first[0]
    seeing.draw(tmp_path, "b.png")
    assert state()[1:] == (2, 2 * first[2])
    assert state(model__image_processor={"do_image_splitting": False})[1:] == (2, 2 * 4)


def test_a_picture_that_changes_during_a_run_stops_it(tmp_path, source, picture):
    trainer = seeing.ready(tmp_path, source, [asking("a.png")])
    ImageOps.mirror(Image.open(picture)).save(picture)
    with pytest.raises(UserError, match=r"a\.png has changed"):
        trainer.train_step()


def test_a_template_that_reads_only_parts_or_is_only_the_processor_s(tmp_path, picture):
    source = seeing.save("smolvlm", tmp_path / "model")
    expected = prepared(tmp_path, source, [asking("a.png"), {"question": "Hi", "answer": "one"}]).digests
    template = seeing.TEMPLATE.replace("MARK", "<image>").replace("{{ m.content }}", "")
    (tmp_path / "model" / "chat_template.jinja").unlink()
    (tmp_path / "model" / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert prepared(tmp_path, source, [asking("a.png"), {"question": "Hi", "answer": "one"}]).digests == expected


def test_the_processor_s_template_is_used_unless_the_run_has_replaced_the_tokenizer_s(tmp_path, picture):
    source = seeing.save("smolvlm", tmp_path / "model")
    tokenizer = seeing.processor(source).tokenizer
    own = json.dumps({"chat_template": "Processor" + tokenizer.chat_template})
    (tmp_path / "model" / "chat_template.json").write_text(own)
    recipe = seeing.recipe(tmp_path, source, [asking("a.png")])
    assert tokenizer.decode(Trainer(recipe).data.train[0].input_ids).startswith("Processor")
    tokenizer.chat_template = "Mine" + tokenizer.chat_template
    assert tokenizer.decode(Trainer(recipe, tokenizer=tokenizer).data.train[0].input_ids).startswith("Mine")


@pytest.mark.parametrize(
    ("name", "template", "ends"),
    [
        ("qwen3_vl", "qwen3_vl", "<|im_end|>"),
        ("qwen3_5", "qwen3_5_think", "<|im_end|>"),
        ("gemma3", "gemma3", "<end_of_turn>"),
        ("gemma4_e", "gemma4_v10", "<turn|>"),
        ("smolvlm", "smolvlm", "<end_of_utterance>"),
    ],
)
def test_published_templates_give_the_prompts_of_inference(tmp_path, picture, name, template, ends):
    source = seeing.save(name, tmp_path / "model")
    tokenizer = seeing.processor(source).tokenizer
    tokenizer.add_tokens([ends], special_tokens=True)
    tokenizer.chat_template = (
        Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{template}.jinja").read_text()
    )
    tokenizer.save_pretrained(source)
    messages = seeing.turns("<image>\nWhat is it?", "one", "And <image> and <image>", "two")
    names = ["a.png", seeing.draw(tmp_path, "b.png", (64, 128)), "a.png"]
    samples = list(prepared(tmp_path, source, [{"messages": messages, "images": names}]).train)
    for turn, sample in ((1, samples[0]), (3, samples[-1])):
        prompt = seeing.inputs(seeing.processor(source), tmp_path, messages[:turn], names, prompt=True)["input_ids"][0]
        assert sample.input_ids[: len(prompt)].tolist() == prompt.tolist()
        assert sample.labels[len(prompt) - 1] == -100 != sample.labels[len(prompt)]
    assert [Path(own.path).name for own in samples[-1].pictures] == names


def test_inspect_counts_picture_tokens(tmp_path, source, picture, capsys):
    recipe = seeing.recipe(tmp_path, source, [asking("a.png"), asking("a.png", "a.png", question="<image><image>")])
    recipe = exact.changed(recipe, model__image_processor={"do_image_splitting": False})
    main(recipe, arguments=["inspect", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["pictures"], report["picture_tokens"]) == (3, 12)
    main(recipe, arguments=["inspect"])
    printed = capsys.readouterr().out
    assert "3 pictures, which take 12 of the tokens" in printed and "[a.png: 4 tokens]" in printed


def test_a_part_may_name_its_image_in_value_under_another_root(tmp_path, source):
    (tmp_path / "photos").mkdir()
    image_path = tmp_path / "photos" / seeing.draw(tmp_path / "photos", "b.png")
    records = [in_parts({"type": "image_url", "value": "b.png"}), asking("b.png")]
    with pytest.raises(UserError, match=r"b\.png cannot be read.*data\.image_root"):
        prepared(tmp_path, source, records)
    data = prepared(tmp_path, source, records, data__image_root=image_path.parent)
    assert len(data.train) == 2
    assert_all_show(data, source, image_path)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("uint16", 1, 0),
        ("uint16", 4, 0),
        ("uint16", 16, 0),
        ("int32", 16, -1024),
        ("int32", 2**16, 0),
        ("f4", 1 / 255, 0),
    ],
)
def test_pixels_of_any_bit_depth_span_8_bits(dtype, scale, offset):
    expected = np.arange(256).reshape(16, 16)
    content = saved(Image.fromarray((expected * scale + offset).astype(dtype)), "TIFF")
    assert np.array_equal(decoded(content), np.dstack([expected] * 3))


@pytest.mark.parametrize("background", ["none", "white"])
def test_transparent_images_have_the_pixels_of_inference(tmp_path, source, background):
    pixels = np.random.default_rng(0).integers(0, 256, (64, 96, 4), np.uint8)
    image = Image.fromarray(pixels)
    image.save(tmp_path / "a.png")
    reference = load_image(str(tmp_path / "a.png"))
    if background == "white":
        reference = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    expected = seeing.processor(source).image_processor([[reference]], return_tensors="np")["pixel_values"]
    settings = {"model__image_background": "white"} if background == "white" else {}
    records = [asking(str(tmp_path / "a.png")), asking(image)]
    trainer = Trainer(seeing.recipe(tmp_path, source, (), **settings), train_dataset=records)
    for index in range(2):
        actual = trainer.processor.pixel_inputs([trainer.data.train[index].pictures])["pixel_values"]
        assert np.array_equal(actual, expected)


def test_an_image_that_exists_only_in_its_alpha_channel_is_refused(tmp_path, source):
    pixels = np.zeros((64, 96, 4), np.uint8)
    pixels[:32, :, 3] = 255
    Image.fromarray(pixels).save(tmp_path / "ink.png")
    with pytest.raises(UserError, match=r"ink\.png has all its content in the alpha channel.*image_background white"):
        prepared(tmp_path, source, [asking("ink.png")])
