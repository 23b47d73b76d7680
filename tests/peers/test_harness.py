"""castref's model for lm-evaluation-harness against the harness's own back end."""

import subprocess
import sys

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import castref
import tiny
from castref.interop.harness import CastrefLM
from castref.model import DEMO

TEXT = "The planets move around the Sun, and the Moon moves around the Earth. People have watched them for ages. " * 3


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = castref.export(DEMO, tmp_path_factory.mktemp("harness") / "demo")["out"]
    return CastrefLM(folder, "cpu", context=40), HFLM(folder, device="cpu", max_length=40, trust_remote_code=True)


def answers(models, kind, *arguments):
    return [getattr(model, kind)([Instance(kind, {}, each, 0) for each in arguments]) for model in models]


def test_likelihoods(models):
    pairs = [("The Moon moves around", " the"), ("The Moon moves around ", "a star"), ("", "The Sun"), (TEXT, "And so")]
    ours, theirs = answers(models, "loglikelihood", *pairs)
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs] == [True, False, False, False]
    ours, theirs = answers(models, "loglikelihood_rolling", (TEXT,), ("Short.",))
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_generation(models):
    ours, theirs = answers(
        models, "generate_until", *((text, {"until": ["."], "max_gen_toks": 12}) for text in (TEXT[:-9], "The"))
    )
    assert ours == theirs
    with pytest.raises(castref.CastrefError, match="num_beams"):
        answers(models, "generate_until", ("The", {"num_beams": 2, "max_gen_toks": 3}))


def test_the_harness_s_command_line_knows_the_model(tmp_path):
    (tmp_path / "rows.txt").write_text(tiny.prose(30), "utf-8")
    task = "task: own\ndataset_path: text\ndataset_kwargs: {data_files: {test: rows.txt}}\ntest_split: test\n"
    (tmp_path / "own.yaml").write_text(
        task + "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: text\n"
    )
    flags = ["--model", "castref", "--model_args", f"model={DEMO}", "--tasks", "own.yaml"]
    out = subprocess.check_output([sys.executable, "-m", "castref.interop.harness", *flags], cwd=tmp_path, text=True)
    assert "word_perplexity" in out
