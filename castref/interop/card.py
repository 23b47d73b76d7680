"""The model card of an export: how to load it, and what the cast cost."""

from collections.abc import Mapping

from castref.quality import sound_figures
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.hub import HUB_ID

_ROWS = {
    "read": "Weights read for a token, as a share of the original's layers",
    "sparsity": "Share of the FFN's units skipped",
    "kl": "KL divergence from the original, in nats a token",
    "top1": "Share of tokens with the original's first choice",
    "nll": "NLL, in nats a token",
    "nll_against": "The original's NLL",
}
_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- castref
---

# A model exported by castref

{origin}castref skips the weights that a token does not need.
transformers computes the same function, but reads them all.

```bash
castref generate --model OWNER/NAME --prompt "The history of astronomy"
```

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("OWNER/NAME", trust_remote_code=True)
```

## Quality

{quality}
"""


def model_card(checkpoint: Checkpoint) -> str:
    """The text of README.md. It is made to be published, so it leaves out the text's name and absolute paths."""
    casting = checkpoint.casting or {}
    teacher = casting.get("teacher")
    named = HUB_ID.fullmatch(str(teacher.get("name"))) if isinstance(teacher, Mapping) else None
    origin = f"It was cast from `{named['repo']}`, whose licence applies.\n\n" if named else ""
    return _CARD.format(origin=origin, quality=_quality(casting))


def _quality(casting: Mapping[str, object]) -> str:
    figures, paragraphs = sound_figures(casting.get("quality")), []
    if figures.get("ruined") or casting.get("timing_only"):
        paragraphs.append("**This cast is far from its original, and its text will be poor.**")
    if rows := [f"| {label} | {figures[key]:.3f} |" for key, label in _ROWS.items() if key in figures]:
        amount = f"{figures['tokens']:,.0f} tokens of " if "tokens" in figures else ""
        paragraphs.append(f"Measured on {amount}held-out text when the cast was made.")
        paragraphs.append("\n".join(["| Figure | Value |", "|---|---|", *rows]))
    else:
        paragraphs.append("None is recorded for these weights. `castref evaluate --against ORIGINAL` measures it.")
    return "\n\n".join(paragraphs)
