"""Turns a graded layer's weights into the launches that compute it."""

import numpy as np

from castref_engine.checkpoint.formats import Matrix
from castref_engine.checkpoint.graded import OUTLIER_ROWS, PROBE_EXTRAS, GradedWeights
from castref_engine.config import LOPA_EPS, activation_codes
from castref_engine.cpu.graded import prompt
from castref_engine.cpu.graded.groups import Lists
from castref_engine.cpu.graded.jobs import Buffers, Jobs, Listing, Probe, list_jobs
from castref_engine.cpu.graded.matrix import STRIP, Planes, room_for
from castref_engine.cpu.graded.panels import SLAB_BYTES, TILE_TOKENS
from castref_engine.cpu.graded.products import Product, add_planes, add_threads, choose, finish
from castref_engine.cpu.graded.units import Units, activate_and_project
from castref_engine.cpu.kernels.linear import Input, linear
from castref_engine.cpu.kernels.mixture import routing
from castref_engine.cpu.kernels.workspace import LINE_FLOATS, NO_TRACE, Tracer, Workspace
from castref_engine.cpu.runtime.records import Packed, Rows, padded
from castref_engine.cpu.runtime.team import HostCall, Launch
from castref_engine.feedforward import FeedForwardWeights
from castref_engine.memory import aligned_zeros


