"""Turns messages, tools and tool calls, in OpenAI's or ShareGPT's form, into those of a chat template."""

import re
from typing import Any

from dpgrad.cli.formats.kinds import Message
from dpgrad.cli.formats.values import as_json, is_filled, members_of, parsed, text_of
from dpgrad.cli.problems import Problem
from dpgrad.spelling import spelled

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "agent", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_CONTENTS = ("content", "value", "text")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_WEIGHTS = ("weight", "train", "training", "loss", "loss_mask")  # Whether an answer is learned.
# These change what a message means too, and have no place in a record.
_UNUSED = {"reasoning", "reasoning_content", "thinking", "refusal", "masked", "train_detail"}
_UNUSED |= {"tools", "functions", "function_calls", "context", "image", "images", "audio"}
_FORM = 'Write each message as {"role": "user", "content": "..."}.'


def looks_like_messages(text: str) -> bool:
    start = re.match(r"""\s*+\[\s*+\{\s*+["']""", text)
    return bool(start and re.search(r"""["'](role|from)["']\s*:""", text, re.IGNORECASE))


def is_message(value: Any) -> bool:
    return isinstance(value, tuple) and any(key.casefold() in ("role", "from") for key, _ in value)


def is_written_object(value: Any) -> bool:
    """Parquet holds messages that differ in their keys' types as one string of JSON each."""
    return isinstance(value, str) and value.startswith('{"')


def to_messages(where: str, items: list[Any]) -> list[Message]:
    """Every message, also those without text."""
    return [_message(f"{where}, message {number}", item) for number, item in enumerate(items, 1)]


def history_of(where: str, name: str, value: Any, hint: str) -> list[Message]:
    """Earlier turns: a list of messages, or of questions with their answers."""
    turns = parsed(where, repr(name), value, hint)
    if isinstance(turns, list) and all(map(is_message, turns)):
        return to_messages(f"{where}, {name}", turns)
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise Problem(
            f"{where}: {name!r} is no list of earlier turns. Write each as [question, answer].{hint}"
        )
    said = (text_of(where, f"turn in {name!r}", text, hint) for turn in turns for text in turn)
    return [Message(("user", "assistant")[number % 2], text) for number, text in enumerate(said)]


def tools_of(where: str, columns: list[tuple[str, Any, str]]) -> list[Message]:
    """One message for the tools of all these columns, if they have any."""
    tools = []
    for name, value, hint in columns:
        for item in _listed(parsed(where, repr(name), value, hint)):
            tool = parsed(where, f"a tool in {name!r}", item, hint)
            function = members_of(where, tool).get("function") or tool
            if not isinstance(members_of(where, function).get("name"), str):
                raise Problem(f"{where}: a tool in {name!r} has no name. Give each its name.{hint}")
            tools.append({"type": "function", "function": {k: v for k, v in function if k != "type"}})
    return [Message("tools", as_json(tools))] if tools else []


def _message(where: str, item: Any) -> Message:
    members = members_of(where, parsed(where, "it", item) if is_written_object(item) else item)
    name = members.get("role") or members.get("from")
    if not isinstance(name, str):
        raise Problem(f"{where} has no role. {_FORM}")
    name = name.strip().casefold()
    if (role := _ROLES.get(name)) is None:
        raise Problem(f"{where} has the role {name[:40]!r}. Rename it to system, user, assistant or tool.")
    for key in sorted(_UNUSED.intersection(members)):
        if members[key] and is_filled(members[key]) and (key != "masked" or role == "assistant"):
            raise Problem(
                f"{where} has {key!r}, which would be lost. Move it into the content, or remove it."
            )
    content = next((members[key] for key in _CONTENTS if members.get(key) is not None), None)
    calls = _listed(
        parsed(where, "tool_calls", members.get("tool_calls") or members.get("function_call") or None)
    )
    if name == "function_call":
        content, calls = None, _listed(parsed(where, "the function_call", content))
    elif not calls and len(members) > 1 and members.keys().isdisjoint(_CONTENTS):
        raise Problem(f"{where} has no content. {_FORM}")
    if calls and role != "assistant":
        raise Problem(f"{where} has tool_calls, and the role {name!r}. Give them to an assistant's message.")
    more: dict[str, Any] = {"tool_calls": [_call(where, call) for call in calls]} if calls else {}
    if role == "tool":
        more = {key: members[key] for key in ("tool_call_id", "name") if members.get(key)}
        if isinstance(content, tuple | list) and not (content and all(map(_is_part, _listed(content)))):
            content = as_json(content)
    text = "".join(_text(where, part) for part in _listed(content))
    return Message(
        role, text, as_json(more) if more else "", role != "assistant" or _is_learned(where, members)
    )


def _is_learned(where: str, members: dict[str, Any]) -> bool:
    weights = {key: spelled(str(members[key])) for key in _WEIGHTS if is_filled(members.get(key))}
    for key, weight in weights.items():
        if weight not in ("0", "1", "false", "true"):
            raise Problem(
                f"{where} has the {key} {weight[:40]}, and an answer is learned or not. Give it 1 or 0."
            )
    return members.get("label") is not False and {*weights.values()} <= {"1", "true"}


def _call(where: str, item: Any) -> dict[str, Any]:
    call = members_of(where, parsed(where, "a tool call", item))
    function = members_of(where, call["function"]) if call.get("function") else call
    arguments = function.get("arguments") or function.get("parameters") or function.get("args") or ()
    arguments = parsed(where, "'arguments' of a tool call", arguments)
    if (
        not is_filled(name := function.get("name"))
        or not isinstance(name, str)
        or not isinstance(arguments, tuple)
    ):
        raise Problem(f'{where} has a tool call of another form. Write {{"name": "...", "arguments": {{}}}}.')
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _is_part(value: Any) -> bool:
    """Whether it is a part of a content, which a tool's result need not be."""
    keys = {key for key, _ in value} if isinstance(value, tuple) else set()
    return len(keys) == 2 and "type" in keys and not keys.isdisjoint(_CONTENTS)


def _text(where: str, part: Any) -> str:
    if isinstance(part, tuple):
        members = members_of(where, part)
        if (kind := members.get("type")) not in _TEXT_PARTS:
            raise Problem(
                f"{where} has a part of type {str(kind)[:40]!r}, and only text is trained on. Remove the "
                "part, or the conversation."
            )
        texts = [members[key] for key in _CONTENTS if members.get(key) is not None]
        if len(texts) > 1 or (not texts and members.keys() - {"type", *_CONTENTS}):
            raise Problem(f'{where} has a part of another form. Write {{"type": "text", "text": "..."}}.')
        part = texts[0] if texts else None
    return text_of(where, "content", part)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
