from contextlib import contextmanager

import pytest

import castref
from chat_cases import follow, load_family
from serving import serving


@pytest.fixture(scope="module")
def model(folder):
    return castref.load(folder, "cpu", threads=1)


@pytest.fixture(scope="module")
def client(model):
    with serving(model, max_body=20_000) as client:
        yield client


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Serves a model that writes a given text, wherever its grammar lets it."""

    @contextmanager
    def serve(family, text, **options):
        model = load_family(tmp_path / family, family)
        with monkeypatch.context() as patch, serving(model, **options) as client:
            follow(patch, model.tokenizer, text)
            yield client

    return serve
