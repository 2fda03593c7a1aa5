"""`packtune chat` shows and remembers a completion as its chat template's rules parse it."""

import io

import pytest
import tiny
from test_completion import build_answer, build_question, build_tokenizer

from trainer import main
from trainer.commands.chat import CompletionPrinter
from trainer.generate.completion import CompletionParser
from trainer.generate.local import LocalSampler

CONTENT = "It is <42 €"  # the last character has three tokens


@pytest.mark.parametrize("reasoning", ["", "Maybe 7"])
@pytest.mark.parametrize("template_name", ["gptoss", "qwen3", "qwen3_5_think", "gemma4_v10", "mistral_large_4"])
def test_content_is_streamed_without_delimiters(capsys, template_name, reasoning):
    tokenizer = build_tokenizer(template_name)
    question = build_question(tokenizer, {"content": CONTENT} | ({"thinking": reasoning} if reasoning else {}))
    answer = build_answer(tokenizer, question.reference)
    printer = CompletionPrinter(CompletionParser(tokenizer), question.prompt)
    for token in answer.tokens[:-1].tolist():
        printer.add_token(token)
    assert capsys.readouterr() == (CONTENT, f"(reasoning) {reasoning}\n" if reasoning else "")
    assert printer.finish(answer) == CONTENT
    assert capsys.readouterr() == ("\n", "")


def test_history_has_the_content_without_reasoning(tmp_path, monkeypatch, capsys):
    tokenizer = build_tokenizer("gptoss")
    tiny.model(vocab_size=len(tokenizer), max_position_embeddings=1024).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    text = "<|channel|>analysis<|message|>Maybe 7<|end|><|start|>assistant<|channel|>final<|message|>It is 42"
    prompts = []

    def sample(_sampler, requests, watch):
        prompts.append(tokenizer.decode(requests[0].prompt))
        answer = build_answer(tokenizer, text)
        for token in answer.tokens.tolist():
            watch(0, token, False)
        return [answer]

    monkeypatch.setattr(LocalSampler, "__call__", sample)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    main(arguments=["chat", "--model.name", str(tmp_path)])
    assert capsys.readouterr().out == "It is 42\n" * 2
    assert "one<|end|><|start|>assistant<|channel|>final<|message|>It is 42<|end|><|start|>user" in prompts[1]
