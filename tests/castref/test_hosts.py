"""Other systems, simulated; and kills, caps and read-only disks."""

import errno
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import castref
import tiny
from cast_cases import fail_with
from castref import CastrefError
from castref.data import sequences as data
from castref.text.tokenizer import Tokenizer
from castref.train.ops.by_layer import map_layers
from castref.train.run import locked
from castref_engine.checkpoint import tensorfile
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.cpu.simd.target import target_for

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


def command(*words, before="", **environment):
    """`castref` in a new interpreter, after some code of the test's."""
    code = f"import sys\n{before}\nfrom castref.cli import main\nsys.exit(main())"
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, words)], capture_output=True, env=os.environ | environment
    )


def test_output_piped_in_cp1252_keeps_what_it_cannot_encode_as_escapes(folder):
    text = castref.load(folder, "cpu").generate("é", seed=0, ignore_eos=True)
    flags = ("--model", folder, "--prompt", "é", "--seed", 0, "--ignore-eos", "--device", "cpu")
    child = command("generate", *flags, PYTHONIOENCODING="cp1252")
    assert "\ufffd" in text
    lines = f"{text}\n".replace("\n", os.linesep)
    assert (child.returncode, child.stdout) == (0, lines.encode("cp1252", "backslashreplace"))


@pytest.mark.skipif(sys.platform != "linux", reason="removes what only Linux has")
def test_without_the_calls_that_only_linux_has(folder):
    before = "import os, mmap, numba, psutil\ndel os.sysconf, os.fork, mmap.MADV_HUGEPAGE"
    before += "\nsys.modules['resource'] = None"
    flags = ("generate", "--model", folder, "--seed", 0, "--device", "cpu")
    assert command(*flags, before=before).stdout.decode() == castref.load(folder, "cpu").generate(seed=0) + "\n"


def test_a_slow_target_says_so(folder, monkeypatch):
    castref.load(folder, "cpu")
    monkeypatch.setattr("castref_engine.cpu.simd.target.HOST", target_for(""))
    with pytest.warns(castref.CastrefWarning, match="several times slower"):
        castref.load(folder, "cpu")


