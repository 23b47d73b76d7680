"""One optimiser step, for every kind of training: pretraining, casting, fine-tuning and the tuning of biases."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from castref.data.loss_mask import is_scored
from castref.data.sequences import Sequences, batches
from castref.train.controllers import Controller, SparsityBudget
from castref.train.losses import GateL1, RouterL1
from castref.train.network.parameters import Parameters, Views
from castref.train.network.split import Split
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.ops.plain import AdamStep
from castref.train.optimisers import OPTIMISERS
from castref.train.recipes import Recipe
from castref_engine.errors import CastrefError
from castref_engine.world import ALONE, World

_MAX_GRADIENT_NORM = 1.0
_L1_FACTOR = 1.03
_FIRST_ROUTER_L1 = 0.1


class DeadEndError(CastrefError):
    """A failure whose cure is another setting, so that resuming the run would not help."""


@dataclass(frozen=True)
class Plan:
    """A token budget, divided into optimiser steps."""

    steps: int
    sequences: int  # in a step
    length: int  # tokens predicted in a sequence
    micro_batch: int  # sequences that run at once; their gradients add up
    learning_rate: float = 0.0  # at its peak
    sparsity: float = 0.0  # of the gates, to reach
    l1: float = 1e-3  # the penalty's first weight
    recompute: bool = False  # whether the backward pass runs each layer forward again, to save memory
    router_sparsity: float | None = None  # the share of experts not taken, for a router with rs+ scores

    @property
    def step_tokens(self) -> int:
        return self.sequences * self.length

    @property
    def tokens(self) -> int:
        return self.steps * self.step_tokens


class Report(NamedTuple):
    """A step's line of the log."""

    step: int
    tokens: int
    loss: float
    sparsity: float
    rate: float
    gradient_norm: float
    experts_per_token: float


class Trainable(Protocol):
    """The weights that a step changes, with their gradient and their optimiser."""

    gradient: Array
    views: Views  # of the gradient, by tensor
    split: Split | None  # how ranks divide the weights, if they do
    state: dict[str, Array]  # what a resume file holds of them
    split_state: tuple[str, ...]  # the names in `state` of which this rank has only its part

    def gradient_norm(self) -> float: ...

    def update(self, step: int, share: float, norm: float, tokens: int) -> None:
        """Take step number ``step`` at that share of the peak learning rate. The gradient is a sum over tokens."""

    def restored(self) -> None:
        """Bring the network up to date with `state`, which was just overwritten."""


class AllWeights:
    """Every weight of the layers, and the embeddings if the recipe says so, under AdamW or Muon."""

    def __init__(self, parameters: Parameters, recipe: Recipe, learning_rate: float) -> None:
        self._parameters, self._recipe, self._learning_rate, ops = parameters, recipe, learning_rate, parameters.ops
        size = len(parameters.values) if recipe.train_embeddings else parameters.gains_end
        self._optimiser = OPTIMISERS[recipe.on(ops.device).optimiser](parameters, size)
        self.gradient = ops.xp.zeros(size, ops.dtype)
        self.views = parameters.gradient(self.gradient)
        self.split = parameters.split if parameters.split.world.size > 1 else None
        self.state = {"values": parameters.values[:size]} | self._optimiser.state
        self.split_state = ("values", *self._optimiser.split_state) if self.split else ()

    def gradient_norm(self) -> float:
        return math.sqrt(self._parameters.square_sum(self.gradient))

    def update(self, step: int, share: float, norm: float, tokens: int) -> None:
        recipe, clipping = self._recipe, _MAX_GRADIENT_NORM / max(norm / tokens, _MAX_GRADIENT_NORM)
        factors = (recipe.weight_decay, recipe.attention_rate, recipe.low_rank_rate)
        self._optimiser.update(self.gradient, AdamStep(self._learning_rate * share, clipping / tokens, step, *factors))

    def restored(self) -> None:
        self._parameters.refresh(len(self.gradient))


