"""Turns tokens into text as they come, holding back only what may yet change."""

from collections.abc import Callable, Sequence

_LOOKBACK = 8  # prompt tokens decoded again, since some tokenizers drop a space at the start of a text


class TextStream:
    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._decode, self._stop = decode, stop
        self._window = list(prompt[-_LOOKBACK:])  # tokens whose text is out, then those whose text is not
        self._done = len(self._window)
        self._held = ""  # may be the start of a stop string
        self.stopped = False

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._pending()
        if not text or text.endswith("\ufffd"):  # the rest of a character may follow
            return ""
        self._window = self._window[self._done :]
        self._done = len(self._window)
        return self._release(text, final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._pending(), final=True)

    def _pending(self) -> str:
        return self._decode(self._window)[len(self._decode(self._window[: self._done])) :]

    def _release(self, text: str, final: bool) -> str:
        text = self._held + text
        if found := [place for stop in self._stop if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = (i for i in range(len(text)) if not final and any(stop.startswith(text[i:]) for stop in self._stop))
        keep = next(starts, len(text))
        self._held = text[keep:]
        return text[:keep]
