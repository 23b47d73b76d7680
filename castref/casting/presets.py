"""The kinds of cast, as presets: which of the pipeline's stages run, and with what.

| Kind | Its recipe | Trains | Sparsifies five sites, quantises with GPTQ, and tunes |
|---|---|---|---|
| Light | `LightRecipe` | No | Yes |
| Deep | `DeepRecipe` | Yes | Yes |
| Gate only | Any other | Yes, through any quantisation | No |

A fine-tune is a deep or a gate-only cast whose recipe scores the assistant's turns.
"""

import json
import warnings
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from castref.casting.options import Options
from castref.casting.raising import lowered, raised
from castref.casting.teachers import Teacher, find_teacher, fingerprint
from castref.text.tokenizer import Tokenizer
from castref.train.recipes import DeepRecipe, LightRecipe, Recipe
from castref.train.run import Run
from castref.version import __version__
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import BF16, F32, INT4, INT8, WeightFormat, weight_format
from castref_engine.checkpoint.sources import Source, locate, open_checkpoint
from castref_engine.config import Experts, ModelConfig
from castref_engine.errors import CastrefError, CastrefWarning, check_integer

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
    fingerprint: str  # of the source as it is stored
    config: ModelConfig  # of the student, before quantising adds to it
    format: WeightFormat  # to write, unless a search for max_kl or a failure leads to another
    sampled: float  # the share of the text that the teacher writes
    earlier_tokens: int  # that the source was trained on, if this run goes on from those

    @property
    def trains(self) -> bool:
        return not isinstance(self.recipe, LightRecipe)

    @property
    def sparsifies(self) -> bool:
        return self.options.sparsifies

    @property
    def own_teacher(self) -> bool:
        return self.teacher.path == self.path

    @property
    def new_gate(self) -> bool:
        return self.config.gate_rank != self.source.config.gate_rank

    @property
    def calibrated_recipe(self) -> LightRecipe | DeepRecipe:
        """The recipe of a cast that `sparsifies`, which has the settings of GPTQ and of the head."""
        assert isinstance(self.recipe, LightRecipe | DeepRecipe)
        return self.recipe

    @property
    def trained(self) -> Checkpoint:
        """The config and the formats that training leaves. It has no tensors to read."""
        floats = F32 if self.format is F32 else BF16
        return replace(self.source.in_format(floats if self.sparsifies else self.format), config=self.config)

    def result(self, format: WeightFormat) -> Checkpoint:
        """The config and the formats of the finished cast, in that format. It has no tensors to read."""
        if self.trains and not (self.sparsifies and format.quantised):
            return self.trained.in_format(format)
        rows = self.calibrated_recipe.exact_rows
        rescored = format.quantised and 0 < _LOW_BIT_HEAD_GAIN * rows <= self.config.vocab_size
        biases: dict[str, Any] = {"qkv_bias": True, "attention_out_bias": True, "ffn_bias": True}
        config = replace(self.config, exact_rows=rows if rescored else None, **biases)
        # A token reads one row of the embedding, so fewer bits there would cost quality and gain no speed.
        formats: dict[str, WeightFormat] = {"embedding": INT8} if format.quantised else {}
        return replace(self.source, config=config, format=format, formats=formats)

    @property
    def settings(self) -> dict[str, Any]:
        """What the result depends on, but for the text and the budget. A resumed run must repeat it."""
        options, config, teacher = self.options, self.config, self.teacher.record["fingerprint"]
        settings: dict[str, Any] = {"model": self.fingerprint}
        # The first difference is reported, so the recipe comes before the defaults that follow from it.
        settings |= {"teacher": teacher, "recipe": self.recipe.describe(), "sampled": self.sampled}
        settings |= {"seed": options.seed, "minutes": options.minutes, "dtype": options.dtype, "lr": options.lr}
        settings["price"] = None if options.price == "bytes" else options.price
        if self.sparsifies:
            settings |= {"read": options.read, "max_kl": options.max_kl}
        else:
            settings |= {"sparsity": options.sparsity, "dtype": self.format.name, "l1": options.l1}
            settings["router_sparsity"] = options.router_sparsity
        if self.trains:
            settings |= {"rank": config.gate_rank, "up_activation": config.up_activation}
            settings["experts"] = config.experts and asdict(config.experts)
        elif options.lr is None:
            settings["lr"] = self.recipe.relative_rate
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
    source = open_checkpoint(path := locate(model))
    recipe = _recipe(run, options, source.config, new_gate=False)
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
    teacher = find_teacher(source, model, options.teacher)
    own = teacher.record["fingerprint"] if teacher.checkpoint is source else fingerprint(source)
    sparse_sites = options.sparsifies and not (light and options.read == 1)
    if light and sparse_sites:
        source = raised(source)
        config = source.config
    if sparse_sites:
        config = replace(config, thinned=True, first_unthinned=True, exact_rows=None)

    earlier = (source.casting or {}).get("tokens", 0) if source.config.thinned and not recipe.fine_tunes else 0
    check_integer(f"the tokens that {model} was trained on", earlier, 0, 1 << 44)
    format = _format(run, options, source, light)
    return Preset(
        options, recipe, source, path, teacher, own, config, format, _sampled(options, recipe, source), earlier
    )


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


def _sampled(options: Options, recipe: Recipe, source: Checkpoint) -> float:
    if options.data is None:
        return 1.0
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
        source = Experts(source.count, source.count, normalise=False, scores="rs+")
    if options.active_experts is None:
        return source
    # A lone score, normalised, is always 1, and would leave the router with nothing to learn from.
    return replace(source, active=options.active_experts, normalise=source.normalise and options.active_experts != 1)
