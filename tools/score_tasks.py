"""Scores models with lm-evaluation-harness on local JSONL files, as laid out in MosaicML's llm-foundry.

    python tools/score_tasks.py hf:HuggingFaceTB/SmolLM2-135M cast.safetensors --files piqa.jsonl lambada.jsonl.xz

A line has "query", "choices" and "gold", or "context" and "continuation". "hf:" takes the harness's own back end,
in float32. It also runs a cast's export, which scores many items at once and so is the quicker way on a GPU.
"""

import argparse
import itertools
import json
import lzma
from pathlib import Path

import lm_eval
from datasets import Dataset

from castref.interop.harness import CastrefLM


def task(path: Path, limit: int | None) -> dict:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        rows = [json.loads(line) for line in itertools.islice(file, limit)]
    common = {"task": path.name.split(".")[0], "test_split": "test"}
    common["custom_dataset"] = lambda **_: {"test": Dataset.from_list(rows)}
    if "choices" not in rows[0]:
        texts = {"doc_to_text": "context", "doc_to_target": lambda row: " " + row["continuation"]}
        return common | texts | {"output_type": "loglikelihood"}
    texts = {"doc_to_text": lambda row: row["query"].strip() + "\nAnswer:", "doc_to_choice": "choices"}
    return common | texts | {"doc_to_target": "gold", "output_type": "multiple_choice"}


def scores(name: str, files: list[Path], limit: int | None, device: str) -> dict:
    if name.startswith("hf:"):
        from lm_eval.models.huggingface import HFLM

        source, batch = name.removeprefix("hf:"), 8 if device == "cpu" else 64
        local = Path(source).is_dir()  # an export brings its own code; a hub's is not run
        model = HFLM(source, device=device, dtype="float32", batch_size=batch, trust_remote_code=local)
    else:
        model = CastrefLM(name, device=device)
    results = lm_eval.simple_evaluate(model, tasks=[task(file, limit) for file in files], bootstrap_iters=0)["results"]
    return {
        each: {key.removesuffix(",none"): value for key, value in found.items() if isinstance(value, float)}
        for each, found in results.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--files", nargs="+", type=Path, required=True)
    parser.add_argument("--limit", type=int, help="items of each file; by default all")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    arguments = parser.parse_args()
    for given in arguments.models:
        found = scores(given, arguments.files, arguments.limit, arguments.device)
        print(json.dumps({"model": given} | found), flush=True)
