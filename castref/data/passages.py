"""A uniform sample of a corpus, from one pass. Memory follows the sample's size, and not the corpus's."""

import heapq
from collections.abc import Iterator

import numpy as np

from castref.data.corpus import Corpus, Piece
from castref.data.layouts import Chat
from castref.data.loss_mask import masked_chat
from castref.text.tokenizer import Tokenizer

_PASSAGE = 4096  # characters; a corpus is shuffled in passages of about this size
_CHARACTERS_KEPT = 8  # for each token wanted: about twice what English needs
_LEAST_KEPT = 4 << 20

Passage = list[Piece | Chat]


def _passages(corpus: Corpus) -> Iterator[tuple[Passage, int]]:
    """Passages of about `_PASSAGE` characters, with their sizes: parts of long texts, or runs of short documents."""
    passage, size = [], 0
    for piece in corpus.pieces(_PASSAGE):
        passage.append(piece)
        size += len(piece.text)
        if size > _PASSAGE // 2:
            yield passage, size
            passage, size = [], 0
    if passage:
        yield passage, size


def sample_pieces(corpus: Corpus, characters: int, seed: int) -> Passage:
    """The pieces of passages of about that size in all. The passages are shuffled."""
    kept: list[tuple[float, int, Passage]] = []
    total, random = 0, np.random.default_rng(seed)
    for passage, size in _passages(corpus):
        heapq.heappush(kept, (random.random(), size, passage))
        total += size
        while total > characters:
            total -= heapq.heappop(kept)[1]
    return [piece for _, _, passage in sorted(kept, reverse=True) for piece in passage]


def sample_tokens(tokenizer: Tokenizer, corpus: Corpus, wanted: int, seed: int) -> list[np.ndarray]:
    """The tokens, with a loss mask, of each piece of a sample that is ample for so many tokens."""
    pieces = sample_pieces(corpus, _LEAST_KEPT + _CHARACTERS_KEPT * wanted, seed)
    separator = [] if tokenizer.start_id is None else [tokenizer.start_id]
    parts = []
    for start in range(0, len(pieces), 512):
        batch = pieces[start : start + 512]
        texts = iter(tokenizer.encode_text([piece.text for piece in batch if isinstance(piece, Piece)]))
        for piece in batch:
            if isinstance(piece, Chat):
                parts.append(masked_chat(tokenizer, piece))
            else:
                parts.append(np.array(separator + next(texts), np.int32))
    return parts
