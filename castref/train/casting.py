"""`cast`: retrain a model briefly so that most of its gates' outputs are exactly zero."""

import math
import sys
import warnings
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from castref import __version__
from castref.analysis.nll import DEFAULT_CONTEXT, score_windows, text_windows
from castref.conversion import save
from castref.devices import choose_device
from castref.model import Model
from castref.text.corpus import Sources, corpus_files
from castref.train.data import CorpusText, SampledText, Text
from castref.train.loop import train
from castref.train.network import Network
from castref.train.ops import Ops
from castref.train.parameters import Parameters
from castref.train.recipes import Recipe
from castref.train.resume import ResumeFile
from castref.train.trainer import Plan, Trainer, calibrate
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import Matrix, weight_format
from castref_engine.checkpoint.sources import Source, locate, open_checkpoint, output_path
from castref_engine.errors import CastrefError, CastrefWarning, check_choice, check_integer, check_number
from castref_engine.host import usable_cores

DEFAULT_SPARSITY, DEFAULT_TOKENS = 0.9, 131_072
_LENGTH, _STEP_TOKENS, _MICRO_TOKENS = 256, 2048, 1024
_HELD_OUT_TOKENS = 8192
_SPARSITY_SLACK = 0.015  # held-out text is usually within a point of the training text


