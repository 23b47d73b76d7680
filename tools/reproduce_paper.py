"""The main comparison of Lomeli et al. (2026) at a small size: a table, and a plot of NLL against speed-up.

    python tools/reproduce_paper.py --data prose --text wikitext2_valid.txt --folder runs

A standard and a LoPA model are pretrained. Every arm goes on from the checkpoint before their decay, for the same
tokens and at the same rate. Finished arms are kept in the folder, so the script can be run again after a stop.
The sizes are for a GPU.
"""

import argparse
import json
import warnings
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt

import castref
from castref import flops

SIZE, PRETRAINING_TOKENS, CASTING_TOKENS, SCORED_TOKENS = "10M", 20_000_000, 4 << 20, 65_536
# Method, the gate that it starts from, and its keywords for `cast`.
TRAINED = [
    ("Dense control", "standard", {"recipe": "dense"}),
    ("Dense control", "standard", {"recipe": "dense", "seed": 1}),
    ("LoPA, dense", "lopa", {"recipe": "dense"}),
    ("ReLU-fication", "standard", {"recipe": "relu"}),
    ("Swap alone", "standard", {"recipe": "swap"}),
    *(
        (method, start, {"recipe": "paper", "sparsity": sparsity, "gate": gate})
        for method, start, gate in (
            ("Activation Casting", "standard", "standard"),
            ("LoPA Casting", "lopa", "lopa"),
            ("Architecture Casting", "standard", "lopa"),
        )
        for sparsity in (0.75, 0.9)
    ),
    (
        "Architecture Casting, double",
        "standard",
        {"recipe": "paper", "sparsity": 0.9, "gate": "lopa", "up_activation": "rs+"},
    ),
]
# Applied to the first control: the method, and its keywords for `evaluate`.
UNTRAINED = [
    *(
        (f"Top-p, {site}", {"top_p": p, "top_p_site": site})
        for site in ("input", "gate", "product")
        for p in (0.9, 0.8, 0.7, 0.6, 0.5)
    ),
    *(("TEAL", {"teal": sparsity}) for sparsity in (0.2, 0.3, 0.4, 0.5, 0.6)),
]


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.folder = arguments.folder
        self.folder.mkdir(parents=True, exist_ok=True)
        self.training = {"data": arguments.data, "device": arguments.device, "dtype": "f32", "progress": True}
        self.scoring = {"text": arguments.text, "device": arguments.device, "max_tokens": SCORED_TOKENS}

    def start(self, gate: str) -> Path:
        out, undecayed = (self.folder / f"{gate}{part}.safetensors" for part in ("", "-undecayed"))
        if not out.exists():
            sizes = {"size": SIZE, "tokens": PRETRAINING_TOKENS}
            castref.pretrain(out, gate=gate, undecayed=undecayed, resume=_unfinished(out), **sizes, **self.training)
        return undecayed

    def trained(self, index: int) -> Path:
        _, gate, options = TRAINED[index]
        options = options | {"recipe": castref.Recipe.named(options["recipe"]), "tokens": CASTING_TOKENS}
        options |= {"l1": 0.01} if "sparsity" in options else {}  # from 0.001 it would spend the run rising
        return carry_on(self.start(gate), self.folder / f"arm{index}.safetensors", **options, **self.training)

    def rows(self) -> list[dict]:
        rows, standard = [], castref.inspect(self.start("standard"))["config"]
        for index, (method, _, options) in enumerate(TRAINED):
            scored = castref.evaluate(self.trained(index), **self.scoring)
            config = castref.inspect(self.trained(index))["config"]
            lopa = {"rank": config["gate_rank"], "lopa_d_ff": config["d_ff"]} if config["gate_rank"] else {}
            speedup = flops.speedup(standard["d_model"], standard["d_ff"], scored["sparsity"], **lopa)
            setting = f"{options['sparsity']:.0%}" if "sparsity" in options else f"seed {options.get('seed', 0)}"
            rows.append({"method": method, "setting": setting, "speedup": speedup} | scored)
        for method, options in UNTRAINED:
            calibration = self.training["data"] if "teal" in options else None
            scored = castref.evaluate(self.trained(0), calibration_text=calibration, **options, **self.scoring)
            setting = str(options.get("top_p") or options["teal"])
            rows.append({"method": method, "setting": setting, "speedup": scored["flop_speedup"]} | scored)
        return [{key: row[key] for key in ("method", "setting", "nll", "sparsity", "speedup")} for row in rows]


def carry_on(start: Path, out: Path, recipe: castref.Recipe, **options) -> Path:
    """Cast with the recipe's losses and steering, but with pretraining's optimiser and rate."""
    if not out.exists():
        before = castref.inspect(start)["casting"]
        kept = {key: before["recipe"][key] for key in ("optimiser", "weight_decay", "train_embeddings")}
        castref.cast(start, out, recipe=replace(recipe, **kept), lr=before["lr"], resume=_unfinished(out), **options)
    return out


def _unfinished(out: Path) -> bool:
    return out.with_name(out.name + ".resume").exists()


def table(rows: list[dict]) -> str:
    lines = ["| Method | Setting | NLL | Over the control | Gate sparsity | FLOP speed-up |", "|---" * 6 + "|"]
    line = "| {method} | {setting} | {nll:.3f} | {over:+.1%} | {sparsity:.0%} | {speedup:.2f}x |"
    return "\n".join(lines + [line.format(over=row["nll"] / rows[0]["nll"] - 1, **row) for row in rows]) + "\n"


def plot(rows: list[dict], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    trained, control = {method for method, *_ in TRAINED}, rows[0]["nll"]
    for index, method in enumerate(dict.fromkeys(row["method"] for row in rows)):
        points = [(row["speedup"], row["nll"]) for row in rows if row["method"] == method]
        style = {"marker": "oDs^vP*X"[index]} if method in trained else {"marker": ".", "linestyle": ":"}
        axes.plot(*zip(*points, strict=True), label=method, color=f"C{index % 10}", **style)
    axes.axhline(control, color="grey", linewidth=0.7)
    highest = max(row["nll"] for row in rows if row["method"] in trained)
    axes.set(xlabel="FLOP speed-up of the FFNs", ylabel="NLL")
    axes.set_ylim(min(row["nll"] for row in rows) - 0.01, highest + max(0.03, (highest - control) / 3))
    axes.grid(alpha=0.25)
    figure.legend(frameon=False, fontsize=9, loc="outside right upper")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="text to train on")
    parser.add_argument("--text", required=True, help="text to score")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--device", default="auto")
    warnings.filterwarnings("ignore", "the sparsity on held-out text")  # the table shows it
    study = Study(parser.parse_args())
    rows = study.rows()
    (study.folder / "paper.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (study.folder / "paper.md").write_text(table(rows))
    plot(rows, study.folder / "paper.png")
    print(table(rows))


if __name__ == "__main__":
    main()
