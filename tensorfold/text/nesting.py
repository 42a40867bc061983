"""How deep decoded JSON goes, found without recursion."""

from typing import Any


def nests_deeper_than(value: object, levels: int) -> bool:
    items: list[Any] = [value]
    for _ in range(levels):
        holders = (item for item in items if isinstance(item, dict | list))
        items = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
    return any(isinstance(item, dict | list) for item in items)
