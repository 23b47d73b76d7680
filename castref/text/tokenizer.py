"""The model's tokenizer, with its start and end tokens."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import tokenizers

from castref.text.call_formats import format_in
from castref.text.messages import LAST_SHIELD, SHIELD, Message, Shield, checked_messages, checked_variables
from castref_engine.checkpoint.base import TextAssets
from castref_engine.errors import CastrefError

_BOUNDARY = "<|endoftext|>"
_PIECE = 1 << 15  # characters that are tokenised at once; the library takes some 300 bytes for each
_MARGIN = 256  # characters at a piece's edge whose tokens the cut may have changed
_CUT_TOKENS = 64  # far more than cutting a text in two adds to its tokens

# A byte-level tokenizer writes a printable byte as itself, and the others, in order, as the characters from 256 on.
_PRINTABLE = [byte for byte in range(33, 256) if chr(byte).isprintable()]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

_Token = tuple[int, int, int]  # its id, its first character and the one past its last


class TooLong(CastrefError):
    """A prompt leaves no room in the context."""


class Tokenizer:
    def __init__(self, assets: TextAssets, vocab_size: int) -> None:
        self.assets = assets
        self._inner = self._parse()
        self.size = min(self._inner.get_vocab_size(), vocab_size)  # embeddings may have padding rows
        self._vocab_size = vocab_size
        named = {name: self._inner.token_to_id(_valid(token or "")) for name, token in assets.special_tokens.items()}
        self.named_ids = {name: token for name, token in named.items() if token is not None}  # "bos_token", ...

        def within(*tokens: int | None) -> list[int]:  # a config may keep its family's ids beside a smaller vocabulary
            return [token for token in tokens if token is not None and token < vocab_size]

        self.calls = format_in(assets.chat_template or "")  # how the model writes them, if its template says
        handover = self._inner.token_to_id(self.calls.handover) if self.calls and self.calls.handover else None
        ends = within(*assets.end_ids, named.get("eos_token"), handover)
        self.end_ids = frozenset(ends)
        starts = within(assets.bos_id, named.get("bos_token"), *ends)
        self.start_id = starts[0] if starts else None  # what precedes a document

    def _parse(self) -> tokenizers.Tokenizer:
        if self.assets.tokenizer is None:
            raise CastrefError(
                "the model has no tokenizer.json, so it can take token ids but not text; "
                "transformers' AutoTokenizer.save_pretrained writes one from a tokenizer.model"
            )
        with _reported("the model's tokenizer.json cannot be read"):
            inner = tokenizers.Tokenizer.from_str(self.assets.tokenizer)
        inner.no_padding()
        inner.no_truncation()
        return inner

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that reads a special token's name as ordinary text."""
        plain = self._parse()
        plain.encode_special_tokens = True
        return plain

    @cached_property
    def _special(self) -> dict[int, tokenizers.AddedToken]:
        return {id_: token for id_, token in self._inner.get_added_tokens_decoder().items() if token.special}

    @cached_property
    def _shield(self) -> Shield:
        return Shield(token.content for token in self._special.values())

    @cached_property
    def _unshielding(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that finds the special tokens and then deletes the escapes that `Shield` added."""
        copy, steps = self._parse(), tokenizers.normalizers
        own = [] if copy.normalizer is None else [copy.normalizer]
        copy.normalizer = steps.Sequence([steps.Replace(tokenizers.Regex(LAST_SHIELD), ""), *own])
        late = [token for token in self._special.values() if token.normalized]  # would be found once unshielded
        copy.add_special_tokens(
            [tokenizers.AddedToken(**token.__getstate__() | {"normalized": False}) for token in late]
        )
        return copy

    def encode_text(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, with no special token added or recognised."""
        plain, texts = self._plain, [_valid(text) for text in texts]
        with _reported("the model's tokenizer failed"):
            encodings = plain.encode_batch_fast(texts, add_special_tokens=False)
        return [self._known(encoding.ids) for encoding in encodings]

    def encode(self, text: str, *, start: bool) -> list[int]:
        """The text's tokens, with special tokens recognised by name. ``start`` adds the model's own, such as BOS."""
        text = _valid(text)
        with _reported("the model's tokenizer failed"):
            ids = self._inner.encode_batch_fast([text], add_special_tokens=start)[0].ids
        return self._known(ids)

    def encode_prompt(self, prompt: str, context: int | None = None) -> list[int]:
        """As transformers would: with the start token if the model uses one, and special tokens by name.

        A text far beyond ``context`` tokens is refused before it is read whole.
        """
        self._refuse_if_far_beyond(prompt, context)
        ids = self.encode(prompt, start=True)
        if ids:
            return ids
        if self.start_id is None:
            raise CastrefError("the prompt is empty, and the model has no start token; give a prompt")
        return self._known([self.start_id])

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        context: int | None = None,
        readable_calls: bool = False,
    ) -> list[int]:
        """The conversation in the model's template, up to where the assistant's next turn starts.

        A special token's name in anything that the caller gives stays text. ``context`` is as in `encode_prompt`.
        With ``readable_calls``, the model is asked for calls in `adapt.readable_format`.
        """
        from castref.text.template import render  # Jinja is slow to import

        text = render(self.assets, *self._for_template(messages, tools, chat_template_kwargs, readable_calls))
        self._refuse_if_far_beyond(text, context)
        return self._encode_rendered(text).ids

    def _refuse_if_far_beyond(self, text: str, context: int | None) -> None:
        """Counts a long text's tokens a piece at a time, in little memory, and only until there are too many."""
        if context is None or len(text) <= _PIECE:
            return
        _valid(text)
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self._encode_rendered(text[start : start + _PIECE]).ids) - _CUT_TOKENS
            if count >= context:
                raise TooLong(f"the prompt has over {count:,} tokens, which do not fit the context of {context:,}")

    def encode_conversation(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> tuple[list[int], list[bool]]:
        """A conversation's ids, or the first ``limit``, and a mask of the assistant's turns with their end tokens."""
        from castref.text.turns import render_with_turns

        ends = [name for token in self.end_ids if (name := self._inner.id_to_token(token))]
        given = self._for_template(messages, tools, chat_template_kwargs, False)
        text, turns = render_with_turns(self.assets, *given, [token.content for token in self._special.values()], ends)
        written = bytearray(len(text) + 1)  # a flag for each character
        for start, end in turns:
            written[start:end] = b"\1" * (end - start)
        ids, mask = [], []
        for token, start, end in islice(self._tokens_with_offsets(text), limit):
            ids.append(token)
            mask.append(any(written[start : max(end, start + 1)]))
        return ids, mask

    def _tokens_with_offsets(self, text: str) -> Iterator[_Token]:
        """The tokens of a rendered text of any length, from overlapping pieces, so that memory stays small.

        Two pieces are joined where they give the same tokens. If they differ, as they may inside a long run of one
        character, the first is read again at twice the length.
        """

        def encode(start: int, stop: int) -> list[_Token]:
            encoding = self._encode_rendered(text[start:stop])
            return [(id_, start + a, start + b) for id_, (a, b) in zip(encoding.ids, encoding.offsets, strict=True)]

        def between(tokens: list[_Token], low: int, high: int) -> list[_Token]:
            return [token for token in tokens if low <= token[1] < high]

        start, stop, done = 0, _PIECE, 0
        tokens = encode(start, stop)
        while stop < len(text):
            low, high = stop - 2 * _MARGIN, stop - _MARGIN
            restart = max((place for _, place, _ in tokens if place <= low - _MARGIN), default=start)
            following, overlap = encode(restart, stop + _PIECE), between(tokens, low, high)
            if overlap and overlap == between(following, low, high):
                yield from between(tokens, done, low)
                tokens, start, stop, done = following, restart, stop + _PIECE, low
            else:
                stop += stop - start
                tokens = encode(start, stop)
        yield from between(tokens, done, len(text) + 1)

    def chat_opening(self) -> list[int]:
        """The template up to where the user's first words go, or nothing if there is no template."""
        if self.assets.chat_template is None:
            return []
        from castref.text.template import PLACE, render

        text = render(self.assets, [{"role": "user", "content": PLACE}], {}).partition(PLACE)[0]
        return self.encode(text, start=False)

    def _for_template(
        self, messages: Any, tools: Any, chat_template_kwargs: Any, readable_calls: bool
    ) -> tuple[list[Message], dict[str, Any]]:
        from castref.text.adapt import adapted

        variables = checked_variables(chat_template_kwargs, tools)
        # To replace a named token, such as ``bos_token``, is to ask for a special token.
        named = {name: variables[name] for name in self.assets.special_tokens if isinstance(variables.get(name), str)}
        shielded = self._shield(checked_messages(messages)), self._shield(variables) | named
        return adapted(self.assets, *shielded, readable_calls)

    def _encode_rendered(self, text: str) -> tokenizers.Encoding:
        inner, text = self._unshielding if SHIELD in text else self._inner, _valid(text)
        with _reported("the model's tokenizer failed"):
            encoding = inner.encode_batch([text], add_special_tokens=False)[0]
        self._known(encoding.ids)
        return encoding

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """The tokens' text, with the names of the special ones if ``special``."""
        return self._inner.decode(ids, skip_special_tokens=not special)

    def token_id(self, name: str) -> int | None:
        """The id of the token with this name, if the model has one."""
        token = self._inner.token_to_id(name)
        return token if token is not None and token < self.size else None

    def is_silent(self, token: int) -> bool:
        """Whether `decode` skips the token."""
        return token in self._special or self._inner.id_to_token(token) is None

    def names_special(self, text: str) -> bool:
        """Whether a special token's name is in the text."""
        return any(token.content in text for token in self._special.values())

    def is_byte(self, token: int) -> bool:
        """Whether it is one of SentencePiece's byte-fallback tokens, such as ``<0x0A>``."""
        return re.fullmatch("<0x[0-9A-F]{2}>", self._inner.id_to_token(token) or "") is not None

    @cached_property
    def lead_in(self) -> list[int]:
        """An ordinary token to decode before others, so that they keep their leading space as they do in mid-text."""
        ordinary = (token for token in range(self.size) if not self.is_byte(token) and self.decode([token]).isalnum())
        return list(islice(ordinary, 1))

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be a part of a character."""
        once, twice = (self.decode([token] * count, special=True) for count in (1, 2))
        name = self._inner.id_to_token(token) or ""
        if self.is_byte(token):
            return bytes.fromhex(name[3:5])
        if "\ufffd" in once and set(name) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in name)
        return twice[len(once) :].encode()  # since some tokenizers drop a space at the start

    def _known(self, ids: list[int]) -> list[int]:
        if ids and max(ids) >= self._vocab_size:
            raise CastrefError(f"the tokenizer gave id {max(ids)}, but the model has {self._vocab_size} tokens")
        return ids


def train_tokenizer(texts: Iterable[str], size: int) -> TextAssets:
    """A byte-level BPE of at most ``size`` tokens, with one special token between documents."""
    inner, bytes_ = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    inner.pre_tokenizer, inner.decoder = bytes_(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    options = {"initial_alphabet": bytes_.alphabet(), "special_tokens": [_BOUNDARY], "show_progress": False}
    inner.train_from_iterator(map(_valid, texts), tokenizers.trainers.BpeTrainer(vocab_size=size, **options))
    names, boundary = dict.fromkeys(("bos_token", "eos_token"), _BOUNDARY), inner.token_to_id(_BOUNDARY)
    return TextAssets(inner.to_str(), None, names, boundary, (boundary,))


@contextmanager
def _reported(what: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises a plain Exception, or a Rust panic that is not even that
        raise CastrefError(f"{what} ({error})") from None


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise CastrefError(f"the text is not valid Unicode at character {error.start}; give it as UTF-8") from None
    return text
