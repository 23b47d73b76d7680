"""The trainer's operations on CUDA: bf16 products with float32 sums, and a fused kernel for each hot one.

CuPy has no arithmetic on bf16, so such arrays hold their bits as uint16.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from castref.train.ops.activations import Array
from castref.train.ops.by_layer import Item, Result
from castref.train.ops.fused import FusedOps
from castref.train.ops.plain import BINS, FIRST_BIN, AdamStep, GptqState
from castref_engine.arrays import DEVICE_VALUES, row_pieces
from castref_engine.checkpoint.formats import BF16, GROUP, IMPORTANCE_FLOOR, GroupedFormat, Matrix, WeightFormat
from castref_engine.config import ModelConfig, activation_codes
from castref_engine.memory import round_up
from castref_gpu.launch import ANY_FORMAT, Launch
from castref_gpu.products import Target, add_partials
from castref_gpu.runtime import Runtime

_BF16 = np.uint16
_REPLAYED_SHAPES = 2  # a full micro-batch, and a step's last
_TILE_POSITIONS, _TILE_THREADS = 64, 128  # of a block of train_attention.cu
_GPTQ_THREADS = 64  # few, so that a matrix's outputs are spread over the whole card


class CudaOps(FusedOps):
    device, head_tokens = "cuda", 2048
    holds_frozen_weights = True  # sending them to the card for each pass would take far longer than the pass
    gptq_turns = 128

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

    def map_matrices(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return map(function, items)

    def _run(self, kernel: str, blocks: int, /, *, shared: int = 0, threads: int = 0, **fields: Any) -> None:
        """Launch "file.function" with the fields of its struct."""
        self._runtime.launch(Launch(kernel, ANY_FORMAT, blocks, threads or self._threads, fields, shared))

    def _by_rows(self, kernel: str, rows: int, /, **fields: Any) -> None:
        """Launch a kernel in which a warp takes a row."""
        self._run(kernel, self._blocks_for(32 * rows), rows=rows, **fields)

    def _elementwise(self, kernel: str, out: Array, /, **fields: Any) -> Array:
        self._run(kernel, self._blocks_for(out.size // 8), out=out, count=out.size, **fields)
        return out

    def _blocks_for(self, threads: int) -> int:
        return max(1, min(4 * self._wave, -(-threads // self._threads)))

    def _threads_for(self, row: int) -> int:
        """The threads of a block that takes one row of that length, five values to a thread at a time."""
        return min(self._threads, round_up(-(-row // 5), 32))

    def _plain(self, x: Array) -> Array:
        """The array as contiguous bf16 or float32, because kernels check nothing and a hook may give any array."""
        return self.xp.ascontiguousarray(x, _BF16 if x.dtype == _BF16 else np.float32)

    def _add_rows(self, parts: Array, total: Array) -> None:
        self._runtime.launch(add_partials(self._runtime, parts, Target(total, residual=total), len(total)))

    def repeatable(self, function: Callable[[Array], Any]) -> Callable[[Array], Any]:
        """Wrap a pass so that, from its second call on, it replays as one graph instead of some 2,000 launches.

        A pass whose launches depend on what it reads back, as a mixture's do, has no one graph and is run each time.
        So is a pass that has had more than two shapes, since each shape's graph holds activations of its own.
        """
        graphs: dict[tuple[int, ...], Any] = {}
        replays = True

        def replay(tokens: Array) -> Any:
            nonlocal replays
            if tokens.shape not in graphs and len(graphs) == _REPLAYED_SHAPES:
                replays = False
                graphs.clear()
                self.release()
            if tokens.shape not in graphs:  # the first call compiles, which a capture does not allow
                before, first = self._downloads, function(tokens)
                if replays and self._downloads == before:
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
        out = self._empty(x.shape, _BF16) if out is None else out
        return self._elementwise("train_layers.narrow", out, x=self._plain(x))

    def wide(self, x: Array) -> Array:
        if x.dtype != _BF16:
            return x
        return self._elementwise("train_layers.widen", self._empty(x.shape), x=self._plain(x))

    def copy(self, x: Array) -> Array:
        return self._elementwise("train_layers.copy", self._empty(x.shape), x=self._plain(x))

    def add(self, a: Array, b: Array, sign: float = 1.0) -> Array:
        if getattr(b, "shape", None) != a.shape or {a.dtype, b.dtype} != {self.dtype}:  # as a user's loss may give
            return super().add(a, b, sign)
        return self._elementwise(
            "train_layers.add", self._empty(a.shape), a=self._plain(a), b=self._plain(b), sign=sign
        )

    def _multiply(self, a: Array, b: Array, out: Array, add: bool) -> None:
        self._runtime.matmul(a, b, out, add)

    def exact_matmul(self, a: Array, b: Array) -> Array:
        return self.matmul(a, b)

    def dequantise(self, matrix: Matrix) -> Array:
        matrix = matrix.on(self.xp)
        if matrix.format is BF16 and matrix.column_scales is None:
            return self.xp.ascontiguousarray(matrix.data)
        out = self._empty(matrix.shape, _BF16)
        for rows in row_pieces(self.xp, *matrix.shape, DEVICE_VALUES):
            out[rows] = self.operand(matrix.decode(rows))
        return out

    def sparsify(self, x: Array, threshold: Array, first_sparse: int) -> tuple[Array, Array]:
        (sequences, length, size), x = x.shape, self._plain(x)
        kernel = "train_sites.sparsify_operand" if x.dtype == _BF16 else "train_sites.sparsify"
        out, live = self._empty(x.shape, x.dtype), self.xp.zeros((), np.int64)
        arrays = {"x": x, "threshold": self._plain(threshold), "out": out, "live": live}
        self._by_rows(kernel, sequences * length, **arrays, size=size, length=length, first_sparse=first_sparse)
        return out, live

    def where_live(self, values: Array, live: Array, dead: float) -> Array:
        kernel = "train_sites.where_operand_live" if values.dtype == _BF16 else "train_sites.where_live"
        arrays = {"values": self._plain(values), "live": self._plain(live)}
        return self._elementwise(kernel, self._empty(live.shape), **arrays, dead=float(dead))

    def activate(self, name: str, g: Array, threshold: Array) -> Array:
        out, size, (code, _) = self._empty(g.shape), g.shape[1], activation_codes(name, None)
        fields = {"g": self._plain(g), "threshold": self._per_unit(threshold, size), "size": size, "activation": code}
        self._run("train_sites.activate_rows", len(g), threads=self._threads_for(size), **fields, out=out)
        return out

    def rms_norm(self, x: Array, gain: Array, eps: float) -> Array:
        out = self._empty(x.shape, _BF16)
        self._by_rows("train_layers.rms_norm", len(x), x=x, gain=gain, size=x.shape[1], eps=float(eps), out=out)
        return out

    def rms_norm_backward(self, d_y: Array, x: Array, gain: Array, eps: float, d_gain: Array, d_x: Array) -> None:
        rows, size = x.shape
        warps = max(1, min(self._threads // 32, self._runtime.max_shared // (16 * size)))  # four blocks must fit
        parts = self._empty((min(-(-rows // warps), self._wave), round_up(size, 32)))
        fields = {"d_y": d_y, "x": x, "gain": gain, "rows": rows, "size": size, "eps": float(eps), "d_x": d_x}
        fields |= {"d_gain_parts": parts, "stride": parts.shape[1]}
        self._run("train_layers.rms_norm_backward", len(parts), shared=4 * size * warps, threads=32 * warps, **fields)
        self._add_rows(parts, d_gain)

    def _move_heads(
        self, by_token: Array, by_head: Array, rotations: Array, rotate: bool, scale: float, split: bool
    ) -> None:
        (length, size), (tokens, width) = rotations.shape, by_token.shape
        source, target = (by_token, by_head) if split else (by_head, by_token)
        fields = {"source": source, "target": target, "stride": by_token.strides[0] // by_token.itemsize}
        fields |= {"tokens": tokens, "length": length, "heads": width // size, "head_dim": size}
        fields |= {"rotations": rotations if rotate else None, "scale": scale, "split": split}
        self._run("train_layers.move_heads", self._blocks_for(32 * tokens), **fields)

    def _attend(self, config: ModelConfig, q: Array, k: Array, v: Array, window: int) -> tuple[Array, Any]:
        if not _has_flash_attention(config):
            return super()._attend(config, q, k, v, window)
        length = k.shape[1]
        saved = {"q": q, "k": k, "v": v, "group": q.shape[1] // length, "length": length, "window": min(window, length)}
        saved |= {"mixed": self._empty(q.shape), "log_totals": self._empty(q.shape[:2])}
        unused = dict.fromkeys(("d_mixed", "means", "d_q", "d_k", "d_v"))
        self._flash_attention("train_attention.forward", q, saved | unused)
        return saved["mixed"], saved

    def _attend_backward(self, config: ModelConfig, d_mixed: Array, saved: Any) -> Iterable[Array]:
        if not _has_flash_attention(config):
            return super()._attend_backward(config, d_mixed, saved)
        gradients = {f"d_{name}": self._empty(saved[name].shape) for name in "qkv"}
        fields = saved | gradients | {"d_mixed": d_mixed, "means": self.xp.empty_like(saved["log_totals"])}
        self._flash_attention("train_attention.backward_queries", saved["q"], fields)
        self._flash_attention("train_attention.backward_keys", saved["k"], fields)
        return gradients.values()

    def _flash_attention(self, kernel: str, heads: Array, fields: dict[str, Any]) -> None:
        """Launch a kernel with a block for each tile of positions of those queries or keys."""
        (stacks, rows, width), length = heads.shape, fields["length"]
        blocks, defines = stacks * rows // length * -(-length // _TILE_POSITIONS), (("WIDTH", width),)
        self._runtime.launch(Launch(kernel, ANY_FORMAT, blocks, _TILE_THREADS, fields, defines=defines))

    def _softmax(self, scores: Array, window: int) -> Array:
        weights, (stacks, rows, length) = self._empty(scores.shape, _BF16), scores.shape
        arrays = {"scores": scores, "weights": weights, "d_scores": None}
        self._by_rows("train_layers.causal_softmax", stacks * rows, **arrays, length=length, window=window)
        return weights

    def _softmax_backward(self, d_weights: Array, weights: Array) -> Array:
        d_scores, (stacks, rows, length) = self.xp.empty_like(weights), weights.shape
        arrays = {"scores": d_weights, "weights": weights, "d_scores": d_scores}
        self._by_rows("train_layers.causal_softmax_backward", stacks * rows, **arrays, length=length, window=length)
        return d_scores

    def _run_gate(self, kernel: str, config: ModelConfig, g: Array, u: Array, threshold: Array, **fields: Any) -> None:
        (rows, size), (first, second) = g.shape, activation_codes(config.activation, config.up_activation)
        fields |= {"g": g, "u": u, "threshold": self._per_unit(threshold, size)}
        self._by_rows(kernel, rows, **fields, size=size, activation=first, up_activation=second)

    def gate(self, config: ModelConfig, g: Array, u: Array, threshold: Array) -> tuple[Array, Array]:
        hidden, dead = self._empty(g.shape, _BF16), self.xp.zeros((), np.int64)
        self._run_gate("train_layers.gate", config, g, u, threshold, hidden=hidden, dead=dead)
        return hidden, dead

    def sparse_gate(
        self, config: ModelConfig, g: Array, u: Array, thresholds: Sequence[Array], length: int
    ) -> tuple[Array, Array, Array]:
        hidden, live, (threshold, at_g, at_p) = self._empty(g.shape, _BF16), self.xp.zeros(2, np.int64), thresholds
        fields = {"activation_threshold": at_g, "product_threshold": at_p, "hidden": hidden, "live": live}
        fields |= {"length": length, "first_sparse": int(config.first_unthinned)}
        self._run_gate("train_sites.sparse_gate", config, g, u, threshold, **fields)
        return g, hidden, live

    def gate_backward(
        self, config: ModelConfig, d_hidden: Array, g: Array, u: Array, threshold: Array, d_gated: Array | None
    ) -> tuple[Array, Array]:
        d_g, d_u = self._empty((2, *g.shape), _BF16)
        gradients = {"d_hidden": d_hidden, "d_gated": d_gated, "d_g": d_g, "d_u": d_u}
        self._run_gate("train_layers.gate_backward", config, g, u, threshold, **gradients)
        return d_g, d_u

    def add_unit_costs(self, config: ModelConfig, d_hidden: Array, u: Array, costs: Array) -> None:
        (rows, d_ff), (_, code) = u.shape, activation_codes(config.activation, config.up_activation)
        parts = self._empty((min(rows, self._wave), round_up(d_ff, 32)))
        fields = {"d_hidden": d_hidden, "u": u, "rows": rows, "d_ff": d_ff, "up_activation": code}
        self._run("train_layers.unit_costs", len(parts), **fields, parts=parts, stride=parts.shape[1])
        self._add_rows(parts, costs)

    def count_scores(self, config: ModelConfig, g: Array, weights: Array, histogram: Array) -> None:
        (rows, d_ff), (code, _) = g.shape, activation_codes(config.activation, None)
        fields = {"g": g, "weights": weights, "rows": rows, "d_ff": d_ff, "activation": code}
        fields |= {"first_bin": FIRST_BIN, "bins": BINS, "histogram": histogram}
        blocks, threads = self._runtime.multiprocessors, self._runtime.max_threads  # few, since each adds every bin
        self._run("train_layers.count_scores", blocks, shared=4 * BINS, threads=threads, **fields)

    def _row_loss(self, kernel: str, x: Array, threads: int, **fields: Any) -> tuple[Array, Array]:
        """Run a loss kernel with one block for each row of ``x``. Returns the summed loss and its gradient."""
        values, gradient = self._empty(x.shape[:1]), self.xp.empty_like(x)
        self._run(kernel, len(x), threads=threads, **fields, size=x.shape[1], values=values, gradient=gradient)
        return values.sum(), gradient

    def cross_entropy(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        fields = {"logits": logits, "teacher": None, "targets": targets.astype(np.int64)}
        return self._row_loss("train_updates.logit_loss", logits, self._runtime.max_threads, **fields)

    def divergence(self, logits: Array, teacher_logits: Array) -> tuple[Array, Array]:
        fields = {"logits": logits, "teacher": teacher_logits, "targets": None}
        return self._row_loss("train_updates.logit_loss", logits, self._runtime.max_threads, **fields)

    def relative_error(self, error: Array, weighted: Array, target: Array, weight: float) -> tuple[Array, Array]:
        fields = {"error": error, "weighted": weighted, "target": target, "weight": float(weight)}
        return self._row_loss("train_updates.relative_error", error, self._threads_for(error.shape[1]), **fields)

    def square_sums(self, rows: Array) -> Array:
        out = self._empty((len(rows), max(1, self._blocks_for(rows.size) // len(rows))), np.float64)
        fields = {"values": rows, "stride": rows.strides[0] // 4, "size": rows.shape[1], "blocks": out.shape[1]}
        self._run("train_updates.square_sums", out.size, **fields, out=out)
        return out.sum(axis=1)

    def adamw(self, values: Array, gradient: Array, mean: Array, square: Array, step: AdamStep) -> None:
        fields = {"values": values, "gradient": gradient, "mean": mean, "square": square, "count": len(values)}
        fields |= self._adam_numbers(step)
        self._run("train_updates.adamw", self._blocks_for(len(values)), **fields)

    def nesterov(self, gradient: Array, momentum: Array, step: AdamStep) -> None:
        fields = {"gradient": gradient, "momentum": momentum, "count": len(gradient)}
        fields |= {"gradient_scale": float(step.gradient_scale), "beta": float(step.beta1)}
        self._run("train_updates.nesterov", self._blocks_for(len(gradient)), **fields)

    def blend(self, stack: Array, scale: Array, diagonal: float = 0.0) -> Array:
        out, (count, rows, columns) = self._empty(stack.shape, _BF16), stack.shape
        scales, common_scale = (None, scale) if isinstance(scale, float) else (scale, 0.0)
        fields = {"stack": stack, "stride": stack.strides[0] // 4, "count": count, "rows": rows, "columns": columns}
        fields |= {"scales": scales, "scale": common_scale, "diagonal": float(diagonal)}
        self._run("train_updates.blend", self._blocks_for(32 * count * rows), **fields, out=out)
        return out

    def quantise(self, matrix: Array, format: WeightFormat, out: Array) -> None:
        if not isinstance(format, GroupedFormat):
            return super().quantise(matrix, format, out)
        fields = {"values": matrix, "out": out, "rows": len(matrix), "columns": matrix.shape[1]}
        fields |= self._levels(format) | {"floor": IMPORTANCE_FLOOR}
        return self._run("train_updates.quantise", self._blocks_for(matrix.size), **fields)

    def _levels(self, format: GroupedFormat) -> dict[str, Any]:
        """What a kernel needs to know of a format to search for its scales."""
        if format.name not in self._extremes:
            self._extremes[format.name] = self.xp.asarray(format.extremes, np.float32)
        return {"zero": format.zero, "extremes": self._extremes[format.name], "tries": len(format.extremes)}

    def choose_scales(self, groups: Array, importance: Array, format: GroupedFormat) -> Array:
        scales = self._empty(groups.shape[:2])
        fields = {"levels": self._levels(format), "values": self._plain(groups), "importance": self._plain(importance)}
        fields |= {"count": scales.size, "row_groups": len(importance), "scales": scales}
        self._run("gptq.choose_scales", self._blocks_for(GROUP * scales.size), **fields)
        return scales

    def quantise_inputs(self, state: GptqState, start: int, stop: int) -> None:
        fields, (inputs, outputs) = state._asdict(), state.targets.shape
        fields["levels"] = self._levels(fields.pop("format"))
        fields |= {"inputs": inputs, "outputs": outputs, "start": start, "stop": stop}
        self._run("gptq.quantise_inputs", -(-outputs // _GPTQ_THREADS), threads=_GPTQ_THREADS, **fields)


def _has_flash_attention(config: ModelConfig) -> bool:
    """Tensor cores take 16 entries at once, and a wider head's sums would not fit the registers."""
    return config.head_dim % 16 == 0 and config.head_dim <= 128 and not config.attention_cap
