"""The bodies that clients send, after OpenAI's and vLLM's protocols. Any other field is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ringattn.server.errors import ApiError

MOST_CHOICES = 128
_MOST_MESSAGES = 20_000

# fail_fast: a million bad items must not make a million errors.
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Neutral = dict[str, list[Any]]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    ignored: ClassVar[set[str]] = set()  # fields that cannot change the answer
    neutral: ClassVar[Neutral] = {}  # those that are not implemented, with the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _own_fields(cls, data: Any) -> Any:
        """Null counts as absent."""
        if not isinstance(data, dict):
            return data
        given, fields = {key: value for key, value in data.items() if value is not None}, cls.model_fields
        for key, value in given.items():
            if key not in fields and key not in cls.ignored and value not in cls.neutral.get(key, ()):
                raise _not_implemented(key, known=key in cls.neutral)
        return {key: value for key, value in given.items() if key in fields}


def _not_implemented(field: str, known: bool) -> ApiError:
    name, code = ascii(field[:100])[1:-1], "unsupported_parameter" if known else "unknown_parameter"
    return ApiError(400, f"{name} is not implemented. Leave it out.", code, name)


def _each(names: str, *values: Any) -> Neutral:
    return {name: list(values) for name in names.split()}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    ignored: ClassVar = {"include_obfuscation"}


class Generation(Body):
    model: str | None = None
    document: str | None = Field(None, description="The id of a document, whose text goes before the prompt.")
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16), Field(fail_fast=True)] | None = None
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    ignored: ClassVar = {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "session_id"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"),
        *("priority", "stream_interval", "spaces_between_special_tokens", "include_reasoning"),
        # Each of these only qualifies something that is refused.
        *("length_penalty", "early_stopping", "truncation_side", "parallel_tool_calls"),
        *("guided_decoding_backend", "guided_whitespace_pattern", "routed_experts_prompt_start"),
        *("media_io_kwargs", "mm_processor_kwargs", "mm_payload", "return_mm_kwargs"),
    }
    neutral: ClassVar = (
        _each("presence_penalty frequency_penalty min_p min_tokens", 0)
        | _each("logit_bias vllm_xargs kv_transfer_params ec_transfer_params", {})
        | _each("stop_token_ids bad_words logprob_token_ids logits_processors", [])
        | _each("use_beam_search include_stop_str_in_output watermarking return_prompt_text", False)
        | _each(
            "return_token_ids return_tokens_as_token_ids return_token_offsets return_weight_versions", False
        )
        | _each("truncate_prompt_tokens allowed_token_ids prompt_logprobs structured_outputs cache_salt")
        | _each("guided_json guided_regex guided_choice guided_grammar")
        | {"skip_special_tokens": [True], "response_format": [{"type": "text"}]}
    )

    @model_validator(mode="after")
    def _keeps_every_choice(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise _not_implemented("best_of", known=True)
        return self


class CompletionBody(Generation):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)

    neutral: ClassVar = Generation.neutral | {"suffix": [""], "add_special_tokens": [True]}

    @property
    def prompts(self) -> list[Any]:
        listed = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if listed else [self.prompt]


class TextPart(Body):
    type: Literal["text", "input_text", "output_text"]
    text: str

    ignored: ClassVar = {"cache_control", "prompt_cache_breakpoint", "annotations", "id", "uuid"}
    neutral: ClassVar = _each("image_url input_audio video_url file refusal thinking")


class ChatMessage(Body):
    """The template gets all its fields, and may read them."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart | str], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    # What servers, clients and gateways add to an answer, which then comes back in the history.
    ignored: ClassVar = {
        *("id", "annotations", "refusal", "parsed", "cache_control", "prompt_cache_breakpoint"),
        *("provider_specific_fields", "thinking_blocks", "reasoning_details"),
    }
    neutral: ClassVar = (
        _each("tool_calls tools images", []) | _each("function_call audio") | {"prefix": [False]}
    )

    def plain(self) -> dict[str, Any]:
        message = self.model_dump(exclude={"content"}, exclude_none=True)
        if not isinstance(self.content, list):
            return message | {"content": self.content}
        texts = (part if isinstance(part, str) else part.text for part in self.content)
        return message | {"content": [{"type": "text", "text": text} for text in texts]}


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=_MOST_MESSAGES), Field(fail_fast=True)]
TemplateOption = bool | int | float | Annotated[str, Field(max_length=2**16)] | None


class Chat(Body):
    """The fields that decide a chat's prompt, beside its messages."""

    chat_template_kwargs: Annotated[dict[str, TemplateOption], Field(max_length=32)] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    neutral: ClassVar = _each("tools functions documents", []) | _each("chat_template reasoning_effort")

    @property
    def template_options(self) -> dict[str, Any]:
        switches = self.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
        )
        return switches | self.chat_template_kwargs


class ChatBody(Generation, Chat):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)

    neutral: ClassVar = (
        Generation.neutral
        | Chat.neutral
        | _each("tool_choice function_call", "none", "auto")
        | _each("echo add_special_tokens", False)
        | _each("audio web_search_options moderation thinking_token_budget")
        | {"modalities": [["text"]], "verbosity": ["medium"]}
    )


class TokenizeBody(Chat):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None

    ignored: ClassVar = Generation.ignored
    neutral: ClassVar = Chat.neutral | {"return_token_strs": [False]}


class DocumentBody(Body):
    model: str | None = None
    text: str | TokenIds = Field(description="The document, or its token ids.")
    system: str | None = Field(None, description="The system message of chats about it.")
    raw: bool = Field(False, description="Prefill it for /v1/completions instead of chats.")

    ignored: ClassVar = {"user", "request_id"}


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
