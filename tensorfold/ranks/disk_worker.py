"""A rank's side of the disk tier. Threads touch the disk, so that a slow one costs recomputes and not stalls."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

from tensorfold.models.families import LayerCache
from tensorfold.ranks.page_files import PageFiles
from tensorfold.ranks.step import DiskWork

log = logging.getLogger(__name__)

MAX_UNWRITTEN_BYTES = 512 << 20  # saves past this are dropped
DISK_TIMEOUT_S = 2


class DiskWorker:
    def __init__(self, cache_dir: Path, caches: Sequence[LayerCache], kv_heads: range) -> None:
        self._caches, self._head_count = caches, len(kv_heads)
        page_bytes = sum(cache.page_bytes for cache in caches)
        self.files = PageFiles(cache_dir, kv_heads, page_bytes // max(1, len(kv_heads)))
        self._max_unwritten_pages = MAX_UNWRITTEN_BYTES // max(1, page_bytes)
        self._unwritten: dict[str, list[bytes]] = {}
        self._writer, self._readers = ThreadPoolExecutor(1), ThreadPoolExecutor(4)
        self._writes_fail = False

    def run(self, work: DiskWork) -> int:
        """Returns how many of the restores it made."""
        if self._head_count == 0:
            return len(work.restores)
        for name in work.deletions:
            self._writer.submit(self.files.delete, name)
        self._save(work.saves[: max(0, self._max_unwritten_pages - len(self._unwritten))])
        restored = self._restore(work.restores)
        if work.then_wait:
            wait([self._writer.submit(lambda: None)], DISK_TIMEOUT_S)
        return restored

    def _save(self, saves: list[tuple[str, int]]) -> None:
        if saves:
            content = np.stack([cache.read([page for _, page in saves]) for cache in self._caches], axis=2)
            for (name, _), page in zip(saves, content, strict=True):
                heads = self._unwritten[name] = [head.tobytes() for head in page]
                self._writer.submit(self._write, name, heads)

    def _write(self, name: str, heads: list[bytes]) -> None:
        try:
            self.files.write(name, heads)
            self._writes_fail = False
        except OSError as error:
            if not self._writes_fail and not isinstance(error, FileNotFoundError):  # another rank deleted it
                log.warning("Pages aren't being saved: %s", error)
                self._writes_fail = True
        finally:
            self._unwritten.pop(name, None)

    def _restore(self, restores: list[tuple[str, int]]) -> int:
        reads = [self._readers.submit(self._read, name) for name, _ in restores]
        deadline_s, pages = time.monotonic() + DISK_TIMEOUT_S, []
        for read in reads:
            if not wait([read], max(0, deadline_s - time.monotonic())).done or (heads := read.result()) is None:
                break
            pages += [heads]
        for read in reads:
            read.cancel()
        if pages:
            content = np.frombuffer(bytearray().join(head for heads in pages for head in heads), np.uint8)
            by_layer = content.reshape(len(pages), self._head_count, len(self._caches), -1)
            for layer, cache in enumerate(self._caches):
                cache.write([page for _, page in restores[: len(pages)]], by_layer[:, :, layer])
        return len(pages)

    def _read(self, name: str) -> list[bytes] | None:
        return self._unwritten.get(name) or self.files.read(name)
