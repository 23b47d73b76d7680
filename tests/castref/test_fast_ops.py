"""The trainer's fast operations, on the CPU and on CUDA, against its NumPy ones."""

import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from castref.train.losses import CrossEntropy, Divergence, GateL1, ResidualMatch
from castref.train.network.hooks import Hook, Site
from castref.train.ops.cpu import CpuOps
from castref.train.ops.cuda import CudaOps
from castref.train.ops.plain import BINS, AdamStep, Ops
from castref.train.optimisers import OPTIMISERS, orthogonalise
from castref.train.recipes import Recipe
from castref.train.trainer import Plan, Trainer
from castref_engine.checkpoint.formats import INT4, INT8, Matrix
from castref_engine.cpu.simd.target import HOST
from castref_engine.features import Experts, LayerGroup
from castref_engine.world import ALONE

TOKENS = np.random.default_rng(0).integers(67, size=(2, 10))


@pytest.fixture(params=["cpu", "shim", "cuda"])
def fast(request):
    return CpuOps(3) if request.param == "cpu" else CudaOps(request.getfixturevalue(request.param))


def relative(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"activation": "silu", "tied_embeddings": False},
        {"activation": "silu", "qkv_bias": True, "attention_out_bias": True, "qk_norm": True, "windows": (3, None)},
        {"activation": "silu", "experts": Experts(3, 3, False)},
        {"activation": "gelu", "up_activation": "gelu_tanh"},
        {"activation": "raised_gelu", "gated": False},
        {"activation": "rs+", "gate_rank": 7, "up_activation": "silu"},
    ],
)
def test_every_gradient_matches_numpy(fast, changes):
    config = tiny.config(**changes)
    assert_gradients_match(fast, config, 0.1 if config.activation == "rs+" else 0.05)  # bf16 may flip a gate near zero


@pytest.mark.parametrize("name", tiny.FEATURES)
def test_the_gradients_of_each_family_s_features_match_numpy(fast, name):
    config = tiny.config(**{"activation": "silu"} | tiny.FEATURES[name])
    if fast.device == "cpu":
        assert_gradients_match(ExactProducts(2), config, 1e-4)
    if name == "shared-kv":  # bf16's errors grow with depth, and the bound is that for two layers
        groups = LayerGroup((0, 1), **tiny.FULL_HEADS), LayerGroup((1,), mixer="shared_kv")
        config = replace(config, n_layers=2, windows=None, layer_groups=groups)
    assert_gradients_match(fast, config, 0.15 if config.experts or config.activation == "rg+" else 0.05)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [({"activation": "silu"}, 0.05), ({"activation": "gelu"}, 0.05), ({"activation": "rs+", "thinned": True}, 0.2)],
)
def test_sizes_that_cuda_takes_four_at_a_time(fast, changes, tolerance):
    assert_gradients_match(fast, tiny.config(d_model=44, d_ff=136, head_dim=16, vocab_size=68, **changes), tolerance)


@pytest.mark.parametrize(
    ("head_dim", "length", "window"),
    [
        (16, 1, 9),
        (16, 2, 9),
        (16, 65, 1),
        (16, 150, 999),
        (32, 129, 37),
        (80, 70, 999),
        (10, 3, 2),
        (10, 141, 37),
        (10, 140, 37),
    ],
)
def test_attention_matches_numpy_over_several_tiles(fast, head_dim, length, window):
    config, results = tiny.config(n_heads=4, n_kv_heads=2, head_dim=head_dim), []
    for ops in (fast, Ops(np.float64)):
        random, rotations = np.random.default_rng(0), tiny.network(tiny.checkpoint(config), ops).rotations(0, length)
        qkv, d_out = (random.standard_normal((2 * length, size)) for size in (config.qkv_size, config.query_size))
        out, saved = ops.attention(config, ops.xp.asarray(qkv, ops.dtype), rotations, window)
        d_qkv = ops.attention_backward(config, ops.xp.asarray(d_out, ops.dtype), saved, rotations)
        results.append([ops.to_host(ops.wide(each)) for each in (out, d_qkv)])
    for found, expected in zip(*results, strict=True):
        assert max(map(relative, found, expected)) < 0.03  # for each token


