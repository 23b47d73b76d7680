import pytest
from hypothesis import HealthCheck, settings

from tiny import write_model_folder

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny random Llama in the Hugging Face layout."""
    return write_model_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from tiny import prose

    path = tmp_path_factory.mktemp("text") / "corpus.txt"
    path.write_text(prose(6000), "utf-8")
    return path
