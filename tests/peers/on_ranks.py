"""Run under mpiexec by test_mpi.py: what the ranks compute together, against each computing it alone."""

from dataclasses import replace

import numpy as np
from mpi4py import MPI

import decoder_cases
import tiny
from castref.model import Model
from castref.mpi import world_of
from castref.train.losses import LoadBalance
from castref.train.recipes import Recipe
from castref.train.steps.trainer import Plan, Trainer
from castref_engine.config import Experts
from castref_engine.world import ALONE

WORLD = world_of(MPI.COMM_WORLD)
CONFIGS = decoder_cases.CONFIGS | decoder_cases.CAST_CONFIGS


def check_decoding(name, dtype):
    config = CONFIGS[name]
    if dtype == "int4" and not config.experts:  # ranks round as one process does only if each has a block of units
        config = replace(config, d_ff=max(config.d_ff, 77))
    checkpoint, ids = tiny.checkpoint(config, dtype, threshold=0.5), decoder_cases.tokens(70)
    results = []
    for world in (WORLD, ALONE):
        decoder = Model(checkpoint, "cpu", 1 + (world is ALONE), None, world).decoder
        sequence = decoder.new_sequence()
        logits = [*decoder.score(sequence, ids[:67]), *(decoder.decode([sequence], [token]) for token in ids[67:])]
        results.append((np.concatenate(logits), sequence, decoder.fixed_bytes * 70 + sequence.varying_bytes))
    (logits, sequence, own_bytes), (expected, alone, whole_bytes) = results
    assert np.quantile(np.abs(logits - expected), 0.9) < (1e-5 if dtype == "f32" else 0.02), name
    assert abs(sequence.sparsity - alone.sparsity) < 0.002
    assert abs(sequence.read - alone.read) <= (0 if dtype == "f32" else 0.005), name
    assert own_bytes < whole_bytes
    assert all(np.array_equal(logits, theirs) for theirs in WORLD.gather(logits))


def check_training(recipe, windows, experts=None):
    results = []
    for world in (WORLD, ALONE):
        source = tiny.config(activation="silu", experts=experts)
        student, teacher = (
            tiny.network(tiny.checkpoint(config)) for config in (replace(source, activation="rs+"), source)
        )
        trainer = Trainer(student, teacher, recipe, Plan(3, windows, 7, 2, 1e-2, 0.9), world)
        reports = [trainer.step(batch) for batch in np.random.default_rng(0).integers(67, size=(3, windows, 8))]
        results.append([reports, trainer._gradient, trainer.l1, *trainer.arrays.values()])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7, equal_nan=False)


for name in ("grouped", "lopa", "experts", "cast-router", *decoder_cases.CAST_CONFIGS):
    for dtype in ("f32", "int4"):
        check_decoding(name, dtype)
check_training(Recipe.named("distill"), 5)
check_training(Recipe.named("paper"), 1)  # so some ranks have no window
check_training(replace(Recipe.named("paper"), losses=(*Recipe.named("paper").losses, LoadBalance())), 5, Experts(5, 2))
print("checked")
