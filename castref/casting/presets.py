"""The kinds of cast, as presets: which of the pipeline's stages run, and with what.

| Kind | Its recipe | Trains | Sparsifies five sites, quantises with GPTQ, and tunes |
|---|---|---|---|
| Graded | `LightRecipe` | No | No |
| Light | `LightRecipe` | No | Yes |
| Deep | `DeepRecipe` | Yes | Yes |
| Gate only | Any other | Yes, through any quantisation | No |

A fine-tune is a deep or a gate-only cast whose recipe scores the assistant's turns. With the graded format, a cast
that trains does so unquantised, and is then graded as any other model would be.
"""

import json
import warnings
import zlib
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from castref.casting.options import Options
from castref.casting.sources import balanced, lowered, raised, ungraded
from castref.casting.teachers import Teacher, find_teacher, fingerprint
from castref.text.tokenizer import Tokenizer
from castref.train.recipes import LIGHT, DeepRecipe, LightRecipe, Recipe
from castref.train.run import Run
from castref.version import __version__
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import BF16, F32, GRADED, INT4, INT8, WeightFormat, weight_format
from castref_engine.checkpoint.plane import plane_rows
from castref_engine.checkpoint.sources import Source, locate, open_checkpoint
from castref_engine.config import ModelConfig
from castref_engine.errors import CastrefError, CastrefWarning, check_integer
from castref_engine.features import Experts
from castref_engine.tensors import Role

WITH_BIASES: dict[str, Any] = {"qkv_bias": True, "attention_out_bias": True, "ffn_bias": True}
_GRADED: dict[str, Any] = {"thinned": True, "first_unthinned": True, "depth_scale": 0.0}
_GELUS = ("gelu", "gelu_tanh", "rg+", "raised_gelu")
_SAMPLED_SHARE = 0.25
_LOW_BIT_HEAD_GAIN = 16  # a vocabulary must be this many times the rescored rows for a low-bit head to pay


