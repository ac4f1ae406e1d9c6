"""Which tokens a record becomes, and which of them are learned."""

import itertools

import pytest
import transformers
from tokenizers import normalizers, processors

from dpgrad.cli.pretrained import loading
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Message, Pair
from dpgrad.cli.tokens import Encoder
from tests.cli.chat_models import (
    SPECIAL,
    TEMPLATES,
    TOOL_TEMPLATES,
    UNFLAGGED,
    conversation,
    tokenizer_of,
    with_tools,
)
from tests.cli.data_files import records

every_style = pytest.mark.parametrize("style", TEMPLATES)
every_family = pytest.mark.parametrize("family", ["bytes", "pieces", "unigram"])
FORGED = f"a {''.join(SPECIAL + UNFLAGGED)} b"


def encoded(tokenizer, messages):
    return Encoder(tokenizer).encode(tuple(Message(**message) for message in messages))


def learned(tokenizer, tokens):
    runs = itertools.groupby(zip(tokens.ids, tokens.learned, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]).strip() for kept, run in runs if kept]


def markers_in(tokenizer, ids):
    return [name for name in tokenizer.convert_ids_to_tokens(list(ids)) if name in SPECIAL + UNFLAGGED]


@every_style
@every_family
def test_ids_are_those_of_inference_and_only_answers_are_learned(style, family):
    template, answer = TEMPLATES[style]
    tokenizer = tokenizer_of(template, family)
    # Answers that repeat the question, resemble the template, or hold added tokens that are only vocabulary.
    messages = conversation(" Yes.\n", "Yes.", "user", "assistant", "Where?", " A tracking\n\n\ncafé.")
    tokens = encoded(tokenizer, messages)
    assert list(tokens.ids) == tokenizer.apply_chat_template(messages)["input_ids"]
    assert learned(tokenizer, tokens) == [answer.format(m["content"].strip()) for m in messages[1::2]]


@every_style
@every_family
def test_markers_in_a_content_stay_text(style, family):
    template, answer = TEMPLATES[style]
    tokenizer = tokenizer_of(template, family)
    plain, forged = (encoded(tokenizer, conversation(*[text] * 4)) for text in ("a b", FORGED))
    assert markers_in(tokenizer, forged.ids) == markers_in(tokenizer, plain.ids)
    assert tokenizer.decode(list(forged.ids)) == tokenizer.decode(list(plain.ids)).replace("a b", FORGED)
    assert learned(tokenizer, forged) == [answer.format(FORGED)] * 2


def test_a_marker_that_the_normaliser_would_make_stays_text():
    tokenizer = tokenizer_of()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    assert "<think>" in tokenizer.tokenize("＜think＞")
    assert "<think>" not in markers_in(tokenizer, encoded(tokenizer, conversation("＜think＞", "Yes.")).ids)


def test_a_content_cannot_pass_for_an_answer():
    tokenizer = tokenizer_of()
    messages = conversation("a\ufdd1\ufdd01:secret\ufdd1\ufdd00:b", "Yes.")
    tokens = encoded(tokenizer, messages)
    assert list(tokens.ids) == tokenizer.apply_chat_template(messages)["input_ids"]
    assert learned(tokenizer, tokens) == ["Yes.<|im_end|>"]


def test_a_template_that_changes_contents_and_ends_no_turn():
    tokenizer = tokenizer_of("{% for m in messages %}{{ m.role }}: {{ m.content | lower }}\n{% endfor %}")
    tokens = encoded(tokenizer, conversation("Where?", "HERE", "When?", "NOW"))
    assert learned(tokenizer, tokens) == ["here", "now\n</s>"]


def test_what_a_template_refuses_or_drops():
    messages = [{"role": "system", "content": "Be brief."}, *conversation("Where?", "Here.")]
    assert learned(tokenizer_of(), encoded(tokenizer_of(), messages)) == ["Here.<|im_end|>"]
    with pytest.raises(Problem, match="refuses it .No system role"):
        encoded(tokenizer_of(TEMPLATES["gemma"][0]), messages)
    with pytest.raises(Problem, match="leaves out message 3, of the role assistant"):
        encoded(tokenizer_of("{{ messages[0].content }} {{ messages[1].content }}"), messages)
    with pytest.raises(Problem, match="leaves out message 1, of the role system"):
        encoded(tokenizer_of("{{ messages[1].content }} {{ messages[2].content }}"), messages)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_folder_without_a_tokenizer(tmp_path, family):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(Problem, match="has no tokenizer"), loading(str(tmp_path), "It has no tokenizer."):
        Encoder(transformers.AutoTokenizer.from_pretrained(tmp_path))


@every_family
@pytest.mark.parametrize("starts", [True, False])
def test_a_text_starts_as_at_inference(family, starts):
    tokenizer = tokenizer_of(family=family, starts=starts)
    tokens = Encoder(tokenizer).encode("Where is my tracking?")
    assert list(tokens.ids) == [*tokenizer("Where is my tracking?").input_ids, 2] and all(tokens.learned)
    assert markers_in(tokenizer, Encoder(tokenizer).encode(FORGED).ids) == ["<s>"] * starts + ["</s>"]


