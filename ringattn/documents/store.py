"""The documents whose KV is pinned. The Python interface and the service share it."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from ringattn.config.sampling import SamplingOptions
from ringattn.documents import saved
from ringattn.documents.prefix import DocumentPrefix
from ringattn.engine.commands import Restore
from ringattn.engine.executor import Executor
from ringattn.engine.request import Request
from ringattn.engine.scheduler import Scheduler
from ringattn.errors import InputError, NotFoundError
from ringattn.models.rope import rope_length


@dataclass(frozen=True)
class Document:
    id: str
    tokens: int  # how many are pinned: all but the last few, which depend on the question
    created: int


class DocumentStore:
    def __init__(self, executor: Executor, scheduler: Scheduler) -> None:
        self._executor, self._scheduler = executor, scheduler
        self.contents: dict[str, DocumentPrefix] = {}

    def content(self, name: str) -> DocumentPrefix:
        if (found := self.contents.get(name)) is None:
            raise NotFoundError(f"There is no document {name!r:.100}.")
        return found

    def describe(self, name: str) -> Document:
        content = self.content(name)
        return Document(name, len(content.tokens), content.created)

    def pinning(self, content: DocumentPrefix, name: str | None = None) -> Request:
        """A checked request that prefills and pins `content`. Any thread may make one."""
        processor = self._executor.processor
        rope, length = processor.arch.rope, len(content.tokens)
        if not processor.options.enable_prefix_caching:
            raise InputError("Documents need enable_prefix_caching.")
        if rope.type == "dynamic" and length >= rope.max_position_embeddings:
            raise InputError(
                f"Dynamic RoPE changes with every token past {rope.max_position_embeddings:,}, so this "
                """document's KV could never be reused. Use YaRN: --rope-parameters '{"rope_type": "yarn", """
                f""""factor": {rope.values["factor"]}}}'."""
            )
        request = Request(processor, processor.tokens(content.tokens), SamplingOptions(max_tokens=0))
        request.pin = name or f"doc-{secrets.token_hex(12)}"
        self._scheduler.check_fit(request)
        return request

    def delete(self, name: str) -> None:
        self.content(name)
        del self.contents[name]
        self._scheduler.unpin(name)

    def save(self, name: str, folder: Path) -> None:
        content = self.content(name)
        path = [(node.segment, stop) for node, stop in self._scheduler.pinned[name]]
        saved.write(self._executor, content, path, folder)

    def load(self, folder: Path, name: str | None = None) -> str:
        (content, parts, salt), written_by = saved.read(folder)
        saved.check_match(folder, written_by, self._executor)
        name = self.pinning(content, name).pin
        assert name
        tree, length = self._scheduler.tree, len(content.tokens)
        path = tree.grow(
            [],
            content.tokens,
            length,
            rope_length(self._executor.processor.arch.rope, length),
            self._scheduler.in_use,
        )
        if path is None:
            raise InputError(
                f"The KV cache has no room for {folder}. Delete a document, or raise --kv-cache-memory."
            )
        node = path[-1].node
        try:
            self._executor.run(Restore(node.segment, str(folder.absolute()), parts, salt))
            node.filled = length
        finally:
            if not self._executor.closed:
                path = tree.release(path, keep=True)
        self._scheduler.pinned[name], self.contents[name] = path, content
        return name
