"""What a reply is made of."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object
    id: str = ""


@dataclass(frozen=True)
class CallDelta:
    """More of a call's arguments. A call's deltas come in a row, and then the whole Call, unless the last `voids`."""

    name: str
    arguments: str
    id: str
    opens: bool = False
    voids: bool = False  # the call was malformed or cut short, and follows as text


Piece = Thought | str | Call | CallDelta


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """Joins neighbouring texts, and neighbouring thoughts. Only whole calls are kept."""
    whole: list[Piece] = []
    for kind, group in itertools.groupby((piece for piece in pieces if not isinstance(piece, CallDelta)), type):
        run = list(group)
        whole += [text_of(run)] if kind is str else [Thought(reasoning_of(run))] if kind is Thought else run
    return whole


def text_of(pieces: Iterable[Piece]) -> str:
    return "".join(piece for piece in pieces if isinstance(piece, str))


def reasoning_of(pieces: Iterable[Piece]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, Thought))


def calls_of(pieces: Iterable[Piece]) -> list[Call]:
    return [piece for piece in pieces if isinstance(piece, Call)]


def start_of_partial_match(text: str, marker: str) -> int:
    """Where the end of `text` may turn out to begin `marker`, or else its length."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
