"""A record's tokens. Only a chat template can make a marker: in a record, the same characters are text."""

import bisect
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Message, Pair, Record
from dpgrad.cli.tokens.markers import Markers
from dpgrad.cli.tokens.turns import Rendering, plain_pair, templated

_Token = tuple[int, int, int]  # Its id, start and end.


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
