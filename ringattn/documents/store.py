"""The one store of documents, for the Python interface, the command line and the service."""

import json
import logging
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

from ringattn.config.sampling import SamplingOptions
from ringattn.documents import saved
from ringattn.documents.drafts import clear_drafts
from ringattn.documents.prefix import DocumentPrefix
from ringattn.engine.blocking import BlockingEngine
from ringattn.engine.commands import Restore
from ringattn.engine.core import EngineCore
from ringattn.engine.outputs import Delta
from ringattn.engine.request import Request
from ringattn.errors import InputError, NoRoomError, NotFoundError, RequestError, RingattnError
from ringattn.kv_cache.allocator import Pages
from ringattn.tokenizer.token_ids import TokenIds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Document:
    id: str
    tokens: int  # how many are pinned: all but the last few, which depend on the question
    created: int


@dataclass(frozen=True)
class Entry:
    """It is replaced whole, so any thread may read it."""

    id: str
    status: Literal["prefilling", "ready", "failed"]
    prefix: DocumentPrefix | None = None  # None for saved files that cannot be read
    request: Request | None = None  # it holds the pin
    prefilled_tokens: int = 0
    error: str | None = None
    lacks_room: bool = False  # that is why it has failed
    forms: Callable[[], list[DocumentPrefix]] = list  # those that may be pinned, found when first needed

    @property
    def document(self) -> Document:
        if self.prefix is None:
            return Document(self.id, 0, 0)
        return Document(self.id, len(self.prefix.tokens), self.prefix.created)


