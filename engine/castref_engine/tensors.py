"""The table of every tensor that a model can have. `ModelConfig.tensors` gives those of one model."""

import math
from enum import Enum
from typing import NamedTuple


class Role(Enum):
    EMBEDDING = "embedding"
    HEAD = "head"
    ATTENTION = "attention"
    ROUTER = "router"
    GATE = "gate"
    UP = "up"
    DOWN = "down"
    GAIN = "gain"  # of a norm
    BIAS = "bias"
    THRESHOLD = "threshold"


class Kind(NamedTuple):
    """A line of the table. Its strings name fields or properties of `ModelConfig`."""

    sizes: tuple[str, ...]  # of its axes
    role: Role
    when: str | None = None  # the model has this tensor if that is set; None is always
    by_input: bool = False  # whether a row holds the weights of one input, and not those of one output
    writes_residual: bool = False  # whether its product is added to the residual stream


_D, _H = "d_model", "d_ff"

BEFORE_LAYERS = {"embedding": Kind(("vocab_size", _D), Role.EMBEDDING)}
# Resume files lay their buffer out in this order, so a new line must not change the order of the others.
IN_EACH_LAYER = {
    "attention_norm": Kind((_D,), Role.GAIN),
    "qkv": Kind(("qkv_size", _D), Role.ATTENTION),
    "attention_out": Kind((_D, "query_size"), Role.ATTENTION, writes_residual=True),
    "ffn_norm": Kind((_D,), Role.GAIN),
    "qkv_bias": Kind(("qkv_size",), Role.BIAS, "qkv_bias"),
    "attention_out_bias": Kind((_D,), Role.BIAS, "attention_out_bias"),
    "query_norm": Kind(("head_dim",), Role.GAIN, "qk_norm"),
    "key_norm": Kind(("head_dim",), Role.GAIN, "qk_norm"),
    "router": Kind(("n_experts", _D), Role.ROUTER, "experts"),
    "gate": Kind((_H, _D), Role.GATE, "standard_gate"),
    "gate_v": Kind(("gate_rank", _D), Role.GATE, "gate_rank"),
    "gate_gain": Kind(("gate_rank",), Role.GAIN, "gate_rank"),
    "gate_u": Kind((_H, "gate_rank"), Role.GATE, "gate_rank"),
    "threshold": Kind((_H,), Role.THRESHOLD),
    "up": Kind((_H, _D), Role.UP),
    "down": Kind((_H, _D), Role.DOWN, by_input=True, writes_residual=True),  # a unit is one row here too
}
AFTER_LAYERS = {
    "final_norm": Kind((_D,), Role.GAIN),
    "head": Kind(("vocab_size", _D), Role.HEAD, "separate_head"),
}


class TensorSpec(NamedTuple):
    """One tensor of one model."""

    part: str  # its name in the table
    layer: int | None
    shape: tuple[int, ...]
    kind: Kind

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
        """Whether it takes the file's weight format. A router is small, and an error in it takes another expert."""
        return self.is_matrix and self.role is not Role.ROUTER

    @property
    def trained(self) -> bool:
        """Whether it has a gradient, and so counts as a parameter. Thresholds are steered instead."""
        return self.role is not Role.THRESHOLD

    @property
    def split(self) -> bool:
        """Whether its first axis runs over the FFN's units, which experts divide and ranks share."""
        return self.kind.sizes[0] == _H
