"""Turns a record into tokens, and says which of them are learned. Each record is treated by itself.

Markers are the added tokens that give a text its structure, such as `<|im_end|>`. Only a chat template can
make one: in a record, the same characters are text.

Searching for a message's content would fail where it repeats, resembles the template, or is trimmed by it. So
each is wrapped in two characters that Unicode keeps for a program's own use, which come off afterwards.
"""

import bisect
import itertools
import json
import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tokenizers

from dpgrad.cli.problems import Problem, first_line
from dpgrad.cli.records import Message, Pair, Record

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_WRAPPED = re.compile(f"{_OPEN}([0-9]+):([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_Token = tuple[int, int, int]  # Its id, start and end.


class Markers:
    """Other added tokens, such as words or runs of spaces, are vocabulary, which any text may use."""

    def __init__(self, tokenizer: Any) -> None:
        template = str(tokenizer.chat_template or "")
        found = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or _is_marker(token.content, template)
        }
        self._pattern = re.compile("|".join(map(re.escape, found.values())) or "(?!)")
        self.ids, self._unknown = found.keys(), tokenizer.unk_token_id
        definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self._whole = tokenizers.Tokenizer.from_str(json.dumps(definition))
        for token in definition["added_tokens"]:
            token["special"] = token["id"] in found
        self._at_start = self._later = _blind(definition)
        if _stop_prepending(definition["pre_tokenizer"]):
            self._later = _blind(definition)

    def occur_in(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def as_tokens(self, text: str) -> list[tuple[int, int, int]]:
        """Each token's id, start and end."""
        return _tokens(self._whole, text, 0)

    def as_text(self, text: str, start: int = 0) -> list[tuple[int, int, int]]:
        """Likewise, with no marker among them. `text` stands at `start` in a longer one."""
        tokens = []
        for token in _tokens(self._later if start else self._at_start, text, start):
            piece = text[token[1] - start : token[2] - start]
            if token[0] not in self.ids or (token[0] == self._unknown and not self.occur_in(piece)):
                tokens.append(token)
                continue
            # The vocabulary itself holds the marker, so it is spelled out.
            for place, letter in enumerate(piece, token[1]):
                tokens += [part for part in _tokens(self._later, letter, place) if part[0] not in self.ids]
        return tokens


def _is_marker(content: str, template: str) -> bool:
    """For a token that is not flagged special, as `<think>` and `[INST]` often are not."""
    if content.strip(" \t\r\n▁") == "" or content.isalnum():
        return False
    return content in template or (content[0] in "<[" and content[-1] in ">]")


def _blind(definition: dict[str, Any]) -> Any:
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenizer.encode_special_tokens = True
    return tokenizer


def _stop_prepending(step: dict[str, Any] | None) -> bool:
    """SentencePiece's kin put a space before a text's first word. Returns whether this one did."""
    if step and step.get("prepend_scheme") == "first":
        step["prepend_scheme"] = "never"
        return True
    return any(_stop_prepending(part) for part in (step or {}).get("pretokenizers", ()))


def _tokens(tokenizer: Any, text: str, shift: int) -> list[tuple[int, int, int]]:
    found = tokenizer.encode(text, add_special_tokens=False)
    return [(i, start + shift, end + shift) for i, (start, end) in zip(found.ids, found.offsets, strict=True)]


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


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: Sequence[int]
    learned: bytes  # For each id, whether the loss is on it.

    def cut(self, length: int) -> "Tokens":
        return Tokens(self.ids[:length], self.learned[:length])

    @property
    def has_target(self) -> bool:
        """Nothing predicts the first token."""
        return any(self.learned[1:])


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._markers = Markers(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        word = tokenizer("a", return_special_tokens_mask=True)
        # transformers makes a tokenizer of markers alone if it finds no files.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise Problem(
                f"{tokenizer.name_or_path} has no tokenizer, or an empty one. Save the model's tokenizer "
                "in that folder, or give another --model."
            )
        self._start = word.input_ids[: len(list(itertools.takewhile(bool, word.special_tokens_mask)))]

    def require_suited(self, record: Record) -> None:
        if isinstance(record, str):
            return
        if not isinstance(record, Pair) and not self.tokenizer.chat_template:
            raise Problem(
                f"Conversations need a chat template, and {self.tokenizer.name_or_path} has none. Give an "
                "instruction-tuned --model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        if self._markers is None:
            raise Problem(
                f"The tokenizer of {self.tokenizer.name_or_path} cannot say where an answer's tokens lie. "
                "Give a --model that has a tokenizer.json."
            )

    def encode(self, record: Record) -> Tokens:
        """A text is learned whole. Of any other record the answers are, each with the token that ends it."""
        if isinstance(record, str):
            ids = self.beginning(record) + self._end
            return Tokens(array("i", ids), bytes([True] * len(ids)))
        assert self._markers is not None
        if not isinstance(record, Pair):
            return self._answers(templated(self.tokenizer, record, self._markers.occur_in), [])
        if self.tokenizer.chat_template:
            return self.encode((Message("user", record.prompt), Message("assistant", record.response)))
        return self._answers(plain_pair(record), self._start)

    def beginning(self, text: str) -> list[int]:
        """The ids from which a model continues `text`."""
        if self._markers is not None:
            return self._start + [token[0] for token in self._markers.as_text(text)]
        return self._start + self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def _answers(self, layout: Rendering, before: list[int]) -> Tokens:
        assert self._markers is not None
        tokens = self._tokens(layout)
        ids, starts, ends = ([token[part] for token in tokens] for part in range(3))
        learned, is_open = [False] * len(ids), False
        for span in layout.spans:
            is_open = False
            if not span.is_answer:
                continue
            first, stop = bisect.bisect_right(ends, span.start), bisect.bisect_left(starts, span.end)
            is_open = True
            while is_open and stop < len(ids):  # Over white space, to the marker that ends the turn.
                is_open = ids[stop] not in self._markers.ids
                if is_open and layout.text[starts[stop] : ends[stop]].strip():
                    break
                stop += 1
            learned[first:stop] = [True] * (stop - first)
        end = self._end if is_open else []  # Without one, the model would not learn to stop.
        return Tokens(
            array("i", before + ids + end), bytes([False] * len(before) + learned + [True] * len(end))
        )

    def _tokens(self, layout: Rendering) -> list[_Token]:
        """As at inference. If a content made a marker, all between the template's is taken as text."""
        assert self._markers is not None
        markers, tokens = self._markers, self._markers.as_tokens(layout.text)
        in_content = bytearray(len(layout.text))
        for start, end, _ in layout.spans:
            in_content[start:end] = b"\1" * (end - start)
        own = [
            i
            for i, (n, start, end) in enumerate(tokens)
            if n in markers.ids and 1 not in in_content[start:end]
        ]
        result: list[_Token] = []
        for before, after in itertools.pairwise([-1, *own, len(tokens)]):
            stretch = tokens[before + 1 : after]
            if any(token[0] in markers.ids for token in stretch):
                start = tokens[before][2] if before >= 0 else 0
                end = tokens[after][1] if after < len(tokens) else len(layout.text)
                stretch = markers.as_text(layout.text[start:end], start)
            result += stretch + tokens[after : after + 1]
        return result
