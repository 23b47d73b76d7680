"""A recipe from outside the package: one more loss, and another schedule for the sparsity.

python examples/custom_recipe.py HuggingFaceTB/SmolLM2-135M cast.safetensors
"""

import sys
from dataclasses import dataclass, replace

import castref
from castref.testing import check_gradient
from castref.train.losses import Loss


@dataclass(frozen=True)
class Hoyer(Loss):
    """(L1 / L2)^2 of a token's gate: about how many units are live, whatever their size."""

    weight: float = 0.1

    def on_gate(self, ops, layer, layers, gated):
        scale = self.weight / (layers * gated.shape[1])
        l1 = abs(gated).sum(axis=1, keepdims=True)
        ratio = l1 / ((gated * gated).sum(axis=1, keepdims=True) + 1e-6)
        return scale * (l1 * ratio).sum(), 2 * scale * ratio * (ops.xp.sign(gated) - ratio * gated)


def cubic(progress, goal):
    """The sparsity to aim at: it rises fast from a half, and eases into the goal halfway through."""
    return goal - max(goal - 0.5, 0) * max(1 - 2 * progress, 0) ** 3


DISTILL = castref.Recipe.named("distill")
RECIPE = replace(DISTILL, name="hoyer", losses=(*DISTILL.losses, Hoyer()), target=cubic)

if __name__ == "__main__":
    check_gradient(RECIPE)
    print(castref.cast(sys.argv[1], sys.argv[2], sparsity=0.9, recipe=RECIPE, progress=True))
