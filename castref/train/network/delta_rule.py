"""The gated delta rule as matrix products over chunks of tokens, forward and backward.

Token t turns a head's state S into ``decay * S + k' u``, with the *update* ``u = writing * (v - decay * k S)``, and its
output is ``q S``. Within a chunk, each update depends on the earlier ones through their keys' products with its own. So
all of them are the solution of one triangular system, and only the chunks' states have to be found in turn.
"""

import numpy as np

from castref.train.ops.activations import Array
from castref.train.ops.plain import Ops

CHUNK = 64  # tokens; a power of two
_LEAST_LOG = -30.0  # of a decay that is not taken as zero. Far smaller ones would be subnormal, and slow


class DeltaRule:
    """One pass. It takes and gives (B, T, heads, entries), and holds (chunks, B * heads, C, entries)."""

    def __init__(self, ops: Ops, q: Array, k: Array, v: Array, writing: Array, log_decays: Array) -> None:
        """The last two have one entry for each head."""
        self._ops, self._shape, xp = ops, q.shape[:3], ops.xp
        self._size = size = min(CHUNK, 1 << (q.shape[1] - 1).bit_length())
        self._q, self._k, self._v, self._writing = map(self._chunked, (q, k, v, writing))
        logs = self._chunked(log_decays).cumsum(axis=2)
        self._from_start, self._to_end = _decay(logs), _decay(logs[:, :, -1:] - logs)
        self._between = _decay(logs - _transposed(logs)) * xp.tri(
            size, dtype=ops.dtype
        )  # (C, C): to a token from an earlier one
        self._before = self._between * xp.tri(size, k=-1, dtype=ops.dtype)
        self._reads = self._product(self._q, _transposed(self._k)) * self._between
        self._overlaps = self._product(self._k, _transposed(self._k)) * self._before
        self._solver = self._inverse(self._writing * self._overlaps)

        self._states = xp.zeros((*self._k.shape[:2], k.shape[3], v.shape[3]), ops.dtype)  # at each chunk's start
        self._missing, self._updates = xp.empty_like(self._v), xp.empty_like(self._v)
        for chunk, state in enumerate(self._states):
            keys, from_start = self._k[chunk], self._from_start[chunk]
            self._missing[chunk] = self._v[chunk] - from_start * self._product(keys, state)
            self._updates[chunk] = self._product(self._solver[chunk], self._writing[chunk] * self._missing[chunk])
            if chunk + 1 < len(self._states):
                written = self._product(_transposed(keys), self._to_end[chunk] * self._updates[chunk])
                self._states[chunk + 1] = from_start[:, -1:] * state + written

    def outputs(self) -> Array:
        from_states = self._from_start * self._product(self._q, self._states)
        return self._by_token(from_states + self._product(self._reads, self._updates))

    def backward(self, d_outputs: Array) -> list[Array]:
        """The gradients for the five inputs."""
        product, q, k, states, updates = self._product, self._q, self._k, self._states, self._updates
        from_start, to_end, d_out = self._from_start, self._to_end, self._chunked(d_outputs)
        d_ends, d_solved = self._ops.xp.zeros_like(states), product(_transposed(self._reads), d_out)
        for chunk in reversed(range(len(states))):  # `d_ends` is for the state that each chunk leaves
            d_updates = d_solved[chunk] + to_end[chunk] * product(k[chunk], d_ends[chunk])
            d_solved[chunk] = product(_transposed(self._solver[chunk]), d_updates)
            if chunk:
                d_ends[chunk - 1] = (
                    from_start[chunk, :, -1:] * d_ends[chunk]
                    + product(_transposed(q[chunk]), from_start[chunk] * d_out[chunk])
                    - product(_transposed(k[chunk]), from_start[chunk] * self._writing[chunk] * d_solved[chunk])
                )
        d_v = self._writing * d_solved
        d_writing = _row_sums(d_solved * (self._missing - product(self._overlaps, updates)))

        # The paths through the states.
        d_q, d_k = from_start * product(d_out, _transposed(states)), -from_start * product(d_v, _transposed(states))
        d_k_written = to_end * product(updates, _transposed(d_ends))
        written = _row_sums(d_k_written * k)
        d_logs = _row_sums(d_q * q + d_k * k) - written
        kept = from_start[:, :, -1:] * (states * d_ends).sum(axis=(2, 3), keepdims=True)
        d_logs[:, :, -1:] += written.sum(axis=2, keepdims=True) + kept

        # Those between the tokens of a chunk.
        d_reads, d_overlaps = product(d_out, _transposed(updates)), -product(d_v, _transposed(updates))
        by_pair = d_reads * self._reads + d_overlaps * self._overlaps
        d_logs += _row_sums(by_pair - _transposed(by_pair))
        d_reads, d_overlaps = d_reads * self._between, d_overlaps * self._before
        d_q += product(d_reads, k)
        d_k += d_k_written + product(_transposed(d_reads), q) + product(d_overlaps + _transposed(d_overlaps), k)
        d_log_decays = d_logs[:, :, ::-1].cumsum(axis=2)[:, :, ::-1]
        return [self._by_token(each) for each in (d_q, d_k, d_v, d_writing, d_log_decays)]

    def _inverse(self, lower: Array) -> Array:
        """That of the identity plus a strictly lower triangle. Each round joins pairs of inverted diagonal blocks."""
        xp = self._ops.xp
        distance = xp.arange(self._size)[:, None] ^ xp.arange(self._size)
        inverse = xp.eye(self._size, dtype=lower.dtype) - lower * (distance == 1)
        for level in range(1, self._size.bit_length() - 1):
            corners = lower * (distance >> level == 1)
            inverse -= self._product(inverse, self._product(corners, inverse))
        return inverse

    def _product(self, a: Array, b: Array) -> Array:
        found = self._ops.exact_matmul(a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:]))
        return found.reshape(*a.shape[:-1], -1)

    def _chunked(self, x: Array) -> Array:
        """Zeros fill the last chunk, and change no state."""
        (sequences, length, heads), size = self._shape, self._size
        padded = self._ops.xp.zeros((sequences, length + -length % size, *x.shape[2:]), x.dtype)
        padded[:, :length] = x
        chunks = padded.reshape(sequences, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)
        return self._ops.xp.ascontiguousarray(chunks).reshape(len(chunks), sequences * heads, size, -1)

    def _by_token(self, x: Array) -> Array:
        sequences, length, heads = self._shape
        padded = x.reshape(len(x), sequences, heads, self._size, -1).transpose(1, 0, 3, 2, 4)
        return self._ops.xp.ascontiguousarray(padded.reshape(sequences, -1, heads, x.shape[3])[:, :length])


def _decay(logs: Array) -> Array:
    """Positive logarithms are those of pairs in the wrong order, which the caller masks."""
    return np.exp(np.clip(logs, _LEAST_LOG, 0)) * (logs > _LEAST_LOG)


def _row_sums(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True)


def _transposed(stack: Array) -> Array:
    return stack.swapaxes(-1, -2)
