"""`castref.reference` with a decoder's roundings put in, so that a decoder can be held to float32's precision.

A rounding, a threshold and a router's choice are jumps: the last bit of a sum may decide them, and that bit differs
between processors. So the twin marks each token that came near a jump. It can also attend over the decoder's own KV
cache, which keeps one token's jump from reaching all later ones.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from castref import ffn, moe, reference
from castref_engine import rope
from castref_engine.checkpoint.formats import GROUP, ROW_BLOCK, from_bf16
from castref_engine.config import LOPA_EPS, SPARSE_ACTIVATIONS

NEAR = 1e-5  # of a token's root mean square: well beyond what sums in float32 move a value

Grid = Callable[[np.ndarray], np.ndarray]  # for each value, the spacing of the numbers that it may be rounded to


def bf16(x):
    return np.ldexp(1.0, np.frexp(x)[1] - 8)


def levels(count, group):
    """The grid on which the largest of each ``group`` consecutive values lies ``count`` steps from zero."""

    def grid(x):
        largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], group), axis=1)
        return np.repeat(np.maximum(largest, 1e-30), group, axis=1)[:, : x.shape[1]] / count

    return grid


def rounded(x, grid):
    return x if grid is None else np.rint(x / grid(x)) * grid(x)


def hadamard(head_dim):
    """The matrix that an int8 cache multiplies its keys by."""
    run = np.ones((1, 1))
    while head_dim % (2 * len(run)) == 0:
        run = np.block([[run, run], [run, -run]])
    return np.kron(np.eye(head_dim // len(run)), run)


class Rounding(NamedTuple):
    """What a decoder rounds. The mappings go by a matrix's format, and one that they lack is not rounded."""

    by_output: Mapping[str, Grid] = {}  # activations that meet a matrix whose rows are outputs
    by_input: Mapping[str, Grid] = {}  # activations that meet one whose rows are inputs
    weights: Mapping[str, Grid] = {}  # once more, after they are decoded
    with_scales: Mapping[str, Grid] = {}  # in place of `by_input`: such activations times one group's scales
    tiled: Mapping[str, Grid] = {}  # likewise, but the activations are rounded first as well; see `Twin._is_tiled`
    cache: Grid | None = None
    float32_angles: bool = True  # of RoPE
    before_scale: bool = False  # whether `by_output` rounds an RMSNorm's result before the norm's scale is applied


EXACT = Rounding(float32_angles=False)


def on_cpu(dtype, bf16_products):
    floats = {"bf16": bf16} if bf16_products else {}
    integers = {"int8": levels(63, group=4), "int5": levels(127, group=8), "int4": levels(127, group=8)}
    blocks, cache = dict.fromkeys(["int5", "int4"], levels(127, group=ROW_BLOCK)), None if dtype == "f32" else bf16
    return Rounding(by_output=floats | integers, by_input=floats, with_scales=blocks, cache=cache)


def on_cuda(dtype, prefill):
    operands, cache = dict.fromkeys(["bf16", "int8", "int5", "int4"], bf16), None if dtype == "f32" else bf16
    if prefill:
        return Rounding(by_output=operands, by_input=operands, weights=operands, cache=cache)
    tiled = dict.fromkeys(["int8", "int5", "int4"], bf16)
    return Rounding(by_output=operands, tiled=tiled, cache=cache, before_scale=True)


