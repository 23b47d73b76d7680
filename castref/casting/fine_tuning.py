"""Fine-tuning is a gate-only or a deep cast whose goal is the sparsity or the read that the model already has."""

from dataclasses import fields, replace
from typing import Any

from castref.data.scoring import DEFAULT_CONTEXT
from castref.quality import sound_figures
from castref.train.recipes import DeepRecipe, Recipe
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.sources import Source, open_checkpoint
from castref_engine.config import SPARSE_ACTIVATIONS
from castref_engine.errors import CastrefError

_CASTING_ONLY = ("max_kl", "teacher", "gate", "rank", "up_activation", "active_experts")


def with_held_goal(model: Source, options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `cast`. If their recipe fine-tunes, it is fitted to the model, and given the goal to hold."""
    recipe = options.get("recipe")
    recipe = Recipe.named(recipe) if isinstance(recipe, str) else recipe
    if not isinstance(recipe, Recipe) or not recipe.fine_tunes:
        return options
    given = {name: value for name, value in options.items() if value is not None}
    if "data" not in given:
        raise CastrefError("fine-tuning needs conversations; give them with --data")
    source = open_checkpoint(model)
    config, held = source.config, {}
    if config.thinned or config.exact_rows:
        held["read"] = _recorded(source, "read", 1.0) if config.thinned else 1.0
        if held["read"] is None and "read" not in given:
            raise CastrefError(f"{model} does not record its read; give the one to hold with --read")
        recipe = _deep(recipe, config.exact_rows or 0)
    elif config.activation in SPARSE_ACTIVATIONS:
        held["sparsity"] = given.get("sparsity", _recorded(source, "sparsity", 0.999))
        held["router_sparsity"] = (source.casting or {}).get("router_sparsity")
        if held["sparsity"] is not None:
            recipe = replace(recipe, activation=config.activation, control="threshold")
    for name in (*_CASTING_ONLY, "read", "sparsity", "router_sparsity"):
        if name in given and name not in held:
            flag = "--" + name.replace("_", "-")
            raise CastrefError(f"fine-tuning {model} takes no {flag}; leave it out, or first cast the model with it")
    return {"context": min(DEFAULT_CONTEXT, config.max_context)} | held | given | {"recipe": recipe}


def _recorded(source: Checkpoint, figure: str, most: float) -> float | None:
    """What was measured when the model was cast, or else what was asked for."""
    casting = source.casting or {}
    value = (sound_figures(casting) | sound_figures(casting.get("quality"))).get(figure)
    return None if value is None else min(value, most)


def _deep(recipe: Recipe, exact_rows: int) -> DeepRecipe:
    """Only the thresholds' level moves. Nothing is tuned after rounding, which would pull back to the teacher."""
    if isinstance(recipe, DeepRecipe):
        return recipe
    plain = {field.name: getattr(recipe, field.name) for field in fields(Recipe)}
    return DeepRecipe(**plain, ramp=0.0, measuring_steps=0, tuning_rate=0.0, exact_rows=exact_rows)
