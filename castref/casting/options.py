"""What a user may ask of `cast`, the goal that the flags imply, and the kind of cast that it calls for."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from castref.casting.sources import ungraded
from castref.dial import FEWEST_BITS, MOST_BITS
from castref.quality import valid_metrics
from castref.train.recipes import RECIPES, DeepRecipe, LightRecipe, Recipe
from castref.train.run import RunOptions
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.formats import GRADED, weight_format
from castref_engine.checkpoint.sources import Source, open_checkpoint
from castref_engine.config import SPARSE_ACTIVATIONS
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number

GRADED_MAX_KL = 0.06  # that grading may add, unless there is another goal
LIGHT_MAX_KL, DEFAULT_READ, DEFAULT_SPARSITY = 0.1, 0.6, 0.9
_GOALS = ("read", "max_kl", "sparsity")
_NEED_TRAINING = ("sparsity", "gate", "rank", "up_activation", "router_sparsity", "active_experts")
_DEEP_ONLY = ("eval_every", "snapshots", "unrounded")
_NOT_IN_FINE_TUNING = (*_GOALS, "teacher", "gate", "rank", "up_activation", "active_experts", "router_sparsity")
_RESUMED = ("dtype", "context", "sampled", "seed", "lr", "l1", "price", "router_sparsity")
_SPANS = {
    "read": (0.05, 1),
    "max_kl": (1e-4, 10),
    "sampled": (0, 1),
    "sparsity": (0, 0.999),
    "router_sparsity": (0, 0.999),
    "minutes": (1e-3, 1e7),
    "l1": (1e-12, 1e6),
}


@dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    """The keywords of `cast`. docs/casting.md describes them."""

    bits: float | None = None
    read: float | None = None
    max_kl: float | None = None
    sparsity: float | None = None
    recipe: str | Recipe | None = None
    minutes: float | None = None
    sampled: float | None = None
    teacher: Source | None = None
    price: str = "bytes"
    l1: float | None = None
    up_activation: str | None = None
    router_sparsity: float | None = None
    eval_every: int | None = None
    snapshots: int | None = None
    unrounded: Source | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, span in _SPANS.items():
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), *span)
        for name, most in (("eval_every", 1 << 44), ("snapshots", 1000)):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1, most)
        check_choice("price", self.price, ("bytes", "time"))
        if not isinstance(self.recipe, Recipe | None):
            check_choice("recipe", self.recipe, RECIPES)
        if self.tokens is not None and self.minutes is not None:
            raise CastrefError("give the budget as tokens or as minutes, not both")
        if self.data is None and self.sampled not in (None, 1):
            raise CastrefError(f"only {self.sampled} of the text is to be sampled; give the rest with --data")
        if len(goals := self.flags(_GOALS)) > 1:
            raise CastrefError(f"{' and '.join(goals)} exclude each other; give one")
        if self.eval_every is not None and self.log is None:
            raise CastrefError("the metrics of --eval-every go to the log; add --log")

    def flags(self, names: tuple[str, ...]) -> list[str]:
        """Those of the options that are given, as the command line spells them."""
        return [f"--{name.replace('_', '-')}" for name in names if getattr(self, name) is not None]

    @property
    def sparsifies(self) -> bool:
        """Whether the five sites get thresholds. An untrained graded cast has only its depths."""
        light = self.recipe == "light" or isinstance(self.recipe, LightRecipe)
        return bool(self.flags(("read", "max_kl"))) and not (light and self.dtype == GRADED.name)

    def recipe_on(self, device: str, *, new_gate: bool = False) -> Recipe:
        """The recipe for a device. Only CUDA takes the settings for a new gate: with the CPU's budget they do harm."""
        recipe = self.recipe or "light"
        if not isinstance(recipe, Recipe):
            deep = self.sparsifies and recipe != "light"
            recipe = Recipe.named(recipe, new_gate=new_gate and device == "cuda", deep=deep)
        if self.sparsifies and not isinstance(recipe, LightRecipe):
            recipe = DeepRecipe.of(recipe)
        return recipe.on(device)


def with_defaults(given: Mapping[str, Any], model: Source, resumed: Mapping[str, Any]) -> Options:
    """The options with a recipe and a goal, which settles the kind of cast.

    What is not given is that of the ``resumed`` run's settings, or else follows from the rest.
    """
    given = {name: value for name, value in given.items() if value is not None}
    options = Options(**_of_resumed_run(resumed, given) | given)
    if "bits" in given:
        options = _with_bits(options, given)
    recipe = RECIPES[options.recipe] if isinstance(options.recipe, str) else options.recipe
    options = _with_held_goal(options, recipe, model) if recipe and recipe.fine_tunes else _with_goal(options)
    _check_kind(options, options.recipe_on("cpu"))
    return options


def _with_bits(options: Options, given: Mapping[str, Any]) -> Options:
    """What a user gives is stricter than what a run records, which may have bits beside a default goal."""
    check_number("bits", options.bits, FEWEST_BITS, MOST_BITS)
    if goals := options.flags(tuple(goal for goal in _GOALS if goal in given)):
        raise CastrefError(f"--bits and {goals[0]} exclude each other; give one. A graded file takes --bits at load")
    if options.dtype not in (None, GRADED.name):
        raise CastrefError(f"only a graded cast takes --bits; leave it out, or leave out --dtype {options.dtype}")
    return replace(options, dtype=GRADED.name)


