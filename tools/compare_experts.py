"""The paper's comparison on a small top-2-of-8 mixture: casting its experts or its router, against top-1 routing.

    python tools/compare_experts.py --data prose --text wikitext2_valid.txt --folder runs

Every arm goes on from the checkpoint before the decay, on equal tokens. Prints a JSON line for each. FLOPs are those
of the router and the experts taken, as a share of the control's.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from reproduce_paper import carry_on

import castref
from castref import flops
from castref.train.losses import LoadBalance


def rising_evenly(progress: float, goal: float) -> float:
    return 0.5 + (goal - 0.5) * min(1.0, progress / 0.6)


def balanced(name: str) -> castref.Recipe:
    return replace(recipe := castref.Recipe.named(name), losses=(*recipe.losses, LoadBalance()))


ARMS = {
    "top-2": {"recipe": balanced("dense")},
    "top-1": {"recipe": balanced("dense"), "active_experts": 1},
    "top-2, experts cast by L1": {"recipe": balanced("paper"), "sparsity": 0.9, "l1": 0.01},
    "top-2, experts cast by thresholds": {
        "recipe": replace(balanced("swap"), control="threshold", target=rising_evenly),
        "sparsity": 0.9,
    },
    "router cast": {"recipe": castref.Recipe.named("dense"), "router_sparsity": 0.75},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="text to train on")
    parser.add_argument("--text", required=True, help="text to score")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--size", default="200k", help="the parameters that a token uses")
    parser.add_argument("--tokens", type=int, default=3 << 20, help="of pretraining; each arm takes a third as many")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    start, common = arguments.folder / "undecayed.safetensors", {"data": arguments.data, "device": arguments.device}
    if not (out := arguments.folder / "mixture.safetensors").exists():
        castref.pretrain(out, size=arguments.size, experts=8, tokens=arguments.tokens, undecayed=start, **common)
    config = castref.inspect(start)["config"]

    def cost(experts: float, sparsity: float) -> float:
        return (
            8 * config["d_model"] + experts * flops.multiply_adds(config["d_model"], config["d_ff"] / 8, sparsity).total
        )

    for index, (name, options) in enumerate(ARMS.items()):
        out = carry_on(
            start, arguments.folder / f"arm{index}.safetensors", tokens=arguments.tokens // 3, **options, **common
        )
        scored = castref.evaluate(out, arguments.text, max_tokens=32_768, device=arguments.device)
        record = {key: round(scored[key], 3) for key in ("nll", "sparsity", "experts_per_token")}
        share = cost(scored["experts_per_token"], scored["sparsity"]) / cost(2, 0)
        print(json.dumps({"arm": name} | record | {"flops": round(share, 3)}), flush=True)


if __name__ == "__main__":
    main()
