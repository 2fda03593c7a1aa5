"""`packtune chat`: a conversation in the terminal. Answers go to standard output, and all else to standard error."""

import sys
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import TextIO

import numpy as np

from trainer.batch import Sample
from trainer.commands.trained import trainer_for
from trainer.console import printable, say
from trainer.data.lengths import context_length
from trainer.data.read.messages import Message
from trainer.data.read.records import BadRecord, check_record
from trainer.generate.completion import CompletionParser, ParsedCompletion
from trainer.generate.local import LocalSampler
from trainer.generate.question import question_of
from trainer.generate.sampler import Answer, Request
from trainer.loop import Trainer
from trainer.recipe import Recipe, require
from trainer.tasks.prompts import Prompter, Prompts


class CompletionPrinter:
    """Streams a completion's content to standard output, and its reasoning to standard error."""

    def __init__(self, parser: CompletionParser, prompt: np.ndarray) -> None:
        self._parser = parser
        self._prompt = prompt
        self._tokens: list[int] = []
        self._printed_reasoning = ""
        self._printed_content = ""

    def add_token(self, token: int) -> None:
        self._tokens.append(token)
        completion = self._parser.parse_tokens(Answer(np.array(self._tokens), stopped=False), self._prompt)
        if not self._parser.is_inside_delimiter(completion.text) and (completion.strip() or completion.reasoning):
            self._print_update(completion)

    def finish(self, answer: Answer) -> str:
        """Prints the rest of `answer`, and returns its content."""
        completion = self._parser.parse_tokens(answer, self._prompt)
        self._print_update(completion)
        print(file=sys.stderr if completion.reasoning and not completion else sys.stdout, flush=True)
        return str(completion)

    def _print_update(self, completion: ParsedCompletion) -> None:
        if completion.reasoning:
            reasoning = f"(reasoning) {completion.reasoning}" + ("\n" if completion else "")
            self._printed_reasoning = _print_suffix(reasoning, self._printed_reasoning, sys.stderr)
        self._printed_content = _print_suffix(completion, self._printed_content, sys.stdout)


def _print_suffix(text: str, printed_text: str, stream: TextIO) -> str:
    """Returns all that is printed of `text`. It starts a new line if later tokens have changed what was printed."""
    if text and printed_text.startswith(text):
        return printed_text
    suffix = text.removeprefix(printed_text) if text.startswith(printed_text) else f"\n{text}"
    print(printable(suffix), end="", file=stream, flush=True)
    return text


def chat(recipe: Recipe, kind: type[Trainer] | None) -> None:
    trainer = trainer_for(replace(recipe, data=replace(recipe.data, columns=None)), kind)
    require(trainer.task.head.predicts_next, f"{recipe.model.name} writes no text. Use packtune predict.")
    require(trainer.mesh.size == 1, "chat runs on one device. Start it without a launcher.")
    trainer.do_without_data()
    if trainer.own_hook("render"):
        say("The conversation goes through the chat template, since render() reads records. predict uses render().")
    prompter = Prompter(trainer.recipe, trainer.tokenizer, Prompts())
    (greeting,) = prompter({"messages": [{"role": "user", "content": "Hello"}]})
    parser = CompletionParser(trainer.tokenizer)
    context = context_length(trainer.config)
    room = context - min(recipe.generate.max_tokens, context // 2)

    with trainer.untrained_engine([greeting]) as engine:
        sampler = trainer.sampler_of(engine, [int(greeting.input_ids[-1])])
        say("Type a message. /new starts over, and Ctrl-D ends.")
        messages: list[Message] = []
        for turn in count():
            line = _read_line()
            if line is None:
                return
            if line == "/new":
                messages = []
            elif line:
                try:
                    asked, sample = _fitted(prompter, [*messages, {"role": "user", "content": line}], room)
                except BadRecord as error:
                    say(f"Not sent: {error}")
                    continue
                if (answer := _answer(trainer.recipe, sampler, parser, sample, turn)).strip():
                    messages = [*asked, {"role": "assistant", "content": answer}]


def _read_line() -> str | None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    with suppress(EOFError):
        return input().strip()
    return None


def _fitted(prompter: Prompter, messages: list[Message], room: int) -> tuple[list[Message], Sample]:
    """The conversation without as many of its first exchanges as must go, and its prompt."""
    check_record({"messages": messages})
    for start in range(0, len(messages), 2):
        (sample,) = prompter({"messages": messages[start:]})
        if len(sample) <= room:
            if start:
                say("The conversation has filled the model's context, so its beginning is dropped.")
            return messages[start:], sample
    raise BadRecord(f"the message has {len(sample):,} tokens, and there is room for {room:,}. Shorten it.")


def _answer(recipe: Recipe, sampler: LocalSampler, parser: CompletionParser, sample: Sample, turn: int) -> str:
    settings = recipe.generate
    prompt = question_of(sample).prompt
    printer = CompletionPrinter(parser, prompt)

    def show(_index: int, token: int, _last: bool) -> None:
        if token not in sampler.stops:
            printer.add_token(token)

    (answer,) = sampler([Request(prompt, settings.max_tokens, settings.temperature or 0.0, (recipe.seed, turn))], show)
    content = printer.finish(answer)
    if not answer.stopped:
        say(f"(Cut off. generate.max_tokens is {settings.max_tokens:,}.)")
    return content
