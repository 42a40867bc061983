"""Checks a request against the model and makes a Generation of it, before any lane is involved."""

import copy
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from tensorfold.backends.sampling import Sampling
from tensorfold.engine.chat import Chat, template_messages
from tensorfold.engine.generation import Choice, Generation
from tensorfold.engine.options import MAX_CHOICES, Options
from tensorfold.errors import RequestError
from tensorfold.lanes.job import Job
from tensorfold.lanes.prompt_cache import PageKeys
from tensorfold.text.stream import TextStream
from tensorfold.text.tokenizer import Tokenizer

Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Intake:
    tokenizer: Tokenizer
    known_tokens: int
    window: int
    page_rows: int
    end_tokens: frozenset[int]
    defaults: Options

    def prepare(
        self, prompts: Sequence[Prompt], options: Options, *, logprobs: int | None = None, score_prompt: bool = False
    ) -> Generation:
        """`n` choices for each prompt. Tokenizing can take a while, so keep this off the event loop."""
        arrived_s = time.monotonic()
        options = options.over(self.defaults)
        n = options.n or 1
        if len(prompts) * n > MAX_CHOICES:
            raise RequestError(f"{len(prompts)} prompts with n = {n} make more than {MAX_CHOICES} choices.", "prompt")
        seed = secrets.randbits(31) if options.seed is None else options.seed
        sampling = self._sampling(options, seed, logprobs)
        stops = [stop for stop in ([options.stop] if isinstance(options.stop, str) else options.stop or []) if stop]
        max_tokens = self.window if options.max_tokens is None else options.max_tokens

        choices: list[Choice] = []
        for prompt in prompts:
            tokens = self._tokens(prompt, options, reply_room=min(1, max_tokens))
            keys = PageKeys(self.page_rows, tokens)  # hashed here, and not in a round
            for choice in range(n):
                job = Job(
                    tokens=list(tokens),
                    max_length=min(self.window, len(tokens) + max_tokens),
                    sampling=msgspec.structs.replace(sampling, choice=choice, prompt_length=len(tokens)),
                    keys=copy.copy(keys),
                    end_tokens=frozenset() if options.ignore_eos else self.end_tokens,
                    scoring=score_prompt and logprobs is not None,
                    reads_cache=options.cache_prompt is not False,
                    drafts=options.draft is not False,
                    background=options.priority == "background",
                )
                # A completion continues its prompt's text. A chat reply is a text of its own.
                stream = TextStream(self.tokenizer.decode, stops, () if isinstance(prompt, Chat) else tokens)
                choices.append(Choice(len(choices), job, stream, tokens))
        return Generation(choices, seed, n, arrived_s)

    def require_known(self, tokens: Sequence[int], field: str) -> None:
        for token in tokens:
            if not 0 <= token < self.known_tokens:
                raise RequestError(
                    f"{field}: {token} is no token id. They run from 0 to {self.known_tokens - 1}.", field
                )

    def _tokens(self, prompt: Prompt, options: Options, reply_room: int) -> list[int]:
        if isinstance(prompt, Chat):
            text = self.tokenizer.render_chat(template_messages(prompt.messages), options.chat_template_kwargs or {})
            field, tokens = "messages", self.tokenizer.encode_up_to(text, self.window, add_special_tokens=False)
        else:
            field, tokens = (
                "prompt",
                self.tokenizer.encode_up_to(prompt, self.window) if isinstance(prompt, str) else prompt,
            )
        if not tokens:
            raise RequestError(f"{field}: There must be at least one token.", field)
        if len(tokens) + reply_room > self.window:
            # Agents look for OpenAI's words and code to know that they should compact their history.
            raise RequestError(
                f"This model's maximum context length is {self.window} tokens. However, your {field} resulted in "
                f"at least {len(tokens)} tokens, leaving no room for a reply. Please reduce the length of the {field}.",
                field,
                code="context_length_exceeded",
            )
        self.require_known(tokens, field)
        return tokens

    def _sampling(self, options: Options, seed: int, logprobs: int | None) -> Sampling:
        if not -(2**63) <= seed < 2**64:
            raise RequestError("seed: It must fit in 64 bits.", "seed")
        logit_bias = options.logit_bias or {}
        self.require_known(list(logit_bias), "logit_bias")
        top_k = options.top_k or 0
        return Sampling(
            temperature=1.0 if options.temperature is None else options.temperature,
            top_k=top_k if 0 < top_k < self.known_tokens else 0,
            top_p=1.0 if options.top_p is None else options.top_p,
            min_p=options.min_p or 0.0,
            presence_penalty=options.presence_penalty or 0.0,
            frequency_penalty=options.frequency_penalty or 0.0,
            repetition_penalty=options.repetition_penalty or 1.0,
            logit_bias=tuple(logit_bias.items()),
            seed=seed % 2**64,
            logprobs=logprobs,
        )
