"""`evaluate`: the negative log-likelihood of a text, and the sparsity on it."""

from typing import Any

from castref.model import Model, load
from castref.progress import progress_bar
from castref.text.corpus import Sources, corpus_files
from castref.text.scoring import DEFAULT_CONTEXT, score_windows, text_windows
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError, check_integer, check_number


def evaluate(
    model: Source | Model,
    text: Sources,
    *,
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
) -> dict[str, Any]:
    """Score the first ``max_tokens`` of the text files in windows of ``context`` that do not overlap.

    No special token is added, and each window's first token is not scored. Returns ``nll`` in nats a token,
    ``perplexity``, ``sparsity``, the ``tokens`` scored, ``context`` and ``device``.

    ``top_p`` or ``teal`` scores a baseline that needs no training, and adds its ``flop_speedup``; see docs/lopa.md.
    """
    corpus_files(text)  # before the slow part
    if max_tokens is not None:
        check_integer("max_tokens", max_tokens, 2)
    if context is not None:
        check_integer("context", context, 2)
    if (top_p_site and top_p is None) or (calibration_text and teal is None) or None not in (top_p, teal):
        raise CastrefError("give either top_p, with its site, or teal, with its calibration text")
    check_number("teal", teal or 0, 0, 1)
    if not isinstance(model, Model):
        model = load(model, device, threads, context=context, comm=comm)
    check_integer(
        "context", context := context or min(DEFAULT_CONTEXT, model.decoder.context), 2, model.decoder.context
    )
    windows = text_windows(model.tokenizer, text, context, max_tokens)
    total = None if max_tokens is None else -(-max_tokens // context)
    with progress_bar(progress, "scoring", iterable=windows, total=total, unit="window", delay=2, leave=False) as shown:
        if top_p is None and teal is None:
            return score_windows(model.decoder, shown, dense=dense) | {"context": context, "device": model.device}
        from castref.analysis import baselines  # which needs the trainer

        network = baselines.network_of(model)
        if top_p is not None:
            prune = baselines.top_p(top_p, top_p_site or "gate")
        else:
            prune = baselines.teal(
                network, teal or 0, text_windows(model.tokenizer, calibration_text or text, context, None)
            )
        return baselines.score_pruned(network, shown, prune) | {"context": context, "device": model.device}
