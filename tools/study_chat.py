"""How chat models behave: how often they stop by themselves, how much they repeat, and their NLL by position.

python tools/study_chat.py HuggingFaceTB/SmolLM2-135M-Instruct cast.safetensors --text wikitext2_valid.txt
"""

import argparse
import itertools
import json

import numpy as np

import castref
from castref.data.scoring import text_sequences

FORMS = ("What is {}?", "Describe {} in one sentence.", "Give me three facts about {}.", "Why do people study {}?")
TOPICS = ("a volcano", "inflation", "the Roman Empire", "photosynthesis", "chess", "a black hole", "jazz", "a vaccine")
ANSWER_TOKENS, EDGES = 384, (0, 256, 1024, 4096, 8192)


def answers(model: castref.Model) -> dict[str, float]:
    """Measure a model's answers. ``repeated`` is the share of an answer's runs of four tokens seen earlier in it."""
    stopped, repeated = [], []
    for seed, (form, topic) in enumerate(itertools.product(FORMS, TOPICS)):
        answer = model.stream(form.format(topic), chat=True, max_tokens=ANSWER_TOKENS, seed=seed)
        list(answer)
        runs = [tuple(answer.tokens[i : i + 4]) for i in range(max(1, len(answer.tokens) - 3))]
        stopped.append(answer.finish_reason == "stop")
        repeated.append(1 - len(set(runs)) / len(runs))
    return {"stopped": float(np.mean(stopped)), "repeated": float(np.mean(repeated))}


def nll_by_position(model: castref.Model, text: str, windows: int) -> dict[str, float]:
    losses = np.zeros(EDGES[-1] - 1)
    for window in text_sequences(model.tokenizer, text, EDGES[-1], windows * EDGES[-1]):
        sequence = model.decoder.new_sequence()
        for logits in model.decoder.score(sequence, window[:-1]):
            places = np.arange(sequence.length - len(logits), sequence.length)
            logits -= logits.max(axis=1, keepdims=True)
            losses[places] += np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), window[places + 1]]
    return {f"nll_to_{stop}": float(losses[start:stop].mean() / windows) for start, stop in itertools.pairwise(EDGES)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--text", required=True, help="of at least --windows times 8,192 tokens")
    parser.add_argument("--windows", type=int, default=2)
    arguments = parser.parse_args()
    for name in arguments.models:
        loaded = castref.load(name)
        found = answers(loaded) | nll_by_position(loaded, arguments.text, arguments.windows)
        print(json.dumps({"model": name} | {key: round(value, 3) for key, value in found.items()}), flush=True)
