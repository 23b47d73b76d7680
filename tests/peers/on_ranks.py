"""Run under mpiexec by test_mpi.py: what the ranks compute together, against each computing it alone."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from mpi4py import MPI

import decoder_cases
import tiny
from castref.model import Model
from castref.mpi import world_of
from castref.train.losses import LoadBalance
from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.ops.plain import Ops
from castref.train.recipes import Recipe
from castref.train.store import Store
from castref.train.trainer import Plan, Trainer
from castref_engine.checkpoint.formats import INT8
from castref_engine.cpu.decoder import CpuDecoder
from castref_engine.features import Experts
from castref_engine.feedforward import FeedForwardWeights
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


def check_graded_decoding(name):
    """Each rank rounds the inputs of its own rows of ``down``, so the twin judges, from all the ranks' traces."""
    checkpoint, ids = tiny.graded_checkpoint(CONFIGS[name], threshold=0.5), decoder_cases.tokens(20)
    decoder = CpuDecoder(checkpoint, 1, world=WORLD, trace=True)
    sequence = decoder.new_sequence()
    logits = np.concatenate([*decoder.score(sequence, ids[:-1]), decoder.decode([sequence], ids[-1:])])
    assert all(np.array_equal(logits, theirs) for theirs in WORLD.gather(logits))

    trace, ranks = decoder_cases.take_trace(decoder), {}
    for theirs in WORLD.gather(trace):  # a rank leaves zeros for the others' units, and may not have the head
        trace |= {site: np.where(values != 0, values, trace.get(site, values)) for site, values in theirs.items()}
    decoder.traces.append(trace)
    for layer, own in enumerate(checkpoint.config.layers):
        parts = {spec.part: checkpoint.read(spec.name) for spec in checkpoint.config.layer_tensors(layer)}
        ranks[f"layers.{layer}.down"] = WORLD.gather(FeedForwardWeights.read(own, parts.get).share(WORLD).first_unit)
    decoder_cases.assert_matches_twin(checkpoint, ids, sequence, logits, prefilled=0, ranks=ranks)


def trainer_on(world, recipe, sequences, ops=None, formats=None, **changes):
    source = tiny.config(activation="silu", **changes)
    config, ops = replace(source, activation="rs+"), ops or Ops(np.float64)
    formats = formats and {name: formats for name, shape in config.tensor_shapes().items() if len(shape) == 2}
    student = Network(Parameters(ops, config, tiny.checkpoint(config).read_float, formats, world))
    return Trainer(
        student, tiny.network(tiny.checkpoint(source), ops), recipe, Plan(3, sequences, 7, 2, 1e-2, 0.9), world
    )


def whole_arrays(trainer):
    weights = trainer.weights
    return [weights.split.gather(each) if name in weights.split_state else each for name, each in trainer.state.items()]


def check_training(recipe, sequences, **options):
    results, sizes = [], []
    for world in (WORLD, ALONE):
        trainer = trainer_on(world, recipe, sequences, **options)
        parameters = trainer.student.parameters
        reports = [trainer.step(batch) for batch in np.random.default_rng(0).integers(67, size=(3, sequences, 8))]
        written = parameters.as_checkpoint(tiny.checkpoint(parameters.config))
        results.append([reports, trainer.l1, parameters.matrix_rms(), *whole_arrays(trainer)])
        results[-1] += [*parameters.working.values(), *map(written.read_float, parameters.config.tensors)]
        held = (trainer.weights.gradient, trainer.state["values"], trainer.state["mean"])
        shared = (len(parameters.values) if recipe.train_embeddings else parameters.gains_end) - parameters.matrices_end
        sizes.append(np.sum(world.gather([len(array) - shared for array in held]), axis=0).tolist())
    assert sizes[0] == sizes[1]  # so no two ranks hold the same matrix
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7, equal_nan=False)


def check_resuming(recipe, out):
    """The ranks write a file, one process goes on from it, and the ranks go on from that one's."""
    batches = np.random.default_rng(0).integers(67, size=(3, 5, 8))
    unbroken = trainer_on(ALONE, recipe, 5, Ops())
    for step, world in enumerate((WORLD, ALONE, WORLD)):
        if world is WORLD or WORLD.rank == 0:
            trainer, store = trainer_on(world, recipe, 5, Ops()), Store(out, step > 0, world)
            store.bind({})
            store.restore_trainer("train", trainer)
            trainer.step(batches[trainer.done])
            store.save_trainer("train", trainer)
        unbroken.step(batches[step])
        WORLD.gather(None)  # the file is whole
    for found, expected in zip(whole_arrays(trainer), unbroken.state.values(), strict=True):
        assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected)


for name in ("grouped", "lopa", "experts", "cast-router", *decoder_cases.CAST_CONFIGS):
    for dtype in ("f32", "int4"):
        check_decoding(name, dtype)
    check_graded_decoding(name)
DISTILL, PAPER = Recipe.named("distill"), Recipe.named("paper")
check_training(DISTILL, 5)  # of two layers, one of three ranks owns none
check_training(replace(DISTILL.on("cuda"), weight_decay=0.1, train_embeddings=True), 7, n_layers=5, gate_rank=3)
check_training(DISTILL.on("cuda"), 5, formats=INT8)
check_training(PAPER, 1)  # so some ranks have no sequence
check_training(replace(PAPER, losses=(*PAPER.losses, LoadBalance())), 5, experts=Experts(5, 2))
check_training(DISTILL.on("cuda"), 5, **tiny.FEATURES["wide-dense-layer"], n_layers=5)
for device in ("cpu", "cuda"):  # for AdamW and Muon
    check_resuming(DISTILL.on(device), Path(sys.argv[1]) / device)
print("checked")
