"""Can the model find a pass code, at each depth of each length?"""

import logging
import re
from collections.abc import Iterator
from itertools import cycle, islice
from random import Random
from statistics import mean
from typing import NamedTuple

from matplotlib.figure import Figure

from ringattn.config.tools import NeedleOptions
from ringattn.engine.blocking import BlockingEngine
from ringattn.errors import InputError
from ringattn.tokenizer.inputs import InputProcessor
from ringattn.tokenizer.token_ids import common_length
from ringattn.tools.haystack import village_sentences
from ringattn.tools.results import Results, Row, print_table

log = logging.getLogger(__name__)

ANSWER_TOKENS = 10
_OWNERS = (
    *(
        "library",
        "harbour",
        "castle",
        "garden",
        "museum",
        "factory",
        "hospital",
        "station",
        "theatre",
        "temple",
    ),
    *(
        "kitchen",
        "airport",
        "bank",
        "prison",
        "palace",
        "school",
        "farm",
        "hotel",
        "tower",
        "stadium",
        "zoo",
        "mine",
    ),
)


class Trial(NamedTuple):
    mode: str
    depth: float | None  # None for the control, whose needle is not there
    code: str
    prompt: list[int]


class Trials:
    """Prompts of exact lengths. All begin with the same haystack, so that they share their prefixes."""

    def __init__(
        self, processor: InputProcessor, text: str | None, longest: int, options: NeedleOptions
    ) -> None:
        self._processor, self._options, self._tokenizer = processor, options, processor.require_tokenizer()
        text = text or "".join(islice(village_sentences(Random(options.seed)), longest // 6 + 1))
        self._digits = set(re.findall(r"\d+", text))
        self._hay = list(islice(cycle(self._tokenizer.encode_plain(text)), longest))

    def at(self, length: int, depths: list[float]) -> Iterator[Trial]:
        if "several" in self._options.modes and len(depths) + self._options.distractors >= len(_OWNERS):
            raise InputError(f"Depths and distractors together may be at most {len(_OWNERS) - 1}.")
        for mode in self._options.modes:
            for trial in range(self._options.trials):
                random = Random(f"{self._options.seed} {length} {mode} {trial}")
                codes = (
                    code
                    for code in map(str, random.sample(range(10_000, 100_000), 9999))
                    if code not in self._digits
                )
                if mode == "single":
                    for depth in [None, *depths]:
                        code = next(codes)
                        planted = [] if depth is None else [(depth, "secret", code)]
                        yield Trial(mode, depth, code, self._prompt(length, planted, "secret", 0))
                    continue
                # One document holds them all, and each question is a follow-up.
                places = depths + [random.random() for _ in range(self._options.distractors)]
                absent, *owners = random.sample(_OWNERS, len(places) + 1)
                planted = [(depth, owner, next(codes)) for depth, owner in zip(places, owners, strict=True)]
                for depth, owner, code in [(None, absent, next(codes)), *planted[: len(depths)]]:
                    yield Trial(mode, depth, code, self._prompt(length, planted, owner, 16))

    def _prompt(
        self, length: int, planted: list[tuple[float, str, str]], asked: str, slack: int
    ) -> list[int]:
        opening, closing = self._frame(asked)
        needles = [
            (depth, list(self._tokenizer.encode_plain(f" The {owner} pass code is {code}.")))
            for depth, owner, code in planted
        ]
        room = length - len(opening) - sum(len(needle) for _, needle in needles)
        # Places must not depend on the question, whose length varies by less than the slack.
        span = room - len(self._frame("secret")[1]) - slack
        if span < 1:
            raise InputError(f"{length} tokens are too few for the needles and the question.")
        tokens = self._hay[: room - len(closing)]
        for depth, needle in sorted(needles, reverse=True):
            place = self._sentence_start(round(depth * span))
            tokens[place:place] = needle
        return opening + tokens + closing

    def _frame(self, asked: str) -> tuple[list[int], list[int]]:
        """The tokens before and after the haystack. The answer is begun, which base and small models need."""
        question, answer = f"\n\nWhat is the {asked} pass code?", f"The {asked} pass code is"

        def around(filler: str) -> list[int]:
            if self._options.raw or not self._tokenizer.has_template:
                return self._processor.tokens(f"{filler}{question} {answer}")
            chat = [{"role": "user", "content": filler + question}, {"role": "assistant", "content": answer}]
            return self._processor.chat_tokens(chat, {"continue_final_message": True})

        one, other = around("A"), around("B")
        return one[: common_length(one, other)], one[-common_length(one[::-1], other[::-1]) :]

    def _sentence_start(self, place: int) -> int:
        earlier = range(place, max(place - 64, 0), -1)
        return next(
            (at for at in earlier if self._tokenizer.spell(self._hay[at - 1]).endswith((".", "!", "?"))),
            place,
        )


def run(
    engine: BlockingEngine, trials: Trials, lengths: list[int], depths: list[float], results: Results
) -> None:
    for length in lengths:
        for trial in trials.at(length, depths):
            out = engine.generate(trial.prompt, max_tokens=ANSWER_TOKENS)
            found = re.findall(r"\d+", out.text)[:1] == [trial.code]
            row = {"mode": trial.mode, "length": out.prompt_tokens, "depth": trial.depth, "found": found}
            row["blocks_kept"] = out.blocks_kept
            results.add(row | {"code": trial.code, "answer": out.text, "cached_tokens": out.cached_tokens})
            log.info(
                f"{trial.mode}, {length:,} tokens, {_place(trial.depth)}: {'found' if found else 'not found'}"
            )


def show(results: Results, figure: Figure) -> None:
    rows, table = results.rows, []
    modes, lengths = (list(dict.fromkeys(row[key] for row in rows)) for key in ("mode", "length"))
    depths = [*sorted({row["depth"] for row in rows} - {None}), None]
    figure.set_size_inches(1.5 + len(modes) * max(3, 0.8 * len(lengths)), 1.6 + 0.45 * len(depths))
    figure.suptitle("Needles found; the control should find none")
    for axes, mode in zip(figure.subplots(1, len(modes), squeeze=False, sharey=True)[0], modes, strict=True):
        cells = [[_found(rows, mode, length, depth) for length in lengths] for depth in depths]
        good = [
            [mean(hit == (depth is not None) for hit in cell) if cell else float("nan") for cell in line]
            for line, depth in zip(cells, depths, strict=True)
        ]
        axes.imshow(good, cmap="RdYlBu", vmin=-0.25, vmax=1.35, aspect="auto")
        for x, length in enumerate(lengths):
            counts = [f"{sum(line[x])}/{len(line[x])}" if line[x] else "-" for line in cells]
            table.append(
                {"mode": mode, "tokens": length} | dict(zip(map(_place, depths), counts, strict=True))
            )
            for y, count in enumerate(counts):
                axes.text(x, y, count, ha="center", va="center")
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(depths)), list(map(_place, depths)))
        axes.set(title=mode, xlabel="tokens")
    print_table(table, {"tokens": ","})


def _found(rows: list[Row], *cell: object) -> list[bool]:
    return [row["found"] for row in rows if (row["mode"], row["length"], row["depth"]) == cell]


def _place(depth: float | None) -> str:
    return "control" if depth is None else f"depth {depth * 100:.4g}%"
