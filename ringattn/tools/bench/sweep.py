"""Runs every measure at every length on every number of ranks, after a self-test of each ring."""

import logging
import platform
from collections import Counter
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import cycle, islice
from random import Random

import torch

from ringattn.attention.backends.contract import tolerance
from ringattn.config.tools import MEASURES, BenchOptions
from ringattn.distributed.devices import core_count
from ringattn.engine.blocking import BlockingEngine
from ringattn.engine.commands import Probe
from ringattn.engine.executor import Executor
from ringattn.errors import RingError
from ringattn.tools.bench.measure import Measurer
from ringattn.tools.results import Results, Row

log = logging.getLogger(__name__)


def sweep(
    executor: Executor,
    options: BenchOptions,
    lengths: list[int],
    rank_counts: list[int],
    text: str | None,
    results: Results,
) -> None:
    config, measures = executor.config, [name for name in MEASURES if name in (options.measure or MEASURES)]
    longest = max(lengths) * (max(rank_counts) if options.scaling == "weak" else 1)
    if measures != ["attention"]:
        extra = options.new_tokens + 1 if {"follow-up", "decode"} & set(measures) else 0
        config.check_length(longest + extra, "The longest run, with any new tokens, has")
    if text is None:
        tokens = Random(0).choices(range(config.arch.vocab_size), k=longest)
    else:
        tokens = list(islice(cycle(executor.processor.require_tokenizer().encode(text)), longest))

    engine = replace(executor.options, num_speculative_tokens=0)  # decode is timed as a step for each token
    versions = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    results.facts |= {"engine": asdict(engine), "bench": asdict(options), "rings": []}
    results.facts["versions"] = versions | {"transformers": version("transformers")}
    for ranks in sorted(rank_counts):
        with executor.subgroup(engine, ranks) as subgroup:
            loaded = BlockingEngine(subgroup)
            ring = _examine(subgroup)
            results.facts["rings"].append(ring)
            for length in lengths:
                measurer = Measurer(
                    loaded, options, tokens[: length * (ranks if options.scaling == "weak" else 1)]
                )
                for measure in measures:
                    row = measurer.row(measure, results.path.parent if options.trace else None)
                    row |= {"series": length, "oversubscribed": ring["oversubscribed"]}
                    results.add(row | {"efficiency": _efficiency(row, results.rows)})
                    log.info(f"{measure} at {row['length']:,} tokens on {ranks}: {row['seconds']:.3g} s")
                    if row["blocks_kept"] is not None:
                        log.info(f"It kept {row['blocks_kept']:.1%} of the blocks; TFLOP/s counts them all")


def _examine(executor: Executor) -> Row:
    """Checks the ring's results, and measures its link."""
    runner = executor.runner
    errors = executor.run(Probe("self_test", []))
    if not all(error < tolerance(runner.dtype) for error in errors):
        raise RingError(f"The self-test failed: the ranks' results differ from plain attention by {errors}.")
    names, pools = zip(*executor.run(Probe("begin", [])), strict=True)
    sharers = max(Counter(pools).values())
    crowded = (
        sharers > 1 if runner.device.type == "cuda" else sharers * torch.get_num_threads() > core_count()
    )
    ring = {
        "ranks": executor.size,
        "devices": sorted(set(names)),
        "threads": torch.get_num_threads(),
        "dtype": str(runner.dtype).removeprefix("torch."),
        "kernel": runner.kernels.dense.name,
        "paged_kernel": runner.kernels.paged.name,
        "self_test_error": max(errors),
        "oversubscribed": crowded,
        "link": None,
    }
    log.info(f"Self-test passed on {executor.size} x {', '.join(ring['devices'])}: error {max(errors):.1g}")
    if runner.ring.transport.size > 1:
        ring["link"] = link = min(executor.run(Probe("link", [])), key=lambda link: link["bytes_per_s"])
        rate, latency = link["bytes_per_s"] / 1e9, link["all_gather_s"] * 1e6
        log.info(f"Slowest link: {rate:.3g} GB/s; a small all-gather takes {latency:.0f} microseconds")
    if crowded:
        log.warning("There are more ranks than cores or GPUs, so these rows say nothing about scaling.")
    return ring


def _efficiency(row: Row, earlier: list[Row]) -> float | None:
    """FLOP/s a rank against that of the fewest ranks, which suits strong and weak scaling alike."""
    if row["oversubscribed"]:
        return None
    base = next(
        (old for old in earlier if (old["measure"], old["series"]) == (row["measure"], row["series"])), row
    )
    return row["tflops_per_rank"] / base["tflops_per_rank"]
