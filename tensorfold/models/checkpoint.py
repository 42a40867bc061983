"""A checkpoint's safetensors files, read as byte ranges.

The safetensors library maps whole files and has no bfloat16 without torch. A rank must touch only
its own rows, so this reads the headers and then the ranges that it is asked for.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorfold.errors import StartError
from tensorfold.models.files import read_json_object
from tensorfold.models.numbers import widen

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = "BF16", "F16", "F32"
ELEMENT_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F8_E4M3": 1, "F8_E8M0": 1, "U8": 1, "U32": 4}
VISION_PREFIXES = "model.visual.", "visual.", "vision_tower.", "vision_model."
BLOCK_BYTES = 1 << 20
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset_bytes: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TensorRows:
    """Consecutive rows of a tensor, not yet read. A vector counts as one column."""

    path: Path
    offset_bytes: int
    dtype: str
    shape: tuple[int, int]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * ELEMENT_BYTES[self.dtype]

    def blocks(self) -> Iterator[NDArray[np.uint8]]:
        rows, row_bytes = self.shape[0], self.shape[1] * ELEMENT_BYTES[self.dtype]
        block_rows = max(1, BLOCK_BYTES // row_bytes)
        with self.path.open("rb") as file:
            file.seek(self.offset_bytes)
            for first in range(0, rows, block_rows):
                block = np.empty((min(block_rows, rows - first), row_bytes), np.uint8)
                if file.readinto(block.data) != block.nbytes:
                    raise StartError(f"{self.path} was cut short while it was being read.")
                yield block

    def drop_from_page_cache(self) -> None:
        """The whole file, which hashing it may have brought in."""
        with self.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read(self) -> NDArray[np.uint8]:
        return np.concatenate([np.empty((0, self.shape[1] * ELEMENT_BYTES[self.dtype]), np.uint8), *self.blocks()])

    def as_float32(self) -> NDArray[np.float32]:
        return widen(self.read(), self.dtype).ravel()


def weight_file_names(folder: Path) -> list[str]:
    """The files that hold the weights. As in transformers, a single file wins over an index."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    weight_map = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StartError(f"{folder / INDEX_FILE} has no weight_map.")
    return sorted({str(name) for name in weight_map.values()})


class Checkpoint:
    def __init__(self, tensors_by_file: Mapping[Path, Mapping[str, StoredTensor]]) -> None:
        self.files = list(tensors_by_file)
        self._tensors: dict[str, StoredTensor] = {}
        for path, tensors in tensors_by_file.items():
            if repeated := tensors.keys() & self._tensors.keys():
                raise StartError(f"{min(repeated)} is in {path.name} and in another of the checkpoint's files.")
            self._tensors.update(tensors)
        self.unused_names = set(self._tensors)
        self.rows_asked_for: list[TensorRows] = []

    @classmethod
    def of_files(cls, paths: Sequence[Path]) -> "Checkpoint":
        return cls({path: _read_header(path) for path in paths})

    @classmethod
    def in_folder(cls, folder: Path) -> "Checkpoint":
        return cls.of_files([folder / name for name in weight_file_names(folder)])

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def dtypes(self) -> list[str]:
        """Of the text model."""
        return sorted({tensor.dtype for name, tensor in self._tensors.items() if not name.startswith(VISION_PREFIXES)})

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise StartError(f"The checkpoint has no tensor {name}, which config.json calls for.")
        return self._tensors[name]

    def rows(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: range | None = None,
        *,
        columns: int | None = None,
        dtypes: Sequence[str] = FLOAT_TYPES,
    ) -> TensorRows:
        """Some rows, or all, of a tensor that the config says has this shape. `columns` may fold it another way."""
        tensor = self[name]
        if tensor.dtype not in dtypes:
            raise StartError(f"{name} is stored as {tensor.dtype}. TensorFold reads it as {', '.join(dtypes)}.")
        if tensor.shape != shape:
            raise StartError(f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}.")
        self.unused_names.discard(name)
        columns = columns or math.prod(shape[1:])
        rows = range(math.prod(shape) // columns) if rows is None else rows
        offset_bytes = tensor.offset_bytes + rows.start * columns * ELEMENT_BYTES[tensor.dtype]
        self.rows_asked_for.append(TensorRows(tensor.path, offset_bytes, tensor.dtype, (len(rows), columns)))
        return self.rows_asked_for[-1]


def header_bytes(path: Path) -> int:
    with path.open("rb") as file:
        return 8 + int.from_bytes(file.read(8), "little")


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        file_bytes, data_start = path.stat().st_size, header_bytes(path)
        if data_start > file_bytes:
            raise ValueError("its header runs past its end")
        with path.open("rb") as file:
            header = msgspec.json.decode(file.read(data_start)[8:], type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        tensors = {}
        for name, raw in header.items():
            entry = msgspec.json.decode(raw, type=_HeaderEntry)
            start, end = (data_start + offset for offset in entry.data_offsets)
            if end > file_bytes:
                raise ValueError(f"{name} runs past its end")
            if entry.dtype in ELEMENT_BYTES and end - start != math.prod(entry.shape) * ELEMENT_BYTES[entry.dtype]:
                raise ValueError(f"the size of {name} doesn't match its shape")
            tensors[name] = StoredTensor(path, start, entry.dtype, entry.shape)
    except OSError as error:
        raise StartError(f"Can't read {path}: {error.strerror}. TensorFold needs safetensors weights.") from error
    except (ValueError, msgspec.DecodeError) as error:
        raise StartError(f"{path} is not a whole safetensors file ({error}). Download it again.") from error
    return tensors
