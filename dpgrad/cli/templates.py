"""Renders a conversation with the model's chat template, and finds the record's own text and its answers.

Searching for a message's content would fail where it repeats, resembles the template, or is trimmed by it. So
each is wrapped in two characters that Unicode keeps for a program's own use, which come off afterwards. A
tool call's form is the template's, so it is found by rendering that call alone, beside a plain answer.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dpgrad.cli.problems import Problem, first_line
from dpgrad.cli.records import Message, Pair

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_WRAPPED = re.compile(f"{_OPEN}([0-9.]*):([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_SIGNS = re.compile(f"[{_OPEN}{_CLOSE}]")
_TAKES_TOOLS = "Give a --model whose template takes tools"

_Span = tuple[int, int]
# By label: "3" for the content of message 3, "3.0" for the name in its first call, and "" for other strings.
_Spans = dict[str, list[_Span]]


class Answer(NamedTuple):
    start: int
    end: int
    is_ended: bool = False  # Whether its turn's end lies within, as with a marker that only ends calls.


class Rendering(NamedTuple):
    text: str
    own: list[_Span]  # The record's text, in which nothing is a marker.
    answers: list[Answer]


def plain_pair(pair: Pair) -> Rendering:
    """Without a template, each message begins a line. Only the last answer has an end to learn."""
    if any(message.calls or message.role in ("tools", "tool") for message in pair.before):
        raise Problem(f"it has 'tools' or tool calls, and the model has no chat template. {_TAKES_TOOLS}.")
    text = "\n".join(message.content for message in pair.messages)
    return Rendering(text, [(0, len(text))], [Answer(len(text) - len(pair.response), len(text))])


class Template:
    def __init__(
        self, tokenizer: Any, has_marker: Callable[[str], bool], makes_marker: Callable[[str], bool]
    ) -> None:
        """`makes_marker` is the slower test, which also sees what the tokenizer would turn into one."""
        self._tokenizer, self._has_marker, self._makes_marker = tokenizer, has_marker, makes_marker

    def render(self, record: Sequence[Message]) -> Rendering:
        """A template may act on a marker in a content, so it is shown none. Nor any, if it cuts them up."""
        tools = self._guarded(record[0].content) if record[0].role == "tools" else None
        messages = record[1:] if tools else record
        wary = [self._has_marker(m.content) or _SIGNS.search(m.content) is not None for m in messages]
        try:
            return self._attempt(messages, tools, wary)
        except Problem:
            return self._attempt(messages, tools, [True] * len(messages))

    def _attempt(self, messages: Sequence[Message], tools: list[Any] | None, hidden: list[bool]) -> Rendering:
        shown = [self._shown(number, message, hidden[number]) for number, message in enumerate(messages)]
        withheld = {str(number): m.content.strip() for number, m in enumerate(messages) if hidden[number]}
        text, spans = self._rendered(shown, tools, withheld)
        if tools and self._alone({"content": "a"}, tools)[0] == self._alone({"content": "a"}, None)[0]:
            raise Problem(
                f"the model's chat template leaves out its 'tools'. {_TAKES_TOOLS}, or pass --ignore-column "
                "tools if the messages describe them."
            )
        answers = []
        for number, message in enumerate(messages):
            calls = shown[number].get("tool_calls", [])
            if any(f"{number}.{call}" not in spans for call in range(len(calls))):
                raise Problem(
                    f"the model's chat template leaves out 'tool_calls' of message {number + 1}. "
                    f"{_TAKES_TOOLS}{', and several calls at once' * (len(calls) > 1)}."
                )
            if _OPEN in shown[number]["content"] and str(number) not in spans:
                raise Problem(
                    f"the model's chat template leaves out message {number + 1}, of the role {message.role}. "
                    "Move its text into another message, or give another --model."
                )
            if message.role == "assistant" and message.learned:
                said = [Answer(*span) for span in spans.get(str(number), [])]
                if calls:
                    called = self._calls(number, calls, tools, text, spans)
                    said = [called._replace(start=min(answer.start for answer in [called, *said]))]
                answers += said
        return Rendering(text, [span for found in spans.values() for span in found], sorted(answers))

    def _shown(self, number: int, message: Message, hide: bool) -> dict[str, Any]:
        """White space stays outside the wrapping, where the template can trim it."""
        content, core = message.content, message.content.strip()
        if core or (message.role == "assistant" and not message.calls):
            start = len(content) - len(content.lstrip())
            content = content[:start] + _wrapped(number, "" if hide else core) + content[start + len(core) :]
        shown = {"role": message.role, "content": content, **self._guarded(message.calls or "{}")}
        for place, call in enumerate(shown.get("tool_calls", [])):
            call["function"]["name"] = _wrapped(
                f"{number}.{place}", _WRAPPED.sub(r"\2", call["function"]["name"])
            )
        return shown

    def _guarded(self, written: str) -> Any:
        """A template goes by JSON's keys and words, so only a string that may make a marker is wrapped."""

        def guarded(value: Any) -> Any:
            if isinstance(value, dict):
                return {guarded(key): guarded(member) for key, member in value.items()}
            if isinstance(value, list):
                return [guarded(item) for item in value]
            # A template may put a string in brackets, or make a tag of a key.
            is_risky = isinstance(value, str) and self._makes_marker(f"<{value}> [{value}]")
            return _wrapped("", value) if is_risky else value

        if _SIGNS.search(written):
            raise Problem("a tool or a call has U+FDD0 or U+FDD1, which are no characters. Remove them.")
        return guarded(json.loads(written))

    def _calls(
        self, number: int, calls: list[Any], tools: list[Any] | None, text: str, spans: _Spans
    ) -> Answer:
        """A message's calls in `text`: from where a plain answer would differ, to their turn's end."""
        plain, plain_spans = self._alone({"content": _wrapped("", "")}, tools)
        alone, alone_spans = self._alone({"content": "", "tool_calls": calls}, tools)
        first, last = f"{number}.0", f"{number}.{len(calls) - 1}"
        if first not in alone_spans or last not in alone_spans or "" not in plain_spans:
            raise Problem(f"where the model's chat template puts 'tool_calls' is unclear. {_TAKES_TOOLS}.")
        answer = plain_spans[""][-1][0]
        head = alone[_shared(plain[:answer], alone) : alone_spans[first][0][0]]
        whole, ending = alone[alone_spans[last][0][0] :].rstrip(), plain[answer:].strip()
        tail = whole.removesuffix(ending).rstrip()  # The last turn may end otherwise than those before it.
        start, end = spans[first][0][0], spans[last][0][0]
        start -= _shared(head[::-1], text[max(start - len(head), 0) : start][::-1])
        end += _shared(tail, text[end : end + len(tail)])
        return Answer(start, end, is_ended=not whole.endswith(ending))

    def _alone(self, answer: dict[str, Any], tools: list[Any] | None) -> tuple[str, _Spans]:
        shown = [{"role": "user", "content": "a"}, {"role": "assistant", **answer}]
        return self._rendered(shown, tools and tools[:1], {})

    def _rendered(
        self, shown: list[Any], tools: list[Any] | None, withheld: dict[str, str]
    ) -> tuple[str, _Spans]:
        try:
            rendered = self._tokenizer.apply_chat_template(shown, tools=tools, tokenize=False)
        except Exception as error:  # A template is a program, and raises what it likes.
            has_tools = tools or any(m["role"] == "tool" or "tool_calls" in m for m in shown)
            what = "it, with its 'tools', 'tool_calls' or their results" if has_tools else "it"
            raise Problem(
                f"the model's chat template refuses {what} ({first_line(error)}). Change the conversation to "
                "suit, or give another --model."
            ) from None
        first, *parts = _WRAPPED.split(rendered)
        outside = first + "".join(parts[2::3])
        if _SIGNS.search(outside) or re.search(r"\\ufdd0[0-9.]*:", outside):
            raise Problem("the model's chat template cuts a message up, or escapes it. Give another --model.")
        pieces, length, spans = [first], len(first), defaultdict(list)
        for label, content, after in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            content = withheld.get(label, content)
            spans[label].append((length, length + len(content)))
            pieces += [content, after]
            length += len(content) + len(after)
        return "".join(pieces), dict(spans)


def _shared(one: str, other: str) -> int:
    """The length of their common beginning."""
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )


def _wrapped(label: object, text: str) -> str:
    return f"{_OPEN}{label}:{text}{_CLOSE}"
