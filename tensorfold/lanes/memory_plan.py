"""Sizes the pool of pages, and the window that it can serve."""

from dataclasses import dataclass

from tensorfold.errors import StartError

GIB = 2**30


@dataclass(frozen=True)
class MemoryPlan:
    pages: int
    page_rows: int
    page_bytes: int  # on the rank whose pages are largest
    window: int

    def describe(self) -> str:
        windows = self.pages // -(-self.window // self.page_rows)
        return (
            f"{self.pages:,} pages of {self.page_rows} tokens ({self.pages * self.page_bytes / GIB:.2f} GiB a rank) "
            f"hold {windows} {'window' if windows == 1 else 'windows'} of {self.window:,} tokens"
        )


def plan_memory(
    room_bytes: int, page_bytes: int, page_rows: int, window: int, lanes: int, *, may_cut_window: bool
) -> MemoryPlan:
    window_pages = -(-window // page_rows)
    pages = min(room_bytes // page_bytes, lanes * window_pages)
    if pages < (1 if may_cut_window else window_pages):
        raise StartError(
            f"A window of {window:,} tokens needs {window_pages * page_bytes / GIB:.3g} GiB a rank, and there is "
            f"room for {room_bytes / GIB:.3g} GiB ({pages * page_rows:,} tokens). "
            "Lower --context or raise --memory-gib."
        )
    return MemoryPlan(pages, page_rows, page_bytes, min(window, pages * page_rows))
