"""Turns a reply's tokens into text as they come. The pieces add up to the whole reply."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after the ones just before it."""

    def __init__(self, decode: Decode, preceding: Sequence[int] = ()) -> None:
        self._decode = decode
        self._pending: list[int] = []
        self._sent_characters = 0  # of the pending tokens' text
        # Start the context on a whole character: some decoders spoil a whole run of bytes otherwise.
        tails = (list(preceding[-count:]) for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS))
        self._context = next((tail for tail in tails if _INCOMPLETE not in decode(tail)), [])

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_INCOMPLETE)  # the next token may complete a character
        piece = whole[self._sent_characters :]
        self._sent_characters += len(piece)
        if text and text == whole:
            self._context, self._pending, self._sent_characters = self._pending, [], 0
        return piece

    def flush(self) -> str:
        return self._pending_text()[self._sent_characters :]

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        if after.startswith(before):
            return after[len(before) :]
        return self._decode(self._pending)  # their bytes are invalid so far, and spoilt the context's


class StopFilter:
    """Ends text at the first stop string, holding back whatever may turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        text = self._held + piece
        # The stop that ends first wins, so the result doesn't depend on how the text was cut.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min((_start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)


class TextStream:
    def __init__(self, decode: Decode, stops: Sequence[str], preceding: Sequence[int] = ()) -> None:
        self._detokenizer = Detokenizer(decode, preceding)
        self._filter = StopFilter(stops)

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    def push(self, token: int) -> str:
        return self._filter.push(self._detokenizer.push(token))

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        return "" if self.stopped else self._filter.push(self._detokenizer.flush()) + self._filter.flush()