@posix
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EAGAIN])
def test_a_run_goes_on_where_the_file_system_has_no_locks(tmp_path, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", fail_with(OSError(code, os.strerror(code))))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        with locked(tmp_path / "out"):
            pass
    assert (len(said), list(tmp_path.iterdir())) == (1, [])


def test_a_spawned_process_evaluates(folder, corpus):
    options = {"max_tokens": 300, "device": "cpu", "threads": 2}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(castref.evaluate, folder, corpus, **options).result() == castref.evaluate(
            folder, corpus, **options
        )


def test_with_nowhere_to_write_it_runs_and_says_that_it_compiles_each_time(folder):
    before = """
from numba.core import caching
def refuse(self):
    raise OSError(30, "Read-only file system")
caching._CacheLocator.ensure_cache_path = refuse"""
    child = command("generate", "--model", folder, "--max-tokens", 2, "--device", "cpu", before=before)
    assert (child.returncode, b"set NUMBA_CACHE_DIR" in child.stderr) == (0, True)


def test_a_refused_rename_keeps_both_files(folder, tmp_path, monkeypatch):
    def in_use(self, target):
        raise PermissionError(13, "Access is denied")

    out = tmp_path / "model.safetensors"
    castref.convert(folder, out, "int8")
    monkeypatch.setattr(Path, "replace", in_use)
    monkeypatch.setattr(tensorfile, "_RENAME_WAITS", ())
    with pytest.raises(CastrefError, match="open in another program; the new file is kept as") as error:
        castref.convert(folder, out, "int4")
    kept = str(error.value).rpartition(" as ")[2]
    assert [open_checkpoint(path).format.name for path in (out, kept)] == ["int8", "int4"]


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def opened(monkeypatch):
    """The files that have been opened for their tensors."""
    files, start = [], tensorfile.TensorFile.__init__

    def noted(self, *arguments, **options):
        start(self, *arguments, **options)
        files.append(self._file)

    monkeypatch.setattr(tensorfile.TensorFile, "__init__", noted)
    return files


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize("kind", ["folder", "cast file"])
def test_a_dropped_checkpoint_closes_its_file_at_once(folder, tmp_path, opened, kind):
    checkpoint = open_checkpoint(folder if kind == "folder" else castref.convert(folder, tmp_path / "out")["out"])
    assert not opened[-1].closed
    del checkpoint
    assert opened[-1].closed


@pytest.mark.usefixtures("no_collections")
def test_a_dropped_model_does_not_keep_its_file_from_being_replaced(folder, tmp_path, opened, monkeypatch):
    def as_on_windows(self, target):
        if any(Path(file.name) == target and not file.closed for file in opened):
            raise PermissionError(13, "Access is denied")
        os.replace(self, target)  # noqa: PTH105

    monkeypatch.setattr(Path, "replace", as_on_windows)
    castref.convert(folder, out := tmp_path / "model.safetensors", "int8")
    cycle = [castref.load(out, "cpu")]
    cycle.append(cycle)
    del cycle
    castref.convert(folder, out, "int4")
    assert open_checkpoint(out).format.name == "int4"


@posix
@pytest.mark.parametrize("name", ["convert", "cast"])
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_while_writing_leaves_the_earlier_file_whole(folder, corpus, tmp_path, run, name, fault):
    out = tmp_path / "model.safetensors"
    castref.convert(folder, out, "int8")
    earlier, size = out.read_bytes(), castref.inspect(folder)["bytes"]
    flags = (name, "--model", folder, "--out", out, *(("--data", corpus, "--tokens", 512) if name == "cast" else ()))
    run(*flags[:4], tmp_path / "warm.safetensors", *flags[5:])  # the child could not save its kernels
    action = "SIG_DFL" if fault == "kill" else "SIG_IGN"  # past the limit a write kills, or fails
    before = f"import resource, signal\nresource.setrlimit(resource.RLIMIT_FSIZE, ({size // 2},) * 2)"
    child = command(*flags, before=f"{before}\nsignal.signal(signal.SIGXFSZ, signal.{action})")
    assert child.returncode == (-signal.SIGXFSZ if fault == "kill" else 1)
    assert fault == "kill" or b"cannot write" in child.stderr
    assert out.read_bytes() == earlier
    run(*flags, *["--resume"] * (name == "cast"))
    assert out.read_bytes() == (tmp_path / "warm.safetensors").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"model.safetensors", "warm.safetensors"}


@posix
@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"num_hidden_layers": 10**9}, (), "num_hidden_layers must be a whole number from 1 to 1,024"),
        ({"vocab_size": 1 << 22, "hidden_size": 1 << 12}, (), "config.json needs floats"),
        ({}, ("--context", 10**12), "more than the model's 320"),
        ({}, ("--threads", 10**6), "from 1 to 1,024"),
        ({}, ("--prompt-file", "/dev/zero"), "NUL bytes"),
    ],
)
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path, changes, flags, message):
    before = "import resource\nresource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)"
    model = tiny.write_model_folder(tmp_path, **changes)
    child = command("generate", "--model", model, "--device", "cpu", *flags, before=before, OPENBLAS_NUM_THREADS="1")
    assert (child.returncode, message in child.stderr.decode()) == (1, True), child.stderr


def test_a_corpus_ten_times_larger_takes_the_same_memory(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("castref.data.passages._LEAST_KEPT", 100_000)
    tokenizer, peaks = Tokenizer(open_checkpoint(folder).text, 264), []
    for copies in (5, 50):
        (tmp_path / "corpus.txt").write_text(tiny.prose(20_000) * copies, "utf-8")
        tracemalloc.start()
        data.CorpusText(tokenizer, tmp_path / "corpus.txt", 32, 8, 2, seed=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_layers_are_factorised_side_by_side_each_on_one_blas_thread():
    meeting = threading.Barrier(2, timeout=30)

    def threads_inside(item):
        meeting.wait()
        return item, {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        assert list(map_layers(threads_inside, range(4))) == [(item, {1}) for item in range(4)]
