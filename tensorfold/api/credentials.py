"""What a server's clients and its owner prove themselves with."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Credentials:
    api_key: str | None
    owner_token: str
    owner_token_source: str  # where the owner finds it, in words that follow "It is in"
