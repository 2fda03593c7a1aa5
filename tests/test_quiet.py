"""A run prints its own messages only."""

import subprocess
import sys

import pytest
import tiny


def errors_of(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_lora_does_not_pass_on_bitsandbytes_advice_about_its_inference_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))  # without a kernel that was downloaded earlier
    advice = errors_of("-c", "import logging; logging.basicConfig(); import bitsandbytes")
    if "kernels-community" not in advice:
        pytest.skip("bitsandbytes looks for that kernel only on processors with bf16 units")
    (data := tmp_path / "a.jsonl").write_text('{"question": "Q", "answer": "A"}\n')
    flags = ["--model.name", tiny.save(tmp_path / "model"), "--data.path", data, "--output_dir", tmp_path / "run"]
    assert "kernels-community" not in errors_of("-m", "trainer", *flags, "--model.lora", "true")
