"""What rank 0 tells the others. Commands are typed data, and travel as JSON."""

from typing import Any, NamedTuple, get_args

from ringattn.attention.layout import Layout


class Load(NamedTuple):
    options: dict[str, Any]


class Allocate(NamedTuple):
    segment: int
    layout: Layout
    copy: tuple[int, int] | None = (
        None  # a segment with the same start, and the position up to which to copy it
    )


class Shrink(NamedTuple):
    segment: int
    stop: int


class Append(NamedTuple):
    """New tokens at the end of one sequence."""

    path: list[
        tuple[int, int]
    ]  # its segments, each with the position where it leaves it, new tokens included
    tokens: list[int]
    rope_length: int  # decides the RoPE frequencies
    wants_logits: bool  # of the last token
    targets: list[int]  # tokens to score: those that follow the new ones from index `first_scored` on
    first_scored: int
    top: int  # likeliest alternatives to list with each score

    @property
    def positions(self) -> range:
        return range(self.path[-1][1] - len(self.tokens), self.path[-1][1])


class Extend(NamedTuple):
    """With `rotates`, one sequence's chunk is spread over the ranks. Otherwise each rank runs every token."""

    appends: list[Append]
    rotates: bool
    sparse: bool = False


class Save(NamedTuple):
    folder: str
    path: list[tuple[int, int]]
    salt: int


class Restore(NamedTuple):
    segment: int
    folder: str
    parts: list[dict[str, Any]]
    salt: int


class Digest(NamedTuple):
    """Asks for a hash of each weight tensor."""


class Report(NamedTuple):
    """Asks each rank for its figures, which also proves that it is alive."""


class Probe(NamedTuple):
    """A benchmark's work for every rank: a function of `probes`, by name."""

    name: str
    arguments: list[int]


class Subgroup(NamedTuple):
    """The first `size` ranks form another executor until that closes. The rest wait."""

    size: int


class Reply(NamedTuple):
    """Ends a call that every rank of a script made, with rank 0's result or its InputError."""

    value: Any
    error: str | None = None


class Close(NamedTuple):
    pass


Command = (
    Load | Allocate | Shrink | Extend | Save | Restore | Digest | Report | Probe | Subgroup | Reply | Close
)

_BY_NAME = {kind.__name__: kind for kind in get_args(Command)}


def encode(command: Command) -> list[Any]:
    if isinstance(command, Allocate):
        return ["Allocate", command.segment, command.layout.as_list(), command.copy]
    return [type(command).__name__, *command]


def decode(message: list[Any]) -> Command:
    command = _BY_NAME[message[0]](*message[1:])
    if isinstance(command, Allocate):
        return command._replace(layout=Layout(*message[2]))
    if isinstance(command, Extend):
        return command._replace(appends=[Append(*append) for append in command.appends])
    return command
