"""The residual stream on the device: the norms that read it, and the way in which a block's output joins it."""

from castref_engine.config import ModelConfig
from castref_gpu.launch import THREADS, Launch
from castref_gpu.records import Array
from castref_gpu.runtime import Runtime
from castref_gpu.sites import Prepared
from castref_gpu.tiling import WIDTHS
from castref_gpu.weights import Input, buffer


class Stream:
    def __init__(self, runtime: Runtime, config: ModelConfig, chunk: int) -> None:
        self._config, self._threads = config, min(THREADS, runtime.max_threads)
        self.residual = buffer(runtime, chunk, config.d_model)
        # What a block adds its output to. If that is not the residual stream, it is zero between blocks.
        self.output = buffer(runtime, chunk, config.d_model) if config.changes_outputs else self.residual
        # A step adds attention's output into this. The persistent kernel cannot add in place, and needs no more.
        plain = not (config.changes_outputs or config.layer_norm)
        self.halfway = buffer(runtime, max(WIDTHS), config.d_model) if plain else self.output
        self._normed = buffer(runtime, chunk, config.d_model) if config.layer_norm else None

    def normed(self, tokens: slice, gain: Array, bias: Array) -> Prepared:
        """Those tokens after a norm. The next kernel applies an RMSNorm itself, but a LayerNorm is a launch."""
        x, size, eps = self.residual[tokens], self._config.d_model, float(self._config.norm_eps)
        if self._normed is None:
            return Prepared([], Input(x, gain, size, eps))
        out = self._normed[: len(x)]
        arguments = {"x": x, "gain": gain, "bias": bias, "size": size, "eps": eps, "stride": x.shape[1], "out": out}
        launch = Launch("norms.layer_norm", 32, len(x), self._threads, arguments)
        return Prepared([launch], Input(out, None, size))

    def normed_halfway(self, tokens: int, gain: Array, bias: Array) -> Prepared:
        """`normed`, for the FFN of a step."""
        launches, x = self.normed(slice(tokens), gain, bias)
        return Prepared(launches, x if self.halfway is self.output else x._replace(values=self.halfway[:tokens]))

    def join(self, tokens: int, gain: Array) -> list[Launch]:
        """The launches that add `output` to the residual stream, if it is not that already."""
        config = self._config
        if self.output is self.residual:
            return []
        arguments = {
            "y": self.output,
            "gain": gain,
            "size": config.d_model,
            "eps": float(config.norm_eps),
            "scale": float(config.residual_scale),
            "stride": self.output.shape[1],
            "residual": self.residual,
        }
        return [Launch("norms.add_output", 32, tokens, self._threads, arguments)]
