"""Keeps a client's text from spelling the markers of turns, calls and reasoning.

A client's text is never changed. The markers that count are changed instead: while a chat is rendered, the first
character of each is half of a surrogate pair, which no valid text has. So whatever a template joins, trims or searches,
only its own markers are found, by itself or by the encoder.
"""

import bisect
import itertools
import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import tokenizers

from tensorfold.text.long_text import placed_tokens, token_ids

_FIRST_STAND_IN, _FIRST_FOR_OPENINGS, _STAND_INS_OF_A_KIND = 0xD800, 0xDC00, 0x400
_STAND_IN = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ChatText:
    """A rendered chat. A marker that starts anywhere but at one of `marker_starts` is only text."""

    text: str
    marker_starts: tuple[int, ...] = ()

    def __add__(self, later: Self) -> Self:
        later_starts = (len(self.text) + start for start in later.marker_starts)
        return type(self)(self.text + later.text, (*self.marker_starts, *later_starts))

    def before(self, end: int) -> Self:
        return type(self)(self.text[:end], self.marker_starts[: bisect.bisect_left(self.marker_starts, end)])

    def last_marker_is(self, marker: str) -> bool:
        return bool(self.marker_starts) and self.text.startswith(marker, self.marker_starts[-1])

    def ends_with(self, marker: str) -> bool:
        """But for whitespace."""
        text = self.text.rstrip()
        return text.endswith(marker) and self.marker_starts[-1:] == (len(text) - len(marker),)


class MarkerSet:
    """`composed` are those that a template puts together from parts."""

    def __init__(self, markers: Collection[str], composed: Collection[str]) -> None:
        self._markers, self._composed = any_of(markers), any_of(composed)
        self._first_characters = sorted({marker[0] for marker in markers})

    def trust(self, text: str, among: Collection[str] | None = None) -> str:
        """Makes its markers count, or just some of them."""

        def trusted(found: re.Match[str]) -> str:
            return self._with_stand_in(found[0], _FIRST_STAND_IN) if among is None or found[0] in among else found[0]

        return self._markers.sub(trusted, text)

    def trust_opening(self, opening: str) -> str:
        """It counts if it turns out to start a composed marker."""
        return self._with_stand_in(opening, _FIRST_FOR_OPENINGS)

    def resolve(self, rendered: str) -> ChatText:
        text = _STAND_IN.sub(lambda found: self._first_characters[ord(found[0]) % _STAND_INS_OF_A_KIND], rendered)
        starts = (
            found.start()
            for found in _STAND_IN.finditer(rendered)
            if ord(found[0]) < _FIRST_FOR_OPENINGS or self._composed.match(text, found.start())
        )
        return ChatText(text, tuple(starts))

    def _with_stand_in(self, text: str, first: int) -> str:
        return chr(first + self._first_characters.index(text[0])) + text[1:]


class ChatEncoder:
    """The same tokenizer, but that it knows each marker only by an alias with a secret in it.

    A chat is thus encoded in one piece, with the file's own rules for the spaces around added tokens.
    """

    def __init__(self, core: Any, markers: Collection[str], known_tokens: int) -> None:
        self._markers, self._secret = any_of(markers), secrets.token_hex(12)
        self._core: Any = tokenizers.Tokenizer(core.model)  # which is shared, and not copied
        self._core.normalizer, self._core.pre_tokenizer = core.normalizer, core.pre_tokenizer
        # New ids then come after all the real ones, even in a vocabulary with gaps.
        self._core.add_tokens([f"{self._secret}.{token}" for token in range(self._core.get_vocab_size(), known_tokens)])

        added_tokens = core.get_added_tokens_decoder()
        names = {
            token: self._aliased(added.content, [0]) if added.content in markers else added.content
            for token, added in added_tokens.items()
        }
        self._core.add_tokens([_renamed(added, names[token]) for token, added in added_tokens.items()])
        self._real_ids = {self._core.token_to_id(name): token for token, name in names.items()}
        self._aliases = {self._core.token_to_id(self._aliased(marker, [0])) for marker in markers}
        unknown = getattr(core.model, "unk_token", "<unk>")
        self._marker_pieces = {core.token_to_id(marker): marker for marker in markers if marker != unknown}

    def encode(self, text: str, marker_starts: Sequence[int]) -> list[int]:
        starts, end = [], 0
        for start in marker_starts:
            if start >= end and (found := self._markers.match(text, start)):
                starts.append(start)
                end = found.end()
        aliased = self._aliased(text, starts)
        aliased_tokens = token_ids(self._core, aliased)
        if sum(token in self._aliases for token in aliased_tokens) < len(starts):
            return self.encode(text, self._matched(aliased, starts))
        tokens = []
        for token in aliased_tokens:
            if piece := self._marker_pieces.get(token):  # some vocabularies reach a marker from plain text
                tokens += [part.id for character in piece for part in self._core.model.tokenize(character)]
            else:
                tokens.append(self._real_ids.get(token, token))
        return tokens

    def _aliased(self, text: str, starts: Sequence[int]) -> str:
        cuts = [0, *(start + 1 for start in starts), len(text)]
        return self._secret.join(text[start:end] for start, end in itertools.pairwise(cuts))

    def _matched(self, aliased: str, starts: Sequence[int]) -> list[int]:
        """A file may say that a marker is a token only in some places, such as after a space."""
        shifted = [start + index * len(self._secret) for index, start in enumerate(starts)]
        found = (start for token, start in placed_tokens(self._core, aliased) if token in self._aliases)
        return [starts[bisect.bisect_left(shifted, start)] for start in found]


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """The longest wins, as it does among added tokens."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _renamed(added: Any, name: str) -> Any:
    rules = {rule: getattr(added, rule) for rule in ("single_word", "lstrip", "rstrip", "normalized")}
    return tokenizers.AddedToken(name, **rules)
