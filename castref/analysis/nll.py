"""`evaluate`: a model's negative log-likelihood and weight density on a text, and its KL from an original."""

import filecmp
import json
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import tokenizers

from castref.data.corpus import Sources, open_corpora
from castref.data.prompts import PROMPTS
from castref.data.scoring import DEFAULT_CONTEXT, logits_of, score_sequences, text_sequences
from castref.model import Model, check_loaded_with, load
from castref.mpi import world_of
from castref.progress import progress_bar
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError, check_integer, check_number
from castref_engine.sampling import Sampling

_SAMPLED_SEQUENCES, _SAMPLED_LENGTH = 32, 128  # TEAL's default calibration text


def evaluate(
    model: Source | Model,
    text: Sources,
    *,
    column: str | None = None,
    against: Source | Model | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    dense: bool = False,
    top_p: float | None = None,
    top_p_site: str | None = None,
    teal: float | None = None,
    calibration_text: Sources | None = None,
    device: str = "auto",
    threads: int | None = None,
    comm: Any = None,
    progress: bool = False,
    kv_dtype: str = "auto",
    bits: float | None = None,
) -> dict[str, Any]:
    """Score the first ``max_tokens`` of the text in sequences of ``context`` that do not overlap.

    No special token is added, and each sequence's first token is not scored. Returns ``nll`` in nats a token,
    ``perplexity``, ``sparsity``, ``read``, ``bits``, the ``tokens`` scored, ``context`` and ``device``.

    A conversation goes through the model's template as one sequence, and only its assistant's turns are scored. It
    loses its end only beyond a given ``context`` or the model's limit. ``column`` names the text in a file of
    records, and a dataset's folder gives its test or validation split; see docs/data.md.

    ``against`` is the original, which must have the same tokenizer. It adds ``kl`` in nats a token, ``top1``,
    ``nll_against`` and ``nll_rise``, and standard errors of those and of ``nll``, named as in ``kl_se``.
    ``kv_dtype`` and ``bits`` apply to ``model`` alone, so a model scored against itself shows what they cost.

    ``top_p`` or ``teal`` scores a baseline that needs no training, and adds its ``flop_speedup``; see docs/paper.md.
    TEAL's thresholds are set on ``calibration_text``, or else on text that the model samples, and never on ``text``.
    """
    if max_tokens is not None:
        check_integer("max_tokens", max_tokens, 2)
    if context is not None:
        check_integer("context", context, 2)
    if (top_p_site and top_p is None) or (calibration_text and teal is None) or None not in (top_p, teal):
        raise CastrefError("give either top_p, with its site, or teal, with its calibration text")
    if against is not None and (top_p is not None or teal is not None):
        raise CastrefError("a baseline cannot be scored against an original; drop either against, or top_p and teal")
    if kv_dtype != "auto" and (top_p is not None or teal is not None):
        raise CastrefError("a baseline runs without a KV cache; drop either kv_dtype, or top_p and teal")
    check_number("teal", teal or 0, 0, 1)
    world = model.world if isinstance(model, Model) else world_of(comm)
    calibration, corpus = open_corpora(calibration_text, text, column=column, ranks=world.size)  # before the slow part
    for one, other in product(calibration.files, corpus.files):
        if filecmp.cmp(one, other, shallow=False):
            raise CastrefError(f"TEAL must not calibrate on {one}, which it scores; give other text, or none")
    if not isinstance(model, Model):
        model = load(model, device, threads, context=context, comm=comm, kv_dtype=kv_dtype, bits=bits)
    check_loaded_with(model, kv_dtype, bits)
    longest, original = model.decoder.context, None
    if against is not None:
        if not isinstance(against, Model):
            against = load(against, model.device, threads, comm=comm)
        _check_comparable(model, against)
        longest, original = min(longest, against.decoder.context), logits_of(against.decoder)
    check_integer("context", context or longest, 2, longest)
    longest, context = context or longest, context or min(DEFAULT_CONTEXT, longest)
    tokenizer, used = model.tokenizer, context

    def sequences() -> Iterator[np.ndarray]:
        nonlocal used
        with progress_bar(progress, "scoring", total=max_tokens, unit="token", delay=2, leave=False) as bar:
            for each in text_sequences(
                tokenizer, corpus, context, max_tokens, loss_mask=True, conversation_context=longest
            ):
                used = max(used, len(each))
                yield each
                bar.update(len(each))

    if top_p is None and teal is None:
        metrics = score_sequences(model.decoder, sequences(), dense=dense, against=original)
    else:
        from castref.analysis import baselines  # which needs the trainer

        network = baselines.network_of(model)
        if top_p is not None:
            prune = baselines.top_p(top_p, top_p_site or "gate")
        else:
            sample = text_sequences(tokenizer, calibration, context, None) if calibration.inputs else _sampled(model)
            prune = baselines.teal(network, teal or 0, sample)
        metrics = baselines.score_pruned(network, sequences(), prune)
    return metrics | {"context": used, "device": model.device}


def _sampled(model: Model) -> Iterator[np.ndarray]:
    """Sequences that the model samples from a few varied openings, with a fixed seed."""
    length = min(_SAMPLED_LENGTH, model.decoder.context)
    sequences = np.full((_SAMPLED_SEQUENCES, length), -1, np.int64)
    for sequence, opening in zip(sequences, model.tokenizer.encode_text(PROMPTS), strict=False):
        sequence[: len(opening)] = opening[:length]
    draws = np.random.default_rng(0).random((len(sequences), length - 1))
    model.decoder.complete(sequences, Sampling(vocabulary=model.tokenizer.size), draws)
    return iter(sequences)


def _check_comparable(model: Model, original: Model) -> None:
    """Logits can be compared only if each column stands for the same token in both."""
    cure = "give the model that this one was cast from"
    ours, theirs = model.config.vocab_size, original.config.vocab_size
    if ours != theirs:
        raise CastrefError(f"the original has a vocabulary of {theirs:,}, and the model one of {ours:,}; {cure}")
    if not original.has_tokenizer:
        raise CastrefError(f"the original has no tokenizer to show that its tokens are the model's; {cure}")
    same_file = model.checkpoint.text.tokenizer == original.checkpoint.text.tokenizer
    if not same_file and _tokenizer_rules(model) != _tokenizer_rules(original):
        raise CastrefError(f"the original has another tokenizer than the model; {cure}")


def _tokenizer_rules(model: Model) -> list[Any]:
    """What decides a text's tokens, in the same form however the tokenizer's file was written."""
    size = model.tokenizer.size  # which also refuses a file that cannot be read
    parsed = tokenizers.Tokenizer.from_str(model.checkpoint.text.tokenizer)
    parts = json.loads(parsed.to_str())
    # A folder's settings can respell a SentencePiece tokenizer's spaces, which an older cast of it may not follow.
    spaces = [] if parts["model"].get("byte_fallback") else [parts["normalizer"], parts["pre_tokenizer"]]
    return [size, parsed.get_vocab(), parts["model"], *spaces]
