import shutil

import pytest

from castref_engine.errors import CastrefError
from castref_gpu.runtime import cuda_runtime
from cuda_shim import ShimRuntime


@pytest.fixture(scope="session")
def cuda():
    try:
        return cuda_runtime()
    except CastrefError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session", params=["shim", "cuda"])
def runtime(request, tmp_path_factory):
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    if not shutil.which("c++"):
        pytest.skip("the CPU shim needs a C++ compiler")
    return ShimRuntime(tmp_path_factory.mktemp("shim"))
