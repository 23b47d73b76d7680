"""The embeddings that a model has for each layer; see kernels/layer_embeddings.cu."""

from castref_engine.checkpoint.base import Checkpoint
from castref_gpu.products import Pass, Site, Target
from castref_gpu.records import Array
from castref_gpu.runtime import Runtime
from castref_gpu.weights import DeviceMatrix, Input, upload_vector


class LayerEmbeddings:
    def __init__(self, runtime: Runtime, checkpoint: Checkpoint) -> None:
        self._config = checkpoint.config
        self._table = DeviceMatrix.upload(runtime, checkpoint.matrix("layer_embedding"))
        self._projection = DeviceMatrix.upload(runtime, checkpoint.matrix("layer_projection"))
        self._gain = upload_vector(runtime, checkpoint.read_float("layer_projection_norm"))
        self.fixed_bytes = self._projection.nbytes

    def values(self, run: Pass, tokens: int) -> Array:
        """Where `compute` leaves all layers' embeddings, side by side."""
        return run.activations("layer embeddings", tokens, self._table.size)

    def compute(self, run: Pass, asked: Array, embedded: Array) -> None:
        """From the pass's `Token`s and their embeddings."""
        config, layers, values = self._config, len(self._config.embedded_layers), self.values(run, len(embedded))
        run.stage = "layer_embedding"
        x = Input(embedded, None, config.d_model)
        run.linear(x, self._projection, Target(values), Site("layer_projection_input"))
        arguments = {
            "asked": asked,
            "table": self._table.fields,
            "values": values,
            "gain": self._gain,
            # The projection lacks its scale of 1 / sqrt(D), which under a norm only changes the epsilon.
            "eps": float(config.norm_eps * config.d_model),
            "layers": layers,
            "size": config.layer_embedding_dim,
        }
        run.launch("layer_embeddings.join", x.tokens * layers, arguments, self._table.layout)