class GradedLaunches:
    """Holds the scratch that a program's graded products share."""

    def __init__(
        self, space: Workspace, depth_scale: float, *, widest: int, batch: int, active_experts: int = 1
    ) -> None:
        """``widest`` is the most rows or columns that a matrix has, or in a mixture an expert's.

        Decode takes at most ``batch`` tokens, and a prompt as many as the workspace.
        """
        threads, tokens = len(space.partials), len(space.exempt)
        jobs, decoded, columns = tokens * active_experts, batch * active_experts, room_for(widest)
        self._space, self._depth_scale = space, float(depth_scale)
        self._buffers = Buffers(
            work=Rows.zeros(2 * threads, columns),
            scales=Rows.zeros(jobs, 1 + OUTLIER_ROWS),
            totals=Rows.zeros(jobs, columns),
            lists=Packed(*(Lists.allocate(widest) for _ in range(threads))),
            factors=Rows.zeros(decoded, widest),
            entries=Rows.zeros(decoded, widest),
            sums=Rows.zeros(threads * decoded, LINE_FLOATS + 2 * columns),
            jobs=decoded,
            slabs=_bytes(columns // STRIP, (jobs + TILE_TOKENS) * SLAB_BYTES),
            offsets=np.zeros(jobs, np.float32),
            panels=_bytes(threads, STRIP * STRIP),
            tiles=Rows.zeros(threads, (tokens + TILE_TOKENS) * STRIP),
        )
        self._tokens = Jobs(
            False, np.zeros(1, np.int64), np.arange(jobs), np.zeros(jobs, np.int64), np.ones(jobs, np.float32)
        )
        self._routed = Jobs(True, *(array.copy() for array in self._tokens[1:]))  # type: ignore[attr-defined]
        self._gates, self._products = (Rows.zeros(jobs, widest) for _ in range(2))
        self._by_shape: dict[tuple[str, int], Rows] = {}

    def linear(
        self,
        stage: str,
        block: Input,
        x: Input,
        matrix: Matrix,
        out: Rows,
        *,
        threshold: np.ndarray | None,
        bias: np.ndarray | None = None,
        add: bool = False,
        tallied: int | None = None,
        depth_trace: Rows = NO_TRACE,
    ) -> list[Launch]:
        """`kernels.linear.linear` for an input-major graded matrix. ``block`` is the input that its probe reads."""
        product = self._product(block, x, matrix, out, threshold, bias, add, tallied, depth_trace)
        return _launches(stage, product)

    def feed_forward(self, layer: FeedForwardWeights, x: Input, out: Rows, trace: Tracer, *, add: bool) -> list[Launch]:
        """Launches that add the layer's output to ``out``, or put it there. Of ranks, only the first keeps the old."""
        space, is_first, jobs = self._space, layer.first_unit == 0, self._routed if layer.experts else self._tokens
        d_model, d_ff, experts = layer.down.columns, layer.whole_units or len(layer.threshold), layer.experts
        count, launches = experts.count if experts else 1, self._routing(layer, x, trace)

        # Every rank has the whole of a gate that is no expert's, and counts its own units of it, or the first all of V.
        first, part = (layer.gate_v, "gate_v") if layer.gate_v else (layer.gate, "gate")
        latent = self._rows("latent", first.columns)
        tallied = first.columns * is_first if layer.gate_v else min(len(layer.threshold), first.columns)
        gate_x, gates = x.traced(trace("gate_input", d_model)), latent if layer.gate_v else self._gates
        depths = trace(f"{part}_depths", count * d_model)
        gate = self._product(x, gate_x, first, gates, layer.input_threshold, None, False, tallied, depths)
        first_entry = layer.first_unit // layer.expert_units * d_model
        launches += _launches("ffn", gate._replace(jobs=jobs, by_job=True, first_entry=first_entry))
        if layer.gate_v:
            normed = Input.of(latent, layer.gate_gain, LOPA_EPS).traced(trace("latent", first.columns))
            launches += linear("ffn", space, normed, layer.gate, self._gates)

        products, bias = Input.of(self._products).traced(trace("product", d_ff)), layer.down_bias if is_first else None
        down = self._product(
            x, products, layer.down, out, None, bias, add and is_first, None, trace("down_depths", d_ff)
        )
        threshold = self._by_expert(layer, layer.product_threshold)
        site = {"sparsified": bool(threshold.data.any()), "threshold": threshold}
        down = down._replace(jobs=jobs, is_down=True, first_entry=layer.first_unit, **site)  # type: ignore[arg-type]
        return [
            *launches,
            Launch("ffn", activate_and_project, self._units(layer, x, down, trace)),
            *_launches("ffn", down),
        ]

    def _routing(self, layer: FeedForwardWeights, x: Input, trace: Tracer) -> list[Launch]:
        if not (experts := layer.experts):
            return []
        space, scores, taken = self._space, self._rows("scores", experts.count), self._rows("taken", experts.count)
        own = (layer.first_unit // layer.expert_units, len(layer.threshold) // layer.expert_units)
        return [
            *routing(space, layer, x.traced(trace("ffn_input", layer.down.columns)), scores, taken, trace),
            Launch("ffn", list_jobs, Listing(space, self._routed, scores, *own, experts.active)),
        ]

    def _units(self, layer: FeedForwardWeights, x: Input, down: Product, trace: Tracer) -> Units:
        d_model, d_ff, up = layer.down.columns, layer.whole_units or len(layer.threshold), layer.up
        planes, count = (
            Packed(*Planes.of(_graded(up))) if up else down.planes,
            layer.experts.count if layer.experts else 1,
        )
        biases = [self._by_expert(layer, bias) for bias in (layer.gate_bias, layer.up_bias)]
        activation, up_activation = activation_codes(layer.activation, layer.up_activation)
        activation_threshold = self._by_expert(layer, layer.activation_threshold)
        return Units(
            self._space,
            self._buffers,
            down.jobs,
            up=planes,
            gated=up is not None,
            probe=self._probe(x, _graded(up or layer.down)),
            gates=self._gates,
            first_column=0 if layer.gate_v else layer.first_gate_column,
            lopa=layer.gate_v is not None,
            input_threshold=padded(layer.input_threshold),
            activation=activation,
            up_activation=up_activation,
            threshold=self._by_expert(layer, layer.threshold),
            biased=any(bias.data.any() for bias in biases),
            gate_bias=biases[0],
            up_bias=biases[1],
            sparsified=bool(activation_threshold.data.any()),
            activation_threshold=activation_threshold,
            products=self._products,
            first_unit=layer.first_unit,
            trace=trace("activation", d_ff),
            depth_trace=trace("up_depths", d_ff) if up else NO_TRACE,
            input_trace=trace("ffn_input", d_model) if up else NO_TRACE,
            rotated_trace=trace("up_rotated", count * planes[0].rotation.size) if up else NO_TRACE,
        )

    def _product(
        self,
        block: Input,
        x: Input,
        matrix: Matrix,
        out: Rows,
        threshold: np.ndarray | None,
        bias: np.ndarray | None,
        add: bool,
        tallied: int | None,
        depth_trace: Rows,
    ) -> Product:
        limits = padded(threshold)
        return Product(
            self._space,
            self._buffers,
            self._tokens,
            Packed(*Planes.of(_graded(matrix))),
            self._probe(block, _graded(matrix)),
            of_block=x.values is block.values,
            x=x.values,
            sparsified=bool(limits.any()),
            threshold=Rows(limits, 0),
            tallied=matrix.columns if tallied is None else tallied,
            is_down=False,
            out=out,
            by_job=False,
            add=add,
            bias=padded(np.zeros(matrix.columns) if bias is None else bias),
            trace=x.trace,
            depth_trace=depth_trace,
            first_entry=0,
        )

    def _probe(self, block: Input, matrix: GradedWeights) -> Probe:
        weights, extras = matrix.probe[:-PROBE_EXTRAS], matrix.probe[-PROBE_EXTRAS:].copy()
        return Probe(block, len(weights), padded(weights), extras, self._depth_scale)

    def _rows(self, name: str, columns: int) -> Rows:
        """A buffer for each token, whose padding stays zero."""
        return self._by_shape.setdefault((name, columns), Rows.zeros(len(self._space.exempt), columns))

    def _by_expert(self, layer: FeedForwardWeights, vector: np.ndarray | None) -> Rows:
        """A vector of the layer's units with a row for each expert. A missing one is zeros."""
        units = min(layer.expert_units, len(layer.threshold))
        rows = Rows.zeros(len(layer.threshold) // units, units)
        rows.data[:, :units] = 0 if vector is None else vector.reshape(-1, units)
        return rows


def _launches(stage: str, product: Product) -> list[Launch]:
    return [Launch(stage, kernel, product) for kernel in (choose, add_planes, add_threads, finish)]


def for_prompt(launch: Launch | HostCall) -> list[Launch | HostCall]:
    """What prefill runs in place of a launch of decode."""
    if isinstance(launch, HostCall):
        return [launch]
    stage, kernel, own = launch
    if kernel is choose:
        gemm = prompt.Gemm(own.space, own.buffers, own.jobs, own.planes, True, own.buffers.totals)
        return [Launch(stage, prompt.round_entries, own), Launch(stage, prompt.multiply, gemm)]
    if kernel is activate_and_project:
        gemm = prompt.Gemm(own.space, own.buffers, own.jobs, own.up, False, own.products)
        up = [Launch(stage, prompt.round_inputs, own), Launch(stage, prompt.multiply, gemm)]
        return [*up * own.gated, Launch(stage, prompt.finish_units, own)]
    return [] if kernel in (add_planes, add_threads) else [launch]


def _bytes(rows: int, size: int) -> Rows:
    return Rows(aligned_zeros((rows, size), np.uint8), size)


def _graded(matrix: Matrix) -> GradedWeights:
    assert isinstance(matrix, GradedWeights)
    return matrix
