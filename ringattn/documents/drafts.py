"""A folder is written under a hidden name and then renamed, so that it appears whole or not at all."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ringattn.kv_cache.files import flush

_PREFIX = ".ringattn-saving-"
_LOCK = ".lock"  # within a draft. The system frees it however its writer ends.


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """A new folder to fill. It becomes `folder` if the body succeeds."""
    clear_drafts(folder.parent)
    draft = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder.parent)).absolute()
    try:
        with (draft / _LOCK).open("w") as lock:
            with suppress(OSError):  # a file system without locks, on which no draft is cleared either
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield draft
            flush(draft)
            draft.rename(folder)
        (folder / _LOCK).unlink()
        flush(folder.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def clear_drafts(parent: Path) -> None:
    """Removes those whose writers were killed."""
    for draft in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            with (draft / _LOCK).open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(draft)
