import pytest

from castref_gpu.decoder import CudaDecoder


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    """So that short texts reach cuBLAS as well as the steps."""
    monkeypatch.setattr(CudaDecoder, "short", 6)