class ExactProducts(CpuOps):
    def _multiply(self, a, b, out, add):
        self._gemm(a, b, out, add, exact=True)


@given(
    sizes=st.fixed_dictionaries({"d_model": st.integers(5, 40), "d_ff": st.integers(5, 70)}),
    head_dim=st.sampled_from([2, 10, 32, 38]),
    activations=st.sampled_from([("rs+", None), ("relu", "silu"), ("gelu", "gelu_tanh"), ("raised_gelu", None)]),
    window=st.integers(2, 10),
    threads=st.integers(1, 5),
)
def test_the_cpu_s_fused_kernels_lose_no_precision(sizes, head_dim, activations, window, threads):
    kinds = {"activation": activations[0], "up_activation": activations[1]}
    config = tiny.config(**sizes, **kinds, head_dim=head_dim, windows=(window, None))
    assert_gradients_match(ExactProducts(threads), config, 1e-4)


@pytest.mark.parametrize("changes", [{"head_dim": 16}, {"experts": Experts(3, 3, False)}], ids=["flash", "mixture"])
@pytest.mark.parametrize("shape", [(1, 2), (3, 3), (1, 67)], ids=str)
def test_any_shape_of_batch_gives_numpy_s_gradients(fast, changes, shape):
    fast.head_tokens = 33  # which leaves a last piece of one row
    tokens = np.random.default_rng(1).integers(67, size=(shape[0], shape[1] + 1))
    assert_gradients_match(fast, tiny.config(activation="silu", n_layers=1, n_heads=2, **changes), 0.05, tokens)


def test_the_cpu_s_gradients_match_numpy_for_thousands_of_tokens():
    config = tiny.config(activation="silu", n_layers=1, n_heads=1, n_kv_heads=1, max_context=4096)
    tokens = np.random.default_rng(1).integers(67, size=(1, 2052))
    assert_gradients_match(CpuOps(2), config, 0.05 if HOST.pair_dot else 1e-4, tokens)


