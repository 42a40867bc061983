"""Finds the folder that `--model` names, downloading it from the Hugging Face Hub if need be."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from tensorfold.errors import StartError
from tensorfold.models.checkpoint import INDEX_FILE, weight_file_names

log = logging.getLogger(__name__)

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


def find_model(model: str, revision: str | None, vet: Callable[[Path], object]) -> Path:
    """A whole copy in the hub's cache is used as it is, without asking the network.

    `vet` sees a new model's small files, so that it can refuse before the weights download.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise StartError(f"--revision applies to a hub id, and {model} is a folder.")
        return folder.resolve()
    if folder.exists():
        raise StartError(f"{model} is a file. Give --model the folder that holds config.json and safetensors weights.")

    cached = _cached_copy(model, revision)
    if cached is not None:
        return cached
    log.info("Downloading %s", model)
    folder = _download(model, revision, _SMALL_FILES)
    vet(folder)
    _download(model, folder.name, weight_file_names(folder))  # the folder is named after its commit
    return folder


def _cached_copy(model: str, revision: str | None) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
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
    try:
        return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=patterns))
    except hub_errors.HFValidationError as error:
        raise StartError(f"{model!r} is neither a folder nor a hub id such as owner/name. Check --model.") from error
    except hub_errors.GatedRepoError as error:
        raise StartError(f"{model} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from error
    except hub_errors.RevisionNotFoundError as error:
        raise StartError(f"{model} has no revision {revision!r}. Check --revision.") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise StartError(
            f"{model} is neither a folder nor on the hub. Check --model, or run `hf auth login` if it is private."
        ) from error
    except Exception as error:  # the HTTP client's errors share no base with the hub's or the disk's
        cause = str(error).strip().partition("\n")[0]
        raise StartError(
            f"Can't download {model}: {cause}\nCheck the name and the network, or give --model a folder."
        ) from error
