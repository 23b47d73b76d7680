"""Initialises each LoPA gate by fitting it to the standard gate that it replaces, on real activations."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from castref.train.network.frozen import FrozenWeights
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.ops.by_layer import map_layers
from castref_engine.checkpoint.base import Checkpoint

_ROUNDS, _RIDGE = 2, 1e-4
_EVENING_ROUNDS, _EVENING_STEP = 30, 0.25

_Seen = tuple[np.ndarray, np.ndarray, np.ndarray]  # a layer's inputs, its gate, and the square of each unit's effect


def fit_gates(student: Network, source: Checkpoint, batches: Sequence[np.ndarray]) -> None:
    """Set each of the student's gates from the source's, as the source runs on batches of (B, T + 1) tokens.

    The student's other weights must still be the source's.
    """
    ops, parameters, rank = student.ops, student.parameters, student.config.gate_rank or 1
    fits = map_layers(partial(_fit_tensors, rank=rank), _observe(student, source, batches))
    for layer, tensors in enumerate(fits):
        for name, values in tensors.items():
            if (master := parameters.master.get(f"layers.{layer}.{name}")) is not None:  # or another rank owns it
                master[...] = ops.xp.asarray(values, ops.dtype)
    parameters.refresh(parameters.gains_end)


def _observe(student: Network, source: Checkpoint, batches: Sequence[np.ndarray]) -> Iterator[_Seen]:
    ops, shared = student.ops, student.parameters.working

    def matrix(name: str) -> Array:
        return shared[name] if name in shared else ops.operand(ops.xp.asarray(source.read_float(name)))

    network = Network(FrozenWeights(ops, source.config, matrix, source.read_float))
    streams = [network.embed(ops.xp.asarray(batch[:, :-1])) for batch in batches]
    for layer in range(source.config.n_layers):
        gate, down = (source.read_float(f"layers.{layer}.{name}") for name in ("gate", "down"))
        inputs, up_squares = [], 0
        for index, stream in enumerate(streams):
            streams[index], passed = network.layer(layer, stream)
            inputs.append(ops.to_host(ops.wide(passed.ffn.normed)))
            up_squares += np.square(passed.ffn.u).sum(axis=0)
        yield np.concatenate(inputs), gate, ops.to_host(up_squares) * np.square(down).sum(axis=1)


def _fit_tensors(seen: _Seen, rank: int) -> dict[str, np.ndarray]:
    x, gate, importance = seen
    u, v = fit_gate(x, gate, rank, importance)
    # The norm and its gain leave both scales free. They get the other weights' size, which sets the learning rate.
    size = _rms(gate) or 1.0
    gain = np.full(len(v), _rms(u) / size or 1.0)
    return {"gate_v": v * (size / _rms(v)), "gate_gain": gain, "gate_u": u / gain}


def fit_gate(x: np.ndarray, gate: np.ndarray, rank: int, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """U and V with ``G x + U RMSNorm(V x)`` near ``gate x`` on (N, D) inputs, weighing each unit's squared error.

    With every token's norm held fixed, the best product U V is a reduced-rank regression. With that product held
    fixed, the basis between U and V is still free to set the norms. The two steps take turns.
    """
    wanted = gate.astype(np.float64)  # of U V
    wanted[np.arange(len(gate)), np.arange(len(gate)) % x.shape[1]] -= 1
    metric, scaled = wanted.T @ (importance[:, None] * wanted), x
    for _ in range(_ROUNDS):
        whiten = np.linalg.inv(np.linalg.cholesky(_covariance(scaled)))
        explained = (x.T @ scaled) @ whiten.T
        v = np.linalg.eigh(explained.T @ metric @ explained)[1][:, -rank:].T @ whiten
        v = _even_basis(x @ v.T.astype(x.dtype)) @ v
        latent = x @ v.T.astype(x.dtype)
        norms = np.sqrt(np.square(latent).mean(axis=1, keepdims=True)) + 1e-12
        scaled, latent = x / norms, latent / norms
    return np.linalg.solve(_covariance(latent), (latent.T @ x / len(x)) @ wanted.T).T, v


def _even_basis(latent: np.ndarray) -> np.ndarray:
    """A change of basis after which the rows have nearly one length, so that the RMSNorm discards little."""
    basis = np.eye(latent.shape[1], dtype=latent.dtype)
    for step in np.linspace(_EVENING_STEP, 0, _EVENING_ROUNDS, endpoint=False).tolist():
        rows = latent @ basis.T
        squares = np.square(rows).sum(axis=1) + 1e-30
        logs = np.log(squares)
        slope = rows.T @ (rows * ((logs - logs.mean()) / squares)[:, None]) / len(rows)  # of the logs' variance
        basis -= step / (np.linalg.norm(slope, 2) + 1e-3) * slope @ basis
    return basis


def _covariance(x: np.ndarray) -> np.ndarray:
    """The uncentred covariance of the rows, with a ridge."""
    products = (x.T @ x).astype(np.float64) / len(x)
    return products + (_RIDGE * np.trace(products) / len(products) + 1e-30) * np.eye(len(products))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))
