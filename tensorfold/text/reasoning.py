"""Parts a reply's reasoning from its answer."""

from typing import Literal, NamedTuple

from tensorfold.text.markers import ChatText
from tensorfold.text.pieces import start_of_partial_match


class Markers(NamedTuple):
    opener: str
    closer: str


KNOWN_MARKERS = Markers("<think>", "</think>"), Markers("[THINK]", "[/THINK]")

Phase = Literal["undecided", "thinking", "answering"]


def phase_after(prompt: ChatText, markers: Markers) -> Phase:
    """Some templates open the reasoning for the model, and some close it to turn it off."""
    if prompt.ends_with(markers.opener):
        return "thinking"
    return "answering" if prompt.ends_with(markers.closer) else "undecided"


class ReasoningSplitter:
    """Reasoning comes first or not at all. Newlines beside the markers are the template's, and are dropped."""

    def __init__(self, markers: Markers, phase: Phase, *, in_mid_thought: bool = False) -> None:
        self.markers, self.phase = markers, phase
        self._held = ""
        self._held_newlines = 0  # before `_held`. As a count, a long run of them isn't scanned again and again.
        self._follows_marker = phase == "thinking" and not in_mid_thought

    def push(self, piece: str) -> tuple[str, str]:
        """More reasoning, and more of the answer."""
        text, thought, self._held = self._held + piece, "", ""
        if self.phase == "undecided":
            if (start := text.lstrip("\n")).startswith(self.markers.opener):
                text, self.phase, self._follows_marker = start.removeprefix(self.markers.opener), "thinking", True
                self._held_newlines = 0
            elif self.markers.opener.startswith(start):
                self._held, self._held_newlines = start, self._held_newlines + len(text) - len(start)
                return "", ""
            else:
                text, self.phase = self._release_newlines() + text, "answering"
        if self.phase == "thinking":
            thinking, closer, text = self._without_leading_newlines(text).partition(self.markers.closer)
            end = len(thinking) if closer else start_of_partial_match(thinking, self.markers.closer)
            words = thinking[:end].rstrip("\n")
            thought = words and self._release_newlines() + words
            if not closer:
                self._held, self._held_newlines = thinking[end:], self._held_newlines + end - len(words)
                return thought, ""
            self.phase, self._follows_marker, self._held_newlines = "answering", True, 0
        return thought, self._without_leading_newlines(text)

    def flush(self) -> tuple[str, str]:
        held = self._release_newlines() + self._held
        return (held, "") if self.phase == "thinking" else ("", held)

    def _release_newlines(self) -> str:
        newlines, self._held_newlines = "\n" * self._held_newlines, 0
        return newlines

    def _without_leading_newlines(self, text: str) -> str:
        if self._follows_marker:
            text = text.lstrip("\n")
            self._follows_marker = not text
        return text
