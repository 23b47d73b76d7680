"""castref's model for lm-evaluation-harness against the harness's own back end."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from transformers import AutoTokenizer, GenerationConfig, LlamaConfig, LlamaForCausalLM

import castref
import tiny
from castref.interop.harness import CastrefLM
from castref.model import DEMO
from castref_engine.checkpoint.castfile import write_cast_file
from serving import serving
from text_cases import TURNS, write_tokenizer

TEXT = "The planets move around the Sun, and the Moon moves around the Earth. People have watched them for ages. " * 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return castref.export(DEMO, tmp_path_factory.mktemp("harness") / "demo")["out"]


@pytest.fixture(scope="module")
def models(folder):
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


def test_the_server_gives_local_completions_our_own_back_end_s_scores(models, folder):
    pairs = [("The Moon moves around", " the"), ("The Moon moves around ", "a star"), ("The Sun is", " a star.")]
    with serving(castref.load(folder, "cpu")) as client:
        options = {"tokenizer": str(folder), "trust_remote_code": True, "max_length": 41}
        remote = LocalCompletionsAPI(base_url=f"{client.base_url}completions", model="any", batch_size=2, **options)
        ours, served = answers([models[0], remote], "loglikelihood", *pairs)
        assert [value for value, _ in served] == pytest.approx([value for value, _ in ours], abs=1e-4)
        assert [greedy for _, greedy in served] == [greedy for _, greedy in ours]
        asked = [(text, {"until": ["."], "max_gen_toks": 12}) for text in ("The Moon", "The")]
        ours, served = answers([models[0], remote], "generate_until", *asked)
        assert ours == served


def test_generation(models):
    ours, theirs = answers(
        models, "generate_until", *((text, {"until": ["."], "max_gen_toks": 12}) for text in (TEXT[:-9], "The"))
    )
    assert ours == theirs
    with pytest.raises(castref.CastrefError, match="num_beams"):
        answers(models, "generate_until", ("The", {"num_beams": 2, "max_gen_toks": 3}))


@pytest.mark.parametrize(("kind", "options"), [("Llama 2", {}), ("byte level", {"think_end_token": "e"})])
def test_another_tokenizer_with_a_chat_template_and_a_penalty(tmp_path, kind, options):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    write_tokenizer(tmp_path, kind, chat_template=refusal + TURNS)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    size = len(AutoTokenizer.from_pretrained(tmp_path))
    model = LlamaForCausalLM(LlamaConfig(vocab_size=size, bos_token_id=2, initializer_range=0.2, **sizes))
    model.generation_config = GenerationConfig(eos_token_id=2, repetition_penalty=1.3)
    model.save_pretrained(tmp_path)
    models = CastrefLM(tmp_path, "cpu", **options), HFLM(str(tmp_path), device="cpu", dtype="float32", **options)

    history = [{"role": role, "content": "Red fox"} for role in ("system", "user", "assistant")]
    with pytest.warns(castref.CastrefWarning, match="system message is left out"):
        texts = [[lm.apply_chat_template(history[:2]), lm.apply_chat_template(history, False)] for lm in models]
    assert texts[0] == texts[1]
    assert models[0].chat_template(True) == models[1].chat_template(True)
    contexts = [*texts[0], "Red 星", "The fox\n"]
    ours, theirs = answers(models, "loglikelihood", *((text, " runs") for text in ("", *contexts)))
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs], abs=1e-3)
    ours, theirs = answers(models, "loglikelihood_rolling", ("Red fox runs",))
    assert ours == pytest.approx(theirs, abs=1e-3)
    stops = (["\n\n"], [" ", "<turn>"], list("aeiou"))
    asked = [(text, {"until": until, "max_gen_toks": 12}) for text in contexts for until in stops]
    ours, theirs = answers(models, "generate_until", *asked)
    assert ours == theirs


def test_the_harness_s_command_line_knows_the_model(tmp_path):
    (tmp_path / "rows.txt").write_text(tiny.prose(30), "utf-8")
    task = "task: own\ndataset_path: text\ndataset_kwargs: {data_files: {test: rows.txt}}\ntest_split: test\n"
    (tmp_path / "own.yaml").write_text(
        task + "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: text\n"
    )
    flags = ["--model", "castref", "--model_args", f"model={DEMO}", "--tasks", "own.yaml"]
    out = subprocess.check_output([sys.executable, "-m", "castref.interop.harness", *flags], cwd=tmp_path, text=True)
    assert "word_perplexity" in out


def test_a_graded_file_is_scored_at_the_bits_given(tmp_path):
    text, table = castref.load(DEMO, "cpu").checkpoint.text, [{"bits": 6, "depth_scale": 0, "kl": 0, "measured": True}]
    config = tiny.config(vocab_size=castref.inspect(DEMO)["config"]["vocab_size"])
    write_cast_file(
        path := tmp_path / "graded", replace(tiny.graded_checkpoint(config), text=text, casting={"dial": table})
    )
    deepest = CastrefLM.create_from_arg_string(f"model={path},device=cpu,bits=6")
    models = [deepest, CastrefLM(castref.load(path, "cpu", bits=6)), CastrefLM(path, "cpu")]
    given, loaded, usual = answers(models, "loglikelihood", ("The Moon moves around", " the Earth"))
    assert given == loaded != usual
    with pytest.raises(castref.CastrefError, match="already loaded"):
        CastrefLM(castref.load(path, "cpu"), bits=6)
