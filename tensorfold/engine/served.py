"""What the leader serves: the checkpoints, the tokenizer and the defaults for requests."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensorfold.engine.checking import checked
from tensorfold.engine.options import Options
from tensorfold.engine.settings import Settings
from tensorfold.engine.specs import spec_for, stretch_warning
from tensorfold.errors import RequestError, StartError
from tensorfold.models.checkpoint import Checkpoint
from tensorfold.models.config import read_spec
from tensorfold.models.digest import describe_model
from tensorfold.models.files import read_text
from tensorfold.models.footprint import footprint_of
from tensorfold.models.generation_config import read_generation_config
from tensorfold.models.hub import find_model, headers_before_download
from tensorfold.models.spec import ModelFiles
from tensorfold.ranks.step import DRAFTER, TARGET
from tensorfold.text.dialect import Dialect
from tensorfold.text.grammar import Grammars
from tensorfold.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    models: list[ModelFiles]  # by a step's model number
    tokenizer: Tokenizer
    dialect: Dialect
    grammars: Grammars
    known_tokens: int
    defaults: Options
    end_tokens: frozenset[int]


def read_served(settings: Settings, announce: Callable[[str], None]) -> Served:
    template = read_text(Path(settings.chat_template).expanduser()) if settings.chat_template else None
    models = [_find(settings, settings.model, settings.revision, announce, is_drafter=False)]
    folder = Path(models[TARGET].folder)
    if warning := stretch_warning(models[TARGET].spec):
        log.warning("%s", warning)
    tokenizer = Tokenizer(folder, template)
    known_tokens = min(tokenizer.known_tokens, models[TARGET].spec.vocab_size)
    if settings.drafter is not None:
        models.append(_find(settings, settings.drafter, None, announce, is_drafter=True))
        drafter = models[DRAFTER]
        if drafter.spec.vocab_size < known_tokens or Tokenizer(Path(drafter.folder)).vocabulary != tokenizer.vocabulary:
            raise StartError(
                f"--drafter {settings.drafter} has other tokens than the model. Choose one with the same tokenizer."
            )
    dialect, (defaults, end_tokens) = Dialect(tokenizer), _request_defaults(settings, folder, tokenizer)
    grammars = Grammars(tokenizer, known_tokens, end_tokens)  # now, since it holds the GIL for a while
    return Served(models, tokenizer, dialect, grammars, known_tokens, defaults, end_tokens)


def _find(
    settings: Settings, model: str, revision: str | None, announce: Callable[[str], None], *, is_drafter: bool
) -> ModelFiles:
    def vet(folder: Path) -> None:
        read_spec(folder)
        read_generation_config(folder)
        Tokenizer(folder)
        if (headers := headers_before_download(model, folder)) is not None:
            footprint_of(spec_for(settings, folder, headers, is_drafter=is_drafter), headers, [1], 0)

    announce(f"Reading {model}")
    folder = find_model(model, revision, vet, announce)
    spec = spec_for(settings, folder, Checkpoint.in_folder(folder), is_drafter=is_drafter)
    return describe_model(folder, spec, lambda path: announce(f"Hashing {path.name}, which is new or has changed"))


def _request_defaults(settings: Settings, folder: Path, tokenizer: Tokenizer) -> tuple[Options, frozenset[int]]:
    """The options that requests start from, and the tokens that end a reply."""
    config = read_generation_config(folder)
    try:
        defaults = settings.request_defaults.over(checked(config.request_defaults, Options))
    except RequestError as error:
        raise StartError(f"The checkpoint's generation config is out of range. {error}") from None
    return defaults, config.end_tokens | ({tokenizer.end_token} if tokenizer.end_token is not None else set())
