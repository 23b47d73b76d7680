"""`pretrain`: a small model from scratch on the user's text, with a standard or a LoPA gate."""

import math
import time
import zlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from castref.data.corpus import Corpus
from castref.data.layouts import Chat
from castref.data.passages import sample_pieces
from castref.data.scoring import score_sequences
from castref.data.sequences import CorpusText
from castref.text.tokenizer import Tokenizer, train_tokenizer
from castref.train import planning
from castref.train.loop import run_steps
from castref.train.losses import CrossEntropy, LoadBalance
from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.recipes import Recipe, held_steps
from castref.train.run import HeldOut, Run, RunOptions, open_run, open_store
from castref.train.shapes import parameter_count, parse_size, shape_for, with_experts, with_lopa
from castref.train.trainer import Trainer
from castref.version import __version__
from castref_engine.checkpoint.base import Checkpoint, TextAssets, from_arrays
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import F32, weight_format
from castref_engine.checkpoint.sources import Source, open_checkpoint
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError, check_integer
from castref_engine.features import Experts
from castref_engine.tensors import Role

RECIPE = Recipe(
    "pretrain", (CrossEntropy(),), activation=None, optimiser="muon", weight_decay=0.1, train_embeddings=True
)
_LEARNING_RATE = 0.08  # times the first weights' size
_TOKENS = 8_388_608
_TOKENIZER_CHARACTERS = 32 << 20
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    """The keywords of `pretrain`. docs/paper.md describes them."""

    size: int | str = "4M"
    vocab_size: int | None = None
    experts: int | None = None
    undecayed: Source | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data is None:
            raise CastrefError("pretraining needs text; give it with --data")
        check_integer("tokens", 1 if self.tokens is None else self.tokens, 1)
        if self.experts is None and self.active_experts is not None:
            raise CastrefError("active_experts needs --experts")
        if self.vocab_size is not None:
            check_integer("vocab_size", self.vocab_size, 257, 1 << 20)


def pretrain(out: Source, **options: Any) -> dict[str, Any]:
    """Train a model on ``data`` and write it to ``out``. The keywords are the command's flags; see `Options`.

    Returns the held-out ``nll``, the ``eval_text`` that it is on, and the number of ``parameters``.
    """
    asked = Options(**options)
    with open_store(out, asked) as store, open_run(out, asked, store) as run:
        report, held_out = _train(run, asked)
        run.ops.release()
        metrics = {}
        if run.world.rank == 0:
            metrics = score_sequences(run.open_model(open_checkpoint(run.out)).decoder, held_out.sequences)
        metrics = run.world.first(metrics)
        store.remove()
    evaluated = {"nll": metrics["nll"], "eval_text": held_out.name, "eval_tokens": metrics["tokens"]}
    return report | evaluated | {"device": run.ops.device}


def _train(run: Run, options: Options) -> tuple[dict[str, Any], HeldOut]:
    """Write the model. Returns what `pretrain` reports of the training, and the text to evaluate on."""
    ops, config = run.ops, _config(options)
    recipe = replace(RECIPE, losses=(*RECIPE.losses, LoadBalance())) if config.experts else RECIPE
    result = Checkpoint(config, weight_format(options.dtype or "bf16"), from_arrays({}))
    plan = planning.make_plan(options.tokens or _TOKENS, config.max_context, ops.device, planning.TRAINING)
    plan = replace(plan, learning_rate=_LEARNING_RATE / math.sqrt(config.d_model) if options.lr is None else options.lr)
    peak_bytes = partial(planning.memory_bytes, config, recipe, ops=ops, quantised=False, ranks=run.world.size)
    plan = planning.fit_memory(plan, peak_bytes, ops, run.world)
    others = [] if options.undecayed is None else [options.undecayed]
    size = stored_bytes(result) + len(others) * stored_bytes(result.in_format(F32))
    _, *undecayed = run.check_outputs([run.out, *others], [], size + 2 * planning.state_bytes(config, recipe))
    record = {"recipe": recipe.describe(), "lr": plan.learning_rate, "seed": options.seed}
    run.store.bind(record | {"shape": config.to_dict(), "tokens": plan.tokens, "undecayed": bool(undecayed)})

    run.progress.say("training the tokenizer")
    with run.data.rereadable():
        assets = _train_tokenizer(run.data, config.vocab_size)
        tokenizer, count = Tokenizer(assets, config.vocab_size), plan.steps * plan.sequences
        text = CorpusText(tokenizer, run.data, plan.length, count, run.held_out_count(plan.length), options.seed)
    record["data"] = text.fingerprint
    run.store.bind({"data": text.fingerprint})
    held_out = run.held_out(text, tokenizer, config.max_context)
    network = Network(Parameters(ops, config, partial(_first_values, config, options.seed), world=run.world))

    def write(path: Path, like: Checkpoint, done: int) -> int:
        casting = record | {"tokens": done * plan.step_tokens, "castref": __version__}
        return run.write(path, network.parameters.as_checkpoint(replace(like, text=assets, casting=casting)))

    def keep_undecayed(done: int) -> None:
        if undecayed and done == max(1, held_steps(plan.steps)):
            write(undecayed[0], result.in_format(F32), done)

    parameters, started = parameter_count(config), time.monotonic()
    shape = f"{config.n_layers} layers, D {config.d_model}, H {config.d_ff}, {config.vocab_size:,} tokens known"
    run.progress.say(f"pretraining {parameters:,} parameters ({shape}) on {ops.device}: {plan.tokens:,} tokens")
    run.progress.expect({"training": 1})
    run.progress.stage("training")
    trainer = Trainer(network, None, recipe, plan, run.world)
    run_steps(run, "train", trainer, text.sequences, keep_undecayed)
    run.store.save_trainer("train", trainer)
    report = {"out": str(run.out), "training_seconds": time.monotonic() - started, "parameters": parameters}
    return report | {"bytes": write(run.out, result, plan.steps), "tokens": plan.tokens}, held_out


def _config(options: Options) -> ModelConfig:
    config = shape_for(parse_size(options.size), options.vocab_size, options.context or planning.LENGTH)
    if options.gate == "lopa":
        config = with_lopa(config, options.lopa_rank(config.d_model))
    if options.experts is not None:
        active = min(2, options.experts) if options.active_experts is None else options.active_experts
        config = with_experts(config, Experts(options.experts, active, normalise=active > 1))
    return config


def _train_tokenizer(data: Corpus, vocab_size: int) -> TextAssets:
    """With a plain chat template, if the text has conversations."""
    pieces = sample_pieces(data, _TOKENIZER_CHARACTERS, 0)  # whatever the run's seed, so that runs can be compared
    assets = train_tokenizer((piece.text for piece in pieces), vocab_size)
    return replace(assets, chat_template=_TEMPLATE) if any(isinstance(each, Chat) for each in pieces) else assets


def _first_values(config: ModelConfig, seed: int, name: str) -> np.ndarray:
    spec = config.tensors[name]
    if not spec.is_matrix:
        return np.full(spec.shape, 1 if spec.role is Role.GAIN else 0, np.float32)
    # What is added to the residual stream starts small, so that a deep model starts near a shallow one.
    inputs = 4 * config.n_layers * config.d_model if spec.kind.writes_residual else spec.shape[1]
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return random.standard_normal(spec.shape, np.float32) / inputs**0.5