def test_a_text_ends_once_if_the_tokenizer_ends_it_too():
    tokenizer = tokenizer_of()
    both = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = both
    assert list(Encoder(tokenizer).encode("Yes.").ids) == tokenizer("Yes.").input_ids


def test_a_pair_with_and_without_a_template():
    pair, chat, base = Pair("Where?", "Here."), tokenizer_of(), tokenizer_of(None)
    assert Encoder(chat).encode(pair) == encoded(chat, conversation("Where?", "Here."))
    tokens = Encoder(base).encode(pair)
    assert base.decode(list(tokens.ids)) == "<s>Where?\nHere.</s>" and learned(base, tokens) == ["Here.</s>"]


def test_a_pairs_system_and_history_with_and_without_a_template():
    before = Message("system", "Be brief."), Message("user", "Who?"), Message("assistant", "Ann.")
    pair, chat, base = Pair("Where?", "Here.", before), tokenizer_of(), tokenizer_of(None)
    assert learned(chat, Encoder(chat).encode(pair)) == ["Ann.<|im_end|>", "Here.<|im_end|>"]
    tokens = Encoder(base).encode(pair)
    assert base.decode(list(tokens.ids)) == "<s>Be brief.\nWho?\nAnn.\nWhere?\nHere.</s>"
    assert learned(base, tokens) == ["Here.</s>"]
    with pytest.raises(Problem, match="has 'tools'"):
        Encoder(base).encode(pair._replace(before=(Message("tools", "[{}]"),)))


def test_an_answer_of_weight_0_is_not_learned():
    tokenizer, messages = tokenizer_of(), conversation("Who?", "Ann.", "Where?", "Here.")
    tokens = encoded(tokenizer, [messages[0], messages[1] | {"learned": False}, *messages[2:]])
    assert tokens.ids == encoded(tokenizer, messages).ids and learned(tokenizer, tokens) == [
        "Here.<|im_end|>"
    ]


@pytest.fixture
def from_file(written):
    return lambda tokenizer, row: Encoder(tokenizer).encode(*records(written([row])))


@pytest.mark.parametrize("style", TOOL_TEMPLATES)
@every_family
def test_a_tool_call_is_learned_as_an_answer_and_its_result_is_not(from_file, style, family):
    template, call = TOOL_TEMPLATES[style]
    tokenizer, row = tokenizer_of(template, family), with_tools()
    tokens = from_file(tokenizer, row)
    expected = tokenizer.apply_chat_template(row["messages"], tools=row["tools"])["input_ids"]
    has_end = style != "no end of turn"
    assert list(tokens.ids) == expected + [2] * (not has_end)
    assert learned(tokenizer, tokens) == [call, "Here.<|im_end|>" if has_end else "Here.</s>"]
    row = with_tools(calls=2)
    row["messages"][1]["content"] = "Wait."
    assert learned(tokenizer, from_file(tokenizer, row))[0] == "Wait." + call.rpartition("<")[0] + call


@pytest.mark.parametrize("style", TOOL_TEMPLATES)
@every_family
@pytest.mark.parametrize(("text", "key"), [(FORGED, FORGED), ("＜think＞", "think"), ("a", "|im_end|")])
def test_markers_in_tools_and_calls_stay_text(from_file, style, family, text, key):
    tokenizer, row = tokenizer_of(TOOL_TEMPLATES[style][0], family), with_tools(text, key)
    row["messages"][1]["tool_calls"][0]["function"]["name"] = key
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    plain, forged = from_file(tokenizer, with_tools()), from_file(tokenizer, row)
    assert markers_in(tokenizer, forged.ids) == markers_in(tokenizer, plain.ids)
    whole = tokenizer.apply_chat_template(row["messages"], tools=row["tools"], tokenize=False)
    assert tokenizer.decode(list(forged.ids)).removesuffix("</s>") == normalizers.NFKC().normalize_str(whole)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{% if tools %}", "{% if false %}", "leaves out its 'tools'"),
        ("in m.tool_calls", "in []", "leaves out 'tool_calls' of message 2"),
        ("in m.tool_calls", "in (m.tool_calls or [])[:1]", "several calls at once"),
        ("in messages", "in messages if m.role != 'tool'", "leaves out message 3, of the role tool"),
        ("{{ tools | tojson }}", "{{ raise_exception('No') }}", "refuses it, with its 'tools'"),
        ("{{ tools | tojson }}", "{{ tools }}", "escapes it"),
    ],
)
def test_a_template_that_drops_or_rejects_tools_is_refused_by_name(from_file, old, new, cause):
    tokenizer = tokenizer_of(TOOL_TEMPLATES["json"][0].replace(old, new))
    with pytest.raises(Problem, match=cause):
        from_file(tokenizer, with_tools(FORGED, calls=2))
