"""Ending a text at a stop string, which may come in several pieces."""

from collections.abc import Sequence


class UpToAStop:
    """Passes a text on as it comes, but for what may turn out to start a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.has_stopped = False

    def add(self, piece: str) -> str:
        if self.has_stopped:
            return ""
        text = self._held + piece
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped, self._held = True, ""
            return text[: min(places)]
        safe = 0
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def finish(self, piece: str) -> str:
        """The last piece, with all that is still held back."""
        return self.add(piece) + self._held
