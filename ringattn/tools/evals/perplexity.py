"""Loss by position in a text, under several settings."""

import logging
import math
import time
from itertools import islice, pairwise
from statistics import fmean

from matplotlib.figure import Figure

from ringattn.config.engine import EngineOptions
from ringattn.config.model import ModelConfig
from ringattn.engine.blocking import BlockingEngine
from ringattn.engine.executor import Executor
from ringattn.errors import InputError
from ringattn.tokenizer.inputs import InputProcessor
from ringattn.tools.results import Results, log_axis, print_table

log = logging.getLogger(__name__)


def run(
    executor: Executor,
    settings: dict[str, EngineOptions],
    text: str,
    length: int | None,
    bins: int,
    results: Results,
) -> None:
    processors = {label: InputProcessor(ModelConfig(options)) for label, options in settings.items()}
    wanted = length or min(processor.config.max_model_len for processor in processors.values())
    prompts = {}
    for label, processor in processors.items():  # every setting is checked before any runs
        tokenizer = processor.require_tokenizer()
        tokens = [*tokenizer.encode(""), *islice(tokenizer.encode_plain(text), wanted)]
        if len(tokens) < max(length or 0, 2 * bins) or wanted < 2 * bins:
            raise InputError(
                f"The file has {len(tokens):,} tokens: too few for --length {wanted:,} in {bins} bins."
            )
        prompts[label] = processor.tokens(tokens[:wanted])

    for label, tokens in prompts.items():
        with executor.subgroup(settings[label]) as ranks:
            engine = BlockingEngine(ranks)
            started = time.perf_counter()
            output = engine.score(tokens)
            logprobs = [found.logprob for found in output.prompt_scores]  # from position 1
            edges = [len(tokens) * index // bins for index in range(bins + 1)]
            parts = [
                {"start": start, "stop": stop} | _loss(logprobs[max(start - 1, 0) : stop - 1])
                for start, stop in pairwise(edges)
            ]
            row = {"setting": label, "tokens": len(tokens), "seconds": time.perf_counter() - started}
            row |= {
                "trained_length": ranks.config.arch.rope.trained_length,
                "blocks_kept": output.stats.kept_share,
            }
            results.add(row | _loss(logprobs) | {"bins": parts})
        log.info(f"{label}: perplexity {results.rows[-1]['perplexity']:.2f}")


def _loss(logprobs: list[float]) -> dict[str, float]:
    loss = -fmean(logprobs)
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}


def show(results: Results, figure: Figure) -> None:
    axes, table, first = figure.subplots(), [], results.rows[0]
    for row in results.rows:
        middles = [(part["start"] + part["stop"]) / 2 for part in row["bins"]]
        values = [part["perplexity"] for part in row["bins"]]
        axes.plot(middles, values, "o-", label=row["setting"], markersize=4)
        cells = {f"to {part['stop']:,}": value for part, value in zip(first["bins"], values, strict=True)}
        kept = (
            {"blocks kept": row["blocks_kept"]} if any(other["blocks_kept"] for other in results.rows) else {}
        )
        table.append({"setting": row["setting"], "all": row["perplexity"]} | cells | kept)
    if first["trained_length"] < first["tokens"]:
        axes.axvline(first["trained_length"], color="grey", linestyle=":", label="trained length")
    log_axis(axes.yaxis)
    axes.set(
        xlabel="position", ylabel="perplexity", xlim=(0, first["tokens"]), title="Perplexity by position"
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    print_table(table, dict.fromkeys(list(table[0])[1:], ",.2f") | {"blocks kept": ".1%"})