def assert_gradients_match(fast, config, tolerance, tokens=TOKENS):
    results = []
    for ops in (fast, Ops(np.float64)):
        student, teacher = (tiny.network(tiny.checkpoint(config, seed=seed), ops) for seed in (0, 1))
        gradient = student.parameters.views(ops.xp.zeros_like(student.parameters.values))
        match = ResidualMatch().calibrated(ops, teacher.residuals([TOKENS, TOKENS[::-1] // 2]))
        losses = [CrossEntropy(), Divergence(), match, GateL1(0.5 * (config.activation == "rs+"))]
        value, _ = student.add_gradient(ops.xp.asarray(tokens), losses, gradient, teacher)
        results.append({"loss": float(value)} | {name: ops.to_host(view) for name, view in gradient.items()})
    for name, expected in results[1].items():
        assert relative(results[0][name], expected) < tolerance, name


@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.parametrize("shape", [{}, tiny.FEATURES["narrow-dense-layer"] | {"n_layers": 3}])
def test_updates_match_numpy(fast, name, shape):
    changes = []
    for ops in (fast, Ops(np.float64)):
        parameters = tiny.network(tiny.checkpoint(tiny.config(**shape)), ops).parameters
        random = np.random.default_rng(0)
        start, optimiser = parameters.values.copy(), OPTIMISERS[name](parameters, len(parameters.values))
        for step in (1, 2, 3):
            optimiser.update(
                ops.xp.asarray(random.standard_normal(len(start)), ops.dtype), AdamStep(0.01, 0.3, step, 0.1, 2.0)
            )
        changes.append(ops.to_host(parameters.values - start))
    assert relative(*changes) < (1e-4 if name == "adamw" else 0.03)


@pytest.mark.parametrize("power", [0.5, 1.5, 9])
def test_rounding_does_not_inflate_muon_s_update_of_a_steep_gradient(fast, power):
    u, _, vt = np.linalg.svd(np.random.default_rng(0).standard_normal((2, 150, 45)), full_matrices=False)
    stack, result = (u * np.arange(1.0, 46) ** -power) @ vt, fast.xp.zeros(u.shape, np.float32)
    orthogonalise(fast, fast.xp.asarray(stack, np.float32), 1.0, result)
    assert np.linalg.norm(fast.to_host(result), 2, axis=(1, 2)) == pytest.approx(1, abs=0.45)


@pytest.mark.parametrize("changes", [{}, {"activation": "relu", "up_activation": "rs+"}])
def test_costs_and_scores_match_numpy(fast, changes):
    config, results = tiny.config(**changes), []
    inputs = np.random.default_rng(0).standard_normal((3, 101, config.d_ff)).astype(np.float32)
    for ops in (fast, Ops()):
        g, u, d_hidden = ops.xp.asarray(inputs)
        costs, histogram = ops.xp.ones(config.d_ff, np.float32), ops.xp.ones(BINS, np.int64)
        ops.add_unit_costs(config, d_hidden, u, costs)
        ops.count_scores(config, g, abs(u[0]), histogram)
        results.append((ops.to_host(costs), ops.to_host(histogram).cumsum()))
    assert relative(results[0][0], results[1][0]) < 1e-5
    assert np.abs(results[0][1] - results[1][1]).max() <= 1  # a score at the edge of a bin


@pytest.mark.parametrize("as_operand", [False, True])
@pytest.mark.parametrize("size", [1, 77, 421])
def test_the_sites_operations_match_numpy(fast, size, as_operand):
    random, plain = np.random.default_rng(size), Ops()
    x, other = random.integers(-4, 5, (2, 3, 5, size)).astype(np.float32)  # whole numbers, which tie
    x[1, 2, 0], threshold = np.nan, random.integers(3, size=size).astype(np.float32)
    given = fast.operand(fast.xp.asarray(x)) if as_operand else fast.xp.asarray(x)
    sparse, live = fast.sparsify(given, fast.xp.asarray(threshold), 1)
    expected, expected_live = plain.sparsify(x, threshold, 1)
    assert np.array_equal(fast.to_host(fast.wide(sparse)), expected, equal_nan=True)
    assert int(live) == expected_live
    rows, expected = other.reshape(15, size), expected.reshape(15, size)
    chosen = fast.where_live(sparse.reshape(15, size), fast.xp.asarray(rows), -9.0)
    assert np.array_equal(fast.to_host(chosen), plain.where_live(expected, rows, -9.0))
    for name in ("rs+", "silu"):
        found = fast.to_host(fast.activate(name, fast.xp.asarray(rows), fast.xp.asarray(threshold)))
        np.testing.assert_allclose(found, plain.activate(name, rows, threshold), 1e-4, equal_nan=False)


class IdleAtEverySite(Hook):
    sites = tuple(Site)


@pytest.mark.parametrize(
    "changes",
    [{"activation": "rs+", "d_ff": 211}, {"activation": "silu", "experts": Experts(5, 2), "first_unthinned": False}],
)
def test_the_fused_sparse_gate_gives_the_gradient_and_counts_of_its_separate_steps(fast, changes):
    config, results = tiny.config(**{"thinned": True, "first_unthinned": True, "n_layers": 1} | changes), []
    for hooks in ([], [IdleAtEverySite()]):
        network = tiny.network(tiny.checkpoint(config, threshold=0.5), fast)
        parameters, losses = network.parameters, [CrossEntropy(), GateL1(0.5)]
        flat = fast.xp.zeros_like(parameters.values)
        _, run = network.add_gradient(fast.xp.asarray(TOKENS), losses, parameters.views(flat), hooks=hooks)
        live = fast.to_host(parameters.sparsifier.take_live(ALONE))[0]
        assert 0 < live[4] < live[3] < config.active_units
        results.append([*fast.to_host(flat[: parameters.gains_end]), *live, int(run.dead[0])])
    assert np.array_equal(*results)


@pytest.mark.parametrize("format", [INT8, INT4])
def test_quantised_weights_are_those_of_the_file(fast, format):
    ops, values = fast, np.random.default_rng(0).standard_normal((9, 77)).astype(np.float32)
    out = ops.xp.empty(values.shape, ops.operand_dtype)
    ops.quantise(ops.xp.asarray(values), format, out)
    np.testing.assert_allclose(
        ops.to_host(ops.wide(out)), Matrix.encode(values, format).decode(), 2**-8, equal_nan=False
    )


@pytest.mark.parametrize("recipe", ["distill", "paper"])
def test_replayed_steps_follow_numpy_and_repeat_exactly(fast, recipe):
    def losses(ops):
        source = tiny.checkpoint(tiny.config(activation="silu", n_layers=1))
        student = tiny.network(replace(source, config=replace(source.config, activation="rs+")), ops)
        plan = Plan(steps=4, sequences=2, length=39, micro_batch=1, learning_rate=1e-3, sparsity=0.8, l1=0.5)
        trainer = Trainer(student, tiny.network(source, ops), Recipe.named(recipe).on("cuda"), plan)
        return [trainer.step(np.tile(TOKENS + step, 4).cumsum(axis=1) % 67).loss for step in range(4)]

    found = losses(fast)
    assert found == pytest.approx(losses(Ops()), rel=0.05)
    assert found == losses(fast)


@pytest.mark.parametrize(("experts", "graphs"), [(None, 1), (Experts(5, 2), 0)])
def test_a_pass_is_recorded_unless_it_reads_back_its_routing(runtime, monkeypatch, experts, graphs):
    captures, capture = [], runtime.capture
    monkeypatch.setattr(runtime, "capture", lambda work: (captures.append(work), capture(work))[1])
    student = tiny.network(tiny.checkpoint(tiny.config(experts=experts, n_layers=1)), CudaOps(runtime))
    trainer = Trainer(student, None, Recipe.named("swap"), Plan(3, 2, 9, 2, learning_rate=1e-2, sparsity=0))
    first, _, last = (trainer.step(TOKENS).loss for _ in range(3))
    assert (last < first, len(captures)) == (True, graphs)


def test_graphs_are_dropped_once_a_pass_has_had_a_third_shape(runtime, monkeypatch):
    recorded, capture, ops = [], runtime.capture, CudaOps(runtime)
    monkeypatch.setattr(runtime, "capture", lambda work: (recorded.append(weakref.ref(work)), capture(work))[1])
    doubled = ops.repeatable(lambda x: ops.add(x, x))

    def graphs_after(*sizes):
        for value, size in enumerate(sizes):
            assert ops.to_host(doubled(ops.xp.full((1, size), value, np.float32))).tolist() == [[2 * value] * size]
        return len(recorded), sum(work() is not None for work in recorded)

    assert graphs_after(4, 5, 4, 5, 4) == (2, 2)
    assert graphs_after(6, 6, 4, 4, 4) == (2, 0)


@pytest.mark.parametrize("varying", ["length", "scored rows"])
def test_the_cpu_s_memory_does_not_grow_with_the_number_of_shapes(varying):
    checkpoint = tiny.checkpoint(tiny.config(vocab_size=1000))

    def held_after(sizes):
        network = tiny.network(checkpoint, CpuOps(1))
        gradient = network.parameters.views(np.zeros_like(network.parameters.values))
        tracemalloc.start()
        try:
            for size in sizes:
                if varying == "length":
                    network.add_gradient(np.arange(size + 1)[None], [CrossEntropy()], gradient)
                else:
                    list(network.logits(np.ones((size, 26), np.float32)))
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    held_after([8])  # which compiles
    assert held_after(range(2, 129, 3)) < 2.2 * held_after([128])