def cast(
    model: Source,
    out: Source,
    *,
    data: Sources | None = None,
    sparsity: float | None = None,
    tokens: int = DEFAULT_TOKENS,
    recipe: str | Recipe = "distill",
    lr: float | None = None,
    l1: float | None = None,
    dtype: str | None = None,
    eval_text: Sources | None = None,
    seed: int = 0,
    resume: bool = False,
    context: int | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Cast ``model`` and write it to ``out``. docs/casting.md describes the options and the recipes.

    Returns the held-out ``sparsity``, ``nll_before`` and ``nll_after``, and the ``eval_text`` that they are on.
    """
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)
    _check_options(recipe, sparsity, tokens, lr, l1, seed)
    if sparsity is None and recipe.control:
        sparsity = DEFAULT_SPARSITY
    for sources in (data, eval_text):
        if sources is not None:
            corpus_files(sources)
    device = choose_device(device)
    source_path = locate(model)
    source = open_checkpoint(source_path)
    config = replace(source.config, activation=recipe.activation or source.config.activation)
    result = replace(source, config=config, format=weight_format(dtype or source.format.name))
    path = output_path(out, source_path, stored_bytes(result))
    file = ResumeFile(path, resume)

    def say(message: str) -> None:
        if progress:
            print(message, file=sys.stderr, flush=True)

    original = Model(source, device, threads, context)
    length = min(context or _LENGTH, config.max_context)
    windows = max(1, min(_STEP_TOKENS, tokens or _STEP_TOKENS) // length)
    plan = Plan(
        -(-tokens // (windows * length)),
        windows,
        length,
        max(1, _MICRO_TOKENS // length),
        0.0,
        sparsity or 0.0,
    )
    # With no training the file is for timing, and a rough figure for its quality is enough.
    held_out_tokens = _HELD_OUT_TOKENS if tokens else _HELD_OUT_TOKENS // 4
    calibration = range(0, max(1, held_out_tokens // length), plan.micro_windows)
    sizes = (
        length,
        max(plan.steps * windows, calibration.stop),
        0 if eval_text else max(1, held_out_tokens // length),
        seed,
    )
    say("sampling text from the model" if data is None else "reading the training text")
    text: Text = (
        SampledText(original, *sizes) if data is None else CorpusText(original.tokenizer, data, *sizes)
    )
    settings = {"model": _fingerprint(source), "data": text.fingerprint, "recipe": recipe.describe()}
    settings |= {"sparsity": sparsity, "tokens": tokens, "lr": lr, "l1": l1, "seed": seed, "context": length}
    file.bind(settings | {"dtype": result.format.name})

    if eval_text is None:
        held_out, described = list(text.held_out()), text.description
    else:
        size = min(DEFAULT_CONTEXT, original.decoder.context)
        held_out = list(text_windows(original.tokenizer, eval_text, size, _HELD_OUT_TOKENS))
        described = ", ".join(map(str, corpus_files(eval_text)))
    before = score_windows(original.decoder, held_out)
    say(f"NLL {before['nll']:.3f} before casting, on {before['tokens']:,} tokens of {described}")
    del original

    with threadpool_limits(threads or usable_cores(), "blas"):
        ops = Ops()
        student = Network(Parameters(ops, config, source.read_float))
        if recipe.activation is not None:
            student.parameters.thresholds[:] = 0
        if plan.steps:
            plan = replace(
                plan, rate=_peak_rate(recipe, student, tokens) if lr is None else lr, l1=l1 or plan.l1
            )
            say(
                f"casting with {recipe.name} on {device}: {plan.steps:,} steps of {plan.step_tokens:,} tokens, rate {plan.rate:.2g}"
            )
            teacher = (
                Network(Parameters(ops, source.config, source.read_float)) if recipe.needs_teacher else None
            )
            train(Trainer(student, teacher, recipe, plan), text, file, progress)
            del teacher
        if recipe.control == "threshold" or (recipe.control and not plan.steps):
            say("setting the thresholds")
            calibrate(
                student, (text.windows(start, plan.micro_windows) for start in calibration), plan.sparsity
            )

    casting = settings | {"castref": __version__, "lr": plan.rate, "tokens": plan.steps * plan.step_tokens}
    casting["timing_only"] = not plan.steps and recipe.activation is not None
    written = save(path, student.parameters.as_checkpoint(replace(result, casting=casting)), progress)
    file.remove()
    del student, text
    after = score_windows(Model(open_checkpoint(path), device, threads, context).decoder, held_out)
    if sparsity is not None and after["sparsity"] < sparsity - _SPARSITY_SLACK:
        cure = {"threshold": "train on text more like it", "l1": "train for longer, or raise --l1"}
        warnings.warn(
            f"the sparsity on held-out text is {after['sparsity']:.3f}, short of the {sparsity} asked for; "
            + cure.get(recipe.control or "", f"the recipe {recipe.name} does not steer sparsity"),
            CastrefWarning,
            stacklevel=2,
        )
    return {
        "out": str(path),
        "bytes": written,
        "recipe": recipe.name,
        "tokens": casting["tokens"],
        "sparsity": after["sparsity"],
        "nll_before": before["nll"],
        "nll_after": after["nll"],
        "eval_text": described,
        "eval_tokens": after["tokens"],
        "device": device,
    }


def _check_options(
    recipe: Recipe, sparsity: float | None, tokens: int, lr: float | None, l1: float | None, seed: int
) -> None:
    check_integer("tokens", tokens, 0, 1 << 44)
    check_integer("seed", seed, 0)
    if sparsity is not None:
        check_number("sparsity", sparsity, 0, 0.999)
    if lr is not None:
        check_number("lr", lr, 0)
    if l1 is not None:
        check_number("l1", l1, 1e-12)
        if recipe.control != "l1":
            raise CastrefError(
                f"the recipe {recipe.name} has no L1 penalty; leave out l1, or use the recipe paper"
            )


def _peak_rate(recipe: Recipe, student: Network, tokens: int) -> float:
    """In proportion to the weights' size, and lower for runs long enough not to need haste."""
    return recipe.relative_rate * student.parameters.matrix_rms() * min(1.0, (1e6 / tokens) ** 0.3)


def _fingerprint(checkpoint: Checkpoint) -> str:
    total = 0
    for name in checkpoint.config.tensor_shapes():
        tensor = checkpoint.read(name)
        total = zlib.crc32((tensor.data if isinstance(tensor, Matrix) else tensor).view(np.uint8).data, total)
    return f"{total:08x}"
