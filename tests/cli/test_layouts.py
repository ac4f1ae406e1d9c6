"""The layouts of public instruction data, and the columns that change what a record means."""

import json

import pytest

from dpgrad.cli.finetune.output import digest_of
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Message, Pair, read_prompts
from tests.cli.data_files import ANSWERED, ASKED, CHAT, SUFFIXES, records

every_format = pytest.mark.parametrize("suffix", SUFFIXES)
READ = (Message("user", "Hi"), Message("assistant", "Hello"))
BRIEF = Message("system", "Be brief.")
ALPACA = {"instruction": "Translate.", "input": "Hund", "output": "dog"}
JOINED = Pair("Translate.\n\nHund", "dog")
TOOLS = [
    {"name": name, "parameters": {"type": "object", "properties": {key: {"type": "string"}}}}
    for name, key in [("weather", "city"), ("parcel", "code")]
]
OPENAI_TOOLS = [{"type": "function", "function": tool} for tool in TOOLS]
CALL = {"name": "weather", "arguments": {"city": "Köln"}}


@every_format
def test_alpacas_input_system_and_history_are_part_of_the_pair(written, capsys, suffix):
    rows = [ALPACA, ALPACA | {"input": ""}, ALPACA | {"system": "Be brief.", "history": [["Hi", "Hello"]]}]
    expected = [JOINED, Pair("Translate.", "dog"), JOINED._replace(before=(BRIEF, *READ))]
    path = written([*rows, ALPACA | {"input": None, "system": "", "history": []}], suffix)
    assert records(path) == records(path, prompt="instruction", response="output") == [*expected, expected[1]]
    assert not capsys.readouterr().err


@every_format
def test_dollys_context_is_part_of_the_prompt(written, suffix):
    row = {"instruction": "Translate.", "context": "Hund", "response": "dog", "category": "closed_qa"}
    assert records(written([row], suffix)) == [JOINED]


@every_format
def test_generate_joins_a_prompt_as_training_does(written, suffix):
    path = written([ALPACA | {"text": "Translate. Hund: dog", "label": False}], suffix)
    assert read_prompts(path, None) == read_prompts(path, "instruction") == [JOINED.prompt]
    path = written([ALPACA | {"system": "Be brief."}], suffix)
    with pytest.raises(Problem, match="'system' would be left out.*--ignore-column system"):
        read_prompts(path, None)
    assert read_prompts(path, None, ignored=("system",)) == [JOINED.prompt]


def test_a_named_prompt_keeps_its_instruction_once(written):
    assert records(written([ALPACA]), prompt="input", response="output") == [JOINED]
    ready = "Task: Translate. Word: Hund"
    assert records(written([ALPACA | {"prompt": ready}]), prompt="prompt", response="output") == [
        Pair(ready, "dog")
    ]


@every_format
def test_a_ready_made_text_is_read_if_it_holds_the_pair(written, capsys, suffix):
    text = "### Instruction:\nTranslate.\n\n### Input:\nHund\n\n### Response:\ndog"
    path = written([ALPACA | {"text": text}], suffix)
    assert records(path) == [text]
    assert "pass --prompt-column instruction --response-column output" in capsys.readouterr().err
    assert records(path, ignored=("text",)) == [JOINED]
    with pytest.raises(Problem, match="'input' would be left out"):
        records(written([ALPACA | {"text": text.replace("Hund", "")}], suffix))


@every_format
@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"text": "Other", "messages": CHAT}, "--text-column text, or --text-column messages"),
        ({"text": "", "messages": CHAT}, "--text-column text, or --text-column messages"),
        (
            ALPACA | {"text": "Other"},
            "--text-column text, or --prompt-column instruction --response-column output",
        ),
        ({"prompt": "a", "completion": "b", "response": "c"}, "column completion, or .*column response"),
        (
            {"prompt": "Hi", "response": "Bye", "conversation": CHAT},
            "response, or --text-column conversation",
        ),
    ],
)
def test_two_records_in_one_row_are_refused_with_both_flags(written, suffix, row, flags):
    with pytest.raises(Problem, match=flags):
        records(written([row], suffix))


def test_a_flag_chooses_between_two_records(written):
    path = written([{"text": "Other", "messages": CHAT, "system": "Be brief."}])
    assert records(path, text="text") == ["Other"] and records(path, text="messages") == [(BRIEF, *READ)]


