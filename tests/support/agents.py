"""Tools, and a template that reasons and writes calls as Qwen3.5's does."""

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": WEATHER_SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "get_time"}}]
FORCE_WEATHER = {"type": "function", "function": {"name": "get_weather"}}
QUESTION = {"role": "user", "content": "How is the weather in Paris?"}

# It drops the reasoning from before the user's last message, and takes a system message only at the start.
THINKING_TEMPLATE = """
{%- set state = namespace(last_user=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set state.last_user = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}{{ raise_exception('A late system message') }}{% endif -%}
    <|start|>{{ message.role ~ '\\n' }}
    {%- if message.role == 'assistant' and loop.index > state.last_user -%}
        <think>{{ '\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls -%}
        <tool_call>\n<function={{ call.function.name ~ '>\\n' }}
        {%- for key, value in call.function.arguments | items -%}
            <parameter={{ key }}>\n{{ value }}\n</parameter>{{ '\\n' }}
        {%- endfor -%}
        </function>\n</tool_call>
    {%- endfor -%}
    <|end|>
{%- endfor %}
{%- if add_generation_prompt -%}
    <|start|>assistant\n<think>{{ '\\n\\n</think>\\n\\n' if enable_thinking is false else '\\n' }}
{%- endif %}
"""
