"""The sequences that wait, in an order that lets calls share the batch."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator

from ringattn.engine.sequence import Sequence


class RequestQueue:
    """A line for each call. Only the heads of the lines are ever looked at, however long those are."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, OrderedDict[Sequence, None]] = {}

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._lines.get(sequence.request.call, ())

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for line in self._lines.values() for sequence in line)

    def add(self, sequence: Sequence, first: bool = False) -> None:
        line = self._lines.setdefault(sequence.request.call, OrderedDict())
        line[sequence] = None
        line.move_to_end(sequence, last=not first)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.request.call]
        del line[sequence]
        if not line:
            del self._lines[sequence.request.call]

    def next(self, running: Counter[Hashable], before: float) -> Sequence | None:
        """Of the heads that arrived `before` that time, the oldest of a call with the fewest running.

        A call is passed over while its head waits for another sequence.
        """
        heads = (next(iter(line)) for line in self._lines.values())
        return min(
            (head for head in heads if head.request.arrived_at < before and not _waits_for_another(head)),
            key=lambda head: (running[head.request.call], head.request.arrived_at),
            default=None,
        )


def _waits_for_another(sequence: Sequence) -> bool:
    return sequence.waits_while is not None and sequence.waits_while()
