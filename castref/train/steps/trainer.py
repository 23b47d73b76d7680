"""One optimiser step of a recipe, and the state that steps carry."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from castref.data.marks import is_scored
from castref.train.losses import GateL1, RouterL1
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.ops.plain import AdamStep
from castref.train.recipes import Recipe
from castref.train.steps.optimisers import OPTIMISERS
from castref.train.steps.thresholds import SharedBudget
from castref_engine.errors import CastrefError
from castref_engine.world import ALONE, World

_MAX_GRADIENT_NORM = 1.0
_L1_FACTOR = 1.03
_FIRST_ROUTER_L1 = 0.1


@dataclass(frozen=True)
class Plan:
    steps: int
    windows: int  # in a step
    length: int  # tokens predicted in a window
    micro_windows: int  # run at once; their gradients add up
    rate: float  # at its peak
    sparsity: float
    l1: float = 1e-3  # the penalty's first weight
    recompute: bool = False
    router_sparsity: float | None = None  # the share of experts not taken, for a router with rs+ scores

    @property
    def step_tokens(self) -> int:
        return self.windows * self.length


class Report(NamedTuple):
    step: int
    tokens: int
    loss: float
    sparsity: float
    rate: float
    gradient_norm: float
    experts_per_token: float


class Trainer:
    def __init__(
        self, student: Network, teacher: Network | None, recipe: Recipe, plan: Plan, world: World = ALONE
    ) -> None:
        """Ranks share each step's windows and add up what they find, so together they make one process's update.

        If the student's parameters are split among them, so are the gradient and the optimiser.
        """
        self.student, self._recipe, self.plan, self._world = student, recipe, plan, world
        parameters = student.parameters
        self._size = len(parameters.values) if recipe.train_embeddings else parameters.gains_end
        self._gradient = student.ops.xp.zeros(self._size, student.ops.dtype)
        self._optimiser = OPTIMISERS[recipe.on(student.ops.device).optimiser](parameters, self._size)
        self.done, self.l1 = 0, plan.l1
        self.carried: dict[str, Array] = {}  # further state for the resume file, the same on every rank
        self.whole = True  # false while the state is partly of one step and partly of the next

        # What changes from step to step is kept in arrays, so that a device can replay the pass.
        self._l1 = student.ops.xp.zeros((), student.ops.dtype)
        losses = (*recipe.losses, GateL1(self._l1)) if recipe.control == "l1" else recipe.losses
        self._router_l1 = student.ops.xp.full(1, _FIRST_ROUTER_L1, student.ops.dtype)
        losses += () if plan.router_sparsity is None else (RouterL1(self._router_l1[0, ...]),)
        self.budget = SharedBudget(student) if recipe.control == "threshold" else None
        rule, costs = (self.budget.rule, self.budget.costs) if self.budget else (None, None)
        self._gradients = gradients = parameters.gradient(self._gradient)
        self.split = parameters.split if parameters.split.world.size > 1 else None

        def add_gradient(windows: Array) -> tuple[Array, Array, Array]:
            """Returns the summed loss, zeros and gates. As a method it would keep `self` alive in a cycle."""
            value, run = student.add_gradient(
                windows, losses, gradients, teacher, rule, costs, recompute=plan.recompute
            )
            return value, sum(run.dead), sum(run.gates)

        replayed = recipe.built_in_losses and not self.split  # ranks exchange gradients within a pass
        self._pass = student.ops.repeatable(add_gradient) if replayed else add_gradient

    @property
    def arrays(self) -> dict[str, Array]:
        """The arrays that a resume file holds. With `done` and `l1`, they are all that a run needs to go on."""
        values = self.student.parameters.values[: self._size]
        router = {} if self.plan.router_sparsity is None else {"router_l1": self._router_l1}
        steering = self.carried | (self.budget.state if self.budget else {})
        return {"values": values} | router | self._optimiser.state | steering

    @property
    def split_arrays(self) -> tuple[str, ...]:
        """The names of those `arrays` of which this rank has only its part."""
        return ("values", *self._optimiser.split_state) if self.split else ()

    def step(self, windows: np.ndarray) -> Report:
        """Train on (B, T + 1) tokens, which may be marked. The loss is the mean over those that are scored."""
        recipe, plan, student = self._recipe, self.plan, self.student
        self._l1[...], self._gradient[:] = self.l1, 0
        if self.budget:
            self.budget.clear()
        tokens, (total, dead, gates) = windows[:, 1:].size, self._add_gradients(windows)
        scored = int(is_scored(windows[:, 1:]).sum())
        with np.errstate(all="ignore"):  # a run that diverges is reported once, below
            loss, norm = total / scored, math.sqrt(student.parameters.square_sum(self._gradient)) / scored
        if not math.isfinite(loss + norm):
            raise CastrefError(
                f"the loss or its gradient became NaN or infinite at step {self.done + 1}; "
                f"the last good state is in the resume file, which a run with a lower --lr must replace"
            )
        config, sparsity = student.config, dead / max(gates, 1)
        rate = plan.rate * recipe.schedule(self.done, plan.steps)
        scale = _MAX_GRADIENT_NORM / max(norm, _MAX_GRADIENT_NORM) / scored

        self.whole = False
        self.done += 1
        target = recipe.target(self.done / plan.steps, plan.sparsity)
        if self.budget:
            self.budget.update(target, int(gates))
        step = AdamStep(rate, scale, self.done, recipe.weight_decay, recipe.attention_rate, recipe.low_rank_rate)
        self._optimiser.update(self._gradient, step)
        if recipe.control == "l1":
            self.l1 *= _L1_FACTOR ** float(np.sign(target - sparsity))
        if plan.router_sparsity is not None:
            idle = 1 - config.experts_per_token(gates, tokens) / config.n_experts
            self._router_l1 *= _L1_FACTOR ** float(np.sign(plan.router_sparsity - idle))
        self.whole = True
        experts = config.experts_per_token(gates, tokens)
        return Report(self.done, self.done * plan.step_tokens, loss, sparsity, rate, norm, experts)

    def _add_gradients(self, windows: np.ndarray) -> list[float]:
        """Add up the gradients of every rank's micro-batches. Returns the summed loss, zeros and gates."""
        own, size, sums = windows[self._world.share(len(windows))], self.plan.micro_windows, [0, 0, 0]
        starts = range(0, len(own), size)
        idle_passes = max(self._world.gather(len(starts))) - len(starts) if self.split else 0
        with np.errstate(all="ignore"):
            for start in starts:
                found = self._pass(self.student.ops.xp.asarray(own[start : start + size]))
                sums = [total + part for total, part in zip(sums, found, strict=True)]
        for _ in range(idle_passes):  # the ranks that have more windows still send their gradients
            for layer in reversed(range(self.student.config.n_layers)):
                self._gradients.finish_layer(layer)
        totals = np.array(list(map(float, sums)))
        shared = self._gradient[self.split.own_size :] if self.split else self._gradient
        for array in (totals, shared, *((self.budget.histogram, self.budget.costs) if self.budget else ())):
            self._world.add_up(array)
        return totals.tolist()
