"""Which tokens a reply may use: only the allowed ones, and none that would complete a banned word."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

TokenSet = int  # a bit for each token, the lowest first
EVERY_TOKEN: TokenSet = -1


def token_set(tokens: Collection[int]) -> TokenSet:
    flags = np.zeros(max(tokens, default=0) + 1, np.bool_)
    flags[list(tokens)] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class TokenRules:
    """Shared by a request's choices."""

    def __init__(self, allowed: TokenSet, bad_words: Iterable[Sequence[int]], end_tokens: Collection[int]) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # of the banned words, by the tokens before them
        for *start, last in bad_words:
            self._last_tokens.setdefault(tuple(start), []).append(last)
        self.allowed = allowed & ~token_set(self._last_tokens.pop((), []))
        self._start_lengths = set(map(len, self._last_tokens))
        self.context_tokens = max(self._start_lengths, default=0)
        self._end_tokens = token_set(end_tokens)

    def narrow(self, candidates: TokenSet, recent: tuple[int, ...]) -> TokenSet:
        """What may follow a reply that ends in `recent`. With nothing left, it may still end."""
        left = candidates & self.allowed
        starts = {recent[-length:] for length in self._start_lengths}
        if banned := [last for start in starts for last in self._last_tokens.get(start, ())]:
            left &= ~token_set(banned)
        return left or candidates & self._end_tokens
