import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import castref
import tiny
from castref_engine.checkpoint import tensorfile
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.checkpoint.tensorfile import Layout, TensorFile, write_tensors
from castref_engine.errors import CastrefError

ARRAYS = {"b": np.arange(37, dtype=np.float32), "a": np.arange(5, dtype=np.uint8), "c": np.zeros((0, 3), np.float32)}
replaces_open_files = pytest.mark.skipif(os.name == "nt", reason="Windows refuses to replace an open file")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorfile, "_DATA_ALIGNMENT", 8)
    monkeypatch.setattr(tensorfile, "_PIECE_BYTES", 64)
    layouts = {name: Layout(array.dtype, array.shape) for name, array in ARRAYS.items()}
    write_tensors(tmp_path / "file", layouts, ARRAYS.get, {"about": "0.25"})
    return tmp_path / "file"


@pytest.mark.parametrize("use", [TensorFile.read, TensorFile.verify])
def test_every_flipped_bit_and_a_moved_block_are_found(path, use):
    def use_all():
        file = TensorFile(path)
        return [use(file, name) for name in file.names]

    whole = path.read_bytes()
    use_all()
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in (*flipped, whole[:-40] + whole[-24:-8] + whole[-40:-24] + whole[-8:]):
        path.write_bytes(damaged)
        with pytest.raises(CastrefError, match=r"file .*; download or make it again"):
            use_all()


def test_the_checksums_are_those_of_earlier_files_and_outlive_another_writer(path):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    assert metadata["castref_header_checksum"] == "c679aab42d1fe9d9"
    save_file(load_file(path), path.with_name("again"), metadata)
    assert np.array_equal(TensorFile(path.with_name("again")).read("b"), ARRAYS["b"])


def test_threads_may_read_one_file_at_once(path):
    file = TensorFile(path)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda name: np.array_equal(file.read(name), ARRAYS[name]), "ab" * 2000))


def test_a_cast_with_a_flipped_bit_is_neither_run_nor_converted(tmp_path):
    write_cast_file(path := tmp_path / "cast", tiny.checkpoint(tiny.light_config(), "int4"))
    whole = bytearray(path.read_bytes())
    whole[whole.index(TensorFile(path).read("layers.1.down").tobytes()) + 9] ^= 1
    path.write_bytes(whole)
    for use in (lambda: castref.load(path, "cpu"), lambda: castref.convert(path, tmp_path / "new")):
        with pytest.raises(CastrefError, match=r"cast is damaged \(the checksum of layers.1.down is wrong\)"):
            use()


@pytest.mark.parametrize("kind", ["folder", "cast file"])
@pytest.mark.parametrize("save", [shutil.copyfile, pytest.param(os.replace, marks=replaces_open_files)])
def test_a_source_that_is_overwritten_is_an_error_and_one_that_is_replaced_is_still_read(tmp_path, kind, save):
    sources = [tiny.write_model_folder(tmp_path / str(seed), tiny.hf_tensors(seed)) for seed in (0, 1)]
    old, new = (folder / "model.safetensors" for folder in sources)
    if kind == "cast file":
        sources = old, new = [castref.convert(folder, folder / "cast")["out"] for folder in sources]
    os.utime(old, (0, 0))  # or both writes might fall within one tick of the file system's clock
    checkpoint = open_checkpoint(sources[0])
    expected = checkpoint.read_float("layers.1.up")
    save(new, old)
    if save is os.replace:
        assert np.array_equal(checkpoint.read_float("layers.1.up"), expected)
    else:
        with pytest.raises(CastrefError, match="was overwritten while it was being read"):
            checkpoint.read_float("layers.1.up")
