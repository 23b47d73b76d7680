import numba
import pytest
from numba.core import caching

from castref_engine.cpu.runtime import compiler


def nothing(number):
    pass


@pytest.fixture
def compile_anew(tmp_path, monkeypatch):
    """Does what a new process would, and returns whether the kernel came from the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return lambda: bool(compiler._compile(nothing, (numba.int64,), "").cache_hits)


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 40])
def test_a_cut_off_file_is_made_again(tmp_path, compile_anew, ending, kept):
    compile_anew()
    (file,) = tmp_path.rglob(f"*.{ending}")
    file.write_bytes(file.read_bytes()[:kept])
    assert [compile_anew(), compile_anew()] == [False, True]


def test_a_full_disk_is_reported_once_and_stops_nothing(compile_anew, monkeypatch, capsys):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", disk_full)
    assert [compile_anew(), compile_anew()] == [False, False]
    assert capsys.readouterr().err.count("No space left") == 1
