"""ringattn eval, and ringattn rope"""

import logging
from dataclasses import asdict
from typing import Annotated

import typer

from ringattn.cli.config_file import JSON_OR_FILE, NUMBERS
from ringattn.cli.files import read_document
from ringattn.cli.options import Encoding, Output, changed, parse_numbers
from ringattn.cli.ranks import on_rank_0
from ringattn.config.engine import EngineOptions
from ringattn.config.tools import CompareOptions, NeedleOptions
from ringattn.errors import InputError
from ringattn.tools.results import Results

log = logging.getLogger(__name__)

_CHANGES = "Engine options that differ, as JSON or as a YAML file."


def needle(
    engine: EngineOptions,
    options: NeedleOptions,
    lengths: Annotated[
        str | None,
        typer.Option(
            help="Prompt lengths, with commas between. Default: each quarter of the window.", metavar=NUMBERS
        ),
    ] = None,
    depths: Annotated[
        str, typer.Option(help="Where the needle lies, in percent.", metavar=NUMBERS)
    ] = "10,30,50,70,90",
    file: Annotated[
        str | None, typer.Option(help="The haystack, repeated if short. Default: made up.")
    ] = None,
    encoding: Encoding = None,
    output: Output = None,
) -> None:
    """Hide pass codes in a long text, and ask for them."""
    shares = [percent / 100 for percent in parse_numbers(depths, "depths", float, 0, 100)]
    with on_rank_0(engine) as executor:
        from ringattn.engine.blocking import BlockingEngine
        from ringattn.tools.evals import needle

        processor, config = executor.processor, executor.config
        window = engine.max_model_len or config.arch.rope.valid_length
        quarters = [min(window * part // 4, window - needle.ANSWER_TOKENS) for part in range(1, 5)]
        tokens = sorted(parse_numbers(lengths, "lengths")) if lengths else quarters
        config.check_length(tokens[-1] + needle.ANSWER_TOKENS, "The longest prompt, with its answer, has")
        trials = needle.Trials(
            processor, read_document(file, encoding) if file else None, tokens[-1], options
        )
        list(trials.at(tokens[0], shares))  # refuses a length that is too short
        results = Results("needle", output, engine=asdict(engine), needle=asdict(options))
        with results.shown_by(needle.show):
            needle.run(BlockingEngine(executor), trials, tokens, shares, results)


def perplexity(
    engine: EngineOptions,
    file: Annotated[str, typer.Option(help="A long text, or - for stdin.")],
    length: Annotated[
        int | None, typer.Option(min=2, help="Tokens to score. Default: as many as fit.")
    ] = None,
    bins: Annotated[int, typer.Option(min=1, max=1000, help="Stretches of positions to average over.")] = 8,
    setting: Annotated[
        list[str] | None, typer.Option(help=f"{_CHANGES} Repeat it for each curve.", metavar=JSON_OR_FILE)
    ] = None,
    encoding: Encoding = None,
    output: Output = None,
) -> None:
    """Plot the loss by position in a text."""
    with on_rank_0(engine) as executor:
        from ringattn.tools.evals import perplexity

        settings = dict(changed(engine, changes, "setting") for changes in setting or ["{}"])
        if len(settings) < len(setting or ()):
            raise InputError("Two of the settings are the same.")
        text = read_document(file, encoding)
        results = Results(
            "perplexity", output, settings={label: asdict(one) for label, one in settings.items()}
        )
        with results.shown_by(perplexity.show):
            perplexity.run(executor, settings, text, length, bins, results)


def compare(
    engine: EngineOptions,
    options: CompareOptions,
    prompts: Annotated[str, typer.Option(help='JSON Lines like {"prompt": "...", "expected": "..."}.')],
    candidate: Annotated[str, typer.Option(help=_CHANGES, metavar=JSON_OR_FILE)],
    baseline: Annotated[str, typer.Option(help=_CHANGES, metavar=JSON_OR_FILE)] = "{}",
    encoding: Encoding = None,
    output: Output = None,
) -> None:
    """Run your own prompts under two configurations. The status is 3 if the candidate misses a threshold."""
    with on_rank_0(engine) as executor:
        from ringattn.cli.cases import read_cases
        from ringattn.tools.evals import compare

        sides = [changed(engine, baseline, "baseline")[1], changed(engine, candidate, "candidate")[1]]
        cases = read_cases(prompts, encoding)
        if options.max_drop is not None and not any(case.expected for case in cases):
            raise InputError(f"--max-drop needs expected answers, and {prompts} has none.")
        results = Results("compare", output, baseline=asdict(sides[0]), candidate=asdict(sides[1]))
        with results.shown_by(compare.show):
            compare.run(executor, sides, cases, options, results)
    if breaches := compare.breaches(results.facts["summary"], options):
        log.error("\n".join(breaches))
        raise typer.Exit(3)


def rope(engine: EngineOptions, output: Output = None) -> None:
    """Show the RoPE values in effect, and plot their wavelengths. It needs no weights."""
    from ringattn.config.model import ModelConfig
    from ringattn.tools.evals import wavelengths

    config, results = ModelConfig(engine), Results("rope", output, model=engine.model)
    with results.shown_by(wavelengths.show):
        wavelengths.run(config, results)
