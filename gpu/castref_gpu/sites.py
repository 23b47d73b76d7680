"""The launches that write out a thinned input for cuBLAS, at the sites A, O and X, or only a normed one."""

from typing import NamedTuple

from castref_gpu.launch import THREADS, Launch
from castref_gpu.records import Array
from castref_gpu.runtime import Runtime
from castref_gpu.weights import DeviceFeedForward, Input, buffer


class Prepared(NamedTuple):
    launches: list[Launch]
    x: Input  # what the matrix takes once they have run


class Sites:
    """Inputs of one size share a buffer, so each is valid until the next is thinned."""

    def __init__(self, runtime: Runtime, counts: Array, sink: Array | None, chunk: int) -> None:
        """``sink`` is the run's tokens if position 0 passes the thresholds whole, and otherwise None."""
        self._runtime, self._chunk = runtime, chunk
        self.counts, self.sink = counts, sink
        self._buffers: dict[int, Array] = {}

    def thin(self, x: Input, thresholds: Array | None, outputs: int) -> Prepared:
        """Each zero spares ``outputs`` weights. Without thresholds, the input stays as it is."""
        return Prepared([], x) if thresholds is None else self._written(x, thresholds, outputs)

    def thin_gate_input(self, x: Input, layer: DeviceFeedForward, expert_weights: Array | None) -> Prepared:
        """Site X. A mixture's router must have run, since a zero spares weights only of the experts taken."""
        if layer.input_threshold is None:
            return Prepared([], x)
        outputs = layer.gate_v.size if layer.gate_v else layer.expert_units
        if layer.experts:
            return self._written(x, layer.input_threshold, outputs, expert_weights, layer.experts.count)
        return self._written(x, layer.input_threshold, outputs)

    def normalise(self, x: Input) -> Prepared:
        """The input's RMSNorm alone, written out."""
        return self._written(x, None, 0)

    def _written(
        self, x: Input, thresholds: Array, outputs: int, expert_weights: Array = None, experts: int = 0
    ) -> Prepared:
        if x.size not in self._buffers:
            self._buffers[x.size] = buffer(self._runtime, self._chunk, x.size)
        out = self._buffers[x.size][: x.tokens]
        arguments = {
            "x": x.values,
            "gain": x.gain,
            "size": x.size,
            "eps": x.eps,
            "stride": out.shape[1],
            "thresholds": thresholds,
            "sink": self.sink,
            "out": out,
            "counts": self.counts,
            "outputs": outputs,
            "expert_weights": expert_weights,
            "experts_stride": expert_weights.shape[1] if experts else 0,
            "experts": experts,
        }
        launch = Launch("thin.thin", 32, len(out), min(THREADS, self._runtime.max_threads), arguments)
        return Prepared([launch], Input(out, None, x.size))