class DocumentStore:
    """Any thread may read it, and call `form_for`, `create` and `add`. The rest runs between steps."""

    def __init__(self, core: EngineCore, folder: Path | None = None) -> None:
        """With a `folder`, each document is saved there under its id."""
        self._core, self._folder = core, folder
        self._entries: dict[str, Entry] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def entry(self, name: str) -> Entry:
        if (entry := self._entries.get(name)) is None:
            raise NotFoundError(f"There is no document {name!r:.100}.")
        return entry

    def prefix(self, name: str | None) -> DocumentPrefix | None:
        """For a request that may name a document."""
        if name is None:
            return None
        entry = self.entry(name)
        if entry.error:
            kind = NoRoomError if entry.lacks_room else RequestError
            raise kind(f"The document {name} has failed: {entry.error}")
        return entry.prefix

    def form_for(self, name: str, prompt: TokenIds) -> DocumentPrefix | None:
        """The form of the document with which this prompt begins. `pin` has it serve the prompt."""
        entry = self.entry(name)
        if entry.prefix is None or entry.prefix.begins(prompt):
            return entry.prefix
        if form := next((form for form in entry.forms() if form.begins(prompt)), None):
            return form
        log.warning(
            "Document %s: a request has another use or system message than its pinned KV, so it is prefilled "
            "unless it is cached.",
            name,
        )
        return None

    def pin(self, name: str, form: DocumentPrefix) -> None:
        """Moves the pin to this form if it is not there. The old KV stays cached only while there is room."""
        entry = self._entries.get(name)
        if not (entry and entry.status == "ready" and entry.request):
            return
        if form.begins(entry.request.prompt) and self._core.holds(entry.request):
            return
        _, request = self.create(form, name)
        self._core.abort(entry.request, keep_cached=True)
        self.add(replace(entry, prefix=form, request=request, prefilled_tokens=len(form.tokens)))
        self._core.add_request(request)
        log.warning(
            "Document %s: the chat template moves the system message to the last turn, so the pin moves to "
            "this chat's form of it, which is prefilled unless it is cached.",
            name,
        )

    def create(self, prefix: DocumentPrefix, name: str | None = None) -> tuple[Entry, Request]:
        """A checked entry that is not in the store yet, and the request that prefills it."""
        config = self._core.config
        rope = config.arch.rope
        if not config.options.enable_prefix_caching:
            raise InputError("Documents need prefix caching, which is off.", "Set enable_prefix_caching.")
        if rope.type == "dynamic" and len(prefix.tokens) >= rope.max_position_embeddings:
            yarn = json.dumps({"rope_type": "yarn", "factor": rope.values["factor"]})
            raise InputError(
                f"Dynamic RoPE changes with every token past {rope.max_position_embeddings:,}, so this "
                "document's KV could never be reused.",
                f"Use YaRN: --rope-parameters '{yarn}'.",
            )
        config.check_length(len(prefix.tokens))
        request = Request(TokenIds.of(prefix.tokens), SamplingOptions(max_tokens=0), pins=True)
        self._core.check_request(request)
        forms = cache(partial(prefix.forms, self._core.processor))
        name = name or f"doc-{secrets.token_hex(12)}"
        return Entry(name, "prefilling", prefix, request, forms=forms), request

    def add(self, entry: Entry) -> None:
        self._entries[entry.id] = entry

    def record(self, name: str, delta: Delta) -> None:
        """Follows a document's prefill. With a folder, it is ready only once it is saved."""
        if (entry := self._entries.get(name)) is None:  # deleted meanwhile
            return
        entry, error = replace(entry, prefilled_tokens=delta.stats.prefilled_tokens), delta.error
        self.add(entry)
        if delta.finish_reason and not error and self._folder:
            try:
                self.save(name, self._folder / name)
            except InputError as failure:
                self._core.abort(delta.request)
                error = failure
        if error:
            self._fail(entry, error)
        elif delta.finish_reason:
            self.add(replace(entry, status="ready"))

    def delete(self, name: str) -> None:
        entry = self.entry(name)
        if self._folder:
            saved.remove(self._folder / name)
        if entry.request:
            self._core.abort(entry.request)
        del self._entries[name]

    def save(self, name: str, folder: Path) -> None:
        entry = self.entry(name)
        assert entry.prefix and entry.request
        saved.write(self._core.executor, entry.prefix, self._core.pinned_pages(entry.request), folder)

    def load(self, folder: Path, name: str | None = None) -> Entry:
        """Pins a saved document. It shares the pages of any prefix that the cache has."""
        manifest, executor = saved.read(folder), self._core.executor
        saved.check_match(folder, manifest.fingerprint, executor)
        entry, request = self.create(manifest.prefix, name)
        length = len(request.prompt)

        def fill(pages: Pages, start: int) -> None:
            executor.run(
                Restore(
                    str(folder.absolute()), pages.tobytes(), (start, length), manifest.parts, manifest.salt
                )
            )

        try:
            self._core.pin_from(request, fill)
            self.add(replace(entry, status="ready", prefilled_tokens=length))
        except KeyboardInterrupt:
            if entry.id not in self:  # nobody could delete its pin
                self._core.abort(request)
            raise
        return self.entry(entry.id)

    def load_all(self) -> None:
        """The folder's documents, oldest first. One that does not load is listed as failed."""
        if self._folder:
            for path in sorted(
                self._folder.glob(f"*/{saved.MANIFEST}"), key=lambda path: path.stat().st_mtime
            ):
                self._load_listed(path.parent)

    def load_those_without_room(self) -> None:
        """Tries them again. It is worth calling once a document has been deleted."""
        for entry in self.entries():
            if entry.lacks_room and entry.prefix is None and self._folder:
                self._load_listed(self._folder / entry.id)

    def _load_listed(self, folder: Path) -> None:
        try:
            document = self.load(folder, folder.name).document
        except InputError as error:
            self._fail(Entry(folder.name, "failed"), error)
        else:
            log.info(f"Loaded the document {document.id}: {document.tokens:,} tokens")

    def _fail(self, entry: Entry, error: RingattnError) -> None:
        lacks_room = isinstance(error, NoRoomError)
        self.add(Entry(entry.id, "failed", entry.prefix, error=error.message, lacks_room=lacks_room))
        log.warning("Document %s: %s", entry.id, error)


def prefill_document(engine: BlockingEngine, store: DocumentStore, prefix: DocumentPrefix) -> Document:
    """Adds a document once its prefill has succeeded."""
    entry, request = store.create(prefix)
    try:
        engine.run([request])
        store.add(replace(entry, status="ready", prefilled_tokens=len(request.prompt)))
    except KeyboardInterrupt:
        if entry.id not in store:  # nobody could delete its pin
            engine.abort_later([request])
        raise
    return entry.document


def follow_prompt(engine: BlockingEngine, store: DocumentStore, name: str, prompt: TokenIds) -> None:
    """Has the document's pin serve a prompt that names it."""
    if form := store.form_for(name, prompt):
        engine.call(store.pin, name, form)


def prepare_folder(folder: Path) -> None:
    """Makes sure that a store's folder can be written, and clears what an interrupted save left."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        clear_drafts(folder)
    except OSError as error:
        raise InputError(f"Cannot use {folder} for documents: {error.strerror}.") from None
