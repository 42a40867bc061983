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

    def __init__(self, markers: Markers, phase: Phase) -> None:
        self.markers, self.phase = markers, phase
        self._held = ""
        self._follows_marker = phase == "thinking"

    def push(self, piece: str) -> tuple[str, str]:
        """More reasoning, and more of the answer."""
        text, thought, self._held = self._held + piece, "", ""
        if self.phase == "undecided":
            if (start := text.lstrip("\n")).startswith(self.markers.opener):
                text, self.phase, self._follows_marker = start.removeprefix(self.markers.opener), "thinking", True
            elif self.markers.opener.startswith(start):
                self._held = text
                return "", ""
            else:
                self.phase = "answering"
        if self.phase == "thinking":
            thinking, closer, text = self._without_leading_newlines(text).partition(self.markers.closer)
            end = len(thinking) if closer else start_of_partial_match(thinking, self.markers.closer)
            thought = thinking[:end].rstrip("\n")
            if not closer:
                self._held = thinking[len(thought) :]
                return thought, ""
            self.phase, self._follows_marker = "answering", True
        return thought, self._without_leading_newlines(text)

    def flush(self) -> tuple[str, str]:
        return (self._held, "") if self.phase == "thinking" else ("", self._held)

    def _without_leading_newlines(self, text: str) -> str:
        if self._follows_marker:
            text = text.lstrip("\n")
            self._follows_marker = not text
        return text
