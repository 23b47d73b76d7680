"""A recipe is data for the one training loop: what is minimised, how sparsity is steered, and when."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace

from castref.train.losses import CrossEntropy, Divergence, Loss, ReplyCrossEntropy, ResidualMatch
from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops
from castref_engine.config import ACTIVATIONS, SPARSE_ACTIVATIONS
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number

_WARM_UP = 20  # steps


def _warm_up(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / min(_WARM_UP, max(steps / 3, 1)))


def linear_decay(step: int, steps: int) -> float:
    """Warm up, hold, and fall in a line over the last half."""
    return _warm_up(step, steps) * min(1.0, 2 * (1 - step / steps))


def held_steps(steps: int) -> int:
    """Those of `cosine_decay` before its fall."""
    return 4 * steps // 5


def cosine_decay(step: int, steps: int) -> float:
    """The paper's: warm up, hold, and fall along a cosine to a hundredth. The fall takes the last fifth."""
    fallen = max(0.0, 5 * (step + 1) / steps - 4)
    return _warm_up(step, steps) * (0.01 + 0.99 * (1 + math.cos(math.pi * fallen)) / 2)


def at_once(progress: float, goal: float) -> float:
    return goal


def rising(progress: float, goal: float) -> float:
    """From a half to the goal, over the first 60% of the run, and most slowly at the end."""
    return goal - max(goal - 0.5, 0) * max(0.0, 1 - progress / 0.6) ** 2.5


