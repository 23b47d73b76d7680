"""A layer as a list of operations. Each decoder turns them into its own kernels; `castref.reference` does not use it.

A layer is blocks, each of which reads the residual stream through a norm and adds to it. Strings name tensors of the
layer, as in `castref_engine.tensors`.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from castref_engine.config import ModelConfig
from castref_engine.features import DeltaNet
from castref_engine.tensors import IN_EACH_LAYER


class Buffer(Enum):
    """Values for each token, within a block."""

    NORMED = auto()  # the residual stream after the block's norm
    QKV = auto()
    DELTA_GATES = auto()
    ATTENDED = auto()
    EMBEDDING_GATES = auto()
    OUTPUT = auto()  # what the block adds to the residual stream


class Sum(Enum):
    """Values for each token that a block's output is added to."""

    RESIDUAL = auto()
    ASIDE = auto()  # the outputs of two FFNs that are side by side


def buffer_size(layer: ModelConfig, buffer: Buffer | Sum) -> int:
    """The entries of a token, in a layer with that config."""
    sizes: dict[Buffer | Sum, int] = {
        Buffer.QKV: layer.qkv_size,
        Buffer.DELTA_GATES: layer.delta_gate_size,
        Buffer.ATTENDED: layer.query_size,
        Buffer.EMBEDDING_GATES: layer.layer_embedding_dim or 0,
    }
    return sizes.get(buffer, layer.d_model)


@dataclass(frozen=True)
class BeginBlock:
    """Sets `Buffer.NORMED`. The block's graded matrices probe the stream as it is here."""

    stage: str  # that it is timed as
    gain: str | None  # with none, the block reads the stream as it is
    bias: str | None  # of a LayerNorm; an RMSNorm has none


@dataclass(frozen=True)
class Project:
    """A product with a matrix, after its site's thresholds and with its bias, as far as the layer has those."""

    stage: str
    matrix: str
    source: Buffer
    target: Buffer

    @property
    def thresholds(self) -> str:
        return IN_EACH_LAYER[self.matrix].site or ""

    @property
    def site(self) -> str:
        """What a trace calls its input."""
        return self.thresholds.removesuffix("_threshold") or f"{self.matrix}_input"

    @property
    def bias(self) -> str:
        return f"{self.matrix}_bias"


@dataclass(frozen=True)
class Attend:
    """From `Buffer.QKV` to `Buffer.ATTENDED`: any norms of the heads, RoPE, any write to the cache, and attention."""

    source: int  # the layer whose keys and values it reads


@dataclass(frozen=True)
class GateHeads:
    """Multiplies `Buffer.ATTENDED` by the logistic function of the gates in `Buffer.QKV`."""


@dataclass(frozen=True)
class Recur:
    """From `Buffer.QKV` and `Buffer.DELTA_GATES` to `Buffer.ATTENDED`: a Gated DeltaNet, which updates its state."""

    sizes: DeltaNet
    place: int  # among the model's DeltaNets


@dataclass(frozen=True)
class FeedForward:
    """From `Buffer.NORMED` to `Buffer.OUTPUT`. It is one operation, since its gate chooses what the rest reads."""

    config: ModelConfig  # the layer's own


@dataclass(frozen=True)
class GateEmbedding:
    """Replaces `Buffer.EMBEDDING_GATES` with their GELU times the layer's own embedding of the token."""

    start: int  # of that among the columns of ``layer_embedding``


@dataclass(frozen=True)
class AddOutput:
    """Adds `Buffer.OUTPUT`, or what was set aside, to a sum. Without it, a block adds to the stream itself."""

    stage: str
    gain: str | None  # of an RMSNorm on it
    scale: float = 1.0
    source: Buffer | Sum = Buffer.OUTPUT
    target: Sum = Sum.RESIDUAL
    adds: bool = True  # or replaces the sum
    then: str | None = None  # a factor on the new sum


Operation = BeginBlock | Project | Attend | GateHeads | Recur | FeedForward | GateEmbedding | AddOutput


def layer_operations(config: ModelConfig, layer: int) -> list[Operation]:
    own = config.layers[layer]
    operations = [*_mixer(config, layer), *_feed_forward(own), *_embedding(config, layer)]
    if own.layer_scales and own.ends_layer:
        last = operations.pop()
        assert isinstance(last, AddOutput)
        operations.append(replace(last, then="layer_scale"))
    return operations


def _begin(own: ModelConfig, block: str, stage: str) -> BeginBlock:
    return BeginBlock(stage, f"{block}_norm", f"{block}_norm_bias" if own.layer_norm else None)


def _end(own: ModelConfig, block: str, stage: str, source: Buffer | Sum = Buffer.OUTPUT) -> list[Operation]:
    gain = f"{block}_output_norm" if own.output_norms else None
    return [AddOutput(stage, gain, float(own.residual_scale), source)] if own.changes_outputs else []


def _mixer(config: ModelConfig, layer: int) -> list[Operation]:
    own, mixing = config.layers[layer], list[Operation]()
    if own.is_delta and own.delta_net:
        recur = Recur(own.delta_net, sum(earlier.is_delta for earlier in config.layers[:layer]))
        mixing = [Project("delta_net", "delta_gates", Buffer.NORMED, Buffer.DELTA_GATES), recur]
    elif own.attends:
        mixing = [Attend(config.kv_source(layer)), *[GateHeads()] * own.attention_gate]
    else:
        return []
    return [
        _begin(own, "attention", "qkv"),
        Project("qkv", "qkv", Buffer.NORMED, Buffer.QKV),
        *mixing,
        Project("attention_out", "attention_out", Buffer.ATTENDED, Buffer.OUTPUT),
        *_end(own, "attention", "attention_out"),
    ]


def _feed_forward(own: ModelConfig) -> list[Operation]:
    operations: list[Operation] = [_begin(own, "ffn", "ffn"), FeedForward(own)]
    if own.sets_aside:
        return [*operations, AddOutput("ffn", "ffn_output_norm", target=Sum.ASIDE, adds=False)]
    if own.joins_aside:
        return [*operations, AddOutput("ffn", "ffn_part_norm", target=Sum.ASIDE), *_end(own, "ffn", "ffn", Sum.ASIDE)]
    return operations + _end(own, "ffn", "ffn")


def _embedding(config: ModelConfig, layer: int) -> list[Operation]:
    if layer not in config.embedded_layers:
        return []
    stage, start = "layer_embedding", config.embedded_layers.index(layer) * (config.layer_embedding_dim or 0)
    return [
        BeginBlock(stage, None, None),
        Project(stage, "embedding_gate", Buffer.NORMED, Buffer.EMBEDDING_GATES),
        GateEmbedding(start),
        Project(stage, "embedding_out", Buffer.EMBEDDING_GATES, Buffer.OUTPUT),
        *_end(config, "embedding", stage),
    ]
