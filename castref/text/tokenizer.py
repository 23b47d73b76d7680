"""The model's tokenizer, with its start and end tokens."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import tokenizers

from castref_engine.checkpoint.base import TextAssets
from castref_engine.errors import CastrefError

_BOUNDARY = "<|endoftext|>"
_SHIELD = "\U0010fffd"  # a private-use character, put inside a special token's name to keep it plain text

# A byte-level tokenizer writes a printable byte as itself, and the others, in order, as the characters from 256 on.
_PRINTABLE = [byte for byte in range(33, 256) if chr(byte).isprintable()]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    def __init__(self, assets: TextAssets, vocab_size: int) -> None:
        self._assets = assets
        self._inner = self._parse()
        self.size = min(self._inner.get_vocab_size(), vocab_size)  # embeddings may have padding rows
        self._vocab_size = vocab_size
        named = {name: self._inner.token_to_id(_valid(token or "")) for name, token in assets.special_tokens.items()}
        ends = [token for token in (*assets.end_ids, named.get("eos_token")) if token is not None]
        self.end_ids = frozenset(ends)
        starts = [token for token in (assets.bos_id, named.get("bos_token"), *ends) if token is not None]
        self.start_id = starts[0] if starts else None  # what precedes a document

    def _parse(self) -> tokenizers.Tokenizer:
        if self._assets.tokenizer is None:
            raise CastrefError(
                "the model has no tokenizer.json, so it can take token ids but not text; "
                "transformers' AutoTokenizer.save_pretrained writes one from a tokenizer.model"
            )
        with _reported("the model's tokenizer.json cannot be read"):
            inner = tokenizers.Tokenizer.from_str(self._assets.tokenizer)
        inner.no_padding()
        inner.no_truncation()
        return inner

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """A twin that reads a special token's name as ordinary text."""
        plain = self._parse()
        plain.encode_special_tokens = True
        return plain

    def encode_text(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, with no special token added or recognised."""
        plain, texts = self._plain, [_valid(text) for text in texts]
        with _reported("the model's tokenizer failed"):
            encodings = plain.encode_batch_fast(texts, add_special_tokens=False)
        return [self._known(encoding.ids) for encoding in encodings]

    def encode(self, text: str, *, start: bool) -> list[int]:
        """With special tokens by name, and if ``start`` with those that the model puts around a text."""
        text = _valid(text)
        with _reported("the model's tokenizer failed"):
            ids = self._inner.encode_batch_fast([text], add_special_tokens=start)[0].ids
        return self._known(ids)

    def encode_prompt(self, prompt: str) -> list[int]:
        """As transformers would: with the start token if the model uses one, and special tokens by name."""
        ids = self.encode(prompt, start=True)
        if ids:
            return ids
        if self.start_id is None:
            raise CastrefError("the prompt is empty, and the model has no start token; give a prompt")
        return self._known([self.start_id])

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The conversation in the model's template. A message cannot forge the template's special tokens."""
        from castref.text.template import checked_messages, render  # Jinja is slow to import

        added = self._inner.get_added_tokens_decoder()
        special = {token.content: id_ for id_, token in added.items() if token.special and len(token.content) > 1}
        names = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")

        def shielded(text: str) -> str:
            return re.sub(f"(?={names.pattern})(.)", lambda match: match[2] + _SHIELD, text)

        messages = checked_messages(messages)
        safe = [{key: shielded(value) for key, value in message.items()} for message in messages]
        text = render(self._assets, safe)
        if safe == messages:
            return self.encode(text, start=False)
        ids: list[int] = []
        for part in names.split(text):
            ids += [special[part]] if part in special else self.encode_text([part.replace(_SHIELD, "")])[0]
        return self._known(ids)

    def chat_opening(self) -> list[int]:
        """The template up to where the user's first words go, or nothing if there is no template."""
        if self._assets.chat_template is None:
            return []
        from castref.text.template import render

        text = render(self._assets, [{"role": "user", "content": _SHIELD}]).partition(_SHIELD)[0]
        return self.encode(text, start=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(ids, skip_special_tokens=True)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be a part of a character."""
        once, twice = (self._inner.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        name = self._inner.id_to_token(token) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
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