def _of_resumed_run(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    found, recipe = {name: settings.get(name) for name in _RESUMED}, settings.get("recipe")
    name = recipe.get("name") if isinstance(recipe, dict) else None
    if name in RECIPES:
        found["recipe"] = name
    if name != "finetune":
        found |= {"up_activation": settings.get("up_activation")}
        found |= {"gate": "lopa", "rank": settings["rank"]} if settings.get("rank") and "gate" not in given else {}
    if not given.keys() & _GOALS:
        found |= {goal: settings.get(goal) for goal in (*_GOALS, "bits")}
    if not given.keys() & {"tokens", "minutes"}:
        found |= {"minutes": settings["minutes"]} if settings.get("minutes") else {"tokens": settings.get("tokens")}
    return {name: value for name, value in found.items() if value is not None}


def _with_goal(options: Options) -> Options:
    if options.recipe is None:
        if options.gate == "standard" and not options.flags(_GOALS):  # which alone asks for no change
            options = replace(options, gate=None)
        trains = options.gate == "lopa" if options.sparsifies else bool(options.flags(_NEED_TRAINING))
        options = replace(options, recipe="distill" if trains else "light")
        if not trains and options.dtype is None and options.read is None and options.price == "bytes":
            options = replace(options, dtype=GRADED.name)
        if not trains and not options.flags(_GOALS) and options.dtype != GRADED.name:
            quantises = options.dtype is not None and weight_format(options.dtype).quantised
            return replace(options, read=1.0) if quantises else replace(options, max_kl=LIGHT_MAX_KL)
    if options.flags(_GOALS):
        return options
    recipe = options.recipe_on("cpu")
    if isinstance(recipe, LightRecipe):
        return options if options.dtype == GRADED.name else replace(options, read=DEFAULT_READ)
    return replace(options, sparsity=DEFAULT_SPARSITY) if recipe.control else options


def _with_held_goal(options: Options, recipe: Recipe, model: Source) -> Options:
    """Fine-tuning is a gate-only or a deep cast, whose goal is the sparsity or the density that the model has."""
    if options.data is None:
        raise CastrefError("fine-tuning needs conversations; give them with --data")
    source, held = open_checkpoint(model), dict[str, Any]()
    if source.config.graded and options.dtype in (None, GRADED.name):
        options = replace(options, bits=options.bits or _recorded(source, "bits", MOST_BITS))
    config = ungraded(source).config
    if config.thinned or config.exact_rows:
        held["read"] = options.read or (_recorded(source, "read", 1.0) if config.thinned else 1.0)
        if held["read"] is None:
            raise CastrefError(f"{model} does not record its density; give the one to hold with --read")
        if not isinstance(recipe, DeepRecipe):
            # Only the thresholds' level moves. Tuning after quantising would pull back to the teacher.
            plain = {field.name: getattr(recipe, field.name) for field in fields(Recipe)}
            recipe = DeepRecipe(
                **plain, ramp=0.0, measuring_steps=0, tuning_rate=0.0, exact_rows=config.exact_rows or 0
            )
    elif config.activation in SPARSE_ACTIVATIONS:
        recorded = {"sparsity": _recorded(source, "sparsity", 0.999)}
        recorded["router_sparsity"] = (source.casting or {}).get("router_sparsity")
        held = {
            name: value if getattr(options, name) is None else getattr(options, name)
            for name, value in recorded.items()
        }
        if held["sparsity"] is not None:
            recipe = replace(recipe, activation=config.activation, control="threshold")
    if unused := options.flags(tuple(name for name in _NOT_IN_FINE_TUNING if name not in held)):
        raise CastrefError(f"fine-tuning {model} takes no {unused[0]}; leave it out, or first cast the model with it")
    return replace(options, recipe=recipe, **held)


def _recorded(source: Checkpoint, metric: str, most: float) -> Any:
    """What was measured when the model was cast, or else what was asked for, or None."""
    casting = source.casting or {}
    # A graded model's measured density and sparsity count the skips of its depths too.
    measured = None if source.config.graded and metric != "bits" else casting.get("quality")
    value = (valid_metrics(casting) | valid_metrics(measured)).get(metric)
    return None if value is None else min(value, most)


def _check_kind(options: Options, recipe: Recipe) -> None:
    """Refuse the flags that belong to another kind of cast."""
    deep = isinstance(recipe, DeepRecipe)
    if options.dtype == GRADED.name and options.read is not None and not deep:
        raise CastrefError("a graded cast takes --bits or --max-kl; it takes --read only with --recipe distill")
    if options.price != "bytes" and not options.sparsifies:
        raise CastrefError("only a cast that sparsifies every site takes --price; give --read")
    if options.l1 is not None and recipe.control != "l1":
        raise CastrefError(f"the recipe {recipe.name} has no L1 penalty; leave out l1, or use the recipe paper")
    if isinstance(recipe, LightRecipe) and (unused := options.flags(_NEED_TRAINING)):
        raise CastrefError(f"a light cast takes no {unused[0]}; add --recipe distill, which trains")
    if not deep and (unused := options.flags(_DEEP_ONLY)):
        raise CastrefError(f"only a deep cast takes {unused[0]}; give --read or --max-kl, and --recipe distill")
    if deep and not options.sparsifies:
        raise CastrefError("a deep recipe needs a goal; give --read or --max-kl")
    if deep and options.router_sparsity is not None:
        raise CastrefError("a deep cast takes no --router-sparsity; give --active-experts instead")
