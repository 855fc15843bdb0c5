"""Made-up documents in which to hide facts."""

from collections.abc import Iterator
from random import Random

_PEOPLE = (
    "The ferryman",
    "A young surveyor",
    "The baker",
    "An old shepherd",
    "The schoolteacher",
    "A pedlar",
)
_DEEDS = ("walked past", "stopped beside", "sketched", "waited near", "talked about", "looked across at")
_PLACES = (
    "the mill pond",
    "the north bridge",
    "the orchard wall",
    "the market hall",
    "the old quarry",
    "the weir",
)
_TIMES = ("before sunrise", "in the late morning", "after the rain", "towards evening", "on market day")
_ASIDES = (
    "The wind had dropped, and the river ran slowly.",
    "Smoke rose from the chimneys along the lane.",
    "A cart went by with a load of timber.",
    "The swallows were back under the eaves.",
    "Nobody in the valley was in a hurry.",
    "The hedges had not been cut since spring.",
    "Far off, a dog barked and then gave up.",
)


def village_sentences(random: Random) -> Iterator[str]:
    """Endless prose without a digit in it. Each sentence ends in its own space or line break."""
    while True:
        for _ in range(random.randint(2, 4)):
            yield " ".join(map(random.choice, (_PEOPLE, _DEEDS, _PLACES, _TIMES))) + ". "
        yield random.choice(_ASIDES) + "\n\n"
