"""Conversations and pairs, in each format that can hold them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpgrad.cli.formats.kinds import MAX_CHARACTERS
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Columns, Message, Pair, read
from tests.cli.data_files import ANSWERED, ASKED, CHAT, SUFFIXES, records

READ = (Message("user", "Hi"), Message("assistant", "Hello"))
TEXTS = st.text("aé😀 ,;\t\n\"'\\[{", max_size=8).map("<|im_end|>{}.".format)


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), TEXTS), max_size=3),
        min_size=1,
        max_size=4,
    )
)
def test_written_conversations_come_back(written, suffix, starts):
    chats = [tuple(Message(*message) for message in [*start, ("assistant", "Bye")]) for start in starts]
    rows = [
        {"messages": [{"role": m.role, "content": m.content} for m in chat], "who": at}
        for at, chat in enumerate(chats)
    ]
    assert read(written(rows, suffix), Columns(user="who")) == [
        (chat, str(at)) for at, chat in enumerate(chats)
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(st.lists(st.builds(Pair, TEXTS, TEXTS, st.just(())), min_size=1, max_size=4))
def test_written_pairs_come_back(written, suffix, pairs):
    path = written([{"ref": pair.response, "text": "x", "MR": pair.prompt} for pair in pairs], suffix)
    found = records(path, "row", prompt="mr", response="ref")
    assert found == pairs and all(isinstance(pair, Pair) for pair in found)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("response", ["completion", "response"])
def test_the_usual_names_of_a_pair_need_no_flag(written, suffix, response):
    rows = [{"prompt": "a", response: "b", "type": kind} for kind in (None, "text")]
    assert records(written(rows, suffix)) == [Pair("a", "b")] * 2


FORMS = {
    "ShareGPT": {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    "other case": {"Messages": [{"Role": "Customer", "Content": " Hi\n"}, ANSWERED]},
    "parts": {"messages": [ASKED, {"role": "assistant", "content": [{"type": "text", "text": "Hel"}, "lo"]}]},
    "parts with values": {"messages": [ASKED | {"content": [{"type": "text", "value": "Hi"}]}, ANSWERED]},
    "unused keys": {"messages": [ASKED | {"name": "Ann"}, ANSWERED | {"tool_calls": None, "weight": 1}]},
    "a bare list": CHAT,
    "JSON in a string": {"messages": json.dumps(CHAT)},
    "each message in a string": {"messages": [*map(json.dumps, CHAT)]},
    "under text": {"text": CHAT},
    "beside its prompt": {"prompt": "Hi", "messages": CHAT},
    "a pair of lists": {"prompt": [ASKED], "completion": [ANSWERED]},
    "a list and a text": {"prompt": [ASKED], "completion": "Hello"},
}


@pytest.mark.parametrize("name", FORMS)
def test_other_forms_give_the_same_conversation(written, capsys, name):
    assert records(written([FORMS[name]])) == [READ]
    assert not capsys.readouterr().err


def test_a_text_that_looks_like_a_conversation_stays_text(written):
    typed = json.dumps(CHAT)
    assert records(written([{"text": typed}], ".csv")) == [typed]
    assert records(written([{"messages": "Hi"}], ".csv"), text="messages") == ["Hi"]
    (chat,) = records(written([{"messages": [ASKED | {"content": typed}, ANSWERED]}]))
    assert chat[0] == Message("user", typed)


@pytest.mark.parametrize("step", [1, -1])
def test_no_cell_decides_how_another_is_read(written, step):
    rows = [{"messages": "Hi"}, {"messages": json.dumps(CHAT)}][::step]
    with pytest.raises(Problem, match="line 3: 'messages' holds both text and conversations"):
        records(written(rows, ".csv"), text="messages")


def test_the_word_messages_makes_no_header_of_a_title_or_a_line(written):
    assert records(written("Messages\nid,text\n1,a\n", ".csv")) == ["a"]
    assert records(written("Text,\n\nprompt,completion\na,b\n", ".csv")) == [Pair("a", "b")]
    assert records(written("Messages\na\n", ".txt")) == ["Messages", "a"]


@pytest.mark.parametrize(
    ("second", "kept", "note"),
    [
        ({"messages": [ASKED]}, [], "skipped 1 without an assistant's answer, the first at line 2"),
        ({"messages": [ASKED, ANSWERED | {"content": None}]}, [], "skipped 1 without an assistant's answer"),
        ({"messages": []}, [], "skipped 1 without an assistant's answer"),
        ({"messages": None}, [], "skipped 1 without text"),
        ({"prompt": "a", "completion": " "}, [], "skipped 1 without a response"),
        ({"prompt": None, "completion": "b"}, [], "skipped 1 without a prompt"),
        ({"messages": [{"role": "system", "content": ""}, *CHAT]}, [READ], "the empty messages of 1"),
        ({"text": "a"}, ["a"], "several kinds (conversations: 1, texts: 1)"),
    ],
)
def test_what_is_left_out_is_said(written, capsys, second, kept, note):
    assert records(written([{"messages": CHAT}, second])) == [READ, *kept]
    assert note in capsys.readouterr().err


HALF = "a" * (MAX_CHARACTERS // 2 + 1)
REFUSED = [
    ({"messages": [ASKED, ANSWERED | {"content": None, "tool_calls": [{}]}]}, "message 2 has a tool call of"),
    ({"messages": [ASKED | {"tool_calls": [{"name": "f"}]}]}, "has tool_calls, and the role 'user'"),
    ({"messages": [ASKED, {"from": "function_call", "value": "f(1)"}]}, "function_call is invalid JSON"),
    ({"messages": CHAT, "tools": [{"description": "a"}]}, "a tool in 'tools' has no name"),
    ({"messages": [ASKED, ANSWERED | {"reasoning_content": "So"}]}, "message 2 has 'reasoning_content'"),
    ({"messages": [ASKED | {"role": "doctor"}]}, "message 1 has the role 'doctor'"),
    ({"messages": [ASKED, "Hello"]}, "message 2 has no role"),
    ({"messages": [{"role": "user", "body": "Hi"}]}, "message 1 has no content"),
    ({"messages": [ASKED | {"content": [["a"]]}]}, "the content is a list"),
    ({"messages": [ASKED | {"content": [{"type": "image_url"}]}]}, "part of type 'image_url'"),
    ({"messages": [ASKED | {"CONTENT": "a"}]}, "repeated"),
    ({"messages": [ASKED, ANSWERED | {"weight": 0.5}]}, "the weight 0.5"),
    ({"messages": [ASKED | {"content": "\ud83d"}, ANSWERED]}, "half a character"),
    ({"messages": [ASKED]}, "holds no records. Skipped 1 without an assistant's answer"),
    ({"messages": str(CHAT)}, "Python's notation"),
    ({"messages": json.dumps(CHAT)[:-5]}, "conversation is invalid JSON"),
    ({"messages": "Hi"}, "pass --text-column messages"),
    (ASKED, "a single message"),
    ([{"messages": CHAT}], "array or table of records must end in .json"),
    ({"question": "a", "answer": "b"}, "--prompt-column and --response-column.*'question', 'answer'"),
    ({"prompt": "a", "completion": ["b"]}, "the response is a list"),
    ({"prompt": HALF, "completion": HALF}, "the pair is longer than the limit"),
    ({"messages": [ANSWERED | {"content": HALF}] * 2}, "the conversation is longer than the limit"),
]


@pytest.mark.parametrize(("row", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_cannot_be_trained_on_is_refused_with_its_place(written, row, cause):
    with pytest.raises(Problem, match=cause) as refusal:
        records(written([row]))
    assert "line 1" in str(refusal.value)


@pytest.mark.parametrize(
    ("suffix", "columns", "cause"),
    [
        (".csv", {"prompt": "q"}, "column 'completion'.*--response-column with one of: 'q', 'a'"),
        (".csv", {"prompt": "x", "response": "a"}, "column 'x'.*--prompt-column with one of"),
        (".csv", {"prompt": "q", "response": "Q"}, "the same column"),
        (".csv", {"text": "q", "response": "a"}, "a text or a pair"),
        (".txt", {"prompt": "x", "response": "y"}, "plain text"),
    ],
)
def test_flags_that_name_no_pair_are_refused(written, suffix, columns, cause):
    with pytest.raises(Problem, match=cause):
        records(written("q,a\none,two\n", suffix), **columns)
