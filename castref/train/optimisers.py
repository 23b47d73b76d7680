"""Optimisers over the flat buffer of `Parameters`."""

from castref.train.activations import Array
from castref.train.ops import AdamStep
from castref.train.parameters import Parameters


class AdamW:
    """Trains the first ``size`` values. Weight decay spares the gains."""

    def __init__(self, parameters: Parameters, size: int) -> None:
        self._parameters, self._size = parameters, size
        xp, dtype = parameters.ops.xp, parameters.ops.dtype
        self.state: dict[str, Array] = {"mean": xp.zeros(size, dtype), "square": xp.zeros(size, dtype)}

    def update(self, gradient: Array, step: AdamStep) -> None:
        p = self._parameters
        self._adam(gradient, slice(0, p.matrices_end), step)
        self._adam(gradient, slice(p.matrices_end, p.gains_end), step._replace(decay=0.0))
        self._adam(gradient, slice(p.gains_end, self._size), step)
        p.refresh()

    def _adam(self, gradient: Array, part: slice, step: AdamStep) -> None:
        if part.start < part.stop:
            arrays = (self._parameters.values, gradient, self.state["mean"], self.state["square"])
            self._parameters.ops.adamw(*(array[part] for array in arrays), step)  # type: ignore[call-arg]
