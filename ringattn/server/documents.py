"""The service's documents: their progress, and their life in --document-dir."""

import logging
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ringattn.documents import saved
from ringattn.documents.prefix import DocumentPrefix
from ringattn.engine.request import Request
from ringattn.errors import InputError, NotFoundError, RingError
from ringattn.server.async_engine import AsyncEngine
from ringattn.server.protocol import DocumentObject

log = logging.getLogger(__name__)


@dataclass
class _Entry:
    created: int = 0
    tokens: int = 0
    request: Request | None = None  # until it is ready or has failed
    error: str | None = None


class ServedDocuments:
    def __init__(self, worker: AsyncEngine, folder: Path | None) -> None:
        self._worker, self._store, self._folder = worker, worker.llm.store, folder
        self._entries: dict[str, _Entry] = {}
        if folder:
            self._load_all(folder)

    @staticmethod
    def prepare(folder: Path) -> Path:
        """Makes sure that the folder can be written, and clears what an interrupted save left."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            for draft in folder.glob(f"{saved.DRAFT_PREFIX}*"):
                shutil.rmtree(draft)
        except OSError as error:
            raise InputError(f"Cannot use {folder} for documents: {error.strerror}.") from None
        return folder

    def describe_all(self) -> list[DocumentObject]:
        return [self._describe(*item) for item in list(self._entries.items())]

    def describe(self, name: str) -> DocumentObject:
        return self._describe(name, self._entry(name))

    @staticmethod
    def _describe(name: str, entry: _Entry) -> DocumentObject:
        request = entry.request
        return DocumentObject(
            id=name,
            created=entry.created,
            status="failed" if entry.error else "prefilling" if request else "ready",
            tokens=entry.tokens,
            prefilled_tokens=0 if entry.error else request.prefilled if request else entry.tokens,
            error=entry.error,
        )

    def check_usable(self, name: str) -> None:
        if error := self._entry(name).error:
            raise InputError(f"The document {name} has failed: {error}")

    def add(self, content: DocumentPrefix, request: Request) -> str:
        name, entry = request.pin, _Entry(content.created, len(content.tokens), request)
        assert name

        def on_change() -> None:
            if request.finish_reason:
                with suppress(RingError):
                    self._worker.post(lambda: self._settle(name, request))

        request.notify = on_change
        self._entries[name], self._store.contents[name] = entry, content
        try:
            self._worker.submit([request])
        except Exception:
            del self._entries[name], self._store.contents[name]
            raise
        return name

    async def delete(self, name: str) -> None:
        def remove() -> None:
            entry = self._entry(name)
            if self._folder:
                saved.remove(self._folder / name)
            if entry.request:
                entry.request.cancel()
            if name in self._store.contents:
                self._store.delete(name)
            del self._entries[name]

        self._entry(name)
        await self._worker.call(remove)

    def _entry(self, name: str) -> _Entry:
        if (entry := self._entries.get(name)) is None:
            raise NotFoundError(f"There is no document {name!r:.100}.")
        return entry

    def _settle(self, name: str, request: Request) -> None:
        """A document is ready only once it is saved."""
        if (entry := self._entries.get(name)) is None:
            return
        try:
            if request.error:
                raise request.error
            if self._folder:
                self._store.save(name, self._folder / name)
        except InputError as error:
            self._store.delete(name)
            entry.error = str(error)
            log.warning("Document %s: %s", name, error)
        entry.request = None

    def _load_all(self, folder: Path) -> None:
        for path in sorted(folder.glob(f"*/{saved.MANIFEST}"), key=lambda path: path.stat().st_mtime):
            name = path.parent.name
            try:
                document = self._store.describe(self._store.load(path.parent, name))
                self._entries[name] = _Entry(document.created, document.tokens)
                log.info(f"Loaded the document {name}: {document.tokens:,} tokens")
            except InputError as error:
                self._entries[name] = _Entry(error=str(error))
                log.warning("Document %s: %s", name, error)
        self._worker.metrics.measure_cache()
