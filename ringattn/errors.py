"""The ways in which ringattn fails on purpose."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class RingattnError(Exception):
    """`advice` is for whoever starts the engine, and may name its options. The service's clients get none."""

    def __init__(self, message: str, advice: str = "") -> None:
        super().__init__(message, advice)
        self.message, self.advice = message, advice

    def __str__(self) -> str:
        return f"{self.message} {self.advice}" if self.advice else self.message


class InputError(RingattnError, ValueError):
    """A mistake that the user can correct. Every rank raises it, and an open engine stays usable."""


class NotFoundError(InputError):
    """The input names a document or a model that is not there."""


class ContextLengthError(InputError):
    """More tokens than the model, or an empty KV cache, can take."""

    @classmethod
    def of(cls, subject: str, length: int, limit: int, advice: str) -> "ContextLengthError":
        # Clients such as LiteLLM know this error by the second sentence.
        return cls(
            f"{subject} {length:,} tokens. This model's maximum context length is {limit:,} tokens.", advice
        )


class NoRoomError(InputError):
    """The KV cache cannot hold a request or a document beside those that are pinned."""


class RequestError(RingattnError, RuntimeError):
    """One request failed through no fault of its input. The others go on, and the engine stays usable."""


class RingError(RingattnError, RuntimeError):
    """A rank died, hung or ran out of memory in the middle of a step. The engine cannot go on."""


class PeerError(RingError):
    """The ring ended because of another rank."""


@contextmanager
def naming_item(index: int, count: int) -> Iterator[None]:
    """Among several inputs, a mistake says which one has it."""
    try:
        yield
    except InputError as error:
        if count == 1:
            raise
        raise type(error)(f"Item {index} of the list: {error.message}", error.advice) from None


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    choices = sorted(known)
    close = get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(choices)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
