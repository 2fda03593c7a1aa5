import runpy
import signal
import subprocess
import sys
from importlib import metadata

import pytest
import tiny

from trainer import BatchConfig, DataConfig, LoraConfig, ModelConfig, OptimConfig, Recipe, Trainer, UserError, main
from trainer.commands.flags import Flags
from trainer.commands.main import COMMANDS
from trainer.parallel.launch import as_launched


def parse(*arguments, recipe=None):
    return Flags(recipe or Recipe(), "packtune", "").parse([str(argument) for argument in arguments])[0]


def test_flags_beat_yaml_which_beats_python(tmp_path):
    (path := tmp_path / "run.yaml").write_text("optim: {lr: 1e-4, warmup: 3}\nseed: 5\ndata:\n  columns: {prompt: Q}\n")
    python = Recipe(seed=1, optim=OptimConfig(lr=1.0, warmup=1, weight_decay=0.5))
    found = parse("--optim.lr", "3e-4", "--config", path, recipe=python)
    assert (found.optim, found.seed) == (OptimConfig(lr=3e-4, warmup=3, weight_decay=0.5), 5)
    assert found.data.columns == {"prompt": "Q"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "run.yaml").write_bytes(
        "output_dir: läufe\r\n\r\noptim:\r\nbatch.max_length: 9\r\n".encode(encoding)
    )
    assert parse("--config", path) == Recipe("läufe", batch=BatchConfig(max_length=9))


def test_lora_turns_on_and_off():
    with_lora = Recipe(model=ModelConfig(lora=LoraConfig(rank=4)))
    assert parse("--model.lora.rank=8").model.lora == LoraConfig(rank=8)
    assert parse("--model.lora", "true").model.lora == LoraConfig()
    assert parse("--model.lora", "{rank: 2, targets: [q_proj]}").model.lora == LoraConfig(2, targets=("q_proj",))
    assert parse("--model.lora.alpha", 3, recipe=with_lora).model.lora == LoraConfig(4, 3)
    assert parse("--model.lora", "null", recipe=with_lora).model.lora is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--optim.lrr 1", "optim.lrr in the command line is no setting; did you mean optim.lr?"),
        ("--epochs 2", "did you mean train.epochs?"),
        ("--optim.lr fast", "optim.lr"),
        ("--optim.lr -1", "optim.lr is -1.0; give a number of 0 or more."),
        ("--batch.mode packed", "pad_to_max"),
        ("--batch.samples_per_step 0", "give a whole number above 0"),
        ("--batch.tokens_per_device 0", "give a whole number above 0"),
        ("--model.quantize 4bit", "add --model.lora.rank"),
        ("--task dpo --batch.mode blocks --model.name m --data.path d", "use pack"),
        ("--data.eval_path a --data.eval_fraction 0.1", "not both"),
        ("--config missing.yaml", "missing.yaml cannot be read"),
        ("--model.name m --data.path [a,b] --data.weights [1]", "one for each"),
        ("--data.path a", "give --model.name"),
        ("export runs/sft", "runs/sft. Each value follows its flag"),
        ("--data.path a.jsonl b.jsonl", "a glob, a list or a text with spaces goes in quotes"),
        ("trian", "choose from train, "),
    ],
)
def test_a_mistake_is_one_clear_line(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments=arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("text", "message"), [("optim: {lrr: 1}", "optim.lrr in"), ("seed: x", "seed"), ("[1]", "by section")]
)
def test_a_mistake_in_yaml_names_the_file(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as error:
        parse("--config", tmp_path / "run.yaml")
    assert "run.yaml" in str(error.value)


def test_python_recipes_are_checked_too():
    with pytest.raises(UserError, match=r"batch\.mode is 'packed'; choose from pack, pad_to_max"):
        BatchConfig(mode="packed")
    with pytest.raises(UserError, match=r"model\.lora is \{'rank': 4\}; give a LoraConfig"):
        ModelConfig(lora={"rank": 4})


@pytest.mark.parametrize("flag", ["--help", "--optim.lrr=1"])
def test_help_and_mistakes_load_nothing_heavy(flag):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "trainer", flag], capture_output=True, text=True)
    assert "optim.lr" in done.stdout + done.stderr
    assert not {"torch", "transformers", "numpy"} & set(done.stderr.split())


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments=arguments)
    return capsys.readouterr().out


