"""ringattn generate"""

import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ringattn.cli.files import read_document
from ringattn.cli.options import AsJson, Encoding, Raw, System
from ringattn.cli.ranks import on_rank_0
from ringattn.cli.terminal import harmless
from ringattn.config.engine import EngineOptions
from ringattn.config.options import format_size
from ringattn.config.sampling import SamplingOptions
from ringattn.errors import InputError

if TYPE_CHECKING:
    from ringattn.documents.prefix import DocumentPrefix
    from ringattn.engine.model_runner import RankReport
    from ringattn.engine.outputs import Completion
    from ringattn.tokenizer.inputs import InputProcessor
    from ringattn.tokenizer.token_ids import TokenIds

log = logging.getLogger(__name__)


def generate(
    engine: EngineOptions,
    sampling: SamplingOptions,
    prompt: Annotated[str, typer.Option(help="The question or instruction. It follows the files.")] = "",
    file: Annotated[
        list[str] | None, typer.Option(help="A text document, or - for stdin. May be repeated.")
    ] = None,
    encoding: Encoding = None,
    document: Annotated[
        Path | None, typer.Option(help="A folder from `ringattn prefill`. Its text comes first.")
    ] = None,
    system: System = None,
    raw: Raw = False,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt about a long document."""
    if not prompt and not file:
        raise InputError("Give --prompt, --file or both.")
    with on_rank_0(engine) as executor:
        from ringattn.documents import saved
        from ringattn.documents.store import DocumentStore, follow_prompt
        from ringattn.engine.blocking import BlockingEngine
        from ringattn.engine.outputs import RequestOutput
        from ringattn.engine.request import Request

        prefix = saved.read(document).prefix if document else None
        text = "\n\n".join(filter(None, [*(read_document(path, encoding) for path in file or ()), prompt]))
        tokens = _tokens(executor.processor, text, prefix, system, raw)

        loaded = BlockingEngine(executor)
        if document:
            store = DocumentStore(loaded.core)
            follow_prompt(loaded, store, store.load(document, document.name).id, tokens)
        output = RequestOutput(Request(tokens, sampling))
        for delta in loaded.stream([output.request]):
            output.add(delta)
            if not as_json:
                print(harmless(delta.text, sys.stdout), end="", flush=True)
        completion = output.completion()
        print(json.dumps(asdict(completion)) if as_json else "", flush=True)
        log_figures(completion, loaded.core.reports())


def _tokens(
    processor: "InputProcessor", text: str, prefix: "DocumentPrefix | None", system: str | None, raw: bool
) -> "TokenIds":
    from ringattn.documents.prefix import chat_tokens, prompt_tokens

    if not raw and not (prefix and prefix.raw) and processor.require_tokenizer().has_template:
        opening = [] if system is None else [{"role": "system", "content": system}]
        return chat_tokens(processor, [*opening, {"role": "user", "content": text}], None, prefix)
    if system is not None:
        raise InputError("--system needs a chat template, and cannot go with --raw.")
    return prompt_tokens(processor, f"\n\n{text}" if prefix else text, prefix)


def log_figures(out: "Completion", reports: "list[RankReport]") -> None:
    fresh, decoded = out.prompt_tokens - out.cached_tokens, len(out.token_ids) - 1
    log.info(f"Prefill: {fresh:,} tokens in {out.ttft_s:.2f} s, {fresh / out.ttft_s:,.0f} tokens/s")
    if out.blocks_kept is not None:
        log.info(f"Sparse prefill kept {out.blocks_kept:.1%} of the blocks")
    rate = f", {decoded / (out.total_s - out.ttft_s):.1f} tokens/s" if decoded > 0 else ""
    log.info(f"Answer: {len(out.token_ids):,} tokens{rate}, ended by {out.finish_reason}")
    total = sum(report.kv_tokens for report in reports)
    for rank, report in enumerate(reports if total else ()):
        share = f"{report.kv_tokens / total:.0%}, {format_size(report.kv_bytes)}"
        share += (
            f", of it {format_size(report.offloaded_bytes)} on the host" if report.offloaded_bytes else ""
        )
        log.info(f"Rank {rank} holds KV pages for {report.kv_tokens:,} tokens ({share})")