@every_format
def test_columns_that_change_nothing_are_passed_over(written, suffix):
    pair = {"prompt": "a", "completion": "b", "conversation": "c17", "label": "billing", "weight": 1.0}
    assert records(written([pair], suffix)) == [Pair("a", "b")]
    assert records(written([{"text": "a", "label": False}], suffix)) == ["a"]
    row = {
        "messages": [{"role": "system", "content": "Be brief."}, *CHAT],
        "system": "Be brief.",
        "label": True,
    }
    assert records(written([row], suffix)) == [(BRIEF, *READ)]


@every_format
@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": CHAT, "label": False}, "label"),
        ({"prompt": "a", "completion": "b", "Label": 0}, "Label"),
        (ALPACA | {"kto_tag": False}, "kto_tag"),
        (ALPACA | {"weight": 0}, "weight"),
        (ALPACA | {"history": "Asthma since 2019"}, "history"),
        (ALPACA | {"choices": ["cat", "cow"]}, "choices"),
        ({"messages": CHAT, "images": ["a.png"]}, "images"),
        ({"messages": CHAT, "context": "A manual"}, "context"),
        ({"messages": [{"role": "system", "content": "One"}, *CHAT], "system": "Two"}, "system"),
        ({"text": "Thanks", "context": "A manual"}, "context"),
    ],
)
def test_a_column_that_would_be_lost_is_refused_by_name(written, suffix, row, name):
    path = written([row], suffix)
    with pytest.raises(Problem, match=f"'{name}'.*--ignore-column {name}"):
        records(path)
    rest = {key: value for key, value in row.items() if key != name}
    assert records(path, ignored=(name,)) == records(written([rest], suffix))


@every_format
@pytest.mark.parametrize("row", [{"prompt": "Hi"}, {"prompt": "Hi", "response": "Yes"}, {"messages": CHAT}])
def test_preferences_are_refused_until_a_side_is_named(written, suffix, row):
    path = written([row | {"chosen": "Hello", "rejected": "Go away"}], suffix)
    with pytest.raises(Problem, match="has 'chosen' and 'rejected'.*--response-column"):
        records(path)
    if "prompt" in row:
        assert records(path, prompt="prompt", response="chosen") == [Pair("Hi", "Hello")]


@every_format
@pytest.mark.parametrize("layout", ["ShareGPT", "OpenAI"])
def test_tools_and_their_calls_are_part_of_the_conversation(written, suffix, layout):
    if layout == "ShareGPT":
        turns = [("human", "Hi"), ("function_call", json.dumps(CALL)), ("observation", "9"), ("gpt", "Hello")]
        row = {"conversations": [{"from": role, "value": value} for role, value in turns]}
        row |= {"system": "Be brief.", "tools": json.dumps(TOOLS)}
        named, result = {}, ""
    else:
        named, result = {"id": "c1"}, '{"tool_call_id": "c1"}'
        call = named | {"type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
        turns = [{"role": "assistant", "content": None, "tool_calls": [call]}]
        turns += [{"role": "tool", "tool_call_id": "c1", "content": "9"}]
        row = {"messages": [{"role": "system", "content": "Be brief."}, ASKED, *turns, ANSWERED]}
        row |= {"tools": OPENAI_TOOLS, "parallel_tool_calls": False}
    ((tools, system, asked, called, *rest),) = records(written([row], suffix))
    assert (tools.role, json.loads(tools.content)) == ("tools", OPENAI_TOOLS)
    assert json.loads(called.calls) == {"tool_calls": [named | {"type": "function", "function": CALL}]}
    assert [system, asked, called[:2], *rest] == [
        BRIEF,
        READ[0],
        ("assistant", ""),
        Message("tool", "9", result),
        READ[1],
    ]


@every_format
def test_an_answer_of_weight_0_is_kept_and_not_learned(written, suffix):
    unlearned = [ASKED | {"weight": 0}, ANSWERED | {"weight": 0}]
    rows = [{"messages": [*unlearned, ASKED, ANSWERED | {"weight": 1}]}, {"messages": unlearned}]
    assert records(written(rows, suffix)) == [(READ[0], READ[1]._replace(learned=False), *READ)]


def test_a_run_that_the_release_began_finds_the_same_records(written):
    """The digest is the one that the release took of this file."""
    rows = [{"text": "Café"}, {"prompt": "a", "completion": "b'"}, {"messages": CHAT}]
    found = records(written(rows))
    assert (
        digest_of([*found, *((record, "ann") for record in found)])
        == "a175dbfde9183707ba7e8b3ecd1c5b8bea6755b1d42ffdf8964dd548889fa868"
    )
    assert len({digest_of([pair]) for pair in (JOINED, JOINED._replace(before=(BRIEF,)))}) == 2
