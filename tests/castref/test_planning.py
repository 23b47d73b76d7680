"""The planner's estimate of a card's memory, against the arrays that the CUDA trainer allocates."""

import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import tiny
from castref import CastrefError
from castref.data.sequences import sampling_bytes
from castref.train import planning
from castref.train.network.frozen import FrozenWeights
from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.ops.cuda import CudaOps
from castref.train.recipes import Recipe
from castref.train.trainer import Plan, Trainer
from castref_engine.world import World
from cuda_shim import ShimRuntime

RECIPE = Recipe.named("distill", deep=True).on("cuda")


class IdleRuntime(ShimRuntime):
    """Runs no kernel and no product, so that all NumPy allocates is what a card would hold."""

    def __init__(self):
        pass

    def launch(self, launch):
        for name in ("values", "out"):  # the loss and the norm must be finite
            if launch.kernel.startswith("train_updates") and name in launch.arguments:
                launch.arguments[name][...] = 1

    def matmul(self, a, b, out, add=False):
        pass

    def free_bytes(self):
        return 83 * 10**9  # what is free of an 80 GB card, which has 85e9 bytes


class LastOf(World):
    """The last rank, which owns the most layers, with no others to hear from."""

    def __init__(self, size):
        self.rank, self.size = size - 1, size


@pytest.mark.parametrize(
    ("ranks", "sequences", "recompute"), [(1, 1, False), (1, 16, False), (3, 8, True), (8, 1, False)]
)
def test_the_estimate_is_a_little_above_the_measured_peak(ranks, sequences, recompute):
    source = tiny.config(d_model=128, d_ff=448, n_layers=16, n_heads=4, head_dim=32, vocab_size=1000, activation="silu")
    config, ops, world = replace(source, activation="rs+", thinned=True), CudaOps(IdleRuntime()), LastOf(ranks)
    plan = Plan(1, ranks * sequences, 64, sequences, 0.0, 0.0, recompute=recompute)

    def read(name):
        return np.zeros(config.tensors[name].shape, np.float32)

    tracemalloc.start()
    try:
        with np.errstate(all="ignore"):
            student = Network(Parameters(ops, config, read, world=world))
            matrices = {name: ops.operand(read(name)) for name, spec in source.tensors.items() if spec.is_matrix}
            teacher = Network(FrozenWeights(ops, source, matrices.__getitem__, read))
            Trainer(student, teacher, RECIPE, plan, world).step(np.zeros((plan.sequences, 65), int))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 <= planning.memory_bytes(config, RECIPE, plan, ops, False, ranks) / peak <= 1.5


def test_an_8b_model_is_planned_for_eight_cards_and_refused_on_one():
    sizes = {"d_model": 4096, "d_ff": 14336, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128}
    config, ops = tiny.config(**sizes, vocab_size=128_256, tied_embeddings=False), CudaOps(IdleRuntime())
    plan = planning.make_plan(20 * 10**6, 256, "cuda", planning.TRAINING)
    sampling = 2 * planning.parameter_counts(config, RECIPE)[0] + sampling_bytes(config, 256, "cuda")

    def fit(world, beside):
        peak_bytes = partial(planning.memory_bytes, config, RECIPE, ops=ops, quantised=False, ranks=world.size)
        return planning.fit_memory(plan, lambda option: peak_bytes(option) + beside, ops, world)

    assert fit(LastOf(8), sampling).steps == plan.steps
    with pytest.raises(CastrefError, match="needs about"):
        fit(World(), 0)
