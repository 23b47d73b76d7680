"""Scores models as lm-evaluation-harness does, on local JSONL files laid out as in MosaicML's llm-foundry.

    python tools/score_tasks.py HuggingFaceTB/SmolLM2-135M cast.safetensors --files piqa.jsonl lambada.jsonl.xz

A line has "query", "choices" and "gold", or "context" and "continuation". The harness is not needed. --bits scores
each graded model at those settings. "hf:" before a model runs it with transformers, in float32, and exports it first
if it is a cast file. That scores many items at once, and so is the quicker way on a GPU, where it takes TF32 products.
"""

import argparse
import itertools
import json
import lzma
import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import castref
from castref.dial import at_bits
from castref.text.likelihood import ContinuationScorer
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.sources import open_checkpoint

Request = tuple[list[int], list[int]]  # the tokens of a context, and of its continuation
Scorer = Callable[[Sequence[Request]], list[tuple[float, bool]]]  # their log-likelihoods, and whether each is greedy
BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}


def task_scores(path: Path, limit: int | None, tokenizer: Tokenizer, score: Scorer) -> dict[str, float]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        rows = [json.loads(line) for line in itertools.islice(file, limit)]

    def request(context: str, continuation: str) -> Request:
        head = tokenizer.encode(context.rstrip(), start=True)
        return head, tokenizer.encode(f"{context} {continuation}", start=True)[len(head) :]

    if "choices" not in rows[0]:
        logs, greedy = zip(*score([request(row["context"], row["continuation"]) for row in rows]), strict=True)
        return {"perplexity": math.exp(-fmean(logs)), "acc": fmean(greedy)}
    found = iter(score([request(row["query"].strip() + "\nAnswer:", each) for row in rows for each in row["choices"]]))
    right, right_by_character = [], []
    for row in rows:
        logs = [next(found)[0] for _ in row["choices"]]
        by_character = [log / len(choice) for log, choice in zip(logs, row["choices"], strict=True)]
        right.append(logs.index(max(logs)) == row["gold"])
        right_by_character.append(by_character.index(max(by_character)) == row["gold"])
    return {"acc": fmean(right), "acc_norm": fmean(right_by_character)}


def castref_scorer(source: str, device: str, bits: float | None) -> Scorer:
    scorer = ContinuationScorer(castref.load(source, device, bits=bits).decoder)
    return lambda requests: list(itertools.starmap(scorer.score, requests))


def transformers_scorer(source: str, device: str, bits: float | None) -> Scorer:
    import torch
    from transformers import AutoModelForCausalLM

    torch.backends.cuda.matmul.allow_tf32 = True
    options = {} if bits is None else {"depth_scale": at_bits(open_checkpoint(source), bits).config.depth_scale}
    local = Path(source).is_dir()  # an export brings its own code; a hub's is not run
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, trust_remote_code=local, **options)
    return partial(score_in_batches, model.requires_grad_(False).to(device))


def score_in_batches(model: Any, requests: Sequence[Request]) -> list[tuple[float, bool]]:
    """Requests of about one length go together. They are padded on the left, so only the last logits are needed."""
    import torch

    inputs = [(context + rest)[-model.config.max_position_embeddings - 1 : -1] for context, rest in requests]
    waiting, found = sorted(range(len(inputs)), key=lambda index: -len(inputs[index])), {}
    while waiting:
        width = len(inputs[waiting[0]])
        count = max(1, BATCH_TOKENS[model.device.type] // width)
        batch, waiting = waiting[:count], waiting[count:]
        ids = torch.tensor([[-1] * (width - len(inputs[i])) + inputs[i] for i in batch], device=model.device)
        mask, last = (ids >= 0).long(), max(len(requests[index][1]) for index in batch)
        options = {"attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(min=0), "use_cache": False}
        for index, logits in zip(batch, model(ids * mask, logits_to_keep=last, **options).logits, strict=True):
            targets = ids.new_tensor(requests[index][1])
            logs = logits[-len(targets) :].log_softmax(-1)
            found[index] = float(logs.gather(1, targets[:, None]).sum()), bool((logs.argmax(-1) == targets).all())
    return [found[index] for index in range(len(inputs))]


def score_model(name: str, arguments: argparse.Namespace, scratch: Path) -> None:
    source = name.removeprefix("hf:")
    checkpoint, open_scorer = open_checkpoint(source), castref_scorer if name == source else transformers_scorer
    tokenizer = Tokenizer(checkpoint.text, checkpoint.config.vocab_size)
    if open_scorer is transformers_scorer and Path(source).is_file():
        source = castref.export(source, scratch / "export")["out"]
    for bits in arguments.bits if checkpoint.config.graded else [None]:
        score = open_scorer(source, arguments.device, bits)
        for file in arguments.files:
            found = task_scores(file, arguments.limit, tokenizer, score)
            print(json.dumps({"model": name, "bits": bits, "task": file.name.split(".")[0]} | found), flush=True)
        del score  # or two models would be in memory at once


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--files", nargs="+", type=Path, required=True)
    parser.add_argument("--bits", nargs="+", type=float, default=[None], help="by default the file's own setting")
    parser.add_argument("--limit", type=int, help="items of each file; by default all")
    parser.add_argument("--device", default="cpu", choices=BATCH_TOKENS)
    given = parser.parse_args()
    for model_name in given.models:
        with tempfile.TemporaryDirectory() as folder:
            score_model(model_name, given, Path(folder))
