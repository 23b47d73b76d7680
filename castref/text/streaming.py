"""Turns tokens into text as they come, holding back only what may yet change."""

import codecs
from collections.abc import Collection, Sequence
from typing import AnyStr

from castref.text.tokenizer import Tokenizer

_LONGEST_UNFINISHED = 3  # bytes of a UTF-8 character that lacks its end


class TextStream:
    """The pieces add up to the text that the tokens add to the prompt's, as far as the first stop string.

    With no prompt, they add up to the tokens' own text, whose leading space some tokenizers drop.

    Stop strings are sought as transformers seeks them: in the tokens' bytes, so one may be a special token, or may
    start in the prompt. Special tokens have no text, but for those ``shown``, which give their names.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str], shown: Collection[int] = ()
    ) -> None:
        self._tokenizer, self._text = tokenizer, _Detokenizer(tokenizer, prompt, shown)
        self._stop = [text.encode(errors="surrogatepass") for text in stop]
        reach = max(map(len, self._stop), default=0)
        self._seen = b"".join(map(tokenizer.token_bytes, prompt[-reach:])) if stop else b""  # may start a stop string
        self._held: list[tuple[int, bytes]] = []  # the new tokens that reach into those bytes
        # U+FFFD also stands for any bad bytes, so a stop string that has it is sought in the text too.
        self._text_stop, self._held_text = [text for text in stop if "\ufffd" in text], ""
        self._at_start = not prompt
        self.stopped = False

    @property
    def stopped_by(self) -> str | None:
        found = [stop for stop in self._text_stop if self._held_text.startswith(stop)]
        found += [stop.decode(errors="surrogatepass") for stop in self._stop if self._seen.startswith(stop)]
        return found[0] if self.stopped else None

    def add(self, token: int) -> str:
        text = self._add_bytes(token) if self._stop else self._text.add(token)
        return self._before_text_stop(text, final=self.stopped)

    def finish(self) -> str:
        return "" if self.stopped else self._before_text_stop(self._release(0) + self._text.finish(), final=True)

    def _add_bytes(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        if self._at_start and not self._tokenizer.is_silent(token):
            self._at_start = False
            if not self._tokenizer.decode([token]).startswith(" "):
                raw = raw.removeprefix(b" ")
        self._held.append((token, raw))
        self._seen, self.stopped = from_stop(self._seen, raw, self._stop)
        return self._cut(len(self._seen)) if self.stopped else self._release(len(self._seen))

    def _before_text_stop(self, new: str, final: bool) -> str:
        text = self._held_text + new
        self._held_text, found = from_stop(self._held_text, new, self._text_stop)
        self.stopped |= found
        return text if final and not found else text.removesuffix(self._held_text)

    def _release(self, kept: int) -> str:
        """The text of the held tokens that end before the last ``kept`` bytes."""
        text, left = "", sum(len(raw) for _, raw in self._held)
        while self._held and (left := left - len(self._held[0][1])) >= kept:
            text += self._text.add(self._held.pop(0)[0])
        return text

    def _cut(self, dropped: int) -> str:
        """All the text that is left, but for that of the last ``dropped`` bytes."""
        text = self._release(dropped)
        before = sum(len(raw) for _, raw in self._held) - dropped  # of the first held token, which the cut may split
        if before <= 0 or self._tokenizer.is_silent(self._held[0][0]):
            return text + self._text.finish()
        token, raw = self._held[0]
        text += self._text.add(token) + self._text.finish()
        return text.removesuffix(raw[before:].decode(errors="replace"))


def from_stop(old: AnyStr, new: AnyStr, stops: Sequence[AnyStr]) -> tuple[AnyStr, bool]:
    """``old + new`` from the first stop string that ends in ``new``, and True; or else from where one may start."""
    both = old + new
    if found := [place for stop in stops if (place := both.find(stop, max(0, len(old) - len(stop) + 1))) >= 0]:
        return both[min(found) :], True
    starts = (i for i in range(len(both)) if any(stop.startswith(both[i:]) for stop in stops))
    return both[next(starts, len(both)) :], False


class _Detokenizer:
    """Decodes a few tokens at a time, and gives what decoding them all at once would."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], shown: Collection[int]) -> None:
        self._tokenizer, self._shown = tokenizer, shown
        self._lead = len(tokenizer.decode(tokenizer.lead_in))
        self._window: list[int] = []
        self._known = 0  # leading characters of the window's text that belong to the prompt or the lead-in
        if not all(map(tokenizer.is_silent, prompt)):
            tokens, characters = _unfinished(tokenizer, prompt)
            self._window, self._known = tokenizer.lead_in + tokens, self._lead + characters

    def add(self, token: int) -> str:
        if self._tokenizer.is_silent(token):
            if token not in self._shown:
                return ""
            text = self.finish() + self._tokenizer.decode([token], special=True)
        else:
            self._window.append(token)
            # One bad byte spoils a whole run of byte tokens, so none of a run is certain until it ends.
            if self._tokenizer.is_byte(token) or (text := self.finish()).endswith("\ufffd"):
                return ""
        self._window, self._known = list(self._tokenizer.lead_in), self._lead
        return text

    def finish(self) -> str:
        return self._tokenizer.decode(self._window)[self._known :]


def _unfinished(tokenizer: Tokenizer, prompt: Sequence[int]) -> tuple[list[int], int]:
    """A prompt of ids can end inside a character. Returns the tokens that hold it, and their characters before it."""
    tail = list(prompt[-_LONGEST_UNFINISHED:])
    raws = [tokenizer.token_bytes(token) for token in tail]
    whole = b"".join(raws)
    waiting, first = len(whole) - codecs.utf_8_decode(whole, "replace", False)[1], len(tail)
    while waiting > 0:
        first -= 1
        waiting -= len(raws[first])
    return tail[first:], len(codecs.utf_8_decode(b"".join(raws[first:]), "replace", False)[0])
