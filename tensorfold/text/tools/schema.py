"""What a JSON schema says of a value, with its references followed and its combinations multiplied out."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

MAX_STEPS = 1024  # in working out one value's branches, since references can go round
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_KNOWN_TYPES = {*_TYPE_NAMES.values(), "null"}
_COMBINATIONS = "$ref", "allOf", "anyOf", "oneOf"

Keywords = Mapping[str, Any]


class Schema:
    """Any JSON will do: what makes no sense as a schema says nothing."""

    def __init__(self, keywords: Any = None, root: Keywords | None = None) -> None:
        self.keywords = as_object(keywords)
        self._root = self.keywords if root is None else root
        self._properties: dict[str, Schema] = {}

    @cached_property
    def branches(self) -> list[Keywords]:
        """The value fits one of these. They have no combinations of their own."""
        found: list[Keywords] = []
        pending: list[tuple[Keywords, list[Any]]] = [({}, [self.keywords])]  # a branch, and what is still to join it
        for _ in range(MAX_STEPS):
            if not pending:
                break
            branch, parts = pending.pop()
            if not parts:
                found.append(branch)
                continue
            part = as_object(parts[0])
            branch = _both(branch, {key: one for key, one in part.items() if key not in _COMBINATIONS})
            parts = [*self._referred_to(part), *as_array(part.get("allOf")), *parts[1:]]
            if "anyOf" in part and "oneOf" in part:
                parts.append({"oneOf": part["oneOf"]})
            options = as_array(part.get("anyOf", part.get("oneOf")))[:MAX_STEPS]
            pending += [(branch, [option, *parts]) for option in reversed(options)] or [(branch, parts)]
        return found or [{}]

    @cached_property
    def types(self) -> set[str]:
        """Empty if it names none."""
        return {kind for branch in self.branches for kind in types_of(branch)}

    @cached_property
    def items(self) -> "Schema":
        return self._any_of([branch["items"] for branch in self.branches if "items" in branch])

    def allows(self, kind: str) -> bool:
        return not self.types or kind in self.types or (kind == "integer" and "number" in self.types)

    def property(self, name: str) -> "Schema":
        if name not in self._properties:
            found = [as_object(one.get("properties")).get(name) for one in self.branches]
            others = [one.get("additionalProperties") for one in self.branches]
            self._properties[name] = self._any_of(list(filter(None, found)) or list(filter(None, others)))
        return self._properties[name]

    def given(self, name: str, encoded: str) -> "Schema":
        """Without the branches that list other values for this property."""

        def fits(branch: Keywords) -> bool:
            options = Schema(as_object(branch.get("properties")).get(name), self._root).branches
            return any(not listed or value in listed for listed in map(listed_values, options))

        value = json.loads(encoded)
        kept = list(filter(fits, self.branches))
        return self._any_of(kept) if 0 < len(kept) < len(self.branches) else self

    def _any_of(self, options: list[Any]) -> "Schema":
        return Schema(options[0] if len(options) == 1 else {"anyOf": options}, self._root)

    def _referred_to(self, part: Keywords) -> list[Any]:
        return [referred_to(part["$ref"], self._root)] if "$ref" in part else []


def _both(first: Keywords, second: Keywords) -> Keywords:
    """Of two values for any other keyword, the second is kept."""
    both = {**first, **second}
    if "required" in first:
        both["required"] = [*as_array(first["required"]), *as_array(second.get("required"))]
    if "properties" in first:
        ours, theirs = as_object(first["properties"]), as_object(second.get("properties"))
        shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs.keys()}
        both["properties"] = {**ours, **theirs, **shared}
    return both


def referred_to(reference: Any, root: Keywords) -> Any:
    """None unless it points to something in `root`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        members = {str(at): one for at, one in enumerate(target)} if isinstance(target, list) else as_object(target)
        target = members.get(unquote(step).replace("~1", "/").replace("~0", "~"))
    return target


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def types_of(branch: Keywords) -> set[str]:
    if listed := listed_values(branch):
        return set(map(type_of, listed))
    named = branch.get("type"), *as_array(branch.get("type"))
    return {kind for kind in named if isinstance(kind, str)} & _KNOWN_TYPES


def listed_values(branch: Keywords) -> list[Any]:
    return [branch["const"]] if "const" in branch else as_array(branch.get("enum"))


def as_object(value: Any) -> Keywords:
    return value if isinstance(value, dict) else {}


def as_array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
