"""The same prompts under a baseline and a candidate, side by side."""

import logging
from statistics import fmean

from matplotlib.figure import Figure

from ringattn.config.engine import EngineOptions
from ringattn.config.model import ModelConfig
from ringattn.config.tools import CompareOptions
from ringattn.engine.blocking import BlockingEngine
from ringattn.engine.executor import Executor
from ringattn.tokenizer.inputs import InputProcessor
from ringattn.tools.evals.cases import Case
from ringattn.tools.results import Results, Row, print_table

log = logging.getLogger(__name__)

SIDES = ("baseline", "candidate")


def run(
    executor: Executor,
    sides: list[EngineOptions],
    cases: list[Case],
    options: CompareOptions,
    results: Results,
) -> None:
    processors = [InputProcessor(ModelConfig(side)) for side in sides]
    prompts = [[case.tokens(processor, options.raw) for case in cases] for processor in processors]
    references: list[tuple[list[int], list[float]]] = []  # the baseline's answers, and its scores of them
    for side, settings, tokens in zip(SIDES, sides, prompts, strict=True):
        with executor.subgroup(settings) as ranks:
            engine = BlockingEngine(ranks)
            for index, (case, prompt) in enumerate(zip(cases, tokens, strict=True)):
                out = engine.generate(prompt, max_tokens=options.max_tokens)
                divergence = None
                if side == "baseline":
                    references.append((out.token_ids, _scores(engine, prompt, out.token_ids)))
                elif prompt == prompts[0][index]:  # else the two have different tokenizers
                    answer, theirs = references[index]
                    gaps = [abs(a - b) for a, b in zip(_scores(engine, prompt, answer), theirs, strict=False)]
                    divergence = fmean(gaps) if gaps else None
                row = {"side": side, "line": case.line, "id": case.name, "prompt_tokens": len(prompt)}
                row |= {"answer": out.text, "correct": case.is_correct(out.text), "divergence": divergence}
                results.add(
                    row
                    | {
                        "seconds": out.total_s,
                        "cached_tokens": out.cached_tokens,
                        "blocks_kept": out.blocks_kept,
                    }
                )
                log.info(f"{side}: {index + 1} of {len(cases)}")
    results.facts["summary"] = summary(results.rows)


def _scores(engine: BlockingEngine, prompt: list[int], answer: list[int]) -> list[float]:
    tokens = (prompt + answer)[: engine.core.config.max_model_len]
    return [found.logprob for found in engine.score(tokens, first=len(prompt)).prompt_scores]


def summary(rows: list[Row]) -> Row:
    pairs = [pair for pair in _pairs(rows) if pair[1]]
    figures = {}
    for index, side in enumerate(SIDES):
        figures[f"{side}_accuracy"] = _mean([pair[index]["correct"] for pair in pairs])
        figures[f"{side}_seconds"] = sum(pair[index]["seconds"] for pair in pairs)
    figures["agreement"] = _mean([old["answer"] == new["answer"] for old, new in pairs])
    return figures | {"divergence": _mean([new["divergence"] for _, new in pairs])}


def breaches(figures: Row, options: CompareOptions) -> list[str]:
    found = []
    if options.max_drop is not None:
        drop = figures["baseline_accuracy"] - figures["candidate_accuracy"]
        if drop > options.max_drop + 1e-9:
            found.append(f"Accuracy drops by {drop:.3g}, more than --max-drop {options.max_drop}.")
    if options.min_agreement is not None and figures["agreement"] < options.min_agreement:
        found.append(
            f"Agreement is {figures['agreement']:.3g}, below --min-agreement {options.min_agreement}."
        )
    if options.max_divergence is not None:
        if figures["divergence"] is None:
            found.append("--max-divergence cannot be checked: the two sides tokenize differently.")
        elif figures["divergence"] > options.max_divergence:
            found.append(
                f"Divergence is {figures['divergence']:.3g}, above --max-divergence {options.max_divergence}."
            )
    return found


def show(results: Results, figure: Figure) -> None:
    pairs, figures = _pairs(results.rows), summary(results.rows)
    table = [
        {
            "id": old["id"][:20],
            "tokens": old["prompt_tokens"],
            "baseline": _brief(old),
            "candidate": _brief(new),
        }
        | {"same": "-" if not new else "yes" if old["answer"] == new["answer"] else "no"}
        | {"divergence": new.get("divergence")}
        for old, new in pairs
    ]
    print_table(table, {"tokens": ",", "divergence": ".3f"})
    print()
    headed = {key.replace("_", " "): value for key, value in figures.items()}
    print_table(
        [headed], {key: ".0%" if key.endswith(("accuracy", "agreement")) else ".3g" for key in headed}
    )

    above, below = figure.subplots(2, sharex=True)
    places = range(len(pairs))
    for index, side in enumerate(SIDES):
        seconds = [pair[index].get("seconds", 0) for pair in pairs]
        below.bar([place + 0.4 * index - 0.2 for place in places], seconds, 0.4, label=side)
    colours = ["tab:red" if old["correct"] and new.get("correct") is False else "grey" for old, new in pairs]
    above.bar(places, [new.get("divergence") or 0 for _, new in pairs], color=colours)
    above.set(ylabel="divergence, nats a token", title="Red: only the baseline was correct")
    below.set_xticks(places, [str(old["line"]) for old, _ in pairs], fontsize="x-small")
    below.set(ylabel="seconds", xlabel="line")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)


def _pairs(rows: list[Row]) -> list[tuple[Row, Row]]:
    """Each baseline row, with the candidate's if that has finished."""
    candidates = {row["line"]: row for row in rows if row["side"] == "candidate"}
    return [(row, candidates.get(row["line"], {})) for row in rows if row["side"] == "baseline"]


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _brief(row: Row) -> str:
    mark = {True: "right: ", False: "WRONG: ", None: ""}[row.get("correct")]
    return mark + row.get("answer", "-").strip()[:32]
