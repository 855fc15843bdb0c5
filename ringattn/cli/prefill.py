"""ringattn prefill"""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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
        from ringattn.documents.store import DocumentStore, prefill_document
        from ringattn.engine.blocking import BlockingEngine

        prefix = DocumentPrefix.of(
            executor.processor, "\n\n".join(read_document(path, encoding) for path in file), system, raw
        )
        check_free(save)
        loaded = BlockingEngine(executor)
        store = DocumentStore(loaded.core)
        document = prefill_document(loaded, store, prefix)
        with _unwinding_on_sigterm():
            store.save(document.id, save)
        log.info(f"Saved {len(prefix.tokens):,} tokens to {save}")


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM would end the process on the spot, and leave the draft behind."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