@dataclass(frozen=True)
class Preset:
    options: Options
    recipe: Recipe
    source: Checkpoint  # as the student starts from it
    path: Path  # of the source
    teacher: Teacher
    stored: Checkpoint  # the source, before it was put in a form for casting
    config: ModelConfig  # of the student, before quantising adds to it
    format: WeightFormat  # to write, unless a search for max_kl or a failure leads to another
    sampled: float  # the share of the text that is not the user's: the teacher's own, or else `built_in_text`
    earlier_tokens: int  # that the source was trained on, if this run goes on from those
    balanced: bool  # whether `sources.balanced` changed the source

    @property
    def trains(self) -> bool:
        return not isinstance(self.recipe, LightRecipe)

    @property
    def sparsifies(self) -> bool:
        return self.options.sparsifies

    @property
    def graded(self) -> bool:
        return self.format is GRADED

    @property
    def built_in_text(self) -> bool:
        return self.graded and not self.trains and self.options.sampled is None

    @property
    def own_teacher(self) -> bool:
        return self.teacher.path == self.path

    @property
    def new_gate(self) -> bool:
        return self.config.gate_rank != self.source.config.gate_rank

    @property
    def calibrated_recipe(self) -> LightRecipe | DeepRecipe:
        """The recipe that has the settings of GPTQ and of the head."""
        return self.recipe if isinstance(self.recipe, LightRecipe | DeepRecipe) else LIGHT

    @property
    def tuning_rate(self) -> float:
        """The peak learning rate of a cast that does not train."""
        return self.recipe.relative_rate if self.options.lr is None else self.options.lr

    @cached_property
    def fingerprint(self) -> str:
        own = self.teacher.checkpoint is self.stored
        return self.teacher.record["fingerprint"] if own else fingerprint(self.stored)

    @property
    def trained(self) -> Checkpoint:
        """The config and the formats that training leaves. It has no tensors to read."""
        floats = F32 if self.format is F32 else BF16
        return replace(
            self.source.in_format(floats if self.sparsifies or self.graded else self.format), config=self.config
        )

    def result(self, format: WeightFormat) -> Checkpoint:
        """The config and the formats of the finished cast, in that format. It has no tensors to read."""
        if self.trains and not (self.sparsifies and format.quantised) and format is not GRADED:
            return self.trained.in_format(format)
        rows = self.calibrated_recipe.exact_rows
        rescored = format.quantised and 0 < _LOW_BIT_HEAD_GAIN * rows <= self.config.vocab_size
        if format is GRADED:
            rows = plane_rows(rows, self.config.vocab_size)
        changes = _GRADED if format is GRADED else WITH_BIASES
        config = replace(self.config, exact_rows=rows if rescored else None, **changes)
        # A token reads one row of an embedding, so fewer bits there would cost quality and gain no speed.
        embeddings = [name for name, spec in config.tensors.items() if spec.role is Role.EMBEDDING]
        formats: dict[str, WeightFormat] = dict.fromkeys(embeddings, INT8) if format.quantised else {}
        return replace(self.source, config=config, format=format, formats=formats)

    def unrounded_beside(self, out: Path) -> Path | None:
        """Where a deep cast keeps its unquantised weights unless it is told, which is never over its own source."""
        options = self.options
        may_quantise = self.format.quantised or (options.max_kl and not options.dtype)
        if options.unrounded or options.tokens == 0 or not (self.trains and self.sparsifies and may_quantise):
            return None
        names = (out.with_stem(f"{out.stem}.unrounded{number}") for number in ("", "2", "3"))
        return next(name for name in names if name.resolve() not in (self.path.resolve(), self.teacher.path.resolve()))

    @property
    def settings(self) -> dict[str, Any]:
        """What the result depends on, but for the text and the budget. A resumed run must repeat it."""
        options, config, teacher = self.options, self.config, self.teacher.record["fingerprint"]
        settings: dict[str, Any] = {"model": self.fingerprint}
        # The first difference is reported, so the recipe comes before the defaults that follow from it.
        settings |= {"teacher": teacher, "recipe": self.recipe.describe()}
        settings["sampled"] = None if self.built_in_text else self.sampled
        settings |= {"seed": options.seed, "minutes": options.minutes, "dtype": options.dtype, "lr": options.lr}
        settings["price"] = None if options.price == "bytes" else options.price
        settings |= {"bits": options.bits} if self.graded else {}
        settings |= {"balanced": True} if self.balanced else {}
        if self.sparsifies or not self.trains:
            settings |= {"read": options.read, "max_kl": options.max_kl}
        else:
            settings |= {"sparsity": options.sparsity, "dtype": self.format.name, "l1": options.l1}
            settings["router_sparsity"] = options.router_sparsity
        if self.trains:
            settings |= {"rank": config.gate_rank, "up_activation": config.up_activation}
            settings["experts"] = config.experts and asdict(config.experts)
        else:
            settings["lr"] = self.tuning_rate
        return settings

    @property
    def source_settings(self) -> dict[str, Any]:
        """What else of the source a resumed run must find unchanged. The cast file has it in full."""
        text = self.source.text
        assets = json.dumps([text.tokenizer, text.chat_templates, dict(text.special_tokens), text.bos_id, text.end_ids])
        return {
            "config": self.source.config.to_dict(),
            "tokenizer or chat template": f"{zlib.crc32(assets.encode()):08x}",
        }

    def record(self, bound: dict[str, Any], **fields: Any) -> dict[str, Any]:
        """How the model was cast, for its file. ``bound`` are the store's settings."""
        origin = {"teacher": self.teacher.record, "castref": __version__, "source_weights": self.source.source_weights}
        if self.recipe.fine_tunes:  # a later cast must learn from this model, or it would undo the fine-tuning
            origin |= {"teacher": None, "fine_tuned_from": self.teacher.record}
        left_out = self.source_settings
        return {key: value for key, value in bound.items() if key not in left_out} | origin | fields


