"""Turns a record into tokens, and says which of them are learned. Each record is treated by itself.

Markers are the added tokens that give a text its structure, such as `<|im_end|>`. Only a chat template can
make one: in a record, the same characters are text.
"""

import bisect
import itertools
import json
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers

from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Pair, Record
from dpgrad.cli.templates import Rendering, Template, plain_pair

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

    def made_by(self, text: str) -> bool:
        """Also by the normaliser, as of wide brackets. A character that the vocabulary lacks makes none."""
        ids = set(self._whole.encode(text, add_special_tokens=False).ids) - {self._unknown}
        return self.occur_in(text) or not ids.isdisjoint(self.ids)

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
        if isinstance(record, Pair) and not self.tokenizer.chat_template:
            return self._answers(plain_pair(record), self._start)
        template = Template(self.tokenizer, self._markers.occur_in, self._markers.made_by)
        return self._answers(template.render(record.messages if isinstance(record, Pair) else record), [])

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
        for answer in layout.answers:
            first, stop = bisect.bisect_right(ends, answer.start), bisect.bisect_left(starts, answer.end)
            is_open = not answer.is_ended
            while is_open and stop < len(ids):  # Over white space, to the marker that ends the turn.
                is_open = ids[stop] not in self._markers.ids
                if is_open and layout.text[starts[stop] : ends[stop]].strip():
                    break
                stop += 1
            learned[first:stop] = [True] * (stop - first)
        is_open = is_open and all(end <= layout.answers[-1].end for _, end in layout.own)
        end = self._end if is_open else []  # Without one, the model would not learn to stop.
        return Tokens(
            array("i", before + ids + end), bytes([False] * len(before) + learned + [True] * len(end))
        )

    def _tokens(self, layout: Rendering) -> list[_Token]:
        """As at inference. If a content made a marker, all between the template's is taken as text."""
        assert self._markers is not None
        markers, tokens = self._markers, self._markers.as_tokens(layout.text)
        in_content = bytearray(len(layout.text))
        for start, end in layout.own:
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
