"""Takes from a schema the keywords that llguidance would refuse, such as a pattern that looks ahead."""

import functools
import json
from typing import Any

from llguidance import LLMatcher

from tensorfold.text.tools.schema import Keywords, as_object, referred_to

MAX_TRIED_KEYWORDS = 512  # distinct ones in a schema; any more are dropped. A try takes about a millisecond.
MAX_TRIED_CHARACTERS = 2048
_HOLD_ONE = {"items", "additionalItems", "additionalProperties"}
_HOLD_A_LIST = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_HOLD_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_TRIED_ALONE = {
    *("type", "pattern", "format", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}


def enforceable(root: Keywords) -> Keywords:
    tried: set[str] = set()

    def compiles(keyword: str, value: Any) -> bool:
        schema = json.dumps({keyword: value, "x-guidance": {"lenient": True}})
        if len(tried) < MAX_TRIED_KEYWORDS and len(schema) <= MAX_TRIED_CHARACTERS:
            tried.add(schema)
        return schema in tried and _compiles(schema)

    def is_kept(keyword: str, value: Any) -> bool:
        if keyword == "$ref":
            is_pointer = not isinstance(value, str) or value.startswith("#/") or not (value[:1] == "#" or "$id" in root)
            return not is_pointer or isinstance(referred_to(value, root), dict | bool)
        if keyword == "required":
            return isinstance(value, list) and all(isinstance(name, str) for name in value)
        if keyword == "enum" or keyword in _HOLD_A_LIST - _HOLD_ONE:
            return isinstance(value, list) and bool(value)
        if keyword in _HOLD_BY_NAME:
            patterns = dict.fromkeys(as_object(value), True)
            return isinstance(value, dict) and (keyword != "patternProperties" or compiles(keyword, patterns))
        return keyword not in _TRIED_ALONE or compiles(keyword, value)

    def relaxed(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}
        kept = {keyword: value for keyword, value in schema.items() if is_kept(keyword, value)}
        if "patternProperties" in schema.keys() - kept.keys():
            kept.pop("additionalProperties", None)  # it would now apply to those properties too
        for keyword, value in kept.items():
            if keyword in _HOLD_BY_NAME:
                kept[keyword] = {name: relaxed(one) for name, one in value.items()}
            elif keyword in _HOLD_A_LIST and isinstance(value, list):
                kept[keyword] = list(map(relaxed, value))
            elif keyword in _HOLD_ONE:
                kept[keyword] = relaxed(value)
        return kept

    return as_object(relaxed(dict(root)))


@functools.lru_cache(4096)
def _compiles(schema: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {schema}")
