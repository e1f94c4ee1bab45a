"""Check a chat's messages, and write them out with the tokenizer's template, as a server does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from labkit.errors import LabError


@dataclass(frozen=True)
class Chat:
    """A conversation, which becomes a text once the tokenizer is known."""

    messages: list[dict[str, Any]]
    tools: Any  # the functions that the model may call, or None
    place: str  # where it was given, for errors


def chat_of(messages: Sequence[Any], tools: Any, place: str) -> Chat:
    """Return a chat from messages in the form of OpenAI's API."""
    if not messages:
        raise LabError(f"The chat in {place} has no messages. Delete it.")
    checked = [_message(each, f"Message {n} in {place}") for n, each in enumerate(messages, 1)]
    return Chat(checked, tools or None, place)


def _message(given: Any, place: str) -> dict[str, Any]:
    """Return a message whose content is a string, which every template takes."""
    if isinstance(given, Mapping) and isinstance(given.get("role"), str):
        content = given.get("content")
        if content is None and given.get("tool_calls"):
            content = ""
        if isinstance(content, list):
            parts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
            if not all(isinstance(part, str) for part in parts):
                raise LabError(f"{place} has a part that is not text, such as an image. Delete it.")
            content = "\n".join(map(str, parts))
        if isinstance(content, str):
            return {**given, "content": content}
    raise LabError(f'{place} must be like {{"role": "user", "content": "Hello"}}.')


def templated(tokenizer: Any, chat: Chat) -> str:
    """Return the chat as the model reads it. One that awaits an answer ends with the cue for it."""
    if not tokenizer.chat_template:
        raise LabError(
            f"There is a chat in {chat.place}, but this tokenizer has no chat template. Use the "
            "model's chat or instruct release, or give plain texts."
        )
    try:
        text = tokenizer.apply_chat_template(
            chat.messages,
            tools=chat.tools,
            add_generation_prompt=chat.messages[-1]["role"] != "assistant",
            tokenize=False,
        )
    except Exception as error:  # a template is the model's own, and may raise anything
        raise LabError(f"The chat template refuses the chat in {chat.place}: {error}") from None
    return str(text)
