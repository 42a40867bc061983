"""The checkpoint's tokenizer and chat template."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tensorfold.errors import RequestError, StartError

_FIRST_TRY_CHARACTERS = 1 << 18
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and numbers the rest from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(others)}


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, template: str | None = None) -> None:
        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise StartError(f"{folder} has no tokenizer.json. Save the model's tokenizer beside its weights.")

        from transformers import AutoTokenizer

        try:
            self._wrapper = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
            self._core = self._wrapper.backend_tokenizer
        except Exception as error:  # tokenizers raises plain Exception
            raise StartError(f"Can't load the tokenizer in {folder}: {' '.join(str(error).split())}") from error
        self._core.no_truncation()
        self._core.no_padding()
        if template is not None:
            self._wrapper.chat_template = template
            self._require_template_compiles()
        self.known_tokens: int = max(self.vocabulary.values()) + 1
        self.end_token: int | None = self._wrapper.eos_token_id
        self._added_tokens: dict[int, Any] = dict(self._core.get_added_tokens_decoder())
        self._special_tokens = {token for token, added in self._added_tokens.items() if added.special}

    @property
    def template(self) -> str:
        """Its source. A checkpoint may have one for chats with tools, and one for those without."""
        templates = self._wrapper.chat_template or ""
        return "".join(templates.values()) if isinstance(templates, dict) else str(templates)

    def keep_in_text(self, markers: Collection[str]) -> None:
        """Some checkpoints mark reasoning and calls with special tokens, which decoding would leave out."""
        self._special_tokens -= {token for token, added in self._added_tokens.items() if added.content in markers}

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._core.get_vocab())

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            # The batch call releases the GIL, so a huge prompt doesn't stall other streams.
            [encoding] = self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except TypeError as error:
            raise RequestError("The prompt is not valid Unicode.", "prompt") from error
        return list(encoding.ids)

    def encode_up_to(self, text: str, limit: int, *, add_special_tokens: bool = True) -> list[int]:
        """Like `encode`, but a huge text stops somewhere past `limit` tokens, since tokenizing takes much memory."""
        characters = max(_FIRST_TRY_CHARACTERS, 8 * limit)
        while True:
            tokens = self.encode(text[:characters], add_special_tokens=add_special_tokens)
            if characters >= len(text) or len(tokens) > 2 * limit:
                return tokens
            characters *= 2

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        kept = [token for token in tokens if token not in self._special_tokens] if skip_special_tokens else tokens
        return str(self._core.decode(kept, skip_special_tokens=False))

    def is_special(self, token: int) -> bool:
        return token in self._special_tokens

    def token_bytes(self, token: int) -> bytes:
        """A token's own bytes, which may be part of a character."""
        piece: str = self._core.id_to_token(token) or ""
        if token in self._added_tokens:
            return piece.encode()
        if self._alphabet and self._alphabet.keys() >= set(piece):
            return bytes(map(self._alphabet.__getitem__, piece))
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        add_generation_prompt: bool = True,
    ) -> str:
        """Encode the result without adding special tokens: the template writes its own."""
        if not self._wrapper.chat_template:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or launch with --chat-template FILE.", "messages"
            )
        if reserved := variables.keys() & self._reserved_variables:
            raise RequestError(f"chat_template_kwargs can't set {min(reserved)}.", "chat_template_kwargs")
        try:
            text = self._wrapper.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"The chat template rejected the messages: {error}", "messages") from error
        return str(text)

    def _require_template_compiles(self) -> None:
        from jinja2 import TemplateSyntaxError

        try:
            self.render_chat([{"role": "user", "content": "Hello"}], {})
        except RequestError as error:
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise StartError(
                    f"--chat-template is not a valid Jinja template: {cause} (line {cause.lineno})"
                ) from cause

    @cached_property
    def _reserved_variables(self) -> set[str]:
        """Names that would steer transformers, such as a template of the client's own."""
        return {*inspect.signature(self._wrapper.apply_chat_template).parameters, "self", "messages"} - {"documents"}

    @cached_property
    def _alphabet(self) -> dict[str, int]:
        return _byte_level_alphabet() if "ByteLevel" in repr(self._core.decoder) else {}
