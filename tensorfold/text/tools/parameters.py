"""Arguments that are written one by one. Strings have no quotes there, so only the schema tells 7 from "7"."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tensorfold.text.lark import Rules, either, json_value, literal, text_without
from tensorfold.text.tools.format import Tool, read_json

MAX_BRANCHES = 256  # since references can go round
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's templates show them
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_BARE_STRING_KEYWORDS = {"type", "minLength", "maxLength", "enum", "const", "$ref", "anyOf"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated"}

Schema = Mapping[str, Any]


class Parameter:
    def __init__(self, tool: Tool, name: str) -> None:
        self._tool = tool
        self._schema = _object(_object(_arguments_schema(tool).get("properties")).get(name))
        self._branches = list(_branches(self._schema, tool.parameters))
        self._types = {kind for branch in self._branches for kind in _types_of(branch)}
        # Other strings are forced as JSON, in quotes, since only there are all of the keywords enforced.
        self._is_bare = (
            "string" in self._types
            and self._types <= {"string", "null"}
            and all(branch.keys() <= _BARE_STRING_KEYWORDS | _ANNOTATIONS for branch in self._branches)
        )

    def read(self, text: str) -> Any:
        try:
            value, rest = read_json(_PYTHON_WORDS.get(text.strip(), text))
            json.dumps(value, allow_nan=False)
        except ValueError:
            return text
        kind = _TYPE_NAMES.get(type(value), "null")
        fits = kind in self._types or "string" not in self._types or (kind == "integer" and "number" in self._types)
        return value if fits and not rest.strip() and not (kind == "string" and self._is_bare) else text

    def rule(self, closer: str, rules: Rules) -> str:
        """The value, and the closer with it: a lexer that never looks back needs them in one terminal."""
        if not self._is_bare:
            schema = {**_rerooted(self._schema), "$defs": {"tool": _rerooted(self._tool.parameters)}}
            return f"{rules.rule(json_value(schema, strict=self._tool.strict))} {literal(closer)}"
        options = [literal("null")] if "null" in self._types else []
        for branch in self._branches:
            if listed := _listed_values(branch):
                options += [literal(value) for value in listed if isinstance(value, str)]
            elif "string" in _types_of(branch):
                least, most = (branch.get(key) for key in ("minLength", "maxLength"))
                length = f"{least if isinstance(least, int) else 0},{most if isinstance(most, int) else ''}"
                options.append(f"(/(?s:.{{{length}}})/ & {text_without(closer.strip())})")
        return rules.terminal(f"{either(options)} {literal(closer)}")


def parameters_rule(tool: Tool, opener: str, closer: str, rules: Rules) -> str:
    """`opener` has {} for the name. Parameters come in the schema's order."""
    schema = _arguments_schema(tool)
    required = [name for name in _array(schema.get("required")) if isinstance(name, str)]
    return " ".join(
        f"({literal(opener.format(name))} {Parameter(tool, name).rule(closer, rules)}){'' if name in required else '?'}"
        for name in dict.fromkeys([*_object(schema.get("properties")), *required])
    )


def _rerooted(value: Any) -> Any:
    """With its references aimed into $defs/tool."""
    if not isinstance(value, dict):
        return list(map(_rerooted, value)) if isinstance(value, list) else value
    reference, moved = value.get("$ref"), {key: _rerooted(item) for key, item in value.items()}
    return (
        moved | {"$ref": f"#/$defs/tool{reference[1:]}"}
        if isinstance(reference, str) and reference[:1] == "#"
        else moved
    )


def _arguments_schema(tool: Tool) -> Schema:
    return next((branch for branch in _branches(tool.parameters, tool.parameters) if "properties" in branch), {})


def _branches(schema: Schema, root: Schema) -> Iterator[Schema]:
    """The schema, and all that it refers to or offers as alternatives."""
    pending = [schema]
    for _ in range(MAX_BRANCHES):
        if not pending:
            return
        yield (branch := pending.pop(0))
        pending += [_object(other) for key in ("anyOf", "oneOf", "allOf") for other in _array(branch.get(key))]
        if isinstance(reference := branch.get("$ref"), str):
            target = root
            for step in reference.split("/")[1:]:
                target = _object(target.get(step))
            pending.append(target)


def _types_of(branch: Schema) -> list[str]:
    if listed := _listed_values(branch):
        return [_TYPE_NAMES.get(type(value), "null") for value in listed]
    return [kind for kind in (branch.get("type"), *_array(branch.get("type"))) if isinstance(kind, str)]


def _listed_values(branch: Schema) -> list[Any]:
    return [branch["const"]] if "const" in branch else _array(branch.get("enum"))


def _object(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
