"""ringattn bench"""

from typing import Annotated

import typer

from ringattn.cli.config_file import NUMBERS
from ringattn.cli.files import read_document
from ringattn.cli.options import Encoding, Output, parse_numbers
from ringattn.cli.ranks import on_rank_0
from ringattn.config.engine import EngineOptions
from ringattn.config.tools import BenchOptions
from ringattn.tools.results import Results


def bench(
    engine: EngineOptions,
    options: BenchOptions,
    lengths: Annotated[
        str, typer.Option(help="Prompt lengths in tokens, with commas between.", metavar=NUMBERS)
    ] = "1024,4096",
    rank_counts: Annotated[
        str | None,
        typer.Option(
            help="Numbers of ranks to compare. Default: 1, 2, 4 and so on, up to all.", metavar=NUMBERS
        ),
    ] = None,
    file: Annotated[str | None, typer.Option(help="Text for the prompts. Default: random tokens.")] = None,
    encoding: Encoding = None,
    output: Output = None,
) -> None:
    """Test the ring, then measure how its speed scales."""
    tokens = parse_numbers(lengths, "lengths")
    with on_rank_0(engine) as executor:
        from ringattn.tools.bench.show import show
        from ringattn.tools.bench.sweep import sweep

        ways = engine.tensor_parallel
        counts = sorted(
            {min(ways * 2**power, executor.size) for power in range(executor.size.bit_length() + 1)}
        )
        counts = parse_numbers(rank_counts, "rank-counts", most=executor.size) if rank_counts else counts
        text = read_document(file, encoding) if file else None
        results = Results("bench", output)
        with results.shown_by(show):
            sweep(executor, options, tokens, counts, text, results)
