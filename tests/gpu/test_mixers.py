"""DeltaNets, and attention whose heads differ by layer or read another layer's cache, on CUDA."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import decoder_cases
import tiny
from castref import reference
from castref_engine.features import DeltaNet, LayerGroup
from castref_engine.interface import Decoder
from castref_engine.sampling import Sampling
from castref_gpu.decoder import CudaDecoder
from decoder_cases import CONFIGS


def only_delta_nets(sizes, **changes):
    return tiny.config(mixer="delta_net", delta_net=sizes, activation="silu", **changes)


def check_in_parts(runtime, config, lengths):
    """One text, of which each part is scored in a call of its own."""
    checkpoint, ids = tiny.checkpoint(config), decoder_cases.tokens(sum(lengths))
    decoder = CudaDecoder(checkpoint, runtime=runtime)
    sequence, parts = decoder.new_sequence(), np.split(ids, np.cumsum(lengths)[:-1])
    logits = np.concatenate([rows for part in parts for rows in decoder.score(sequence, part)])
    decoder_cases.assert_close(logits, reference.logits(checkpoint, ids))


@pytest.mark.parametrize("sizes", [(1, 1, 3, 2, 1), (2, 4, 33, 70, 2), (3, 3, 70, 9, 7), (1, 2, 128, 128, 4)], ids=str)
def test_a_delta_net_goes_on_between_steps_and_gemms(runtime, sizes):
    """Some parts are shorter than the convolution, and the longest has several tiles. The model has no KV cache."""
    check_in_parts(runtime, only_delta_nets(DeltaNet(*sizes), n_layers=1), [1, 2, 67, 1, 5, 7, 1])


def test_each_delta_net_has_a_state_of_its_own(runtime):
    check_in_parts(runtime, only_delta_nets(DeltaNet(2, 4, 33, 70, 2), n_layers=2), [7, 2, 1])


def test_the_largest_delta_net_on_cuda(cuda):
    check_in_parts(cuda, only_delta_nets(DeltaNet(1, 2, 512, 512, 4), n_layers=1), [1, 70, 3, 1])


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_heads_of_256_and_512(runtime, dtype):
    """On a GPU, blocks also split their pages."""
    groups = LayerGroup((1, 2), head_dim=512, rotary_pairs=64), LayerGroup((2,), mixer="shared_kv")
    config = tiny.config(n_layers=3, n_heads=2, n_kv_heads=1, head_dim=256, layer_groups=groups, **tiny.GEMMA4)
    length = 9 if runtime.xp is np else 530
    decoder_cases.check_matches_reference(partial(CudaDecoder, runtime=runtime), config, dtype, length, 2)


@pytest.mark.parametrize("name", ["delta-net", "shared-kv", "side-by-side"])
def test_neither_a_batch_nor_a_step_of_several_tokens_changes_a_bit(runtime, name):
    decoder_cases.check_batch_equals_alone(partial(CudaDecoder, runtime=runtime), CONFIGS[name], "int8", [1, 4, 2])
    decoder, ids = CudaDecoder(tiny.checkpoint(CONFIGS[name], "int8"), runtime=runtime), decoder_cases.tokens(4)
    sequence = decoder.new_sequence()
    expected = np.concatenate([decoder.decode([sequence], [token]) for token in ids])
    assert np.array_equal(decoder_cases.scored(decoder, ids), expected)


@pytest.mark.parametrize("name", ["delta-net", "shared-kv"])
def test_bulk_sampling_follows_each_sequence_alone(runtime, name, monkeypatch):
    """Without experts, so that a GPU replays the pass. Only three states fit at a time."""
    config = replace(CONFIGS[name], experts=None)
    decoder, sampling = CudaDecoder(tiny.checkpoint(config), runtime=runtime), Sampling(1.0, top_k=9)
    monkeypatch.setattr("castref_gpu.decoder._BULK_STATE_BYTES", 3 * max(decoder.state_bytes, 1))
    together, draws = np.full((4, 7), -1), np.random.default_rng(0).random((4, 6))
    together[:, 0] = [1, 2, 3, 4]
    alone = together.copy()
    decoder.complete(together, sampling, draws)
    Decoder.complete(decoder, alone, sampling, draws)
    assert together.tolist() == alone.tolist()


def test_only_layers_with_keys_of_their_own_take_room_in_the_cache(runtime):
    decoders = [CudaDecoder(tiny.checkpoint(CONFIGS[name]), runtime=runtime) for name in ("delta-net", "shared-kv")]
    assert [decoder.cache_bytes for decoder in decoders] == [4 * 2 * 2 * 16, 4 * 2 * (2 * 16 + 24)]
    assert [decoder.state_bytes > 4 * 6 * 7 * 19 for decoder in decoders] == [True, False]
