"""A digest of a checkpoint's weights that doesn't reread them at each start."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from tensorfold.models.checkpoint import BLOCK_BYTES, Checkpoint, header_bytes
from tensorfold.models.files import cache_folder
from tensorfold.models.spec import ModelFiles, ModelSpec, WeightFile

NOTE_VERSION = 1


class _Note(msgspec.Struct):
    """A file's hash, good for as long as its size and times stay the same."""

    version: int
    size_bytes: int
    modified_ns: int
    changed_ns: int
    sha256: str


def describe_model(folder: Path, spec: ModelSpec, on_hashing: Callable[[Path], None] = lambda path: None) -> ModelFiles:
    checkpoint = Checkpoint.in_folder(folder)
    files = tuple(
        WeightFile(str(path.relative_to(folder)), path.stat().st_size, header_bytes(path)) for path in checkpoint.files
    )
    return ModelFiles(str(folder), spec, files, tuple(checkpoint.dtypes), weights_digest(checkpoint.files, on_hashing))


def weights_digest(files: Sequence[Path], on_hashing: Callable[[Path], None] = lambda path: None) -> str:
    return hashlib.sha256(" ".join(_file_sha256(path, on_hashing) for path in files).encode()).hexdigest()


def _file_sha256(path: Path, on_hashing: Callable[[Path], None]) -> str:
    # The hub's cache names each file by its SHA-256. That name may link on, to a store with another kind of hash.
    target = path.resolve()
    for blob in (path.readlink() if path.is_symlink() else path, target):
        if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
            return blob.name

    stat = target.stat()
    stamp = NOTE_VERSION, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    notes = cache_folder() / "digests"
    note_path = notes / f"{hashlib.sha256(os.fsencode(target)).hexdigest()}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        note = msgspec.json.decode(note_path.read_bytes(), type=_Note)
        if note == _Note(*stamp, note.sha256):
            return note.sha256

    running = hashlib.sha256()
    with target.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            on_hashing(path)
            running.update(block)
    sha256 = running.hexdigest()
    with contextlib.suppress(OSError):  # without the note, the next start just hashes again
        notes.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=notes, delete=False) as draft:
            draft.write(msgspec.json.encode(_Note(*stamp, sha256)))
        os.replace(draft.name, note_path)
    return sha256