class Twin:
    """One forward pass. ``cache`` is (layers, T, 2 * n_kv_heads, head_dim): a decoder's keys and then its values."""

    def __init__(self, checkpoint, ids, rounding=EXACT, cache=None):
        self._checkpoint, self._config, self._rounding, self._cache = checkpoint, checkpoint.config, rounding, cache
        self.near_jump = np.zeros(len(ids), bool)
        self.gates = np.zeros(len(ids), int)
        self.dead_gates = np.zeros(len(ids), int)
        self.keys_and_values = []  # as ``cache``, before rounding
        self._rms_norms = []  # each one's result and scale
        self.needed_rows = {}  # by a matrix's name, (T, stored rows): whether no zero of that token spares the row

        config = self._config
        x = self._read("embedding")[ids] * config.embedding_scale  # (T, D)
        x = x + (self._read("positions")[: len(ids)] if config.learned_positions else 0)
        for layer in range(config.n_layers):
            for block, name in ((self._attention, "attention"), (self._feed_forward, "ffn")):
                y = block(layer, self._norm(x, f"layers.{layer}.{name}_norm"))
                y = self._norm(y, f"layers.{layer}.{name}_output_norm") if config.output_norms else y
                x = x + config.residual_scale * y
        scores = self._head(self._norm(x, "final_norm")) * config.logit_scale
        self.logits = reference._capped(scores, config.logit_cap)  # (T, vocab)

    @property
    def live_weights(self):
        """(T,): the weights in the rows of the layers' matrices that each token needs."""
        specs = [spec for spec in self._config.tensors.values() if spec.is_matrix and spec.layer is not None]
        return sum(self.needed_rows[spec.name].sum(axis=1) * spec.stored_shape[1] for spec in specs)

    def _read(self, name):
        return self._checkpoint.read_float(name).astype(np.float64)

    def _bias(self, name):
        return self._read(name) if name in self._config.tensors else 0

    def _norm(self, x, gain, eps=None):
        layer_norm = f"{gain}_bias" in self._config.tensors
        x = x - x.mean(axis=-1, keepdims=True) if layer_norm else x
        scale = 1 / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + (eps or self._config.norm_eps))
        normed = x * scale * self._read(gain) + self._bias(f"{gain}_bias")
        if not layer_norm:
            self._rms_norms.append((normed, scale))
        return normed

    def _mark(self, x, distance, where=True):
        """Mark the tokens for which some entry of ``x``, (T, n), lies only a small ``distance`` from a jump."""
        size = np.sqrt(np.mean(x**2, axis=1, keepdims=True))
        self.near_jump |= np.any((np.abs(distance) < NEAR * size) & where, axis=1)

    def _product(self, x, name):
        """``x``, (T, inputs), times the named matrix: (T, outputs)."""
        rounding, format = self._rounding, self._checkpoint.format_of(name).name
        spec = self._config.tensors[name]
        by_input = spec.kind.by_input or spec.transposed_runs > 0
        every_row = np.ones((len(x), spec.shape[0]), bool)
        self.needed_rows[name] = np.tile(x != 0, spec.transposed_runs or 1) if by_input else every_row
        if by_input and format in rounding.with_scales:
            return self._sum_of_rows(x, name, rounding.with_scales[format])
        if by_input and format in rounding.tiled and self._is_tiled(spec):
            grid = rounding.tiled[format]
            self._mark(x, grid(x) / 2 - np.abs(x - rounded(x, grid)), where=x != 0)
            return self._sum_of_rows(rounded(x, grid), name, grid, exact_factors=True)
        matrix = rounded(self._read(name), rounding.weights.get(format))
        if grid := (rounding.by_input if by_input else rounding.by_output).get(format):
            scale = next((scale for normed, scale in self._rms_norms if normed is x and rounding.before_scale), 1)
            x = x / scale
            self._mark(x, grid(x) / 2 - np.abs(x - rounded(x, grid)), where=x != 0)
            x = rounded(x, grid) * scale
        return x @ (matrix if spec.kind.by_input else matrix.T)

    def _is_tiled(self, spec):
        """On CUDA, all but a gate-only cast's `down`."""
        config = self._config.layers[spec.layer]
        return config.thinned or not {config.activation, config.up_activation} & set(SPARSE_ACTIVATIONS)

    def _sum_of_rows(self, x, name, grid, exact_factors=False):
        """`_product` for a matrix whose stored rows are inputs. Every expert's rows are rounded on their own."""
        stored, spec = self._checkpoint.read(name), self._config.tensors[name]
        runs = spec.transposed_runs or self._config.layers[spec.layer].n_experts
        scales = np.split(np.float64(from_bf16(stored.format.unpack(stored.data, stored.columns)[0])), runs)
        inputs, sums = [x] * runs if spec.transposed_runs else np.split(x, runs, axis=1), []
        unscaled = np.split(replace(stored, column_scales=None).decode(), runs)
        for own_x, own_scales, weights in zip(inputs, scales, unscaled, strict=True):
            groups = []
            for group, scale in enumerate(own_scales.T):
                factors = own_x * scale  # (T, rows)
                if not exact_factors:
                    self._mark(
                        factors, grid(factors) / 2 - np.abs(factors - rounded(factors, grid)), where=factors != 0
                    )
                codes = weights[:, group * GROUP : (group + 1) * GROUP] / np.where(scale == 0, 1, scale)[:, None]
                groups.append(rounded(factors, grid) @ codes)
            sums.append(np.hstack(groups) * (1 if stored.column_scales is None else stored.column_scales))
        return np.hstack(sums) if spec.transposed_runs else sum(sums)

    def _thin(self, x, site):
        if site not in self._config.tensors:
            return x
        thresholds = np.tile(self._read(site), (len(x), 1))
        if self._config.first_unthinned:
            thresholds[0] = 0
        self._mark(x, np.abs(x) - thresholds, where=x != 0)
        return ffn.thin(x, thresholds)

    def _activate(self, x, activation, threshold=0.0):
        if activation in SPARSE_ACTIVATIONS:
            self._mark(x, x - threshold)
        return ffn.activate(x, activation, threshold) if activation else x

    def _rotate(self, layer, heads):
        config, tables = self._config, rope.Tables.of(self._config)
        if not self._rounding.float32_angles:
            return reference._rotate(config, layer, heads.swapaxes(0, 1)).swapaxes(0, 1)
        rotations = tables.rotations(tables.kinds[layer], np.arange(len(heads)), config.is_long(len(heads)))
        (cos, sin), (a, b) = np.split(rotations[:, None], 2, axis=-1), np.split(heads, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def _attention(self, layer, x):
        config, prefix = self._config, f"layers.{layer}."
        x = self._thin(x, prefix + "attention_input_threshold")
        qkv = self._product(x, prefix + "qkv") + self._bias(prefix + "qkv_bias")
        heads = qkv.reshape(len(x), -1, config.head_dim)
        q, k, v = np.split(heads, [config.n_heads, config.n_heads + config.n_kv_heads], axis=1)
        if config.qk_norm:
            q, k = self._norm(q, prefix + "query_norm"), self._norm(k, prefix + "key_norm")
        q, own = self._rotate(layer, q), np.concatenate([self._rotate(layer, k), v], axis=1)
        self.keys_and_values.append(own)
        cache = rounded(own, self._rounding.cache) if self._cache is None else self._cache[layer]
        k, v = np.split(np.repeat(cache, config.n_heads // config.n_kv_heads, axis=1).swapaxes(0, 1), 2)

        back = np.arange(len(x))[:, None] - np.arange(len(x))
        seen = (back >= 0) & (back < config.window(layer))
        scores = reference._capped(q.swapaxes(0, 1) @ k.swapaxes(1, 2) * config.query_scale, config.attention_cap)
        scores = np.where(seen, scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))  # (heads, T, T)
        mixed = np.concatenate(shares / shares.sum(axis=-1, keepdims=True) @ v, axis=1)
        mixed = self._thin(mixed, prefix + "attention_output_threshold")
        return self._product(mixed, prefix + "attention_out") + self._bias(prefix + "attention_out_bias")

    def _feed_forward(self, layer, x):
        config, prefix = self._config.layers[layer], f"layers.{layer}."
        gate_input = self._thin(x, prefix + "input_threshold")
        if config.standard_gate:
            g = self._product(gate_input, prefix + "gate")
        else:
            latent = self._norm(self._product(gate_input, prefix + "gate_v"), prefix + "gate_gain", LOPA_EPS)
            g = self._product(latent, prefix + "gate_u") + gate_input[:, np.arange(config.d_ff) % config.d_model]
        gated = self._activate(
            g + self._bias(prefix + "gate_bias"), config.activation, self._read(prefix + "threshold")
        )
        gated = self._thin(gated, prefix + "activation_threshold")
        lifted = self._product(x, prefix + "up") + self._bias(prefix + "up_bias") if config.gated else 1
        lifted = self._activate(lifted, config.up_activation)
        routed = self._route(x, prefix + "router") if config.experts else np.ones_like(gated)
        self.gates += np.sum(routed != 0, axis=1)
        self.dead_gates += np.sum((routed != 0) & (gated == 0), axis=1)
        if config.gated:
            self.needed_rows[prefix + "up"] = routed * gated != 0
        if config.experts:
            taken, rows = routed[:, :: config.expert_units] != 0, self.needed_rows[prefix + "gate"]
            rows &= np.repeat(taken, rows.shape[1] // config.n_experts, axis=1)
        product = self._thin(routed * gated * lifted, prefix + "product_threshold")
        return self._product(product, prefix + "down") + self._bias(prefix + "down_bias")

    def _head(self, x):
        config = self._config
        exact = self._product(x, config.head_name)
        if config.exact_rows is None:
            return exact
        rough = self._product(x, "rough_head") + self._read("rough_head_bias")
        last = np.sort(rough, axis=1)[:, -config.exact_rows, None]
        self._mark(rough, rough - last, where=rough < last)
        self.needed_rows[config.head_name] = rough >= last
        return np.where(rough >= last, exact, rough + x @ self._read("head_mean")[:, None])

    def _route(self, x, router):
        """The weight of each unit's expert, (T, H)."""
        experts, logits = self._config.experts, self._product(x, router)
        if experts.active < experts.count:
            ranked = -np.sort(-logits, axis=1)
            self._mark(logits, ranked[:, [experts.active - 1]] - ranked[:, [experts.active]])
        if experts.scores == "rs+":
            self._mark(logits, logits)
        weights = moe.Router(self._read(router), experts.active, experts.normalise, experts.scores)(x)
        return np.repeat(weights, self._config.d_ff // experts.count, axis=1)
