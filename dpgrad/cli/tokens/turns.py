"""Lays a conversation out as one text, and finds each message's content in it.

Searching for a content would fail where it repeats, resembles the template, or is trimmed by it. So each is
wrapped in two characters that Unicode keeps for a program's own use, which come off afterwards.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dpgrad.cli.problems import Problem, first_line
from dpgrad.cli.records import Message, Pair

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_WRAPPED = re.compile(f"{_OPEN}([0-9]+):([^{_OPEN}{_CLOSE}]*){_CLOSE}")


class Span(NamedTuple):
    """Where a message's content lies, without the white space around it."""

    start: int
    end: int
    is_answer: bool


class Rendering(NamedTuple):
    text: str
    spans: list[Span]


def plain_pair(pair: Pair) -> Rendering:
    """For a model without a template, the response is the line after the prompt."""
    text = f"{pair.prompt}\n{pair.response}"
    return Rendering(text, [Span(0, len(pair.prompt), False), Span(len(pair.prompt) + 1, len(text), True)])


def templated(tokenizer: Any, messages: Sequence[Message], has_marker: Callable[[str], bool]) -> Rendering:
    """A template may act on a marker in a content, so it is not shown one. Nor any, if it cuts them up."""
    wary = [has_marker(m.content) or _OPEN in m.content or _CLOSE in m.content for m in messages]
    try:
        return _attempt(tokenizer, messages, wary)
    except Problem:
        return _attempt(tokenizer, messages, [True] * len(messages))


def _attempt(tokenizer: Any, messages: Sequence[Message], hidden: list[bool]) -> Rendering:
    shown = [
        {"role": message.role, "content": _wrapped(number, message, hide)}
        for number, (message, hide) in enumerate(zip(messages, hidden, strict=True))
    ]
    try:
        rendered = tokenizer.apply_chat_template(shown, tokenize=False)
    except Exception as error:  # A template is a program, and raises what it likes.
        raise Problem(
            f"the model's chat template refuses it ({first_line(error)}). Change the conversation to suit, "
            "or give another --model."
        ) from None
    if re.search(f"[{_OPEN}{_CLOSE}]", _WRAPPED.sub("", rendered)):
        raise Problem("the model's chat template cuts a message up. Give another --model.")
    text, *parts = _WRAPPED.split(rendered)
    numbers, spans = list(map(int, parts[::3])), []
    for number, content, after in zip(numbers, parts[1::3], parts[2::3], strict=True):
        content = messages[number].content.strip() if hidden[number] else content
        spans.append(Span(len(text), len(text) + len(content), messages[number].role == "assistant"))
        text += content + after
    for number in sorted({*range(len(messages))} - {*numbers}):
        role, content = messages[number]
        if role == "assistant" or content.strip():
            raise Problem(
                f"the model's chat template leaves out message {number + 1}, of the role {role}. Move its "
                "text into another message, or give another --model."
            )
    return Rendering(text, spans)


def _wrapped(number: int, message: Message, hide: bool) -> str:
    """White space stays outside, where the template can trim it."""
    content, core = message.content, message.content.strip()
    if not core and message.role != "assistant":
        return content
    start = len(content) - len(content.lstrip())
    return f"{content[:start]}{_OPEN}{number}:{'' if hide else core}{_CLOSE}{content[start + len(core) :]}"
