"""Finds the folder that `--model` names, downloading it from the Hugging Face Hub if need be."""

import contextlib
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm as hub_tqdm

from tensorfold.errors import StartError
from tensorfold.models.checkpoint import INDEX_FILE, Checkpoint, StoredTensor, weight_file_names
from tensorfold.models.in_use import hold

_ANSWER_TIMEOUT_S = 60
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    INDEX_FILE,
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
]


def find_model(
    model: str, revision: str | None, vet: Callable[[Path], object], announce: Callable[[str], None]
) -> Path:
    """`vet` sees a new model's small files, so that it can refuse before the weights download."""
    return _local_copy(model, revision) or download(model, revision, vet, announce)


def download(
    model: str,
    revision: str | None,
    vet: Callable[[Path], object],
    announce: Callable[[str], None],
    vet_whole: Callable[[Path], object] = Checkpoint.in_folder,
) -> Path:
    """Fetches what the cache lacks. The branch or tag moves last, so until then it names the copy that it did."""
    announce(f"Downloading {model}")
    folder = _download(model, commit_of(model, revision), _SMALL_FILES)
    with hold(folder):
        vet(folder)
        for name in weight_file_names(folder):
            with _plain_errors(model, revision):  # the folder is named after its commit
                huggingface_hub.hf_hub_download(
                    model, name, revision=folder.name, tqdm_class=_progress_lines(name, announce)
                )
        vet_whole(folder)
        _point_at(folder, revision or "main")
    return folder


def commit_of(model: str, revision: str | None) -> str:
    """What the hub has now under this branch, tag or commit."""
    if revision is not None and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    with _plain_errors(model, revision):
        return str(huggingface_hub.model_info(model, revision=revision, timeout=_ANSWER_TIMEOUT_S).sha)


def _point_at(folder: Path, revision: str) -> None:
    reference = folder.parents[1] / "refs" / revision
    if revision == folder.name or (reference.is_file() and reference.read_text() == folder.name):
        return
    reference.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.parents[1] / f"reference.{uuid.uuid4().hex}"
    draft.write_text(folder.name)
    draft.replace(reference)


def _progress_lines(name: str, announce: Callable[[str], None]) -> Any:
    """A progress bar that announces each tenth, which reads as well in a log as on a terminal."""

    class ProgressLines(hub_tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.total:
                announce(f"Downloading {name}: {int(10 * self.n / self.total) * 10}% of {self.total / 1e6:,.0f} MB")

    return ProgressLines


def find_headers(model: str, revision: str | None) -> tuple[Path, Checkpoint]:
    """The folder with the config, and the tensors' types and shapes, without downloading any weights."""
    folder = _local_copy(model, revision)
    if folder is not None:
        return folder, Checkpoint.in_folder(folder)
    folder = _download(model, revision, ["config.json"])
    with _plain_errors(model, revision):
        headers = huggingface_hub.get_safetensors_metadata(model, revision=folder.name).files_metadata
    tensors_by_file = {
        folder / file: {
            name: StoredTensor(folder / file, 0, info.dtype, tuple(info.shape)) for name, info in header.tensors.items()
        }
        for file, header in headers.items()
    }
    return folder, Checkpoint(tensors_by_file)


def _local_copy(model: str, revision: str | None) -> Path | None:
    """A whole copy in the hub's cache is used as it is, without asking the network."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise StartError(f"--revision applies to a hub id, and {model} is a folder.")
        return folder.resolve()
    if folder.exists():
        raise StartError(f"{model} is a file. Name the folder that holds config.json and safetensors weights.")
    return cached_copy(model, revision)


def cached_copy(model: str, revision: str | None) -> Path | None:
    with contextlib.suppress(OSError, ValueError, StartError):
        folder = Path(
            huggingface_hub.snapshot_download(
                model, revision=revision, allow_patterns=_SMALL_FILES, local_files_only=True
            )
        )
        needed = ["config.json", "tokenizer_config.json", *weight_file_names(folder)]
        if all((folder / name).exists() for name in needed):
            return folder
    return None


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    with _plain_errors(model, revision):
        return Path(
            huggingface_hub.snapshot_download(
                model, revision=revision, allow_patterns=patterns, tqdm_class=_progress_lines("", lambda line: None)
            )
        )


@contextlib.contextmanager
def _plain_errors(model: str, revision: str | None) -> Iterator[None]:
    if huggingface_hub.is_offline_mode():
        raise StartError(f"The hub is needed for {model}, and HF_HUB_OFFLINE is set. Unset it.")
    try:
        yield
    except hub_errors.HFValidationError as error:
        raise StartError(f"{model!r} is neither a folder nor a hub id such as owner/name. Check it.") from error
    except hub_errors.GatedRepoError as error:
        raise StartError(f"{model} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from error
    except hub_errors.RevisionNotFoundError as error:
        raise StartError(f"{model} has no revision {revision!r}. Check --revision.") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise StartError(
            f"{model} is neither a folder nor on the hub. Check the name, or run `hf auth login` if it is private."
        ) from error
    except Exception as error:  # the HTTP client's errors share no base with the hub's or the disk's
        cause = str(error).strip().partition("\n")[0]
        raise StartError(f"Can't download {model}: {cause}\nCheck the name and the network, and try again.") from error
