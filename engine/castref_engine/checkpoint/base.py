"""A model as its parts, whichever file they came from or go to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from castref_engine.checkpoint.formats import F32, GRADED, INT4, INT8, Matrix, Storage, WeightFormat
from castref_engine.checkpoint.graded import OUTLIER_ROWS, GradedStorage
from castref_engine.checkpoint.plane import PLANE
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
    named_templates: Mapping[str, str] = field(default_factory=dict)  # beside the default: "tool_use", ...
    generation: Mapping[str, Any] = field(default_factory=dict)  # what generation_config.json says of choosing tokens

    def __post_init__(self) -> None:
        for token in self.end_ids if self.bos_id is None else (self.bos_id, *self.end_ids):
            check_integer("a start or end token id", token, 0, 1 << 31)
        for text in (*self.chat_templates.values(), *self.special_tokens.values()):
            if not isinstance(text, str | None):
                raise CastrefError(f"the chat template and the special tokens must be text; got {text!r:.80}")

    @property
    def chat_templates(self) -> dict[str, str]:
        """Every chat template, by its name."""
        default = {} if self.chat_template is None else {"default": self.chat_template}
        return {**self.named_templates, **default}


@dataclass(frozen=True)
class TableSource:
    """A `Checkpoint.source` that also reads single rows of ``layer_embedding``, which may be a third of the model."""

    tensor: Callable[[str], Tensor]
    rows: Callable[[np.ndarray], Matrix]

    def __call__(self, name: str) -> Tensor:
        return self.tensor(name)


@dataclass(frozen=True)
class Checkpoint:
    """Tensors are read on demand, so that a model can be converted without being in memory whole."""

    config: ModelConfig
    format: WeightFormat
    # By the names of `ModelConfig.tensors`: a `Matrix` in any format, or floats of its plain shape.
    source: Callable[[str], Tensor]
    text: TextAssets = field(default_factory=TextAssets)
    casting: Mapping[str, Any] | None = None  # how the model was cast, if it was
    formats: Mapping[str, WeightFormat] = field(default_factory=dict)  # of matrices that do not follow `format`

    def __post_init__(self) -> None:
        if not isinstance(self.casting, Mapping | None):
            raise CastrefError(f"the record of a model's casting must be a JSON object; got {self.casting!r:.80}")
        self.config.check_layers()
        for name in self.formats:
            if name not in self.config.tensors or not self.config.tensors[name].quantised:
                raise CastrefError(f"a format is given for {name!r:.80}, which is no matrix that takes one")
            if self.config.graded and self.config.tensors[name].gradable:
                raise CastrefError(f"a format is given for {name}, which a graded model has graded")
        if self.config.graded != (self.format is GRADED):
            raise CastrefError("only `castref cast` makes a graded model, whose dtype goes with a depth_scale")
        check_integer("the source's weights", self.source_weights, 1)

    @property
    def source_weights(self) -> int:
        """The layers' weights that a token reads in the model that this was cast from. Density is a share of these."""
        return (self.casting or {}).get("source_weights", self.config.dense_weights)

    def in_format(self, format: WeightFormat) -> "Checkpoint":
        """The same model, with every matrix following that format. Graded weights go into another at full depth."""
        config = replace(self.config, depth_scale=None) if self.config.graded and format is not GRADED else self.config
        return replace(self, config=config, format=format, formats={})

    def format_of(self, name: str) -> WeightFormat:
        spec = self.config.tensors[name]
        if not spec.quantised:
            return F32
        if name in self.formats or not self.format.quantised:
            return self.formats.get(name, self.format)
        if spec.role is Role.LOW_BIT_HEAD:
            return PLANE if self.format is GRADED else INT4
        if self.format is GRADED:
            return GRADED if spec.gradable else INT8
        # The head's errors reach the logits with nothing to average them out, so it keeps 8 bits.
        # So do the small matrices of the layers' embeddings.
        return INT8 if name == self.config.head_name or spec.role is Role.LAYER_INPUT else self.format

    def storage(self, name: str) -> Storage | GradedStorage:
        """How a matrix is stored. Once it is read, the `Matrix` itself tells."""
        spec, format = self.config.tensors[name], self.format_of(name)
        if format is GRADED:
            runs = self.config.layers[spec.layer or 0].n_experts if spec.split else 1
            outliers = min(OUTLIER_ROWS, spec.stored_shape[0] // 8) if spec.part in ("qkv", "down") else 0
            return GradedStorage(format, spec.orientation, spec.stored_shape, True, runs, outliers, self.config.d_model)
        column_scaled = format is PLANE or (self.config.thinned and format.takes_column_scales(spec.orientation))
        return Storage(format, spec.orientation, spec.stored_shape, column_scaled)

    def matrix(self, name: str, xp: Any = np) -> Matrix:
        """A matrix as `storage` has it. One that the source has in another format is converted, without calibration.

        With ``cupy`` for ``xp``, its data is on the device, and is converted there.
        """
        tensor, storage = self.source(name), self.storage(name)
        if not isinstance(tensor, Matrix):
            tensor = Matrix.encode(xp.asarray(tensor), F32, storage.orientation)
        if tensor.orientation != storage.orientation:
            raise ValueError(f"{name} must be stored as {storage.orientation}; got {tensor.orientation}")
        return tensor.on(xp).to(storage.format, storage.column_scaled)

    def reads_rows(self, name: str) -> bool:
        """Whether `rows` leaves the rest of that matrix unread."""
        return name == "layer_embedding" and isinstance(self.source, TableSource)

    def rows(self, name: str, ids: np.ndarray) -> Matrix:
        """Some rows of an embedding."""
        if isinstance(self.source, TableSource) and self.reads_rows(name):
            return self.source.rows(ids).to(self.format_of(name))
        matrix = self.matrix(name)
        return replace(matrix, data=matrix.data[ids])

    def read(self, name: str) -> Tensor:
        """A `matrix`, or a vector."""
        if (spec := self.config.tensors[name]).is_matrix:
            return self.matrix(name)
        tensor = self.source(name)
        assert isinstance(tensor, np.ndarray)
        if spec.role is Role.THRESHOLD and not np.all(tensor >= 0):
            raise CastrefError(f"{name} must be 0 or more; it holds {tensor.min()}")
        if spec.part == "threshold" and self.config.activation not in SPARSE_ACTIVATIONS and tensor.any():
            raise CastrefError(f"{name} is set, but {self.config.activation!r} takes no threshold")
        return tensor

    def read_float(self, name: str) -> np.ndarray:
        """A tensor's values as float32, of its plain shape."""
        tensor = self.read(name)
        return tensor.values() if isinstance(tensor, Matrix) else tensor


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Callable[[str], Tensor]:
    """A `Checkpoint.source` over float arrays."""
    return lambda name: arrays[name].astype(np.float32, copy=False)
