"""`pretrain`: a small model from scratch on the user's text, with a standard or a LoPA gate."""

import math
import time
import zlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from castref.data.layouts import Chat
from castref.data.passages import sample_pieces
from castref.data.sequences import CorpusText
from castref.text.tokenizer import Tokenizer, train_tokenizer
from castref.train.losses import CrossEntropy, LoadBalance
from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.recipes import Recipe, held_steps
from castref.train.runs import job
from castref.train.runs.job import Job, TrainingOptions
from castref.train.runs.loop import train
from castref.train.runs.shapes import parameter_count, parse_size, shape_for, with_experts, with_lopa
from castref.train.steps import planning
from castref.train.steps.trainer import Trainer
from castref.version import __version__
from castref_engine.checkpoint.base import Checkpoint, TextAssets, from_arrays
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import F32, weight_format
from castref_engine.checkpoint.sources import Source, output_path
from castref_engine.config import Experts, ModelConfig
from castref_engine.errors import CastrefError, check_integer
from castref_engine.tensors import Role

RECIPE = Recipe(
    "pretrain", (CrossEntropy(),), activation=None, optimiser="muon", weight_decay=0.1, train_embeddings=True
)
_RATE = 0.08  # times the first weights' size
_TOKENIZER_CHARACTERS = 32 << 20
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class Options(TrainingOptions):
    """The keywords of `pretrain`. docs/lopa.md describes them."""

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
    with job.sole_run(out, asked := Options(**options)):
        run = _Pretraining(out, asked)
        report, scored = run.train(), run.score()
    return report | {"nll": scored["nll"], "eval_tokens": scored["tokens"], "device": scored["device"]}


class _Pretraining(Job[Options]):
    def __init__(self, out: Source, options: Options) -> None:
        super().__init__(options, out, options.undecayed)
        length = options.context or planning.LENGTH
        config = shape_for(parse_size(options.size), options.vocab_size, length)
        if options.gate == "lopa":
            config = with_lopa(config, options.lopa_rank(config.d_model))
        self.recipe = recipe = RECIPE
        if options.experts is not None:
            active = min(2, options.experts) if options.active_experts is None else options.active_experts
            config = with_experts(config, Experts(options.experts, active, normalise=active > 1))
            self.recipe = recipe = replace(RECIPE, losses=(*RECIPE.losses, LoadBalance()))
        self.result = Checkpoint(config, weight_format(options.dtype or "bf16"), from_arrays({}))
        plan = planning.make_plan(options.tokens or planning.PRETRAINING_TOKENS, length, 0.0, self.ops.device)
        plan = replace(plan, rate=_RATE / math.sqrt(config.d_model) if options.lr is None else options.lr)
        self.plan = planning.fit_memory(config, recipe, plan, self.ops, False, 0, self.world)
        self.path = output_path(out, None, stored_bytes(self.result) + 2 * planning.state_bytes(config, recipe))
        self.undecayed = None
        if options.undecayed is not None:
            self.undecayed = output_path(options.undecayed, None, stored_bytes(self.result.in_format(F32)))
            if self.undecayed.resolve() == self.path.resolve():
                raise CastrefError(f"the undecayed checkpoint needs another name than {self.path}")
        self.file, self.log = self.open_records(self.undecayed)
        self.settings = {
            "recipe": self.recipe.describe(),
            "shape": config.to_dict(),
            "lr": plan.rate,
            "seed": options.seed,
        }
        self.settings |= {"tokens": plan.steps * plan.step_tokens, "undecayed": self.undecayed is not None}
        self.file.bind(self.settings)

    def train(self) -> dict[str, Any]:
        options, plan, config = self.options, self.plan, self.result.config
        held_out = 0 if options.eval_text else max(1, job.HELD_OUT_TOKENS // plan.length)
        with self.data.rereadable():
            assets = self._train_tokenizer()
            tokenizer = Tokenizer(assets, config.vocab_size)
            text = CorpusText(tokenizer, self.data, plan.length, plan.steps * plan.windows, held_out, options.seed)
        described = self.hold_out(text, tokenizer, config.max_context)
        self.file.bind(self.settings | {"data": text.fingerprint})

        network = Network(Parameters(self.ops, config, partial(_first_values, config, options.seed), world=self.world))
        trainer, count = Trainer(network, None, self.recipe, plan, self.world), parameter_count(config)

        def write(path: Any, like: Checkpoint) -> int:
            how = {"recipe": self.recipe.describe(), "lr": plan.rate, "seed": options.seed, "data": text.fingerprint}
            how |= {"tokens": trainer.done * plan.step_tokens, "castref": __version__}
            return self.write(path, network.parameters.as_checkpoint(replace(like, text=assets, casting=how)))

        def keep_undecayed() -> None:
            if trainer.done == max(1, held_steps(plan.steps)):
                write(self.undecayed, self.result.in_format(F32))

        shape = f"{config.n_layers} layers, D {config.d_model}, H {config.d_ff}, {config.vocab_size:,} tokens known"
        self.say(f"pretraining {count:,} parameters ({shape}) on {self.ops.device}: {self.settings['tokens']:,} tokens")
        started = time.monotonic()
        train(trainer, text, self.file, self.log, self.shown, keep_undecayed if self.undecayed else None)
        report = {"out": str(self.path), "training_seconds": time.monotonic() - started, "parameters": count}
        report |= {"bytes": write(self.path, self.result), "tokens": self.settings["tokens"], "eval_text": described}
        self.file.remove()
        return report

    def _train_tokenizer(self) -> TextAssets:
        """With a plain chat template, if the text has conversations."""
        self.say("training the tokenizer")
        # It does not follow the seed, so that runs which differ in their seed can be compared.
        pieces = sample_pieces(self.data, _TOKENIZER_CHARACTERS, 0)
        assets = train_tokenizer((piece.text for piece in pieces), self.result.config.vocab_size)
        return replace(assets, chat_template=_TEMPLATE) if any(isinstance(each, Chat) for each in pieces) else assets


def _first_values(config: ModelConfig, seed: int, name: str) -> np.ndarray:
    spec = config.tensors[name]
    if not spec.is_matrix:
        return np.full(spec.shape, 1 if spec.role is Role.GAIN else 0, np.float32)
    # What is added to the residual stream starts small, so that a deep model starts near a shallow one.
    inputs = 4 * config.n_layers * config.d_model if spec.kind.writes_residual else spec.shape[1]
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return random.standard_normal(spec.shape, np.float32) / inputs**0.5
