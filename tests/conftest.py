import platform
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

from castref_engine.errors import CastrefError
from castref_gpu.runtime import cuda_runtime
from cuda_shim import ShimRuntime
from tiny import prose, write_model_folder

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=16)  # for compute-sanitizer
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--multiprocessors", type=int, help="launch as for a GPU with so few, which speeds racecheck up")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny random Llama in the Hugging Face layout."""
    return write_model_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "corpus.txt"
    path.write_text(prose(6000), "utf-8")
    return path


@pytest.fixture(scope="session")
def has_links(tmp_path_factory):
    """Windows refuses symbolic links without a privilege, and Wine 8 reports success and makes none."""
    link = tmp_path_factory.mktemp("links") / "link"
    with suppress(OSError):
        link.symlink_to(link.parent)
    return link.is_symlink()


@pytest.fixture
def links(has_links):
    if not has_links:
        pytest.skip("this system makes no symbolic links")


@pytest.fixture(scope="session")
def cuda(pytestconfig):
    try:
        runtime = cuda_runtime()
    except CastrefError as error:
        pytest.skip(str(error))
    runtime.multiprocessors = pytestconfig.getoption("multiprocessors") or runtime.multiprocessors
    runtime.bandwidth = ShimRuntime.bandwidth  # or no tiny matrix would be worth skipping in
    return runtime


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    if sys.platform == "win32":
        pytest.skip("the CPU shim needs ucontext.h, which Windows lacks")
    if not shutil.which("c++"):
        pytest.skip("the CPU shim needs a C++ compiler")
    made_for = subprocess.check_output(["c++", "-dumpmachine"], text=True).partition("-")[0]
    if {made_for, platform.machine()} == {"x86_64", "aarch64"}:  # under QEMU, the compiler is the host's
        pytest.skip(f"the CPU shim needs a C++ compiler for {platform.machine()}, and this one is for {made_for}")
    return ShimRuntime(tmp_path_factory.mktemp("shim"))


@pytest.fixture(scope="session", params=["shim", "cuda"])
def runtime(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def float32_products(monkeypatch):
    """For tests that hold the trainer to the decoder. With AVX-512 bf16, its products round their inputs."""

    def multiply(self, a, b, out, add):
        out[...] = a @ b + (out if add else 0)

    monkeypatch.setattr("castref.train.ops.cpu.CpuOps._multiply", multiply)
