"""Tiny chat models: tokenizers of three families, and templates in the styles that are in use."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.models import DECODER

_LOOP = "{% for m in messages %}"
_ANSWER = "m.role == 'assistant'"
_CHATML = _LOOP + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
_CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

# Each template, and what a model should learn of the answer {}.
TEMPLATES = {
    "chatml": (_CHATML, "{}<|im_end|>"),
    "default system": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nYes.<|im_end|>\n{% endif %}" + _CHATML,
        "{}<|im_end|>",
    ),
    "llama 3": (
        "{{ bos_token }}" + _LOOP + "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{{ m.content | trim }}<|eot_id|>{% endfor %}",
        "{}<|eot_id|>",
    ),
    "llama 2": (
        _LOOP + "{% if " + _ANSWER + " %} {{ m.content.strip() }} {{ eos_token }}"
        "{% else %}{{ bos_token }}[INST] {{ m.content.strip() }} [/INST]{% endif %}{% endfor %}",
        "{} </s>",
    ),
    "gemma": (
        "{{ bos_token }}" + _LOOP + "{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
        "{% endif %}<start_of_turn>{{ 'model' if " + _ANSWER + " else 'user' }}\n"
        "{{ m.content | trim }}<end_of_turn>\n{% endfor %}",
        "{}<end_of_turn>",
    ),
    "thinking": (
        _LOOP + "<|im_start|>{{ m.role }}\n{% if loop.last %}<think>\n\n</think>\n\n{% endif %}"
        "{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}",
        "{}<|im_end|>",
    ),
}
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>"]
SPECIAL += ["<|eot_id|>", "<start_of_turn>", "<end_of_turn>"]
UNFLAGGED = ["[INST]", "[/INST]", "<think>", "</think>", "<tool_call>"]
_CORPUS = ["Yes. Where is my parcel? It ships on Monday, says the user to the assistant of the system."] * 9


def tokenizer_of(template=_CHATML, family="bytes", starts=True):
    letters = [*map(chr, range(33, 127)), "\n", "▁", "é"]
    if family == "unigram":  # Its own pieces include the markers.
        pieces = [*SPECIAL, *UNFLAGGED, *letters, "▁is", "▁my"]
        core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    else:
        core = Tokenizer(models.BPE())
    if family == "bytes":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        letters = pre_tokenizers.ByteLevel.alphabet()
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
    if family != "unigram":
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=letters, show_progress=False)
        core.train_from_iterator(_CORPUS, trainer)
    core.add_special_tokens(SPECIAL)
    core.add_tokens([*UNFLAGGED, "tracking", "\n\n\n"])
    if starts:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save_model(folder, tokenizer):
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**{**DECODER, "vocab_size": len(tokenizer), "num_hidden_layers": 1})
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def conversation(*contents):
    """The user speaks first."""
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}ARGUMENTS</tool_call>{% endfor %}"
_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_TAGS = "{% for key, value in c.function.arguments.items() %} <{{ key }}>{{ value }}{% endfor %}"
_WITH_TOOLS = _TOOLS + _CHATML.replace("{{ m.content }}", "{{ m.content }}" + _CALLS)
_JSON = _WITH_TOOLS.replace("ARGUMENTS", " {{ c.function.arguments | tojson }}")
# Each template that takes tools, and what a model should learn of the call find(code="a b").
TOOL_TEMPLATES = {
    "json": (_JSON, '<tool_call>find {"code": "a b"}</tool_call><|im_end|>'),
    "tags": (_WITH_TOOLS.replace("ARGUMENTS", _TAGS), "<tool_call>find <code>a b</tool_call><|im_end|>"),
    "thinking": (
        _JSON.replace("{{ m.content }}", "{% if loop.last %}<think></think>{% endif %}{{ m.content }}"),
        '<tool_call>find {"code": "a b"}</tool_call><|im_end|>',
    ),
    "an end of its own": (
        _JSON.replace(
            "{% endfor %}<|im_end|>", "{% endfor %}{{ '<|eot_id|>' if m.tool_calls else '<|im_end|>' }}"
        ),
        '<tool_call>find {"code": "a b"}</tool_call><|eot_id|>',
    ),
    "no end of turn": (
        _JSON.replace("<|im_end|>\n", ""),
        '<tool_call>find {"code": "a b"}</tool_call><|im_start|>',
    ),
}


def with_tools(text="a b", key="code", calls=1):
    """A conversation in which `text` is a tool's description, a call's argument and its result."""
    call = {"type": "function", "function": {"name": "find", "arguments": {key: text}}}
    called = {"role": "assistant", "content": "", "tool_calls": [call] * calls}
    asked, answered = conversation("Where?", "Here.")
    tool = {"name": "find", "description": text, "parameters": {"properties": {key: {"type": "string"}}}}
    messages = [asked, called, {"role": "tool", "content": text}, answered]
    return {"messages": messages, "tools": [{"type": "function", "function": tool}]}
