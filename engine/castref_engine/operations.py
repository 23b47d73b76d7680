"""A layer as a list of operations. Each decoder turns them into its own kernels; `castref.reference` does not use it.

A layer is blocks, each of which reads the residual stream through a norm and adds to it. Strings name tensors of the
layer, as in `castref_engine.tensors`.
"""

from dataclasses import dataclass
from enum import Enum, auto

from castref_engine.config import ModelConfig
from castref_engine.tensors import IN_EACH_LAYER


class Buffer(Enum):
    """Values for each token, within a block."""

    NORMED = auto()  # the residual stream after the block's norm
    QKV = auto()
    ATTENDED = auto()
    OUTPUT = auto()  # what the block adds to the residual stream


@dataclass(frozen=True)
class BeginBlock:
    """Sets `Buffer.NORMED`. The block's graded matrices probe the stream as it is here."""

    stage: str  # that it is timed as
    gain: str
    bias: str | None  # of a LayerNorm; an RMSNorm has none


@dataclass(frozen=True)
class Project:
    """A product with a matrix, after its site's thresholds and with its bias, as far as the layer has those."""

    matrix: str
    source: Buffer
    target: Buffer

    @property
    def thresholds(self) -> str:
        return IN_EACH_LAYER[self.matrix].site or ""

    @property
    def site(self) -> str:
        """What a trace calls its input."""
        return self.thresholds.removesuffix("_threshold")

    @property
    def bias(self) -> str:
        return f"{self.matrix}_bias"


@dataclass(frozen=True)
class Attend:
    """From `Buffer.QKV` to `Buffer.ATTENDED`: any norms of the heads, RoPE, the write to the cache, and attention."""


@dataclass(frozen=True)
class FeedForward:
    """From `Buffer.NORMED` to `Buffer.OUTPUT`. It is one operation, since its gate chooses what the rest reads."""

    config: ModelConfig  # the layer's own


@dataclass(frozen=True)
class AddOutput:
    """Adds `Buffer.OUTPUT` to the stream. Without it, whatever writes that buffer adds to the stream itself."""

    stage: str  # that it is timed as
    gain: str | None  # of an RMSNorm on it
    scale: float


Operation = BeginBlock | Project | Attend | FeedForward | AddOutput


def layer_operations(config: ModelConfig, layer: int) -> list[Operation]:
    def block(name: str, stages: tuple[str, str], *inner: Operation) -> list[Operation]:
        begin = BeginBlock(stages[0], f"{name}_norm", f"{name}_norm_bias" if config.layer_norm else None)
        end = AddOutput(stages[1], f"{name}_output_norm" if config.output_norms else None, float(config.residual_scale))
        return [begin, *inner, end] if config.changes_outputs else [begin, *inner]

    attention = (
        Project("qkv", Buffer.NORMED, Buffer.QKV),
        Attend(),
        Project("attention_out", Buffer.ATTENDED, Buffer.OUTPUT),
    )
    return [
        *block("attention", ("qkv", "attention_out"), *attention),
        *block("ffn", ("ffn", "ffn"), FeedForward(config.layers[layer])),
    ]
