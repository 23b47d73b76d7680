"""Scores models with lm-evaluation-harness on local JSONL files, as laid out in MosaicML's llm-foundry.

    python tools/score_tasks.py hf:HuggingFaceTB/SmolLM2-135M cast.safetensors --files piqa.jsonl lambada.jsonl.xz

A line has "query", "choices" and "gold", or "context" and "continuation". "hf:" takes the harness's own back end.
"""

import argparse
import itertools
import json
import lzma
from pathlib import Path

import lm_eval
from datasets import Dataset

from castref.interop.harness import CastrefLM


def task(path: Path, limit: int) -> dict:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        rows = [json.loads(line) for line in itertools.islice(file, limit)]
    common = {"task": path.name.split(".")[0], "test_split": "test"}
    common["custom_dataset"] = lambda **_: {"test": Dataset.from_list(rows)}
    if "choices" not in rows[0]:
        texts = {"doc_to_text": "context", "doc_to_target": lambda row: " " + row["continuation"]}
        return common | texts | {"output_type": "loglikelihood"}
    texts = {"doc_to_text": lambda row: row["query"].strip() + "\nAnswer:", "doc_to_choice": "choices"}
    return common | texts | {"doc_to_target": "gold", "output_type": "multiple_choice"}


def scores(name: str, files: list[Path], limit: int) -> dict:
    if name.startswith("hf:"):
        from lm_eval.models.huggingface import HFLM

        model = HFLM(name[3:], device="cpu", dtype="float32", batch_size=8)
    else:
        model = CastrefLM(name)
    results = lm_eval.simple_evaluate(model, tasks=[task(file, limit) for file in files], bootstrap_iters=0)["results"]
    return {
        each: {key.removesuffix(",none"): value for key, value in found.items() if isinstance(value, float)}
        for each, found in results.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--files", nargs="+", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=300, help="items of each file")
    arguments = parser.parse_args()
    for given in arguments.models:
        print(json.dumps({"model": given} | scores(given, arguments.files, arguments.limit)), flush=True)