class Trainer:
    """Ranks share each step's sequences and add up what they find, so together they make one process's update."""

    def __init__(
        self,
        student: Network,
        teacher: Network | None,
        recipe: Recipe,
        plan: Plan,
        world: World = ALONE,
        controller: Controller | None = None,
        weights: Trainable | None = None,
    ) -> None:
        """By default the recipe says how thresholds are controlled, and all the weights are trained."""
        self.student, self._recipe, self.plan, self._world, ops = student, recipe, plan, world, student.ops
        if controller is None:
            controller = (
                SparsityBudget(student, recipe, plan.sparsity) if recipe.control == "threshold" else Controller()
            )
        self.controller = controller
        self.weights = weights or AllWeights(student.parameters, recipe, plan.learning_rate)
        self.done, self.l1 = 0, plan.l1
        self.whole = True  # false while the state is partly of one step and partly of the next

        # What changes from step to step is kept in arrays, so that a device can replay the pass.
        self._l1, self._router_l1 = ops.xp.zeros((), ops.dtype), ops.xp.full(1, _FIRST_ROUTER_L1, ops.dtype)
        losses = (*recipe.losses, GateL1(self._l1)) if recipe.control == "l1" else recipe.losses
        losses += () if plan.router_sparsity is None else (RouterL1(self._router_l1[0, ...]),)
        views, rule, costs = self.weights.views, controller.rule, controller.costs

        def add_gradient(batch: Array) -> tuple[Array, Array, Array]:
            """Returns the summed loss, zeros and gates. As a method it would keep `self` alive in a cycle."""
            loss, run = student.add_gradient(batch, losses, views, teacher, rule, costs, recompute=plan.recompute)
            return loss, sum(run.dead), sum(run.gates)

        replayed = recipe.built_in_losses and not self.weights.split  # ranks exchange gradients within a pass
        self._pass = ops.repeatable(add_gradient) if replayed else add_gradient

    @property
    def state(self) -> dict[str, Array]:
        """With `done` and `l1`, all that a run needs to go on."""
        router = {} if self.plan.router_sparsity is None else {"router_l1": self._router_l1}
        return self.weights.state | router | self.controller.state

    def step(self, sequences: Sequences) -> Report:
        """Train on the sequences. The loss is the mean over the tokens that their loss masks leave."""
        recipe, plan, config = self._recipe, self.plan, self.student.config
        tokens = sum(len(sequence) - 1 for sequence in sequences)
        scored = sum(int(is_scored(sequence[1:]).sum()) for sequence in sequences)
        self._l1[...], self.weights.gradient[:] = self.l1, 0
        self.controller.before_step()
        with np.errstate(all="ignore"):  # a run that diverges is reported once, below
            loss, dead, gates = self._add_gradients(sequences)
            norm = self.weights.gradient_norm()
        if not math.isfinite(loss + norm):
            raise DeadEndError(f"the loss or its gradient became NaN or infinite at step {self.done + 1}; lower --lr")
        share, sparsity = recipe.schedule(self.done, plan.steps), dead / max(gates, 1)
        experts = config.experts_per_token(gates, tokens)

        self.whole = False
        self.done += 1
        self.weights.update(self.done, share, norm, scored)
        self.controller.after_step(self.done, plan.steps, int(gates))
        if recipe.control == "l1":
            self.l1 *= _L1_FACTOR ** float(np.sign(recipe.target(self.done / plan.steps, plan.sparsity) - sparsity))
        if plan.router_sparsity is not None:
            self._router_l1 *= _L1_FACTOR ** float(np.sign(plan.router_sparsity - (1 - experts / config.n_experts)))
        self.whole = True
        rate = plan.learning_rate * share
        return Report(self.done, self.done * plan.step_tokens, loss / scored, sparsity, rate, norm / scored, experts)

    def _add_gradients(self, sequences: Sequences) -> list[float]:
        """Add up the gradients of every rank's micro-batches. Returns the summed loss, zeros and gates."""
        weights, own, sums = self.weights, batches(sequences, self.plan.micro_batch, self._world), [0, 0, 0]
        idle_passes = max(self._world.gather(len(own))) - len(own) if weights.split else 0
        for batch in own:
            found = self._pass(self.student.ops.xp.asarray(batch))
            sums = [total + part for total, part in zip(sums, found, strict=True)]
        for _ in range(idle_passes):  # the ranks that have more batches still send their gradients
            for layer in reversed(range(self.student.config.n_layers)):
                weights.views.finish_layer(layer)
        totals = np.array(list(map(float, sums)))
        shared = weights.gradient[weights.split.own_size :] if weights.split else weights.gradient
        for array in (totals, shared, *self.controller.statistics):
            self._world.add_up(array)
        return totals.tolist()
