"""Chat templates with the habits of published ones, and tokenizers that have their markers."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.checkpoints import REAL_TEXT

SPECIAL = ["<|end|>", "<|start|>", "<s>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "[TOOL_CALLS]"]
NOT_FLAGGED = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    *("[INST]", "[/INST]", "<|fim_prefix|>"),
]
ORDINARY = ["    ", "\n\n", "<table>", "assistant"]  # added tokens that are only text

# It searches content for markers, trims it, edits it, and makes tags of a schema's keys.
SEARCHING = r"""
{%- set state = namespace(last_user=0) %}
{%- for m in messages %}
    {%- if m.role == 'user' and not m.content.startswith('<tool_response>') %}
        {%- set state.last_user = loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- for tool in tools or [] %}
    {{- '<|start|>tool ' ~ tool.function.name ~ ': ' ~ tool.function.description }}
    {%- for key, one in tool.function.parameters | items %}{{ '<' ~ key ~ '>' ~ one ~ '</' ~ key ~ '>' }}{% endfor %}
    {{- '<|end|>' }}
{%- endfor %}
{%- for m in messages %}
    {%- set text, thought = m.content.replace('/quiet', '') | trim, m.reasoning_content or '' %}
    {%- if '</think>' in text %}
        {%- set thought, text = text.split('</think>')[0].split('<think>')[-1], text.split('</think>')[-1] %}
    {%- endif %}
    {{- '<|start|>' + m.role + '\n' + m.name | default('') }}
    {%- if m.role == 'assistant' and loop.index0 > state.last_user %}<think>{{ thought }}</think>{% endif %}
    {{- '<tool_response>' + text + '</tool_response>' if m.role == 'tool' else text }}
    {%- for call in m.tool_calls %}
        {{- '<tool_call><function=' + call.function.name + '>' }}
        {%- for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>{% endfor %}
        {{- '</function></tool_call>' }}
    {%- endfor %}
    {{- '\x3c|end|>\n\n' }}
{%- endfor %}
{{- '<|start|>assistant\n' }}
"""

# It puts its markers together, and writes much as JSON or as Python does.
COMPOSING = """
{{- bos_token }}{{ greeting | upper }}{{ documents }}{{ tools | tojson(ensure_ascii=True) }}
{% for m in messages %}
<|{{ m.role }}|>{{ m.tool_call_id }}{{ m.content | tojson if m.role == 'tool' else m.content }}
    {%- for call in m.tool_calls %}<tool_call>{{ call | tojson }}</tool_call>{% endfor %}{{ eos_token }}
{% endfor %}
{{ '<|{}|>'.format('assistant') }}"""

# As Mistral Nemo's, it shows the system message only if the user's is last, and nothing that is said beside a call.
FORGETFUL = """
{%- set turns = messages | rejectattr('role', 'in', ['system', 'tool']) | rejectattr('tool_calls') | list %}
{%- for m in turns %}
    {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Turns must alternate') }}{% endif %}
{%- endfor %}
{{- bos_token }}{{ tools | tojson if tools else '' }}
{%- for m in messages %}
    {%- if m.role == 'user' -%}
        [INST] {{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' else '' }}
        {{- m.content }}[/INST]
    {%- elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | tojson }}{{ eos_token }}
    {%- elif m.role != 'system' %} {{ m.content }}{{ eos_token }}
    {%- endif %}
{%- endfor %}"""

# It knows no tools, and leaves nothing between one message and the next.
BARE = "{% for m in messages %}{{ m.content | trim }}{% endfor %}<|assistant|>"


def save_tokenizer(folder, style, template=None):
    """Byte-level, or as SentencePiece's: with a space before the `first` text, before `each`, or `normalized` in."""
    core = Tokenizer(models.BPE(byte_fallback=style != "bytes"))
    if style == "bytes":
        core.normalizer = normalizers.NFKC()
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        if style == "normalized":
            core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        else:
            core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme={"first": "first", "each": "always"}[style])
        core.decoder, alphabet = decoders.Replace("▁", " "), [*map(chr, range(10, 127)), *"\uff1c\uff1eé"]
    # Merges lead to one of the markers, so that plain text can come out as its id.
    texts = [*REAL_TEXT[:2000].split(), *["[INST]"] * 99]
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False))
    core.add_special_tokens([AddedToken(marker, rstrip=marker == "<|user|>") for marker in SPECIAL])
    core.add_tokens([*NOT_FLAGGED, *ORDINARY])
    names = {"bos_token": "<s>", "eos_token": "<|end|>"}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names).save_pretrained(folder)
    return folder
