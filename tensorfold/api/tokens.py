"""POST /tokenize and /detokenize, in vLLM's shapes."""

from typing import Any

import msgspec

from tensorfold.api.openai_common import token_text
from tensorfold.engine.chat import Messages, template_messages
from tensorfold.engine.checking import checked
from tensorfold.engine.intake import Intake
from tensorfold.errors import RequestError


class _TokenizeRequest(msgspec.Struct):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool | None = None


class _DetokenizeRequest(msgspec.Struct):
    tokens: list[int]


def tokenize(body: dict[str, Any], intake: Intake) -> dict[str, Any]:
    request, tokenizer = checked(body, _TokenizeRequest), intake.tokenizer
    if request.messages is not None and request.prompt is None:
        messages, variables = template_messages(request.messages), request.chat_template_kwargs or {}
        text = tokenizer.render_chat(messages, variables, add_generation_prompt=request.add_generation_prompt)
        tokens = tokenizer.encode(text, add_special_tokens=False)
    elif request.prompt is not None and request.messages is None:
        tokens = tokenizer.encode(request.prompt, add_special_tokens=request.add_special_tokens)
    else:
        raise RequestError("prompt: Give either prompt or messages.", "prompt")
    texts = [token_text(tokenizer.token_bytes(token)) for token in tokens] if request.return_token_strs else None
    return {"count": len(tokens), "max_model_len": intake.window, "tokens": tokens, "token_strs": texts}


def detokenize(body: dict[str, Any], intake: Intake) -> dict[str, Any]:
    tokens = checked(body, _DetokenizeRequest).tokens
    intake.require_known(tokens, "tokens")
    return {"prompt": intake.tokenizer.decode(tokens, skip_special_tokens=False)}
