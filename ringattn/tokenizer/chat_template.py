"""From messages to the text of a prompt."""

import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from ringattn.errors import InputError, RequestError

Message = dict[str, Any]

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SWITCHES = {"add_generation_prompt", "continue_final_message", "tools", "documents"}
# Chats that bring out a template's markers. It may refuse some of them.
_SAMPLE_ROLES = (("user",), ("system", "user"), ("user", "assistant", "user"), ("user", "assistant", "tool"))


class ChatTemplate:
    def __init__(self, wrapper: Any) -> None:
        """`wrapper` is the tokenizer of transformers."""
        self._wrapper = wrapper
        self.source = str(wrapper.chat_template or "")  # of all its templates, where it has several
        # Its own arguments, of which `chat_template` would run code, and the variables that it sets.
        arguments = inspect.signature(wrapper.apply_chat_template).parameters
        self._reserved = {*arguments, *wrapper.special_tokens_map, "messages"} - _SWITCHES

    def render(self, chat: list[Message], options: dict[str, Any], today: datetime | None = None) -> str:
        if not self.source:
            raise InputError("This model has no chat template. Give it a plain prompt instead.")
        if refused := sorted(self._reserved & options.keys()):
            raise InputError(f"chat_template_kwargs cannot set {refused[0]}.")
        try:
            return self._apply(chat, options, today)
        except Exception as error:  # a template is a program, and raises what it likes
            on_purpose = type(error) is TemplateError
            if on_purpose or self.markup(generation_prompt=True):
                raise InputError(f"The chat template refuses these messages: {error!s:.500}") from None
            raise RequestError(f"The model's chat template is damaged: {error!s:.500}") from None

    def markup(self, generation_prompt: bool) -> str:
        """What the template writes around the messages of a few chats."""
        return "".join(self._sample(roles, "a", generation_prompt) for roles in _SAMPLE_ROLES)

    def edits_answers_with(self, marker: str) -> bool:
        text = self._sample(("user", "assistant", "user"), answer := f"x{marker}y", generation_prompt=False)
        return bool(text) and answer not in text

    def _sample(self, roles: Sequence[str], answer: str, generation_prompt: bool) -> str:
        """Empty if the template does not take such a chat."""
        chat = [
            {"role": role, "content": answer if role == "assistant" else "a", "tool_call_id": "123456789"}
            for role in roles
        ]
        with suppress(Exception):
            return self._apply(chat, {"add_generation_prompt": generation_prompt})
        return ""

    def _apply(self, chat: list[Message], options: dict[str, Any], today: datetime | None = None) -> str:
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        template = self._wrapper.get_chat_template(tools=options.get("tools"))
        if today:  # transformers offers no other way to hold its clock
            template = _CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), template)
        return self._wrapper.apply_chat_template(chat, chat_template=template, tokenize=False, **options)


def plain_messages(messages: Sequence[Message]) -> list[Message]:
    """The chat, checked, with each content as one string, and with `developer` as the system."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a non-empty list of {'role': ..., 'content': ...}.")
    return [_plain(message) for message in messages]


def _plain(message: Any) -> Message:
    if isinstance(message, dict) and isinstance(role := message.get("role"), str):
        content = message.get("content")
        if isinstance(content, list) and all(
            isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
            for part in content
        ):
            content = "\n".join(part["text"] for part in content)
        elif content is None and role == "assistant":  # an answer that ended within its reasoning
            content = ""
        if isinstance(content, str):
            return message | {"role": "system" if role == "developer" else role, "content": content}
    raise InputError("Each message needs a role, and content that is text or a list of text parts.")
