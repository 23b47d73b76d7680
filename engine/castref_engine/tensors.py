"""The table of every tensor that a model can have. `ModelConfig.tensors` gives those of one model."""

import itertools
import math
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from castref_engine.arrays import is_on_host

_ROWS_AT_ONCE = 128  # in a transposition


class Role(Enum):
    EMBEDDING = "embedding"
    POSITIONS = "positions"
    HEAD = "head"
    LOW_BIT_HEAD = "rough_head"
    ATTENTION = "attention"
    DELTA = "delta"  # what sets a DeltaNet's decay and writing, and its convolution
    LAYER_INPUT = "layer_input"  # a matrix on the way of the layers' own embeddings
    ROUTER = "router"
    GATE = "gate"
    UP = "up"
    DOWN = "down"
    GAIN = "gain"  # of a norm
    SHIFT = "shift"  # the bias of a LayerNorm
    BIAS = "bias"
    THRESHOLD = "threshold"


class Kind(NamedTuple):
    """A line of the table. Its strings name fields or properties of `ModelConfig`."""

    sizes: tuple[str | int, ...]  # of its axes
    role: Role
    when: str = ""  # the model has this tensor if all of these words are set
    by_input: bool = False  # whether its plain shape is (inputs, outputs), and not (outputs, inputs)
    writes_residual: bool = False  # whether its product is added to the residual stream
    site: str | None = None  # the threshold that sparsifies its input, for which it is stored transposed


_D, _H, _P = "d_model", "d_ff", "layer_embedding_dim"
_M, _EMBEDDED = "has_mixer", f"{_P} ends_layer"

BEFORE_LAYERS = {
    "embedding": Kind(("vocab_size", _D), Role.EMBEDDING),
    "positions": Kind(("max_context", _D), Role.POSITIONS, "learned_positions"),
    # What each of `embedded_layers` gets of a token, side by side: a row of its own, and a product with its embedding.
    "layer_embedding": Kind(("vocab_size", "layer_embedding_size"), Role.EMBEDDING, _P),
    "layer_projection": Kind(("layer_embedding_size", _D), Role.LAYER_INPUT, _P),
    "layer_projection_norm": Kind((_P,), Role.GAIN, _P),
}
# Resume files lay their buffer out in this order, so a new line must not change the order of the others.
IN_EACH_LAYER = {
    "attention_norm": Kind((_D,), Role.GAIN, _M),  # the names of attention's tensors serve any mixer
    "qkv": Kind(("qkv_size", _D), Role.ATTENTION, _M, site="attention_input_threshold"),
    "attention_out": Kind(
        (_D, "query_size"), Role.ATTENTION, _M, writes_residual=True, site="attention_output_threshold"
    ),
    "ffn_norm": Kind((_D,), Role.GAIN),
    "qkv_bias": Kind(("qkv_size",), Role.BIAS, f"qkv_bias {_M}"),
    "attention_out_bias": Kind((_D,), Role.BIAS, f"attention_out_bias {_M}"),
    "query_norm": Kind(("head_dim",), Role.GAIN, "qk_norm attends"),
    "key_norm": Kind(("head_dim",), Role.GAIN, "qk_norm has_kv"),
    "delta_gates": Kind(("delta_gate_size", _D), Role.DELTA, "is_delta"),  # each head's writing, then its decay
    "delta_convolution": Kind(("convolution_size",), Role.DELTA, "is_delta"),  # (taps, channels), the oldest first
    "delta_log_rate": Kind(("delta_net.value_heads",), Role.DELTA, "is_delta"),
    "delta_time_bias": Kind(("delta_net.value_heads",), Role.DELTA, "is_delta"),
    "delta_norm": Kind(("delta_net.value_dim",), Role.GAIN, "is_delta"),
    "attention_norm_bias": Kind((_D,), Role.SHIFT, f"layer_norm {_M}"),
    "ffn_norm_bias": Kind((_D,), Role.SHIFT, "layer_norm"),
    "attention_output_norm": Kind((_D,), Role.GAIN, f"output_norms {_M}"),
    "ffn_output_norm": Kind((_D,), Role.GAIN, "output_norms"),
    "ffn_part_norm": Kind((_D,), Role.GAIN, "joins_aside"),
    "router": Kind(("n_experts", _D), Role.ROUTER, "experts"),
    "router_norm": Kind((_D,), Role.GAIN, "experts scaled_router"),
    "expert_scales": Kind(("n_experts",), Role.GAIN, "experts scaled_router"),
    "gate": Kind((_H, _D), Role.GATE, "standard_gate", site="input_threshold"),
    "gate_v": Kind(("gate_rank", _D), Role.GATE, "gate_rank", site="input_threshold"),
    "gate_gain": Kind(("gate_rank",), Role.GAIN, "gate_rank"),
    "gate_u": Kind((_H, "gate_rank"), Role.GATE, "gate_rank"),
    "threshold": Kind((_H,), Role.THRESHOLD),
    "up": Kind((_H, _D), Role.UP, "gated"),
    "down": Kind((_H, _D), Role.DOWN, by_input=True, writes_residual=True),  # a unit is one row here too
    "gate_bias": Kind((_H,), Role.BIAS, "ffn_bias"),
    "up_bias": Kind((_H,), Role.BIAS, "has_up_bias"),
    "down_bias": Kind((_D,), Role.BIAS, "ffn_bias"),  # of the whole layer, also in a mixture
    "embedding_gate": Kind((_P, _D), Role.LAYER_INPUT, _EMBEDDED),
    "embedding_out": Kind((_D, _P), Role.LAYER_INPUT, _EMBEDDED, writes_residual=True),
    "embedding_output_norm": Kind((_D,), Role.GAIN, _EMBEDDED),
    "layer_scale": Kind((1,), Role.GAIN, "layer_scales ends_layer"),
    # The sites A, O, X, G and P. An entry whose magnitude is at or below its threshold becomes zero.
    "attention_input_threshold": Kind((_D,), Role.THRESHOLD, f"thinned {_M}"),
    "attention_output_threshold": Kind(("query_size",), Role.THRESHOLD, f"thinned {_M}"),
    "input_threshold": Kind((_D,), Role.THRESHOLD, "thinned"),
    "activation_threshold": Kind((_H,), Role.THRESHOLD, "thinned"),
    "product_threshold": Kind((_H,), Role.THRESHOLD, "has_product_site"),
}
AFTER_LAYERS = {
    "final_norm": Kind((_D,), Role.GAIN),
    "final_norm_bias": Kind((_D,), Role.SHIFT, "layer_norm"),
    "head": Kind(("vocab_size", _D), Role.HEAD, "separate_head"),
    # The low-bit head, whose top-k rows are rescored exactly: about the head less its mean row.
    "rough_head": Kind(("vocab_size", _D), Role.LOW_BIT_HEAD, "exact_rows"),
    "rough_head_bias": Kind(("vocab_size",), Role.LOW_BIT_HEAD, "exact_rows"),
    "head_mean": Kind((_D,), Role.LOW_BIT_HEAD, "exact_rows"),
}