def test_help_opens_with_the_commands_and_then_a_commands_own_options(capsys):
    text = printed(capsys, "export", "--help")
    assert set(COMMANDS) <= {line.split()[0] for line in text.splitlines() if line.strip()}
    assert text.index("--merge") < text.index("--output_dir")


def test_the_version_is_the_installed_one(capsys):
    assert printed(capsys, "--version") == f"packtune {metadata.version('packtune')}\n"


def test_init_writes_a_recipe_and_overwrites_nothing(tmp_path):
    path, odd = tmp_path / "mine.py", 'it\'s "here"\\.csv'
    main(arguments=["init", "--to", str(path), "--data.path", odd, "--model.lora.rank", "4"])
    recipe = runpy.run_path(str(path))["recipe"]
    assert (recipe.data.path, recipe.model.lora) == (odd, LoraConfig(4))
    with pytest.raises(SystemExit):
        main(arguments=["init", "--to", str(path)])
    assert runpy.run_path(str(path))["recipe"] == recipe


def test_an_accelerate_config_is_honoured(monkeypatch):
    asked = {
        "ACCELERATE_USE_FSDP": "true",
        "ACCELERATE_MIXED_PRECISION": "fp16",
        "FSDP_ACTIVATION_CHECKPOINTING": "true",
    }
    for name, value in (asked | {"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}).items():
        monkeypatch.setenv(name, value)
    recipe = as_launched(Recipe())
    assert (recipe.parallel.sharding, recipe.model.precision, recipe.model.activation_checkpointing) == (
        "fsdp",
        "fp16",
        True,
    )


@pytest.mark.parametrize(
    "asked",
    [{"ACCELERATE_USE_DEEPSPEED": "true"}, {"FSDP_OFFLOAD_PARAMS": "true"}, {"FSDP_SHARDING_STRATEGY": "HYBRID_SHARD"}],
)
def test_an_accelerate_config_that_cannot_be_honoured_is_refused(monkeypatch, asked):
    for name, value in (asked | {"ACCELERATE_USE_FSDP": "true"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="The accelerate config asks for"):
        as_launched(Recipe())


def test_a_seed_of_any_size_trains(tmp_path):
    (data := tmp_path / "a.jsonl").write_text("".join(f'{{"question": "Q{n}", "answer": "A"}}\n' for n in range(4)))
    arguments = ["--model.name", tiny.save(tmp_path / "model"), "--data.path", data, "--data.eval_fraction", 0.25]
    main(arguments=list(map(str, [*arguments, "--seed", 2**40, "--output_dir", tmp_path / "run", "--log.examples", 0])))
    assert (tmp_path / "run" / "final" / "model.safetensors").exists()


def test_ctrl_c_while_loading_gives_one_line(tmp_path, capsys):
    class Interrupted(Trainer):
        def build_model(self):
            signal.raise_signal(signal.SIGINT)

    (data := tmp_path / "a.jsonl").write_text('{"question": "Q", "answer": "A"}\n')
    recipe = Recipe(str(tmp_path / "run"), model=ModelConfig(tiny.save(tmp_path / "model")), data=DataConfig(data))
    with pytest.raises(SystemExit) as stopped:
        main(recipe, Interrupted, [])
    assert stopped.value.code == 130 and capsys.readouterr().err.endswith("\nInterrupted.\n")


def test_a_header_and_a_system_prompt_are_text():
    found = parse("--data.header", "[label, text]", "--data.system", "Rules: be brief", "--data.documents", "line").data
    assert (found.header, found.system, found.documents) == (("label", "text"), "Rules: be brief", "line")
    for text in ("42", "[INST] {a: b}", "yes"):
        assert parse("--data.system", text).data.system == text
