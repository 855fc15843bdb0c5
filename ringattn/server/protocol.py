"""The bodies that clients send. A field that is not listed here is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_CHOICES = 128

# fail_fast: a million bad items must not make a million errors.
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
# Parameters that are not implemented take only the value that changes nothing.
Zero = Annotated[float, Field(ge=0, le=0)]
Empty = Annotated[list[Any], Field(max_length=0)]
_NEUTRAL_ONLY = {
    *(
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "min_p",
        "logit_bias",
        "best_of",
        "suffix",
    ),
    *("tools", "tool_choice", "tool_calls", "response_format", "store"),
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        unknown = next((key for key in given if key not in cls.model_fields), None)
        if unknown is not None:
            raise ValueError(f"{unknown!a:.100} is not implemented")
        return given


def explain(errors: list[dict[str, Any]]) -> tuple[str, str | None]:
    """One message for pydantic's errors, and the parameter at fault. It never quotes the input."""
    error = max(
        errors, key=lambda error: len(error["loc"])
    )  # of a union's branches, the one that got furthest
    place = [str(step) for step in error["loc"][1:] if isinstance(step, int) or step.isidentifier()]
    if error["type"] == "json_invalid" or (not place and error["type"] != "value_error"):
        return "The body must be a JSON object, sent with Content-Type: application/json.", None
    if refused := _NEUTRAL_ONLY.intersection(place):
        return f"{min(refused)} is not implemented. Leave it out.", place[0]
    message = error["msg"].removeprefix("Value error, ")
    return (f"{'.'.join(place)}: {message}.", place[0]) if place else (f"{message}.", None)


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class Generation(Body):
    model: str | None = None
    document: str | None = Field(None, description="The id of a document, whose text goes before the prompt.")
    max_tokens: int | None = Field(None, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16), Field(fail_fast=True)] | None = None
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    presence_penalty: Zero = 0
    frequency_penalty: Zero = 0
    min_p: Zero = 0
    repetition_penalty: float = Field(1, ge=1, le=1)
    logit_bias: dict[str, Any] = Field({}, max_length=0)
    # These cannot change an answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


class CompletionBody(Generation):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        listed = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if listed else [self.prompt]


class TextPart(Body):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    name: str | None = None
    tool_calls: Empty = []
    annotations: Empty = []

    def plain(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(include={"content", "name"}, exclude_none=True) | {"role": role}


class TextFormat(Body):
    type: Literal["text"]


Messages = Annotated[list[ChatMessage], Field(min_length=1), Field(fail_fast=True)]
TemplateOptions = Annotated[dict[str, bool | int | float | str | None], Field(max_length=32)]


class ChatBody(Generation):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    chat_template_kwargs: TemplateOptions = {}
    tools: Empty = []
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = True
    response_format: TextFormat | None = None
    store: Literal[False] = False


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    chat_template_kwargs: TemplateOptions = {}


class DocumentBody(Body):
    model: str | None = None
    text: str | TokenIds = Field(description="The document, or its token ids.")
    system: str | None = Field(None, description="The system message of chats about it.")
    raw: bool = Field(False, description="Prefill it for /v1/completions instead of chats.")


class DocumentObject(BaseModel):
    id: str
    object: Literal["document"] = "document"
    created: int
    status: Literal["prefilling", "ready", "failed"]
    tokens: int
    prefilled_tokens: int
    error: str | None


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail
