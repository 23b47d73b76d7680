"""Tunes a student's biases and gains to its teacher. The matrices need no gradient and no optimiser's state."""

import math
from collections.abc import Sequence

import numpy as np

from castref.casting.importance import Measures
from castref.casting.state import DeadEndError
from castref.train.network.hooks import Site
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.ops.plain import AdamStep
from castref.train.recipes import LightRecipe
from castref.train.steps.trainer import Plan, Report
from castref_engine.tensors import Role
from castref_engine.world import World

# For each bias, the matrix whose outputs it is added to, and the site of that matrix's inputs.
_BIASES = {
    "qkv_bias": ("qkv", Site.ATTENTION_INPUT),
    "attention_out_bias": ("attention_out", Site.ATTENTION_OUTPUT),
    "gate_bias": ("gate", Site.GATE_INPUT),
    "up_bias": ("up", Site.GATE_INPUT),
    "down_bias": ("down", Site.PRODUCT),
}


class Tuner:
    """Adam moves every entry at about one rate, so it works on offsets in units of each vector's own peak rate."""

    def __init__(
        self, student: Network, teacher: Network, recipe: LightRecipe, measures: Measures, plan: Plan, world: World
    ) -> None:
        self._student, self._recipe, self._plan, self._world = student, recipe, plan, world
        weights, xp = student.parameters, student.ops.xp
        self._start, self._units = weights.values.copy(), _peak_rates(student, measures, plan.rate, recipe.gain_rate)
        self._gradient = xp.zeros_like(weights.values)
        self.state = {name: xp.zeros_like(weights.values) for name in ("offsets", "mean", "square")}
        gradients = weights.views(self._gradient)

        def add_gradient(windows: Array) -> tuple[Array, Array, Array]:
            value, run = student.add_gradient(windows, recipe.losses, gradients, teacher, recompute=plan.recompute)
            return value, sum(run.dead), sum(run.gates)

        self._pass = student.ops.repeatable(add_gradient) if recipe.built_in_losses else add_gradient

    def apply(self) -> None:
        """Bring the student's vectors up to date with the offsets."""
        self._student.parameters.values[:] = self._start + self._units * self.state["offsets"]

    def step(self, done: int, batches: Sequence[np.ndarray]) -> Report:
        """Take the step after ``done`` others, on this rank's batches of (B, T + 1) tokens."""
        ops, config, plan, totals = self._student.ops, self._student.config, self._plan, np.zeros(3)
        self._gradient[:] = 0
        with np.errstate(all="ignore"):  # a run that diverges is reported once, below
            for batch in batches:
                totals += list(map(float, self._pass(ops.xp.asarray(batch))))
            for array in (totals, self._gradient):
                self._world.add_up(array)
            self._gradient *= self._units
            norm = math.sqrt(float(ops.square_sums(self._gradient[None])[0]))
        (loss, dead, gates), tokens = totals.tolist(), plan.step_tokens
        if not math.isfinite(loss + norm):
            raise DeadEndError(f"the loss or its gradient became NaN or infinite at step {done + 1}; lower --lr")
        share = self._recipe.schedule(done, plan.steps)
        step = AdamStep(share, 1 / (norm + 1e-30), done + 1)  # every step's gradient counts the same
        ops.adamw(self.state["offsets"], self._gradient, self.state["mean"], self.state["square"], step)
        self.apply()
        experts = config.experts_per_token(gates, tokens)
        sparsity, rate = dead / max(gates, 1), share * plan.rate
        return Report(done + 1, (done + 1) * tokens, loss / tokens, sparsity, rate, norm / tokens, experts)


def _peak_rates(student: Network, measures: Measures, bias_rate: float, gain_rate: float) -> Array:
    """For each entry of the student's vectors."""
    ops, weights = student.ops, student.parameters
    rates = abs(weights.values) * gain_rate
    views = weights.views(rates)
    for spec in student.config.tensors.values():
        if spec.role is Role.BIAS:
            part, site = _BIASES[spec.part]
            w = weights.layer(spec.layer)
            part = part if part in w else "up"  # a LoPA gate's outputs are of about that size
            energy = measures.energy[site if site in measures.energy else Site.ACTIVATION][spec.layer]
            squares = np.square(ops.wide(w[part]))
            by_input = squares.mean(axis=1 if part == "down" else 0)
            size = math.sqrt(float(ops.to_host(by_input) @ energy[: len(by_input)]))
            views[spec.name][:] = bias_rate * size
    return rates
