"""`evaluate`: the negative log-likelihood of a text, the read on it, and the loss from an original."""

import json
from typing import Any

import tokenizers

from castref.data.corpus import Sources, open_corpora
from castref.data.scoring import DEFAULT_CONTEXT, logits_of, score_windows, text_windows
from castref.model import Model, check_loaded_with, load
from castref.mpi import world_of
from castref.progress import progress_bar
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError, check_integer, check_number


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
) -> dict[str, Any]:
    """Score the first ``max_tokens`` of the text files in windows of ``context`` that do not overlap.

    No special token is added, and each window's first token is not scored. Returns ``nll`` in nats a token,
    ``perplexity``, ``sparsity``, ``read``, the ``tokens`` scored, ``context`` and ``device``.

    A conversation goes through the model's template, starts a window, and has only its assistant's turns scored.
    ``column`` names the text in a file of records; see docs/data.md.

    ``against`` is the original, which must have the same tokenizer. It adds ``kl`` in nats a token, ``top1``,
    ``nll_against`` and ``nll_rise``, and standard errors of those and of ``nll``, named as in ``kl_se``.
    ``kv_dtype`` applies to ``model`` alone, so a model scored against itself shows what that costs.

    ``top_p`` or ``teal`` scores a baseline that needs no training, and adds its ``flop_speedup``; see docs/lopa.md.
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
    calibrating = None if teal is None else calibration_text or text
    corpus, calibration = open_corpora(text, calibrating, column=column, ranks=world.size)  # before the slow part
    if not isinstance(model, Model):
        model = load(model, device, threads, context=context, comm=comm, kv_dtype=kv_dtype)
    check_loaded_with(model, kv_dtype)
    longest, original = model.decoder.context, None
    if against is not None:
        if not isinstance(against, Model):
            against = load(against, model.device, threads, comm=comm)
        _check_comparable(model, against)
        longest, original = min(longest, against.decoder.context), logits_of(against.decoder)
    check_integer("context", context or longest, 2, longest)
    longest, context = context or longest, context or min(DEFAULT_CONTEXT, longest)
    windows = text_windows(model.tokenizer, corpus, context, max_tokens, marked=True, conversation_context=longest)
    total = None if max_tokens is None else -(-max_tokens // context)
    with progress_bar(progress, "scoring", iterable=windows, total=total, unit="window", delay=2, leave=False) as shown:
        if top_p is None and teal is None:
            scored = score_windows(model.decoder, shown, dense=dense, against=original)
            return scored | {"context": context, "device": model.device}
        from castref.analysis import baselines  # which needs the trainer

        network = baselines.network_of(model)
        if top_p is not None:
            prune = baselines.top_p(top_p, top_p_site or "gate")
        else:
            prune = baselines.teal(network, teal or 0, text_windows(model.tokenizer, calibration, context, None))
        return baselines.score_pruned(network, shown, prune) | {"context": context, "device": model.device}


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
