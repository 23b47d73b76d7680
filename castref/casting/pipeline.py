"""`cast`: make a model skip weights, by the kind of cast that the options ask for."""

from typing import Any

from threadpoolctl import threadpool_limits

from castref.casting.deep import DeepCast
from castref.casting.fine_tuning import with_held_goal
from castref.casting.gate_only import GateOnlyCast
from castref.casting.light import LightCast
from castref.casting.options import Options
from castref.train.runs.job import sole_run
from castref_engine.checkpoint.sources import Source


def cast(model: Source, out: Source, **options: Any) -> dict[str, Any]:
    """Cast ``model`` and write it to ``out``. The keywords are the command's flags; see `Options`.

    With ``read`` or ``max_kl`` this is a light cast, or with ``recipe="distill"`` a deep one. With neither it is a
    gate-only cast. Returns figures on held-out text, which ``eval_text`` describes: ``read``, ``sparsity``, ``kl`` and
    ``top1`` against the original, ``nll_before`` and ``nll_after``, and ``bytes_per_token``.

    ``recipe="finetune"`` trains a cast of any kind on the assistant's turns in ``data``, and holds its read or its
    sparsity. The figures are then against ``model``.
    """
    asked = Options(**with_held_goal(model, options))
    kind = LightCast if asked.light else DeepCast if asked.deep else GateOnlyCast
    with sole_run(out, asked):
        job = kind(model, out, asked)
        with threadpool_limits(job.threads, "blas"):
            return job.run()