class Orientation(NamedTuple):
    """How a matrix's stored rows relate to its plain shape, which is the one in the table."""

    input_major: bool = False  # whether a stored row holds one input's weights, which a zero input then skips
    # If not 0, the plain rows are cut into so many equal runs, one for each expert, and each is stored transposed.
    transposed_runs: int = 0

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        runs = self.transposed_runs
        return (runs * shape[1], shape[0] // runs) if runs else shape

    def to_stored(self, values: np.ndarray) -> np.ndarray:
        return transpose_runs(values, self.transposed_runs) if self.transposed_runs else values

    def to_plain(self, stored: Any) -> Any:
        """The inverse of `to_stored`, for an array on any device. It is a view unless there are several runs."""
        if not (runs := self.transposed_runs):
            return stored
        return stored.reshape(runs, -1, stored.shape[1]).swapaxes(1, 2).reshape(-1, len(stored) // runs)


OUTPUT_MAJOR, INPUT_MAJOR = Orientation(), Orientation(input_major=True)  # both are stored in their plain shape


class TensorSpec(NamedTuple):
    """One tensor of one model."""

    part: str  # its name in the table
    layer: int | None
    shape: tuple[int, ...]
    kind: Kind
    orientation: Orientation

    @property
    def name(self) -> str:
        return self.part if self.layer is None else f"layers.{self.layer}.{self.part}"

    @property
    def role(self) -> Role:
        return self.kind.role

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    @property
    def quantised(self) -> bool:
        """Whether it takes the file's weight format.

        A router is small, and an error in it takes another expert; one in a DeltaNet's gates stays in its state. Of the
        positions, a token reads only one row.
        """
        return self.is_matrix and self.role not in (Role.ROUTER, Role.DELTA, Role.POSITIONS)

    @property
    def gradable(self) -> bool:
        """Whether a graded model has it graded. Every token reads all of LoPA's U, since its input is dense."""
        return self.quantised and self.layer is not None and self.part != "gate_u" and self.role is not Role.LAYER_INPUT

    @property
    def trained(self) -> bool:
        """Whether it has a gradient, and so counts as a parameter. Thresholds and a low-bit head are fitted."""
        return self.role not in (Role.THRESHOLD, Role.LOW_BIT_HEAD)

    @property
    def is_end(self) -> bool:
        """Whether it is a trained matrix outside the layers, such as the embedding or the head."""
        return self.layer is None and self.is_matrix and self.trained

    @property
    def split(self) -> bool:
        """Whether its first axis runs over the FFN's units, which experts divide and ranks share."""
        return self.kind.sizes[0] == _H

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.orientation.stored_shape(self.shape)


def transpose_runs(matrix: np.ndarray, runs: int = 1) -> np.ndarray:
    """A contiguous copy in which each of so many equal runs of rows is transposed."""
    stack = matrix.reshape(runs, -1, matrix.shape[1])
    if not is_on_host(matrix):
        return stack.swapaxes(1, 2).copy().reshape(-1, stack.shape[1])
    out = np.empty((runs, stack.shape[2], stack.shape[1]), matrix.dtype)
    # Rows whose length is a power of two would evict each other from the cache, so they pass through longer ones.
    spaced = np.empty((min(_ROWS_AT_ONCE, stack.shape[1]), stack.shape[2] + 32), matrix.dtype)[:, : stack.shape[2]]
    for run, start in itertools.product(range(runs), range(0, stack.shape[1], _ROWS_AT_ONCE)):
        rows = stack[run, start : start + _ROWS_AT_ONCE]
        spaced[: len(rows)] = rows
        out[run, :, start : start + len(rows)] = spaced[: len(rows)].T
    return out.reshape(-1, stack.shape[1])
