"""`castref.reference` with a decoder's roundings put in, so that a decoder can be held to float32's precision.

A rounding, a threshold, a depth and a top-k are jumps: the last bit of a sum may decide them, and that bit differs
between processors. So the twin can take a decoder's trace, which is its own values at each site, and its own KV cache.
It measures how far those values are from its own, and how far from a jump any entry lies that the two put on different
sides. Then it goes on from the decoder's values, and so takes the same side of every jump.
"""

from functools import partial

import numpy as np

from castref import ffn, reference
from castref_engine import rope
from castref_engine.checkpoint import graded
from castref_engine.checkpoint.formats import GRADED, GROUP, from_bf16
from castref_engine.checkpoint.plane import PLANE
from castref_engine.config import LOPA_EPS, SPARSE_ACTIVATIONS
from castref_engine.features import DELTA_EPS
from roundings import EXACT, FUSED, rounded, rounded_in_blocks, sum_in_integers

NEAR = 1e-5  # of a token's root mean square: well beyond what sums in float32 move a value


def rms(x):
    return np.sqrt(np.mean(x**2, axis=1, keepdims=True))


class Twin:
    """One forward pass. ``cache`` has by layer (T, 2 * n_kv_heads, head_dim): a decoder's keys and then its values.

    ``trace`` has a decoder's values by site, as `CpuDecoder.traces` does. An array with fewer rows is the last tokens'.
    If the first tokens were rounded in another way, ``earlier`` has their `delta_inputs`, which the state remembers.
    """

    def __init__(self, checkpoint, ids, rounding=EXACT, cache=None, trace=None, earlier=None):
        self._checkpoint, self._config, self._rounding, self._cache = checkpoint, checkpoint.config, rounding, cache
        self._trace, self._earlier = trace, earlier or {}
        self.deviations = {}  # by site, (T,): how far the trace is from the twin, as a share of the values' size
        self.gates = np.zeros(len(ids), int)
        self.dead_gates = np.zeros(len(ids), int)
        self.keys_and_values = {}  # as ``cache``, before rounding
        self.delta_inputs = {}  # by layer, (T, entries): the products with `qkv` and with `delta_gates`
        self._rms_norms = []  # each one's result and scale
        self.needed_rows = {}  # by a matrix's name, (T, stored rows): whether no zero of that token skips the row
        self.depths = {}  # by a graded matrix's name, (T, stored rows)

        config = self._config
        x = self._read("embedding")[ids] * config.embedding_scale  # (T, D)
        x = x + (self._read("positions")[: len(ids)] if config.learned_positions else 0)
        embeddings, aside = self._layer_embeddings(ids, x), None
        for layer, own in enumerate(config.layers):
            prefix = f"layers.{layer}."
            if own.has_mixer:
                x = x + self._output(self._mixer(layer, self._begin(x, prefix + "attention")), prefix + "attention")
            y = self._feed_forward(layer, self._begin(x, prefix + "ffn"), x)
            if own.sets_aside:
                aside = self._norm(y, prefix + "ffn_output_norm")
                continue
            y = aside + self._norm(y, prefix + "ffn_part_norm") if own.joins_aside else y
            x = x + self._output(y, prefix + "ffn")
            if layer in embeddings:
                gates = ffn.activate(self._plain_product(x, prefix + "embedding_gate"), "gelu_tanh")
                y = self._plain_product(gates * embeddings[layer], prefix + "embedding_out")
                x = x + self._output(y, prefix + "embedding")
            x = x * (self._read(prefix + "layer_scale") if config.layer_scales else 1)
        scores = self._head(self._site("head_input", self._norm(x, "final_norm"))) * config.logit_scale
        self.logits = reference._capped(scores, config.logit_cap)  # (T, vocab)

    @property
    def live_weights(self):
        """(T,): the weights in the rows of the layers' matrices that each token needs."""
        specs = [spec for spec in self._config.tensors.values() if spec.is_matrix and spec.layer is not None]
        return sum(self.needed_rows[spec.name].sum(axis=1) * spec.stored_shape[1] for spec in specs)

    @property
    def plane_weights(self):
        """(T,): the graded weights that each token reads, each times its depth."""
        columns = {name: self._config.tensors[name].stored_shape[1] for name in self.depths}
        return sum((self.depths[name].sum(axis=1) * columns[name] for name in columns), np.zeros_like(self.gates))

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

    def _begin(self, x, block):
        """A block's input, after its norm."""
        self._probed = self._norm(x, f"{block}_norm"), x
        return self._probed[0]

    def _output(self, y, block):
        return self._config.residual_scale * (self._norm(y, f"{block}_output_norm") if self._config.output_norms else y)

    def _plain_product(self, x, name):
        """`_product` for a matrix whose input has no thresholds."""
        return self._product(self._site(f"{name}_input", x), name)

    def _layer_embeddings(self, ids, x):
        """By layer, (T, P)."""
        config, layers = self._config, self._config.embedded_layers
        if not layers:
            return {}
        shape = len(ids), len(layers), config.layer_embedding_dim
        rows = self._read("layer_embedding")[ids].reshape(shape) * config.layer_embedding_dim**0.5
        projected = self._plain_product(x, "layer_projection").reshape(shape) / config.d_model**0.5
        joined = (rows + self._norm(projected, "layer_projection_norm")) / 2**0.5
        return dict(zip(layers, joined.swapaxes(0, 1), strict=True))

    def _scale_after_rounding(self, x):
        return next((scale for normed, scale in self._rms_norms if normed is x and self._rounding.before_scale), None)

    def _traced(self, site, own):
        """The decoder's values at a site, or ``own`` for tokens that it has none of."""
        theirs = self._trace[site]
        assert theirs.dtype == np.float32
        return np.concatenate([own[: len(own) - len(theirs)], theirs])

    def _deviate(self, site, distance, size):
        found = np.max(np.abs(distance) / np.maximum(size, 1e-30), axis=1)
        self.deviations[site] = np.maximum(self.deviations.get(site, 0), found)

    def _mask(self, site, live, margin, size):
        """Which entries are live: the decoder's choice, if there is a trace. ``margin`` is the distance to the jump."""
        if self._trace is None:
            return live
        theirs = self._traced(site, live) != 0
        self._deviate(site, np.where(theirs != live, margin, 0), size)
        return theirs

    def _values(self, site, x, size):
        """The decoder's values in place of ``x``, if there is a trace."""
        if self._trace is None:
            return x
        theirs = self._traced(site, x)
        self._deviate(site, theirs - x, size)
        return theirs

    def _site(self, site, x, threshold=None, *, size=None, margin=None):
        """``x`` as a product reads it: zero where it is within the named threshold, or ``margin`` is not above 0."""
        size = rms(x) if size is None else size
        if threshold in self._config.tensors:
            thresholds = np.tile(self._read(threshold), (len(x), 1))
            thresholds[0] *= not self._config.first_unthinned
            above = np.abs(x) - thresholds
            margin = above if margin is None else np.minimum(margin, above)
        if margin is not None:
            x = x * self._mask(site, margin > 0, margin, size)
        elif self._trace is not None and (scale := self._scale_after_rounding(x)) is not None:
            self._rms_norms.append((self._values(site, x / scale, size / scale) * scale, scale))
            return self._rms_norms[-1][0]
        return self._values(site, x, size)

    def _top(self, site, scores, count, live, size, floor=-np.inf):
        """`_mask` for the ``live`` entries: the ``count`` highest of each token's scores that are above a floor."""
        ranked = -np.sort(-np.pad(scores, ((0, 0), (0, 1)), constant_values=-np.inf), axis=1)
        last, next_ = ranked[:, count - 1, None], ranked[:, count, None]
        margin = np.minimum(scores - np.where(scores >= last, next_, last), scores - floor)
        return self._mask(site, live & (scores > floor), margin, size)

    def _product(self, x, name, taken=True):
        """``x``, (T, inputs), times the named matrix: (T, outputs). ``taken`` marks the rows of a token's experts."""
        rounding, spec, matrix = self._rounding, self._config.tensors[name], self._checkpoint.matrix(name)
        format, input_major = matrix.format, matrix.input_major
        if format is GRADED:
            return self._graded_product(np.tile(x, matrix.orientation.transposed_runs or 1) * taken, name)
        every_row = np.ones((len(x), spec.shape[0]), bool)
        self.needed_rows[name] = np.tile(x != 0, matrix.orientation.transposed_runs or 1) if input_major else every_row
        if rounding.integers and format is PLANE:
            rotated, (plane, row_scales) = graded.rotate(x * matrix.column_scales), PLANE.split(matrix.data)
            inputs = graded.round_input(np.float32(self._values("head_rotated", rotated, rms(rotated))), FUSED)
            return np.multiply(*inputs) @ graded.levels_of(plane[None]).T * row_scales
        if rounding.integers and format.quantised:
            if not input_major:
                x = np.float64(format.round_activations(np.float32(x)))
            elif format.bits < 8:
                return self._sum_of_rows(x, spec, matrix, partial(format.round_factors, fused=FUSED))
        if input_major and format.name in rounding.tiled and self._is_tiled(spec):
            grid = rounding.tiled[format.name]
            return self._sum_of_rows(
                rounded(x, grid), spec, matrix, lambda x, scales: rounded(x[..., None] * scales, grid)
            )
        if grid := (rounding.by_input if input_major else rounding.by_output).get(format.name):
            scale = self._scale_after_rounding(x)
            x = rounded(x, grid) if scale is None else rounded(np.float32(x / scale), grid) * scale
        weights = rounded(np.float64(matrix.values()), rounding.weights.get(format.name))
        return x @ (weights if spec.kind.by_input else weights.T)

    def _choose_depths(self, entries, name):
        """For (T, stored rows) entries of a graded matrix: the decoder's depths, if there is a trace."""
        matrix, site = self._checkpoint.matrix(name), f"{name}_depths"
        scales = self._config.depth_scale * matrix.threshold_scales(*self._probed)
        scales[: len(scales) if self._rounding.prompt else 1] = 0
        limits = scales[:, None, None] * matrix.thresholds
        depths = graded.depths_of(entries, limits)
        if self._trace is not None and not self._rounding.prompt:
            own, depths = depths, self._traced(site, depths)
            assert np.isin(depths, range(graded.DEPTHS + 1)).all(), site
            # The entries are the decoder's own, so only its probe's rounding is left. A threshold of 0 has none.
            for depth, limit in enumerate(limits.swapaxes(0, 1)):
                distance = np.where(limit > 0, np.abs(entries) - limit, 1)
                self._deviate(site, np.where((own > depth) != (depths > depth), distance, 0), limit)
        self.depths[name], self.needed_rows[name] = depths.astype(int), depths > 0
        return self.depths[name]

    def _graded_product(self, entries, name):
        """The sum of a graded matrix's stored rows, each times its entry. The runs of a gate lie side by side."""
        matrix, depths = self._checkpoint.matrix(name), self._choose_depths(entries, name)
        starts = sorted(
            {*range(0, matrix.shape[0], matrix.shape[0] // matrix.runs), *self._rounding.ranks.get(name, ())}
        )
        sums = []
        for rows in map(slice, starts, [*starts[1:], matrix.shape[0]]):
            x, own = entries[:, rows], depths[:, rows]
            if self._rounding.integers:
                sums.append(sum_in_integers(matrix, rows, x, own, self._rounding.prompt))
            else:
                sums.append(sum(x * (own == d) @ np.float64(matrix.decode(depth=d)[rows]) for d in (1, 2, 3)))
        return np.hstack(sums) if matrix.orientation.transposed_runs else sum(sums)

    def _graded_up(self, x, gated, name, taken):
        """The up projection, (T, H), with each unit's row at the depth that its activation chooses."""
        matrix, depths = self._checkpoint.matrix(name), self._choose_depths(gated, name)
        if not self._rounding.integers:
            return sum((depths == d) * (x @ np.float64(matrix.values(d)).T) for d in (1, 2, 3))
        units = matrix.shape[0] // matrix.runs
        rotated = graded.rotate(x[:, None] * matrix.column_scales) * taken[:, ::units, None]  # (T, experts, size)
        flat = rotated.reshape(len(x), -1)
        rotated = self._values(f"{name}_rotated", flat, rms(flat)).reshape(rotated.shape)
        if self._rounding.prompt:
            inputs = rounded_in_blocks(rotated)
        else:
            inputs = np.multiply(*graded.round_input(np.float32(rotated), FUSED))
        up = np.zeros(depths.shape)
        for depth, unit in enumerate(graded.LEVEL_UNITS, 1):
            levels = np.float64(matrix.levels(depth)).reshape(matrix.runs, units, -1)
            sums = inputs.swapaxes(0, 1) @ levels.mT  # (experts, T, units)
            up += (depths == depth) * np.hstack(sums) * matrix.row_scales * unit
        return up

    def _is_tiled(self, spec):
        """On CUDA, all but a gate-only cast's `down`."""
        config = self._config.layers[spec.layer]
        return config.thinned or not {config.activation, config.up_activation} & set(SPARSE_ACTIVATIONS)

    def _sum_of_rows(self, x, spec, matrix, factors_of):
        """`_product` for a quantised input-major matrix. Every expert's rows are rounded on their own.

        ``factors_of`` gives what multiplies the levels, (T, rows, groups), from the inputs and (rows, groups) scales.
        """
        format, transposed = matrix.format, matrix.orientation.transposed_runs
        runs, sums = transposed or self._config.layers[spec.layer].n_experts, []
        inputs = [x] * runs if transposed else np.split(x, runs, axis=1)
        for own_x, stored in zip(inputs, np.split(matrix.data, runs), strict=True):
            levels = np.float64(format.codes(stored)).reshape(len(stored), -1, GROUP) - format.zero
            factors = np.float64(factors_of(own_x, from_bf16(format.scales(stored))))
            summed = np.einsum("trg,rgc->tgc", factors, levels).reshape(len(x), -1)[:, : matrix.columns]
            sums.append(summed * (1 if matrix.column_scales is None else matrix.column_scales))
        return np.hstack(sums) if transposed else sum(sums)

    def _rotate(self, layer, heads):
        config, tables = self._config, rope.Tables.of(self._config)
        if not self._rounding.float32_angles:
            return reference._rotate(config, layer, heads.swapaxes(0, 1)).swapaxes(0, 1)
        rotations = tables.rotations(layer, np.arange(len(heads)), config.is_long(len(heads)))
        (cos, sin), (a, b) = np.split(rotations[:, None], 2, axis=-1), np.split(heads, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def _mixer(self, layer, normed):
        prefix = f"layers.{layer}."
        x = self._site(prefix + "attention_input", normed, prefix + "attention_input_threshold")
        qkv = self._product(x, prefix + "qkv") + self._bias(prefix + "qkv_bias")
        if self._config.layers[layer].is_delta:
            mixed, size = self._delta_net(layer, np.hstack([qkv, self._plain_product(normed, prefix + "delta_gates")]))
        else:
            mixed, size = self._attention(layer, qkv), None
        mixed = self._site(prefix + "attention_output", mixed, prefix + "attention_output_threshold", size=size)
        return self._product(mixed, prefix + "attention_out") + self._bias(prefix + "attention_out_bias")

    def _delta_net(self, layer, inputs):
        """With no state: what each token writes follows from a triangular system of the earlier tokens' keys.

        Also gives each output's size. A query may be nearly orthogonal to the keys, and the norm then magnifies the
        error of their products. So that size is of a head whose query has the usual angle to each key.
        """
        config, prefix, count = self._config.layers[layer], f"layers.{layer}.", len(inputs)
        sizes, earlier = config.delta_net, self._earlier.get(layer, inputs[:0])
        self.delta_inputs[layer] = inputs = np.concatenate([earlier, inputs[len(earlier) :]])
        taps = self._read(prefix + "delta_convolution").reshape(sizes.taps, -1)[::-1]
        mixed = sum(np.eye(count, k=-back) @ inputs[:, : sizes.channels] * tap for back, tap in enumerate(taps))
        mixed = np.hstack([mixed, inputs[:, config.qkv_rows[3]]])
        q, k, v, z = (
            np.stack(np.split(ffn.activate(mixed[:, rows], "silu"), heads, axis=1))  # (heads, T, size)
            for rows, heads in zip(config.qkv_rows, [sizes.key_heads] * 2 + [sizes.value_heads] * 2, strict=True)
        )
        q, k = (each / np.sqrt(np.sum(each**2, axis=-1, keepdims=True) + DELTA_EPS) for each in (q, k))
        q, k = (np.repeat(each, sizes.value_heads // sizes.key_heads, axis=0) for each in (q / sizes.key_dim**0.5, k))

        writing, time = np.split(inputs[:, config.qkv_size :], 2, axis=1)
        time = np.logaddexp(0, time + self._read(prefix + "delta_time_bias"))
        lost = np.cumsum(np.exp(self._read(prefix + "delta_log_rate")) * time, axis=0).T
        kept = np.tril(np.exp(np.minimum(lost[:, None] - lost[..., None], 0)))  # (heads, T, T)
        writing = reference._logistic(writing.T[..., None])
        written = np.linalg.solve(np.eye(count) + writing * np.tril(kept * (k @ k.mT), -1), writing * v)
        recalled, gains = kept * (q @ k.mT) @ written, self._read(prefix + "delta_norm") * z
        scale = 1 / np.sqrt(np.mean(recalled**2, axis=-1, keepdims=True) + config.norm_eps)
        usual = np.sqrt(kept**2 @ written**2) / sizes.key_dim
        out = np.hstack(recalled * scale * gains)
        return out, np.maximum(rms(out), np.hstack(usual * scale * np.abs(gains)))

    def _attention(self, layer, qkv):
        config, prefix, count = self._config.layers[layer], f"layers.{layer}.", len(qkv)

        def heads(rows, norm=None):
            found = qkv[:, rows].reshape(count, -1, config.head_dim)
            return self._norm(found, prefix + norm) if norm and config.qk_norm else found

        q = self._rotate(layer, heads(config.qkv_rows[0], "query_norm"))
        if growth := config.query_growth:
            q = q * (1 + growth.rate * np.log1p(np.arange(count) // growth.span))[:, None, None]
        if config.has_kv:
            k, v = self._rotate(layer, heads(config.qkv_rows[1], "key_norm")), heads(config.value_rows)
            v = reference._rms_norm(config, v, 1) if config.value_norm else v
            self.keys_and_values[layer] = np.concatenate([k, v], axis=1)
        source = self._config.kv_source(layer)
        cache = self._cache[source] if self._cache else rounded(self.keys_and_values[source], self._rounding.cache)
        k, v = np.split(np.repeat(cache, config.n_heads // config.n_kv_heads, axis=1).swapaxes(0, 1), 2)

        back = np.arange(count)[:, None] - np.arange(count)
        seen = (back >= 0) & (back < config.window(layer))
        scores = reference._capped(q.swapaxes(0, 1) @ k.swapaxes(1, 2) * config.query_scale, config.attention_cap)
        scores = np.where(seen, scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))  # (heads, T, T)
        mixed = np.concatenate(shares / shares.sum(axis=-1, keepdims=True) @ v, axis=1)
        return mixed * reference._logistic(qkv[:, config.qkv_rows[3]]) if config.attention_gate else mixed

    def _feed_forward(self, layer, normed, stream):
        config, prefix = self._config.layers[layer], f"layers.{layer}."
        gate_input = x = self._site(prefix + "ffn_input", normed) if config.gated or not config.thinned else None
        routed = self._route(config, prefix, x, stream) if config.experts else np.ones((len(normed), config.d_ff))
        taken = routed != 0
        if config.thinned:
            used = normed * taken.any(axis=1, keepdims=True)
            gate_input = self._site(prefix + "gate_input", used, prefix + "input_threshold", size=rms(normed))
        gated = self._gate(config, prefix, gate_input, taken)
        if config.gated and config.graded:
            up = self._graded_up(x, gated, prefix + "up", taken)
            gated = gated * self.needed_rows[prefix + "up"]
        elif config.gated:
            up = self._product(x, prefix + "up")
            self.needed_rows[prefix + "up"] = gated != 0
        self.gates += taken.sum(axis=1)
        self.dead_gates += np.sum(taken & (gated == 0), axis=1)
        product, size = routed * gated, rms(routed * gated)
        if config.gated:
            up = up + self._bias(prefix + "up_bias")
            product *= ffn.activate(up, config.up_activation) if config.up_activation else up
            size = np.maximum(size, np.abs(routed * gated)) * rms(up)
        if config.experts:
            rows = self.needed_rows[prefix + "gate"]
            rows &= np.repeat(taken[:, :: config.expert_units], rows.shape[1] // config.n_experts, axis=1)
        product = self._site(prefix + "product", product, prefix + "product_threshold", size=size)
        y = self._product(product, prefix + "down") + self._bias(prefix + "down_bias")
        if not (config.thinned or config.up_activation):  # no kernel looks for a product that is zero by chance
            self.needed_rows[prefix + "down"] = gated != 0
        return y

    def _gate(self, config, prefix, x, taken):
        """The gate's outputs, (T, H), which are zero in the experts that are not taken."""
        if config.standard_gate:
            g = self._product(x, prefix + "gate", np.repeat(taken[:, :: config.expert_units], config.d_model, axis=1))
        else:
            latent = self._norm(self._product(x, prefix + "gate_v"), prefix + "gate_gain", LOPA_EPS)
            g = self._product(self._site(prefix + "latent", latent), prefix + "gate_u")
            g += x[:, np.arange(config.d_ff) % config.d_model]
        g = g + self._bias(prefix + "gate_bias")
        margin = None
        if config.activation in SPARSE_ACTIVATIONS:
            margin = np.where(taken, g - self._read(prefix + "threshold"), -np.inf)
        activated = ffn.activate(g, config.activation) * taken
        return self._site(prefix + "activation", activated, prefix + "activation_threshold", size=rms(g), margin=margin)

    def _head(self, x):
        config = self._config
        exact = self._product(x, config.head_name)
        if config.exact_rows is None:
            return exact
        low_bit = self._product(x, "rough_head") + self._read("rough_head_bias")
        best = low_bit >= np.sort(low_bit, axis=1)[:, -config.exact_rows, None]
        self.needed_rows[config.head_name] = best = self._top(
            "head_rows", low_bit, config.exact_rows, best, rms(low_bit)
        )
        return np.where(best, exact, low_bit + x @ self._read("head_mean")[:, None])

    def _route(self, config, prefix, x, stream):
        """The weight of each unit's expert, (T, H)."""
        x = self._norm(stream, prefix + "router_norm") if config.scaled_router else x
        experts, logits = config.experts, self._product(x, prefix + "router")
        is_shared, floor = np.arange(experts.count) >= experts.routed, 0 if experts.scores == "rs+" else -np.inf
        ranked = np.where(is_shared, np.inf, logits)
        best = np.argsort(np.argsort(-ranked, axis=1, kind="stable"), axis=1) < experts.active
        taken = self._top(prefix + "experts", ranked, experts.active, best, rms(logits), floor)
        if experts.scores == "rs+":
            weights, size = ffn.activate(logits, "rs+") * taken, rms(logits)
        else:
            shares, size = np.exp(logits - logits.max(axis=1, keepdims=True)) * ~is_shared, 1
            weights = shares * taken / np.sum(shares * taken if experts.normalise else shares, axis=1, keepdims=True)
        weights = np.where(is_shared, reference._logistic(logits), weights)
        weights = weights * (self._read(prefix + "expert_scales") if config.scaled_router else 1)
        return np.repeat(self._values(prefix + "experts", weights, size), config.expert_units, axis=1)
