"""Has the tuned model write, from the very tokens that stood before an answer in training."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from tqdm import tqdm

from dpgrad.cli.finetune.output import base_of
from dpgrad.cli.generate.tuned import Tuned
from dpgrad.cli.pretrained import float32_model, loading, positions_of
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Message, Pair
from dpgrad.cli.tokens import Encoder


class Sampler:
    def __init__(self, tuned: Tuned, options: argparse.Namespace, prompts: list[str]) -> None:
        self._tuned, self._options = tuned, options
        self.unfinished = 0  # Records that ran out of tokens.
        with loading(str(tuned.folder), "Give the --output of a finished `dpgrad finetune` as --model."):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(tuned.folder)
            self._encoder = Encoder(self._tokenizer)
            self._model = _loaded(tuned).to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self._model.register_forward_hook(self._require_numbers)
        self._positions = positions_of(self._model.config)
        self._stops = {self._tokenizer.eos_token_id} - {None}
        self._starts = [(prompt, self._start(prompt)) for prompt in prompts or [""]]
        for number, (_, ids) in enumerate(self._starts, 1):
            if self._positions and len(ids) >= self._positions:
                raise Problem(
                    f"Prompt {number} has {len(ids):,} tokens, which leaves none of the model's "
                    f"{self._positions:,} for an answer. Shorten it."
                )

    def _require_numbers(self, _model: Any, _inputs: Any, output: Any) -> None:
        if not output.logits[:, -1].amax(-1).isfinite().all():
            raise Problem(
                f"The model in {self._tuned.folder} gives NaN or inf. Tune it again, with a lower --lr."
            )

    def _start(self, prompt: str) -> list[int]:
        """The ids to go on from. It also notes the token that ends an answer."""
        if self._tuned.kind == "texts":
            return self._encoder.beginning(prompt) or self._document_break()
        pair = Pair(prompt, "a", (Message("system", self._options.system),) if self._options.system else ())
        record = pair.messages if self._tuned.kind == "conversations" else pair
        self._encoder.require_suited(record)
        try:
            tokens = self._encoder.encode(record)
        except Problem as problem:
            raise Problem(f"Cannot start a conversation: {problem}") from None
        first, last = tokens.learned.index(True), tokens.learned.rindex(True)
        if last > first:
            self._stops.add(tokens.ids[last])
        return list(tokens.ids[:first])

    def _document_break(self) -> list[int]:
        """For a text that has no token to start from, the one that parts documents in pretraining."""
        remedy = "Give first words as --prompt or --prompts."
        known = [n for n in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id) if n is not None]
        if not known:
            raise Problem(f"This model has no token to start a text from. {remedy}")
        print(
            "dpgrad: warning: this tokenizer puts nothing before a text, so the model has not learned how "
            f"the records begin, and may stray from them. {remedy}",
            file=sys.stderr,
        )
        return known[:1]

    def records(self, count: int) -> Iterator[dict[str, Any]]:
        """`count` of them, less those that come out empty."""
        if self._options.seed is not None:
            torch.manual_seed(self._options.seed)
        starts = itertools.islice(itertools.cycle(self._starts), count)
        with tqdm(total=count, unit="record", disable=None) as bar:
            while batch := list(itertools.islice(starts, self._options.batch_size)):
                for (prompt, ids), new in zip(batch, self._continued([ids for _, ids in batch]), strict=True):
                    if text := self._text(prompt, ids, new):
                        yield self._tuned.record(self._options.system, prompt, text)
                bar.update(len(batch))

    def _text(self, prompt: str, ids: list[int], new: list[int]) -> str:
        def decoded(ids: list[int]) -> str:
            return str(
                self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            )

        # A text's own beginning decides whether a space comes before the first new word.
        return decoded(ids + new if self._tuned.kind == "texts" and prompt else new).strip()

    def _continued(self, rows: list[list[int]]) -> list[list[int]]:
        """Each row's new tokens, up to the one that ends it."""
        options, width = self._options, max(map(len, rows))
        room = options.max_new_tokens if self._positions is None else self._positions - width
        if (
            room < options.max_new_tokens and len(set(map(len, rows))) > 1
        ):  # One must not cut the others short.
            return [self._continued([row])[0] for row in rows]
        stops, device = sorted(self._stops), self._model.device
        padding = stops[0] if stops else 0
        sampling = {"temperature": options.temperature, "top_p": options.top_p, "top_k": 0}
        self._model.generation_config = (
            transformers.GenerationConfig(  # The model's own would bend the sampling.
                max_new_tokens=min(room, options.max_new_tokens),
                min_new_tokens=1,
                eos_token_id=stops or None,
                pad_token_id=padding,
                do_sample=options.temperature > 0,
                **(sampling if options.temperature > 0 else {}),
            )
        )
        ids_BT = torch.tensor([[padding] * (width - len(row)) + row for row in rows], device=device)
        mask_BT = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        written = self._model.generate(input_ids=ids_BT, attention_mask=mask_BT)[:, width:].tolist()
        self.unfinished += sum(self._stops.isdisjoint(row) for row in written)
        return [list(itertools.takewhile(lambda token: token not in self._stops, row)) for row in written]


def _loaded(tuned: Tuned) -> Any:
    if not tuned.is_adapter:
        return float32_model(str(tuned.folder))
    import peft

    base = json.loads((tuned.folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    base = str(base_of(tuned.folder) or base)
    with loading(base, f"It is the base of the adapter in {tuned.folder}, as adapter_config.json names it."):
        model = float32_model(base)
    return peft.PeftModel.from_pretrained(model, tuned.folder).merge_and_unload()
