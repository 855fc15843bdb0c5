"""ringattn prefill"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from ringattn.cli.files import read_document
from ringattn.cli.options import Encoding, Raw, System
from ringattn.cli.ranks import on_rank_0
from ringattn.config.engine import EngineOptions

log = logging.getLogger(__name__)


def prefill(
    engine: EngineOptions,
    file: Annotated[list[str], typer.Option(help="A text document, or - for stdin. May be repeated.")],
    save: Annotated[Path, typer.Option(help="A new folder for the document and its KV.")],
    encoding: Encoding = None,
    system: System = None,
    raw: Raw = False,
) -> None:
    """Read a document once, and save its KV.

    `generate --document` and `serve --document-dir` load it.
    """
    with on_rank_0(engine) as executor:
        from ringattn.documents.prefix import DocumentPrefix
        from ringattn.documents.saved import check_free
        from ringattn.llm import LLM

        content = DocumentPrefix.of(
            executor.processor, "\n\n".join(read_document(path, encoding) for path in file), system, raw
        )
        check_free(save)
        llm = LLM(executor)
        llm.save_document(llm.pin(content), save)
        log.info(f"Saved {len(content.tokens):,} tokens to {save}")
