import pytest

import castref
from serving import serving


@pytest.fixture(scope="module")
def model(folder):
    return castref.load(folder, "cpu", threads=1)


@pytest.fixture(scope="module")
def client(model):
    with serving(model, max_body=20_000) as client:
        yield client
