"""What a JSON schema says of a value, with its references followed and its combinations multiplied out."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

MAX_STEPS = 1024  # in working out one value's branches, since references can go round
MAX_TAG_STEPS = 16  # for a property that tells branches apart, which is looked at in each of them
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_KNOWN_TYPES = {*_TYPE_NAMES.values(), "null"}
_COMBINATIONS = "$ref", "allOf", "anyOf", "oneOf"

Keywords = Mapping[str, Any]


class Schema:
    """Any JSON will do: what makes no sense as a schema says nothing."""

    def __init__(self, keywords: Any = None, root: Keywords | None = None) -> None:
        self.keywords = as_object(keywords)
        self._root = self.keywords if root is None else root
        self._members: dict[str, Schema] = {}

    @cached_property
    def _expansion(self) -> tuple[list[Keywords], bool]:
        return _expanded(self.keywords, self._root, MAX_STEPS)

    @property
    def branches(self) -> list[Keywords]:
        """Ways to be valid, with no combinations of their own. Of a great many, these are only the first."""
        return self._expansion[0]

    @cached_property
    def types(self) -> set[str]:
        """Empty if a value may be of any type."""
        branches, are_all = self._expansion
        kinds = list(map(types_of, branches))
        return set().union(*kinds) if are_all and all(kinds) else set()

    @cached_property
    def items(self) -> "Schema":
        """Of any place in the array."""
        arrays = self._branches_of("array")
        return self._any_of([item for one in arrays for item in (*as_array(one.get("prefixItems")), one.get("items"))])

    def allows(self, kind: str) -> bool:
        return not self.types or kind in self.types or (kind == "integer" and "number" in self.types)

    def member(self, name: str) -> "Schema":
        """A branch that names the property says more of it than one that only lets it by."""
        if name not in self._members:
            objects = self._branches_of("object")
            named = [one["properties"][name] for one in objects if name in as_object(one.get("properties"))]
            patterned = [item for one in objects for item in as_object(one.get("patternProperties")).values()]
            others = list(filter(None, (one.get("additionalProperties") for one in objects)))
            self._members[name] = self._any_of(named or [*patterned, *others])
        return self._members[name]

    def given(self, name: str, encoded: str) -> "Schema":
        """Without the branches that list other values for this property."""

        def fits(branch: Keywords) -> bool:
            options, are_all = _expanded(as_object(branch.get("properties")).get(name), self._root, MAX_TAG_STEPS)
            return not are_all or any(not listed or value in listed for listed in map(listed_values, options))

        value = json.loads(encoded)
        kept = list(filter(fits, self.branches))
        return self._any_of(kept) if 0 < len(kept) < len(self.branches) else self

    def _branches_of(self, kind: str) -> list[Keywords]:
        return [branch for branch in self.branches if kind in (types_of(branch) or {kind})]

    def _any_of(self, options: list[Any]) -> "Schema":
        return Schema(options[0] if len(options) == 1 else {"anyOf": options}, self._root)


def _expanded(keywords: Any, root: Keywords, max_steps: int) -> tuple[list[Keywords], bool]:
    """Its branches, and whether those are all."""
    found: list[Keywords] = []
    pending: list[tuple[Keywords, list[Any]]] = [({}, [keywords])]  # a branch, and what is still to join it
    for _ in range(max_steps):
        if not pending:
            break
        branch, parts = pending.pop()
        if not parts:
            found.append(branch)
        elif parts[0] is not False and (part := as_object(parts[0])).get("not") != {}:  # as Zod spells `undefined`
            branch = _both(branch, {key: one for key, one in part.items() if key not in _COMBINATIONS})
            referred = [referred_to(part["$ref"], root)] if "$ref" in part else []
            parts = [*referred, *as_array(part.get("allOf"))[:max_steps], *parts[1:max_steps]]
            if "anyOf" in part and "oneOf" in part:
                parts.append({"oneOf": part["oneOf"]})
            options = as_array(part.get("anyOf", part.get("oneOf")))[:max_steps]
            pending += [(branch, [option, *parts]) for option in reversed(options)] or [(branch, parts)]
    return found or [{}], not pending


def _both(first: Keywords, second: Keywords) -> Keywords:
    """Of two values for any other keyword, the second is kept."""
    both = {**first, **second}
    for keyword in first.keys() & second.keys():
        ours, theirs = first[keyword], second[keyword]
        if keyword == "required":
            both[keyword] = [*as_array(ours), *as_array(theirs)]
        elif keyword == "properties":
            ours, theirs = as_object(ours), as_object(theirs)
            shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs.keys()}
            both[keyword] = {**ours, **theirs, **shared}
        elif keyword in ("minLength", "maxLength") and isinstance(ours, int) and isinstance(theirs, int):
            both[keyword] = max(ours, theirs) if keyword == "minLength" else min(ours, theirs)
        elif keyword in ("enum", "type"):
            allowed = set(map(json.dumps, as_array(ours) or [ours]))
            both[keyword] = [one for one in as_array(theirs) or [theirs] if json.dumps(one) in allowed] or theirs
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
