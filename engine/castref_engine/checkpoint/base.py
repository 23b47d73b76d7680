"""A model as its parts, whichever file they came from or go to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from castref_engine.checkpoint.formats import F32, INT4, INT8, Matrix, WeightFormat
from castref_engine.config import SPARSE_ACTIVATIONS, ModelConfig
from castref_engine.errors import CastrefError, check_integer
from castref_engine.tensors import Role

Tensor = Matrix | np.ndarray  # vectors are always float32 arrays


@dataclass(frozen=True)
class TextAssets:
    """What turns text into tokens and back."""

    tokenizer: str | None = None  # the text of a tokenizer.json
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # for the template: "bos_token", ...
    bos_id: int | None = None
    end_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for token in self.end_ids if self.bos_id is None else (self.bos_id, *self.end_ids):
            check_integer("a start or end token id", token, 0, 1 << 31)
        for text in (self.chat_template, *self.special_tokens.values()):
            if not isinstance(text, str | None):
                raise CastrefError(f"the chat template and the special tokens must be text; got {text!r:.80}")


@dataclass(frozen=True)
class Checkpoint:
    """Tensors are read on demand, so that a model can be converted without being in memory whole."""

    config: ModelConfig
    format: WeightFormat
    source: Callable[[str], Tensor]  # by the names of `ModelConfig.tensors`, in any format
    text: TextAssets = field(default_factory=TextAssets)
    casting: Mapping[str, Any] | None = None  # how the model was cast, if it was

    def __post_init__(self) -> None:
        if not isinstance(self.casting, Mapping | None):
            raise CastrefError(f"the record of a model's casting must be a JSON object; got {self.casting!r:.80}")

    def format_of(self, name: str) -> WeightFormat:
        if not self.config.tensors[name].quantised:
            return F32
        # The head's errors reach the logits with nothing to average them out, so it keeps 8 bits.
        return INT8 if self.format is INT4 and name == self.config.head_name else self.format

    def read(self, name: str) -> Tensor:
        """A tensor, in this checkpoint's format."""
        tensor = self.source(name)
        if isinstance(tensor, Matrix):
            return tensor.to(self.format_of(name))
        if self.config.tensors[name].role is Role.THRESHOLD:
            if not np.all(tensor >= 0):
                raise CastrefError(f"{name} must be 0 or more; it holds {tensor.min()}")
            if self.config.activation not in SPARSE_ACTIVATIONS and tensor.any():
                raise CastrefError(f"{name} is set, but {self.config.activation!r} takes no threshold")
        return tensor

    def read_float(self, name: str) -> np.ndarray:
        """A tensor's values as float32."""
        tensor = self.read(name)
        return tensor.decode() if isinstance(tensor, Matrix) else tensor


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Callable[[str], Tensor]:
    """A `Checkpoint.source` over float arrays."""

    def source(name: str) -> Tensor:
        values = arrays[name].astype(np.float32, copy=False)
        return Matrix.encode(values, F32) if values.ndim == 2 else values

    return source
