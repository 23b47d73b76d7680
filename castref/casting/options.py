"""What a user may ask of `cast`, and the model that it implies."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

from castref.text.tokenizer import Tokenizer
from castref.train.recipes import DeepRecipe, LightRecipe, Recipe
from castref.train.runs.job import TrainingOptions
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.sources import Source
from castref_engine.config import Experts, ModelConfig
from castref_engine.errors import CastrefError, CastrefWarning, check_choice, check_integer, check_number

PRICES = ("bytes", "time")
_SAMPLED_SHARE = 0.25
_GOALS = ("read", "max_kl", "sparsity")
_GATE_ONLY = ("sparsity", "gate", "rank", "up_activation", "router_sparsity", "active_experts")
_DEEP_ONLY = ("eval_every", "snapshots", "unrounded")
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
class Options(TrainingOptions):
    """The keywords of `cast`. docs/casting.md, docs/deep.md and docs/gate-only.md describe them."""

    sparsity: float | None = None
    minutes: float | None = None
    sampled: float | None = None
    recipe: str | Recipe | None = None  # "light" with `read` or `max_kl`, and otherwise "distill"
    l1: float | None = None
    up_activation: str | None = None
    router_sparsity: float | None = None
    teacher: Source | None = None
    read: float | None = None
    max_kl: float | None = None
    price: str = "bytes"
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
        check_choice("price", self.price, PRICES)
        if self.price != "bytes" and not self._given(("read", "max_kl")):
            raise CastrefError("only a cast that thins every site takes --price; give --read or --max-kl")
        if self.tokens is not None and self.minutes is not None:
            raise CastrefError("give the budget as tokens or as minutes, not both")
        if self.data is None and self.sampled not in (None, 1):
            raise CastrefError(f"only {self.sampled} of the text is to be sampled; give the rest with --data")
        if len(goals := self._given(_GOALS)) > 1:
            raise CastrefError(f"{' and '.join(goals)} exclude each other; give one")
        recipe = self.recipe_on("cpu")
        if self.l1 is not None and recipe.control != "l1":
            raise CastrefError(f"the recipe {recipe.name} has no L1 penalty; leave out l1, or use the recipe paper")
        if self.light and (unused := self._given(_GATE_ONLY)):
            raise CastrefError(f"a light cast takes no {unused[0]}; make that cast first, and then cast it lightly")
        if not self.deep and (unused := self._given(_DEEP_ONLY)):
            raise CastrefError(f"only a deep cast takes {unused[0]}; give --read or --max-kl, and --recipe distill")
        if self.deep and not self._given(("read", "max_kl")):
            raise CastrefError("a deep recipe needs a goal; give --read or --max-kl")
        if self.deep and self.router_sparsity is not None:
            raise CastrefError("a deep cast takes no --router-sparsity; give --active-experts instead")
        if self.eval_every is not None and self.log is None:
            raise CastrefError("the figures of --eval-every go to the log; add --log")

    def _given(self, names: tuple[str, ...]) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name in names if getattr(self, name) is not None]

    @property
    def light(self) -> bool:
        return isinstance(self.recipe_on("cpu"), LightRecipe)

    @property
    def deep(self) -> bool:
        return isinstance(self.recipe_on("cpu"), DeepRecipe)

    def recipe_on(self, device: str, *, new_gate: bool = False) -> Recipe:
        """The recipe for a device. Only CUDA takes the settings for a new gate: with the CPU's budget they do harm."""
        thinned, recipe = self.read is not None or self.max_kl is not None, self.recipe
        if not isinstance(recipe, Recipe):
            usual = "light" if thinned else "distill"
            name = usual if recipe is None else recipe
            recipe = Recipe.named(name, new_gate=new_gate and device == "cuda", deep=thinned and name != "light")
        if thinned and not isinstance(recipe, LightRecipe):
            recipe = DeepRecipe.of(recipe)
        return recipe.on(device)

    def sampled_share(self, recipe: Recipe, source: Checkpoint) -> float:
        """The share of the training text that the original model writes."""
        if self.data is None:
            return 1.0
        if self.sampled is not None or not recipe.needs_teacher or self.tokens == 0:
            return float(self.sampled or 0)
        if Tokenizer(source.text, source.config.vocab_size).start_id is None:
            message = "the model has no start or end token to sample text from, so it trains on --data alone"
            warnings.warn(message, CastrefWarning, stacklevel=4)
            return 0.0
        return _SAMPLED_SHARE

    def config_from(self, source: ModelConfig, recipe: Recipe) -> ModelConfig:
        """The config of the model that this cast will write. An activation on `up` is swapped as the gate's is."""
        rank = source.gate_rank
        if rank is None and self.gate == "lopa":
            rank = self.lopa_rank(source.d_model)
        elif rank is not None and (self.gate == "standard" or self.rank not in (None, rank)):
            raise CastrefError(f"the model has a LoPA gate of rank {rank}, which a cast keeps; leave out gate and rank")
        second = self.up_activation or (source.up_activation and (recipe.activation or source.up_activation))
        changes: dict[str, Any] = {"up_activation": second, "gate_rank": rank, "experts": self._experts(source.experts)}
        return replace(source, activation=recipe.activation or source.activation, **changes)

    def _experts(self, source: Experts | None) -> Experts | None:
        if self.active_experts is None and self.router_sparsity is None:
            return source
        if source is None:
            raise CastrefError("the model has no experts; leave out active_experts and router_sparsity")
        if self.router_sparsity is not None:
            source = Experts(source.count, source.count, normalise=False, scores="rs+")
        if self.active_experts is None:
            return source
        # A lone score, normalised, is always 1, and would leave the router with nothing to learn from.
        return replace(source, active=self.active_experts, normalise=source.normalise and self.active_experts != 1)