def choose_preset(run: Run, options: Options, model: Source) -> Preset:
    """Open the source and its teacher, and settle what is to be made of them."""
    stored = open_checkpoint(path := locate(model))
    recipe = _recipe(run, options, stored.config, new_gate=False)
    if stored.config.graded and isinstance(recipe, LightRecipe):
        raise CastrefError(
            f"{model} is already a graded cast; give --bits when you load it, or cast the model that it was made from"
        )
    format, source = _format(run, options, stored, isinstance(recipe, LightRecipe)), ungraded(stored)
    if (source.config.thinned or source.config.exact_rows) and not isinstance(recipe, DeepRecipe):
        raise CastrefError(
            f"{model} is already a light cast or a deep one; cast the model that it was made from instead, "
            "or train it further with --read and --recipe distill"
        )
    if options.context is not None:
        check_integer("context", options.context, 2, source.config.max_context)
    config, light = _student_config(source.config, options, recipe), isinstance(recipe, LightRecipe)
    recipe = _recipe(run, options, source.config, new_gate=config.gate_rank != source.config.gate_rank)
    if config.activation != source.config.activation:
        source = lowered(source)
    if recipe.fine_tunes:
        source = replace(source, casting={**(source.casting or {}), "teacher": None})
    stored = replace(stored, casting=source.casting) if stored.config.graded else source
    teacher = find_teacher(stored, model, options.teacher)
    unbalanced = source
    if light and run.store.resumed.get("balanced", not run.store.resumed):  # a run goes on in the form that it began in
        source = balanced(source, run.ops.xp)
    is_balanced = source is not unbalanced
    sparse_sites = options.sparsifies and not (light and options.read == 1)
    if light and (sparse_sites or format is GRADED):
        source = raised(source)
        config = source.config
    if sparse_sites:
        config = replace(config, thinned=True, first_unthinned=True, exact_rows=None)

    earlier = (source.casting or {}).get("tokens", 0) if source.config.thinned and not recipe.fine_tunes else 0
    check_integer(f"the tokens that {model} was trained on", earlier, 0, 1 << 44)
    sampled = _sampled(options, recipe, source, built_in=light and format is GRADED)
    return Preset(options, recipe, source, path, teacher, stored, config, format, sampled, earlier, is_balanced)


def _recipe(run: Run, options: Options, source: ModelConfig, new_gate: bool) -> Recipe:
    """A built-in recipe keeps the curve of a GELU gate, so it takes rg+ where it would take rs+."""
    recipe, resumed = options.recipe_on(run.ops.device, new_gate=new_gate), run.store.resumed.get("recipe")
    if isinstance(options.recipe, Recipe) or recipe.activation != "rs+" or source.activation not in _GELUS:
        return recipe
    if isinstance(resumed, dict) and resumed.get("activation") == "rs+":  # release 0.1.0 began this run
        return recipe
    return replace(recipe, activation="rg+")


def _format(run: Run, options: Options, source: Checkpoint, light: bool) -> WeightFormat:
    if options.dtype:
        return weight_format(options.dtype)
    if not light or ("format.name" in run.store and run.store.text("format.name") == "source"):
        return source.format
    return INT8 if options.max_kl else INT4  # with max_kl, the largest likely one, to check memory and disk for


def _sampled(options: Options, recipe: Recipe, source: Checkpoint, built_in: bool) -> float:
    if options.data is None:
        return 1.0
    if built_in and options.sampled is None:
        return _SAMPLED_SHARE
    if options.sampled is not None or not recipe.needs_teacher or options.tokens == 0:
        return float(options.sampled or 0)
    if Tokenizer(source.text, source.config.vocab_size).start_id is None:
        message = "the model has no start or end token to sample text from, so it trains on --data alone"
        warnings.warn(message, CastrefWarning, stacklevel=4)
        return 0.0
    return _SAMPLED_SHARE


def _student_config(source: ModelConfig, options: Options, recipe: Recipe) -> ModelConfig:
    """The source's, with the activation and the gate that training gives it. One on `up` is swapped too."""
    rank = source.gate_rank
    if rank is None and options.gate == "lopa":
        rank = options.lopa_rank(source.d_model)
    elif rank is not None and (options.gate == "standard" or options.rank not in (None, rank)):
        raise CastrefError(f"the model has a LoPA gate of rank {rank}, which a cast keeps; leave out gate and rank")
    second = options.up_activation or (source.up_activation and (recipe.activation or source.up_activation))
    changes: dict[str, Any] = {"up_activation": second, "gate_rank": rank, "experts": _experts(source.experts, options)}
    return replace(source, activation=recipe.activation or source.activation, **changes)


def _experts(source: Experts | None, options: Options) -> Experts | None:
    if options.active_experts is None and options.router_sparsity is None:
        return source
    if source is None:
        raise CastrefError("the model has no experts; leave out active_experts and router_sparsity")
    if options.router_sparsity is not None:
        source = replace(source, active=source.count, normalise=False, scores="rs+")
    if options.active_experts is None:
        return source
    # A lone score, normalised, is always 1, and would leave the router with nothing to learn from.
    normalise = source.normalise and options.active_experts != 1
    check_integer("the number of active experts", options.active_experts, 1, source.routed)
    return replace(source, active=options.active_experts + source.shared, normalise=normalise)
