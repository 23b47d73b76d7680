"""The trainer's operations on CUDA: bf16 products with float32 sums, and a fused kernel for each hot one.

CuPy has no arithmetic on bf16, so such arrays hold their bits as uint16.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from castref.train.ops import tiled_attention
from castref.train.ops.activations import Array
from castref.train.ops.fused import FusedOps
from castref.train.ops.plain import BINS, FIRST_BIN, AdamStep
from castref_engine.checkpoint.formats import GroupedFormat
from castref_engine.config import ModelConfig, activation_codes
from castref_engine.memory import round_up
from castref_gpu.launch import Launch
from castref_gpu.products import Target, add_partials
from castref_gpu.records import Fields
from castref_gpu.runtime import Runtime

_BF16 = np.uint16


class CudaOps(FusedOps):
    device, head_tokens = "cuda", 2048
    holds_frozen_weights = True  # sending them to the card for each pass would take far longer than the pass

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(np.float32, runtime.xp)
        self.operand_dtype = np.dtype(_BF16)
        self._runtime, self._threads = runtime, min(256, runtime.max_threads)
        self._wave = 4 * runtime.multiprocessors
        self._extremes: dict[str, Array] = {}
        self._downloads = 0

    def memory_limit(self) -> int:
        return self._runtime.free_bytes()

    def to_host(self, array: Array) -> np.ndarray:
        self._downloads += 1
        return super().to_host(array)

    def release(self) -> None:
        self._runtime.free_bytes()

    def _run(self, kernel: str, blocks: int, arguments: Fields, *, shared: int = 0, threads: int = 0) -> None:
        self._runtime.launch(Launch(kernel, 16, blocks, threads or self._threads, arguments, shared))

    def _blocks_for(self, threads: int) -> int:
        return max(1, min(4 * self._wave, -(-threads // self._threads)))

    def _threads_for(self, row: int) -> int:
        """The threads of a block that takes one row of that length, five values to a thread at a time."""
        return min(self._threads, round_up(-(-row // 5), 32))

    def repeatable(self, function: Callable[[Array], Any]) -> Callable[[Array], Any]:
        """Wrap a pass so that, from its second call on, it replays as one graph instead of some 2,000 launches.

        A pass whose launches depend on what it reads back, as a mixture's do, has no one graph and is run each time.
        """
        graphs: dict[tuple[int, ...], Any] = {}

        def replay(tokens: Array) -> Any:
            if tokens.shape not in graphs:  # the first call compiles, which a capture does not allow
                before, first = self._downloads, function(tokens)
                if self._downloads == before:
                    graphs[tokens.shape] = None
                return first
            if graphs[tokens.shape] is None:
                self.release()  # the graph has memory of its own
                given, result = tokens.copy(), [None]
                graph = self._runtime.capture(lambda: result.__setitem__(0, function(given)))
                graphs[tokens.shape] = graph, given, result
            graph, given, result = graphs[tokens.shape]
            given[...] = tokens
            graph()
            return result[0]

        return replay

    def operand(self, x: Array, out: Array | None = None) -> Array:
        if x.dtype == _BF16:
            return super().operand(x, out)
        out = self.xp.empty(x.shape, _BF16) if out is None else out
        arguments = {"x": self._plain(x), "out": out, "count": x.size}
        self._run("train_layers.narrow", self._blocks_for(x.size // 8), arguments)
        return out

    def copy(self, x: Array) -> Array:
        out = self._empty(x.shape)
        arguments = {"x": self._plain(x), "out": out, "count": x.size}
        self._run("train_layers.copy", self._blocks_for(x.size // 8), arguments)
        return out

    def wide(self, x: Array) -> Array:
        if x.dtype != _BF16:
            return x
        out = self._empty(x.shape)
        arguments = {"x": self._plain(x), "out": out, "count": x.size}
        self._run("train_layers.widen", self._blocks_for(x.size // 8), arguments)
        return out

    def add(self, a: Array, b: Array, sign: float = 1.0) -> Array:
        if getattr(b, "shape", None) != a.shape or {a.dtype, b.dtype} != {self.dtype}:  # as a user's loss may give
            return super().add(a, b, sign)
        out = self._empty(a.shape)
        arguments = {"a": self._plain(a), "b": self._plain(b), "sign": sign, "out": out, "count": a.size}
        self._run("train_layers.add", self._blocks_for(a.size // 8), arguments)
        return out

    def thin(self, x: Array, threshold: Array, first_sparse: int) -> tuple[Array, Array]:
        (sequences, length, size), kernel = x.shape, "thin_operand" if x.dtype == _BF16 else "thin"
        x = self._plain(x)
        out, live = self._empty(x.shape, x.dtype), self.xp.zeros((), np.int64)
        arguments = {
            "x": x,
            "threshold": self._plain(threshold),
            "rows": sequences * length,
            "size": size,
            "length": length,
            "first_sparse": first_sparse,
            "out": out,
            "live": live,
        }
        self._run(f"train_sites.{kernel}", self._blocks_for(32 * sequences * length), arguments)
        return out, live

    def where_live(self, values: Array, live: Array, dead: float) -> Array:
        out, kernel = self._empty(live.shape), "where_operand_live" if values.dtype == _BF16 else "where_live"
        arguments = {
            "values": self._plain(values),
            "live": self._plain(live),
            "dead": float(dead),
            "out": out,
            "count": out.size,
        }
        self._run(f"train_sites.{kernel}", self._blocks_for(out.size // 8), arguments)
        return out

    def activate(self, name: str, g: Array, threshold: Array) -> Array:
        out, size = self._empty(g.shape), g.shape[1]
        arguments = {
            "g": self._plain(g),
            "threshold": self._per_unit(threshold, size),
            "size": size,
            "activation": activation_codes(name, None)[0],
            "out": out,
        }
        self._run("train_sites.activate_rows", len(g), arguments, threads=self._threads_for(size))
        return out

    def _plain(self, x: Array) -> Array:
        """The array as contiguous bf16 or float32, because kernels check nothing and a hook may give any array."""
        return self.xp.ascontiguousarray(x, _BF16 if x.dtype == _BF16 else np.float32)

    def _multiply(self, a: Array, b: Array, out: Array, add: bool) -> None:
        self._runtime.matmul(a, b, out, add)

    def rms_norm(self, x: Array, gain: Array, eps: float) -> Array:
        out, size = self.xp.empty(x.shape, _BF16), x.shape[1]
        arguments = {"x": x, "gain": gain, "rows": len(x), "size": size, "eps": float(eps), "out": out}
        self._run("train_layers.rms_norm", self._blocks_for(32 * len(x)), arguments)
        return out

    def rms_norm_backward(self, d_y: Array, x: Array, gain: Array, eps: float, d_gain: Array, d_x: Array) -> None:
        rows, size = x.shape
        warps = max(1, min(self._threads // 32, self._runtime.max_shared // (16 * size)))  # four blocks must fit
        blocks = min(-(-rows // warps), self._wave)
        parts = self.xp.empty((blocks, stride := round_up(size, 32)), np.float32)
        arguments = {
            "d_y": d_y,
            "x": x,
            "gain": gain,
            "rows": rows,
            "size": size,
            "eps": float(eps),
            "d_x": d_x,
            "d_gain_parts": parts,
            "stride": stride,
        }
        self._run("train_layers.rms_norm_backward", blocks, arguments, shared=4 * size * warps, threads=32 * warps)
        self._runtime.launch(add_partials(self._runtime, parts, Target(d_gain, residual=d_gain), size))

    def _move_heads(
        self, by_token: Array, by_head: Array, rotations: Array, rotate: bool, scale: float, split: bool
    ) -> None:
        (length, size), stride = rotations.shape, by_token.strides[0] // by_token.itemsize
        source, target = (by_token, by_head) if split else (by_head, by_token)
        arguments = {
            "source": source,
            "target": target,
            "stride": stride,
            "tokens": len(by_token),
            "length": length,
            "heads": by_token.shape[1] // size,
            "head_dim": size,
            "rotations": rotations if rotate else None,
            "scale": scale,
            "split": split,
        }
        self._run("train_layers.move_heads", self._blocks_for(32 * len(by_token)), arguments)

    def _attend(self, config: ModelConfig, q: Array, k: Array, v: Array, window: int) -> tuple[Array, Any]:
        if not tiled_attention.suits(config):
            return super()._attend(config, q, k, v, window)
        return tiled_attention.forward(self._runtime, q, k, v, window)

    def _attend_backward(self, config: ModelConfig, d_mixed: Array, saved: Any) -> Iterable[Array]:
        if not tiled_attention.suits(config):
            return super()._attend_backward(config, d_mixed, saved)
        return tiled_attention.backward(self._runtime, d_mixed, saved)

    def _softmax(self, scores: Array, window: int) -> Array:
        weights = self.xp.empty(scores.shape, _BF16)
        rows, length = scores.reshape(-1, scores.shape[2]).shape
        arguments = {
            "scores": scores,
            "weights": weights,
            "d_scores": None,
            "rows": rows,
            "length": length,
            "window": window,
        }
        self._run("train_layers.causal_softmax", self._blocks_for(32 * rows), arguments)
        return weights

    def _softmax_backward(self, d_weights: Array, weights: Array) -> Array:
        d_scores = self.xp.empty_like(weights)
        rows, length = weights.reshape(-1, weights.shape[2]).shape
        arguments = {
            "scores": d_weights,
            "weights": weights,
            "d_scores": d_scores,
            "rows": rows,
            "length": length,
            "window": length,
        }
        self._run("train_layers.causal_softmax_backward", self._blocks_for(32 * rows), arguments)
        return d_scores

    def gate(self, config: ModelConfig, g: Array, u: Array, threshold: Array) -> tuple[Array, Array]:
        hidden, dead, d_ff = self.xp.empty(g.shape, _BF16), self.xp.zeros((), np.int64), config.d_ff
        activation, up_activation = activation_codes(config.activation, config.up_activation)
        arguments = {
            "g": g,
            "u": u,
            "threshold": self._per_unit(threshold, d_ff),
            "rows": len(g),
            "size": d_ff,
            "activation": activation,
            "up_activation": up_activation,
            "hidden": hidden,
            "dead": dead,
        }
        self._run("train_layers.gate", self._blocks_for(32 * len(g)), arguments)
        return hidden, dead

    def sparse_gate(
        self, config: ModelConfig, g: Array, u: Array, thresholds: Sequence[Array], length: int
    ) -> tuple[Array, Array, Array]:
        hidden, live, size = self._empty(g.shape, _BF16), self.xp.zeros(2, np.int64), g.shape[1]
        activation, up_activation = activation_codes(config.activation, config.up_activation)
        arguments = {
            "g": g,
            "u": u,
            "threshold": self._per_unit(thresholds[0], size),
            "activation_threshold": thresholds[1],
            "product_threshold": thresholds[2],
            "rows": len(g),
            "size": size,
            "length": length,
            "first_sparse": int(config.first_unthinned),
            "activation": activation,
            "up_activation": up_activation,
            "hidden": hidden,
            "live": live,
        }
        self._run("train_sites.sparse_gate", self._blocks_for(32 * len(g)), arguments)
        return g, hidden, live

    def gate_backward(
        self, config: ModelConfig, d_hidden: Array, g: Array, u: Array, threshold: Array, d_gated: Array | None
    ) -> tuple[Array, Array]:
        d_g, d_u = self.xp.empty((2, *g.shape), _BF16)
        activation, up_activation = activation_codes(config.activation, config.up_activation)
        arguments = {
            "d_hidden": d_hidden,
            "g": g,
            "u": u,
            "d_gated": d_gated,
            "threshold": self._per_unit(threshold, config.d_ff),
            "rows": len(g),
            "d_ff": config.d_ff,
            "activation": activation,
            "up_activation": up_activation,
            "d_g": d_g,
            "d_u": d_u,
        }
        self._run("train_layers.gate_backward", self._blocks_for(32 * len(g)), arguments)
        return d_g, d_u

    def add_unit_costs(self, config: ModelConfig, d_hidden: Array, u: Array, costs: Array) -> None:
        rows, d_ff = u.shape
        parts = self.xp.empty((min(rows, self._wave), round_up(config.d_ff, 32)), np.float32)
        _, up_activation = activation_codes(config.activation, config.up_activation)
        arguments = {
            "d_hidden": d_hidden,
            "u": u,
            "rows": rows,
            "d_ff": d_ff,
            "up_activation": up_activation,
            "parts": parts,
            "stride": parts.shape[1],
        }
        self._run("train_layers.unit_costs", len(parts), arguments)
        self._runtime.launch(add_partials(self._runtime, parts, Target(costs, residual=costs), config.d_ff))

    def count_scores(self, config: ModelConfig, g: Array, weights: Array, histogram: Array) -> None:
        rows, d_ff = g.shape
        activation, _ = activation_codes(config.activation, None)
        arguments = {
            "g": g,
            "weights": weights,
            "rows": rows,
            "d_ff": d_ff,
            "activation": activation,
            "first_bin": FIRST_BIN,
            "bins": BINS,
            "histogram": histogram,
        }
        blocks, threads = self._runtime.multiprocessors, self._runtime.max_threads  # few, since each adds every bin
        self._run("train_layers.count_scores", blocks, arguments, shared=4 * BINS, threads=threads)

    def _row_loss(self, kernel: str, x: Array, inputs: Fields, threads: int) -> tuple[Array, Array]:
        """Run a loss kernel with one block for each row of ``x``. Returns the summed loss and its gradient."""
        values, gradient = self.xp.empty(len(x), np.float32), self.xp.empty_like(x)
        arguments = {**inputs, "size": x.shape[1], "values": values, "gradient": gradient}
        self._run(f"train_updates.{kernel}", len(x), arguments, threads=threads)
        return values.sum(), gradient

    def cross_entropy(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        inputs = {"logits": logits, "teacher": None, "targets": targets.astype(np.int64)}
        return self._row_loss("logit_loss", logits, inputs, self._runtime.max_threads)

    def divergence(self, logits: Array, teacher_logits: Array) -> tuple[Array, Array]:
        inputs = {"logits": logits, "teacher": teacher_logits, "targets": None}
        return self._row_loss("logit_loss", logits, inputs, self._runtime.max_threads)

    def relative_error(self, error: Array, weighted: Array, target: Array, weight: float) -> tuple[Array, Array]:
        inputs = {"error": error, "weighted": weighted, "target": target, "weight": float(weight)}
        return self._row_loss("relative_error", error, inputs, self._threads_for(error.shape[1]))

    def square_sums(self, rows: Array) -> Array:
        blocks = max(1, self._blocks_for(rows.size) // len(rows))
        out = self.xp.empty((len(rows), blocks), np.float64)
        arguments = {
            "values": rows,
            "stride": rows.strides[0] // 4,
            "size": rows.shape[1],
            "blocks": blocks,
            "out": out,
        }
        self._run("train_updates.square_sums", out.size, arguments)
        return out.sum(axis=1)

    def adamw(self, values: Array, gradient: Array, mean: Array, square: Array, step: AdamStep) -> None:
        gradient_scale, beta1, beta2, eps, kept, step_size, square_scale = self._adam_numbers(step)
        arguments = {
            "values": values,
            "gradient": gradient,
            "mean": mean,
            "square": square,
            "count": len(values),
            "gradient_scale": gradient_scale,
            "beta1": beta1,
            "beta2": beta2,
            "eps": eps,
            "kept": kept,
            "step_size": step_size,
            "square_scale": square_scale,
        }
        self._run("train_updates.adamw", self._blocks_for(len(values)), arguments)

    def nesterov(self, gradient: Array, momentum: Array, step: AdamStep) -> None:
        arguments = {
            "gradient": gradient,
            "momentum": momentum,
            "count": len(gradient),
            "gradient_scale": float(step.gradient_scale),
            "beta": float(step.beta1),
        }
        self._run("train_updates.nesterov", self._blocks_for(len(gradient)), arguments)

    def blend(self, stack: Array, scale: Array, diagonal: float = 0.0) -> Array:
        out = self.xp.empty(stack.shape, _BF16)
        count, rows, columns = stack.shape
        scales, common_scale = (None, scale) if isinstance(scale, float) else (scale, 0.0)
        arguments = {
            "stack": stack,
            "stride": stack.strides[0] // 4,
            "count": count,
            "rows": rows,
            "columns": columns,
            "scales": scales,
            "scale": common_scale,
            "diagonal": float(diagonal),
            "out": out,
        }
        self._run("train_updates.blend", self._blocks_for(32 * count * rows), arguments)
        return out

    def quantise(self, matrix: Array, format: GroupedFormat, out: Array) -> None:
        if format.name not in self._extremes:
            self._extremes[format.name] = self.xp.asarray(format.extremes, np.float32)
        rows, columns = matrix.shape
        arguments = {
            "values": matrix,
            "out": out,
            "rows": rows,
            "columns": columns,
            "zero": format.zero,
            "extremes": self._extremes[format.name],
            "tries": len(format.extremes),
        }
        self._run("train_updates.quantise", self._blocks_for(matrix.size), arguments)
