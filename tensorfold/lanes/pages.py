"""The pool of KV pages. A page has the same number on every rank."""


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        # A stack, so that the same few pages are reused and the rest are never touched.
        self._free = list(reversed(range(total)))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        self._free += reversed(pages)
