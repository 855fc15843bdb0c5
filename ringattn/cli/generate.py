"""ringattn generate"""

import json
import logging
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ringattn.cli.leading import lead
from ringattn.cli.options import Encoding
from ringattn.errors import InputError
from ringattn.settings import EngineOptions, SamplingOptions, format_size
from ringattn.text import read_document

if TYPE_CHECKING:
    from ringattn.llm import LLM
    from ringattn.request import Completion

log = logging.getLogger(__name__)


def generate(
    engine: EngineOptions,
    sampling: SamplingOptions,
    prompt: Annotated[str, typer.Option(help="The question or instruction. It follows the files.")] = "",
    file: Annotated[
        list[str] | None, typer.Option(help="A text document, or - for stdin. May be repeated.")
    ] = None,
    encoding: Encoding = None,
    system: Annotated[str | None, typer.Option(help="The chat's system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object instead of the text.")
    ] = False,
) -> None:
    """Answer a prompt about a long document."""
    if not prompt and not file:
        raise InputError("Give --prompt, --file or both.")
    with lead(engine) as team:
        from ringattn.llm import LLM
        from ringattn.request import Request

        text = "\n\n".join(filter(None, [*(read_document(path, encoding) for path in file or ()), prompt]))
        if not raw and team.spec.require_tokenizer().has_template:
            opening = [] if system is None else [{"role": "system", "content": system}]
            tokens = team.spec.chat_tokens([*opening, {"role": "user", "content": text}])
        elif system is None:
            tokens = team.spec.tokens(text)
        else:
            raise InputError("--system needs a chat template, and cannot go with --raw.")
        request = Request(team.spec, tokens, sampling)

        llm = LLM(team)
        for piece in llm.run(request):
            if not as_json:
                sys.stdout.write(piece)
                sys.stdout.flush()
        completion = request.completion()
        print(json.dumps(asdict(completion)) if as_json else "", flush=True)
        log_figures(llm, completion)


def log_figures(llm: "LLM", out: "Completion") -> None:
    fresh, decoded = out.prompt_tokens - out.cached_tokens, len(out.token_ids) - 1
    log.info(f"Prefill: {fresh:,} tokens in {out.ttft_s:.2f} s, {fresh / out.ttft_s:,.0f} tokens/s")
    rate = f", {decoded / (out.total_s - out.ttft_s):.1f} tokens/s" if decoded > 0 else ""
    log.info(f"Answer: {len(out.token_ids):,} tokens{rate}, ended by {out.finish_reason}")
    reports = llm.reports()
    total = sum(report.kv_tokens for report in reports)
    for rank, report in enumerate(reports if total else ()):
        share = f"{report.kv_tokens / total:.0%}, {format_size(report.kv_bytes)}"
        log.info(f"Rank {rank} holds the KV of {report.kv_tokens:,} tokens ({share})")
