"""Checks a recipe's hand-written gradients against finite differences."""

from dataclasses import replace

import numpy as np

from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.ops.plain import Ops
from castref.train.recipes import Recipe
from castref_engine.config import SPARSE_ACTIVATIONS, ModelConfig
from castref_engine.tensors import Role

_TINY = ModelConfig(vocab_size=67, d_model=26, d_ff=45, n_layers=2, n_heads=6, n_kv_heads=2, head_dim=10, max_context=8)
_PERTURBATION = 1e-7


def check_gradient(recipe: Recipe, config: ModelConfig | None = None) -> None:
    """Raise AssertionError unless the gradient of the recipe's losses is right for every tensor of a random model.

    It runs in float64, along a random direction for each tensor, with the thresholds fixed.
    """
    config, random = config or replace(_TINY, activation=recipe.activation or "silu"), np.random.default_rng(0)
    student, teacher = (_random_network(config, random) for _ in range(2))
    sequences, parameters = random.integers(config.vocab_size, size=(2, 8)), student.parameters
    if recipe.needs_teacher:
        recipe = recipe.calibrated(teacher.ops, lambda: teacher.residuals([sequences]))
    if recipe.fine_tunes:
        sequences[:, ::3] = ~sequences[:, ::3]  # the loss mask, as for a prompt's tokens

    def evaluate() -> tuple[float, np.ndarray]:
        flat = np.zeros_like(parameters.values)
        given = teacher if recipe.needs_teacher else None
        return float(student.add_gradient(sequences, recipe.losses, parameters.views(flat), given)[0]), flat

    value, flat = evaluate()
    for name, gradient in parameters.views(flat).items():
        weights, direction = parameters.master[name], random.standard_normal(gradient.shape)
        start, values = weights.copy(), []
        for sign in (1, -1):
            weights[...] = start + sign * _PERTURBATION * direction
            values.append(evaluate()[0])
        weights[...] = start
        claimed, measured = float(np.sum(gradient * direction)), (values[0] - values[1]) / (2 * _PERTURBATION)
        if not abs(claimed - measured) <= 1e-5 * abs(measured) + 1e-7 * abs(value):
            raise AssertionError(f"the gradient for {name} gives a slope of {claimed:.7g}, but it is {measured:.7g}")
    if not flat.any():
        raise AssertionError("the gradient is zero everywhere, so the losses train nothing")


def _random_network(config: ModelConfig, random: np.random.Generator) -> Network:
    def values(name: str) -> np.ndarray:
        spec = config.tensors[name]
        if spec.role is Role.THRESHOLD:
            takes_none = spec.part == "threshold" and config.activation not in SPARSE_ACTIVATIONS
            return random.random(spec.shape) * (0 if takes_none else 0.5)
        normal = random.standard_normal(spec.shape)
        return normal / np.sqrt(normal.shape[1]) if normal.ndim == 2 else 1 + 0.2 * normal

    return Network(Parameters(Ops(np.float64), config, values))
