"""Times a `distill` step on the CPU in turn with the same step in eager PyTorch, all of it in bf16.

python tools/compare_training.py --model HuggingFaceTB/SmolLM2-135M
"""

import argparse
import json
import time
from dataclasses import replace
from statistics import median

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.ops.choice import open_ops
from castref.train.planning import LENGTH, TRAINING, make_plan
from castref.train.recipes import Recipe
from castref.train.trainer import Plan, Trainer
from castref_engine.checkpoint.sources import open_checkpoint


class Gate(torch.nn.Module):
    """The rs+ activation in PyTorch, with a fixed threshold, which spares PyTorch the search for one."""

    def forward(self, g: torch.Tensor) -> torch.Tensor:
        return functional.silu(g) * (g > 0.5)


def torch_step(model: str, plan: Plan):
    student, teacher = (AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16) for _ in range(2))
    for layer in student.model.layers:
        layer.mlp.act_fn = Gate()
    student.model.embed_tokens.requires_grad_(False)
    student.lm_head.requires_grad_(False)
    optimiser = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], plan.learning_rate, fused=True)

    def step(tokens: np.ndarray) -> None:
        optimiser.zero_grad()
        for batch in torch.tensor(tokens[:, :-1]).split(plan.micro_batch):
            with torch.no_grad():
                theirs = teacher(batch, output_hidden_states=True, use_cache=False)
            ours = student(batch, output_hidden_states=True, use_cache=False)
            logs = (result.logits.flatten(0, 1).log_softmax(1) for result in (ours, theirs))
            pairs = zip(ours.hidden_states[1:], theirs.hidden_states[1:], strict=True)
            errors = torch.stack([((x - y).square().sum(2) / y.square().sum(2)).mean() for x, y in pairs])
            (functional.kl_div(*logs, reduction="batchmean", log_target=True) + 20 * errors.mean()).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimiser.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    source, ops = open_checkpoint(arguments.model), open_ops("cpu", arguments.threads)
    configs = replace(source.config, activation="rs+"), source.config
    student, teacher = (Network(Parameters(ops, config, source.read_float)) for config in configs)
    plan = replace(make_plan(131_072, LENGTH, "cpu", TRAINING), learning_rate=1e-4, sparsity=0.9)
    steps = Trainer(student, teacher, Recipe.named("distill"), plan).step, torch_step(arguments.model, plan)
    speeds, random = [], np.random.default_rng(0)
    for _ in range(1 + arguments.rounds):  # the first warms up
        tokens = random.integers(source.config.vocab_size, size=(plan.sequences, plan.length + 1))
        speeds.append([])
        for step in steps:
            started = time.perf_counter()
            step(tokens)
            speeds[-1].append(plan.step_tokens / (time.perf_counter() - started))
    ours, theirs = map(median, zip(*speeds[1:], strict=True))
    print(json.dumps({"castref_tokens_per_s": ours, "torch_tokens_per_s": theirs, "ratio": ours / theirs}))


if __name__ == "__main__":
    main()