@dataclass(frozen=True)
class Recipe:
    """How to cast. ``dataclasses.replace(Recipe.named("distill"), ...)`` varies one of the built-in ones."""

    name: str
    losses: tuple[Loss, ...]
    activation: str | None = "rs+"  # None keeps the model's own. A built-in recipe gives a GELU gate rg+
    # "threshold" puts each layer's threshold at the target quantile of its gate, "l1" adapts the weight of
    # a penalty on the gate, and None leaves sparsity to itself.
    control: str | None = None
    target: Callable[[float, float], float] = at_once  # (share of the run done, goal) to the sparsity to aim at
    schedule: Callable[[int, int], float] = cosine_decay  # (step, steps) to a share of the peak rate
    relative_rate: float = 2e-3  # the peak rate, as a share of the weights' root mean square
    attention_rate: float = 1.0  # with Muon, that of attention's matrices against the others'
    low_rank_rate: float = 1.0  # likewise, of a LoPA gate's U and V
    optimiser: str = "adamw"  # "muon", or "auto": Muon on CUDA, where it costs little time, and otherwise AdamW
    weight_decay: float = 0.0
    train_embeddings: bool = False

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, (None, *ACTIVATIONS))
        check_choice("control", self.control, (None, "threshold", "l1"))
        check_choice("optimiser", self.optimiser, ("adamw", "muon", "auto"))
        check_number("relative_rate", self.relative_rate, 0)
        check_number("attention_rate", self.attention_rate, 0)
        check_number("low_rank_rate", self.low_rank_rate, 0)
        check_number("weight_decay", self.weight_decay, 0)
        if not self.losses or not all(isinstance(loss, Loss) for loss in self.losses):
            raise CastrefError(f"a recipe needs one or more castref.train.losses.Loss; got {self.losses!r}")
        if self.control and self.activation not in SPARSE_ACTIVATIONS:
            raise CastrefError(f"steering sparsity needs the activation rs+, rg+ or relu; got {self.activation!r}")

    @staticmethod
    def named(name: str, *, new_gate: bool = False, deep: bool = False) -> "Recipe":
        """With ``new_gate``, as Architecture Casting uses it on CUDA: a gate that was just fitted has more to learn.

        With ``deep``, as a deep cast uses it, with the further fields of `DeepRecipe`.
        """
        check_choice("recipe", name, RECIPES)
        if deep:
            recipe = DeepRecipe.of(Recipe.named(name, new_gate=new_gate))
            # With zeros at every site, each layer's own error is the better guide.
            return replace(recipe, losses=(Divergence(), ResidualMatch(200.0))) if name == "distill" else recipe
        if new_gate and name == "distill":
            losses = (Divergence(), ResidualMatch(150.0))
            return replace(RECIPES[name], losses=losses, relative_rate=7.5e-3, low_rank_rate=2.5)
        return RECIPES[name]

    @property
    def needs_teacher(self) -> bool:
        return any(loss.needs_teacher for loss in self.losses)

    @property
    def fine_tunes(self) -> bool:
        return any(isinstance(loss, ReplyCrossEntropy) for loss in self.losses)

    @property
    def built_in_losses(self) -> bool:
        """Whether all losses are castref's own, which never wait for a device, so that a pass can be replayed."""
        return all(type(loss).__module__ == Loss.__module__ for loss in self.losses)

    def on(self, device: str) -> "Recipe":
        """With the optimiser chosen."""
        return replace(self, optimiser="muon" if device == "cuda" else "adamw") if self.optimiser == "auto" else self

    def calibrated(self, ops: Ops, teacher_residuals: Callable[[], Iterable[list[Array]]]) -> "Recipe":
        """With each loss after `Loss.calibrated`."""
        return replace(self, losses=tuple(loss.calibrated(ops, teacher_residuals()) for loss in self.losses))

    def describe(self) -> dict[str, object]:
        """The fields as JSON values that are the same in every process."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        named = {
            key: getattr(value, "__qualname__", type(value).__name__)
            for key, value in values.items()
            if callable(value)
        }
        losses = [type(loss).__name__ if type(loss).__repr__ is object.__repr__ else repr(loss) for loss in self.losses]
        return values | named | {"losses": losses}


@dataclass(frozen=True)
class LightRecipe(Recipe):
    """A cast that keeps the matrices, apart from quantising them, and tunes only the biases and the norms' gains.

    ``relative_rate`` is the peak rate of a bias, as a share of the usual size of the outputs that it is added to.
    """

    gain_rate: float = 1.5e-3  # the peak rate of a gain, as a share of its own size
    damping: float = 0.05  # of GPTQ: the share of the inputs' median mean square that is added to each one's
    exact_rows: int = 512  # of a low-bit head, that are rescored; 0 makes no low-bit head

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("gain_rate", self.gain_rate, 0)
        check_number("damping", self.damping, 1e-6)
        check_integer("exact_rows", self.exact_rows, 0)
        if self.activation or self.control or self.train_embeddings or self.weight_decay or self.optimiser != "adamw":
            raise CastrefError("a light recipe takes no activation, control, optimiser, weight decay or embeddings")


@dataclass(frozen=True)
class DeepRecipe(Recipe):
    """A cast that retrains every weight while one level steers the thresholds of all five sites."""

    ramp: float = 0.6  # the share of the run over which the density falls to its goal
    headroom: float = 0.4  # it starts this share of the way from the goal to 1, or where the model already is
    measuring_steps: int = 64  # between two measurements of Fisher importance; 0 keeps the first
    new_worth: float = 0.2  # the share that the latest measurement gets
    prices: tuple[float, ...] = (1.0,) * 5  # of a weight read at A, O, X, G and P; a site at 0 stays dense
    step_tokens: int | None = None  # by default it follows the budget
    damping: float = LightRecipe.damping
    exact_rows: int = LightRecipe.exact_rows
    tuning_rate: float = 1.5e-3  # of the biases and the gains after quantising, as in a light cast; 0 tunes nothing

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("ramp", "headroom", "new_worth"):
            check_number(name, getattr(self, name), 0, 1)
        check_integer("measuring_steps", self.measuring_steps, 0)
        check_integer("step_tokens", 1 if self.step_tokens is None else self.step_tokens, 1)
        check_number("tuning_rate", self.tuning_rate, 0)
        check_number("damping", self.damping, 1e-6)
        check_integer("exact_rows", self.exact_rows, 0)
        if not isinstance(self.prices, tuple | list) or len(self.prices) != 5 or not any(self.prices):
            raise CastrefError(f"give five prices, for A, O, X, G and P, and not all 0; got {self.prices!r}")
        for price in self.prices:
            check_number("a price", price, 0, 1e6)
        if self.control:
            raise CastrefError("a deep recipe steers its own thresholds, so it takes no control")

    @classmethod
    def of(cls, recipe: Recipe) -> "DeepRecipe":
        """The deep form of a recipe that steers thresholds, as `distill` does."""
        if isinstance(recipe, DeepRecipe):
            return recipe
        if recipe.control != "threshold":
            raise CastrefError(
                f"the recipe {recipe.name} takes no --read or --max-kl, as it sets no thresholds; use light or distill"
            )
        uncontrolled = replace(recipe, control=None, target=at_once)
        return cls(**{field.name: getattr(uncontrolled, field.name) for field in fields(Recipe)})


LIGHT = LightRecipe(
    "light",
    (Divergence(), ResidualMatch(20.0, whitening=0.0)),
    activation=None,
    schedule=linear_decay,
    relative_rate=1.5e-3,
)
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            "distill",
            (Divergence(), ResidualMatch()),
            control="threshold",
            target=rising,
            schedule=linear_decay,
            relative_rate=5e-3,
            attention_rate=2.0,
            optimiser="auto",
        ),
        LIGHT,
        Recipe("paper", (CrossEntropy(),), control="l1"),
        Recipe("swap", (CrossEntropy(),)),
        Recipe("relu", (CrossEntropy(),), activation="relu"),
        Recipe("dense", (CrossEntropy(),), activation=None),
        Recipe("finetune", (ReplyCrossEntropy(),), activation=None, schedule=linear_decay, relative_rate=1e-3),
    )
}
