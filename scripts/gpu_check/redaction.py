"""Keeps secrets out of a report that its owner will send."""

import re
from collections.abc import Mapping

SECRET_NAME = re.compile("TOKEN(?!IZER)|KEY|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)
# A URL's user and password, a bearer token, and a Hugging Face token, which may come from a file.
SECRET_SHAPES = r"(?<=://)[^/\s]+(?=@)", r"(?<=Bearer )[\w.~+/=-]+", r"\bhf_[A-Za-z0-9]{30,}"
SHORTEST_SECRET = 6  # characters: hiding a value such as "1" would garble every figure


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not SECRET_NAME.search(name)}


class Redactor:
    def __init__(self, environment: Mapping[str, str]) -> None:
        values = [value for name, value in environment.items() if SECRET_NAME.search(name)]
        lines = [line for value in values for line in value.splitlines() if len(line) >= SHORTEST_SECRET]
        self._secret = re.compile("|".join([*map(re.escape, sorted(lines, key=len, reverse=True)), *SECRET_SHAPES]))

    def redact(self, text: str) -> str:
        return self._secret.sub("[hidden]", text)
