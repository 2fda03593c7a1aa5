"""Which text of a conversation is trained: each answer, after the very prompt that inference would give it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from trainer.data.read.messages import Chat, Message
from trainer.data.read.records import BadRecord, Unwanted, common_prefix_length
from trainer.data.render.encoder import BREAK, Pieces
from trainer.data.render.template import CURE, MARK, Template
from trainer.recipe import TrainOn

_UNITS = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_OPEN_THOUGHT = re.compile(r"<(?P<tag>[\w:]*think\w*)>(?P<space>\s*)\Z")
WINDOW = 16  # answers; a longer conversation is rendered a window at a time where that gives the same text


@dataclass
class MaskedChat:
    samples: list[Pieces] = field(default_factory=list)
    stops: set[str] = field(default_factory=set)  # the tokens that end its trained turns
    notes: list[str] = field(default_factory=list)


class _Answer(NamedTuple):
    """One answer as the template writes it."""

    turn: int
    prompt: str  # or only what is new in it, if it `continues`
    continues: bool  # the prompt starts with the prompt and the answer before it
    text: str  # through `stop`
    stop: str
    tail: str  # what the template writes after `stop`


def mask_chat(chat: Chat, template: Template, train_on: TrainOn, is_overlong: Callable[[str], bool]) -> MaskedChat:
    """The conversation's samples as text.

    An answer joins the sample before it if its prompt continues that sample. Otherwise the template has rewritten
    the history, and the answer starts a sample of its own.
    """
    turns = _trained_turns(chat, train_on)
    adapted = template.adapt(chat)
    template.check_context(adapted.messages[: turns[-1]], adapted)
    masked = MaskedChat()
    answers = _by_windows(adapted, turns, template) if len(turns) > 2 * WINDOW else None
    for answer in answers or _answers(adapted, turns, template):
        if answer.continues:
            masked.samples[-1].pop()
        elif _past_limit(answer, adapted, len(masked.samples), is_overlong):
            masked.notes.append("truncated: answers past batch.max_length are left out, and their tokens not counted")
            break
        else:
            masked.samples.append([])
        masked.samples[-1] += [(answer.prompt, False), *_trained_parts(answer, chat), (answer.tail, False)]
        masked.stops.add(answer.stop)
    ends_with_answer = chat.messages[-1]["role"] == "assistant"
    if train_on == "all" and ends_with_answer:
        masked.samples = [[("".join(text for text, _ in masked.samples[0]), True)]]
    elif train_on == "all":
        template.check_context(adapted.messages, adapted, prompt=False)
        masked.samples = [[(template.render(adapted.messages, adapted), True)]]
    elif not ends_with_answer:
        masked.notes.append("the turns after the last answer are left out")
    masked.notes += _notes(chat, masked.samples)
    return masked


def _trained_turns(chat: Chat, train_on: TrainOn) -> list[int]:
    """A greeting that opens the conversation answers nothing, so it is only context."""
    turns = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
    turns = [turn for turn in turns if turn >= max(chat.start, 1)]
    if not turns:
        raise BadRecord("the conversation has no answer to a prompt. Add an assistant turn, or remove the record.")
    if train_on == "all" and (chat.untrained_turns or chat.trained_spans):
        raise BadRecord("data.train_on all would train a turn of weight 0. Use assistant, or remove the mark.")
    if train_on != "all" and chat.trained_prompts:
        raise BadRecord("a turn that is no answer is marked to be trained. Remove the mark, or use data.train_on all.")
    turns = [turn for turn in (turns if train_on == "assistant" else turns[-1:]) if turn not in chat.untrained_turns]
    if not turns:
        raise Unwanted("the answer has weight 0")
    return turns


def _answers(chat: Chat, turns: list[int], template: Template, skipped: range = range(0)) -> Iterator[_Answer]:
    """The answers in `turns`, as if the `skipped` turns before them were not there."""
    written = None
    for turn in turns:
        message = chat.messages[turn]
        context = chat.messages[: skipped.start] + chat.messages[skipped.stop : turn]
        prompt = template.render(context, chat, prompt=True)
        whole = template.render([*context, message], chat)
        text = whole[len(prompt) :] if whole.startswith(prompt) else _realigned(context, message, chat, template)
        text = _thought_closed(message, prompt, text)
        _check_answer(message, prompt, text, turn)
        if "tool_calls" in message:
            template.check_calls(message, chat, turn)
        text, stop, tail = template.close(text, "tool_calls" in message)
        if written is not None and prompt.startswith(written):
            yield _Answer(turn, prompt[len(written) :], True, text, stop, tail)
        else:
            yield _Answer(turn, prompt, False, text, stop, tail)
        written = prompt + text


def _by_windows(chat: Chat, turns: list[int], template: Template) -> list[_Answer] | None:
    """The answers in linear time, if they make one sample that is just what the template writes for the whole.

    Each window keeps the opening, and starts at the question before the last answer of the window before it.
    """
    questions = [turn for turn, message in enumerate(chat.messages) if message["role"] == "user"]
    answers: list[_Answer] = []
    for first in range(0, len(turns) - 1, WINDOW):
        window = turns[first : first + WINDOW + 1]
        earlier = [turn for turn in questions if turn < window[0]]
        skipped = range(earlier[0], earlier[-1]) if first and earlier else range(0)
        try:
            opening, *following = _answers(chat, window, template, skipped)
        except BadRecord:
            return None
        if not all(answer.continues for answer in following):
            return None
        answers += following if first else [opening, *following]
    (last,) = _answers(chat, turns[-1:], template)
    joined = "".join(answer.prompt + answer.text for answer in answers)
    return answers if joined == last.prompt + last.text else None


def _past_limit(answer: _Answer, chat: Chat, samples: int, is_overlong: Callable[[str], bool]) -> bool:
    """Whether this and all later prompts are too long to leave a target. It costs tokenizing, so it is seldom asked."""
    due = samples >= 2 * WINDOW and samples % WINDOW == 0
    return due and chat.messages[answer.turn - 1]["role"] == "user" and is_overlong(answer.prompt)


def _realigned(context: list[Message], message: Message, chat: Chat, template: Template) -> str:
    """The answer's text, where the template writes the prompt differently once an answer follows.

    Both renderings are compared from the end of the message before, in whole words and tags.
    """
    marked = [*context[:-1], context[-1] | {"content": context[-1]["content"] + MARK}]
    prompt = template.render(marked, chat, prompt=True)
    whole = template.render([*marked, message], chat)
    if MARK not in prompt or MARK not in whole:
        raise BadRecord(f"the chat template does not write turn {len(context)} before its answer. {CURE}")
    opening = _UNITS.findall(prompt.rpartition(MARK)[2])
    units = _UNITS.findall(whole.rpartition(MARK)[2])
    return "".join(units[common_prefix_length(opening, units) :])


def _thought_closed(message: Message, prompt: str, answer: str) -> str:
    """Where the prompt opens a think block that the template never closes, the answer goes on inside that block."""
    opened = _OPEN_THOUGHT.search(prompt[-40:])
    if not opened or (closing := f"</{opened['tag']}>") in answer:
        return answer
    inline = message["content"].rpartition(closing)[0].strip().removeprefix(f"<{opened['tag']}>")
    reasoning = message.get("thinking", inline).strip()
    if reasoning:
        answer = answer.lstrip()
    return f"{reasoning}\n{closing}\n\n{answer}" if opened["space"] else f"{reasoning}{closing}{answer}"


def _trained_parts(answer: _Answer, chat: Chat) -> Pieces:
    """All of the answer, less any of its content that its marks leave out."""
    if answer.turn not in chat.trained_spans:
        return [(answer.text, True)]
    content = chat.messages[answer.turn]["content"]
    start = answer.text.rfind(content.strip(), 0, len(answer.text) - len(answer.stop))
    if start < 0:
        raise BadRecord(f"turn {answer.turn + 1} is trained in part, and the chat template rewrites it. {CURE}")
    end = start + len(content.strip())
    offset = start - (len(content) - len(content.lstrip()))
    pieces = [(answer.text[:start], True)]
    done = start
    for span in chat.trained_spans[answer.turn]:
        first, last = (min(max(offset + edge, done), end) for edge in span)
        pieces += [(answer.text[done:first], False), (answer.text[first:last], True)]
        done = last
    pieces += [(answer.text[done:end], False), (answer.text[end:], True)]
    merged: Pieces = []
    for text, trained in pieces:
        if merged and (merged[-1][1] == trained or not text):
            merged[-1] = (merged[-1][0] + text, merged[-1][1])
        elif text:
            merged.append((text, trained))
    return merged


def _check_answer(message: Message, prompt: str, answer: str, turn: int) -> None:
    for what, text in (("the answer", message["content"]), ("the reasoning", message.get("thinking", ""))):
        if text in answer:
            continue
        # Templates trim and re-space text, and a prompt may already have written the answer's opening tag.
        wanted = "".join(text.split())
        written = "".join(answer.split())
        if wanted not in written and not (wanted.removeprefix("<think>") in written and "<think>" in prompt[-20:]):
            raise BadRecord(f"the chat template does not write all of {what} in turn {turn + 1}. {CURE}")


def _notes(chat: Chat, samples: list[Pieces]) -> Iterator[str]:
    if len(samples) > 1:
        yield "split into several samples, because the chat template rewrites earlier turns"
    written = "".join([text for text, _ in samples[-1]])
    if BREAK in written:
        yield "a special token in a message is kept as text; model.add_tokens makes it a token"
    name = next((turn["name"] for turn in chat.messages if "name" in turn and turn["role"] != "tool"), None)
    if name and name not in written:
        yield "the chat template does not write the names of speakers"
