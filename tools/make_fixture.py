"""Writes the test fixture of the current format version. A version's fixture is made once, and never again.

PYTHONPATH=tests python tools/make_fixture.py
"""

import json
from dataclasses import replace
from pathlib import Path

import tiny
from castref.text.tokenizer import Tokenizer
from castref_engine.checkpoint.base import TextAssets
from castref_engine.checkpoint.castfile import FORMAT_VERSION, write_cast_file
from castref_engine.config import RopeScaling

path = Path(__file__).parent.parent / f"tests/fixtures/version{FORMAT_VERSION}.safetensors"
if path.exists():
    raise SystemExit(f"{path} exists")
config = tiny.config(
    vocab_size=260, n_layers=1, gate_rank=5, up_activation="rs+", rope_scaling=RopeScaling("linear", 2.0)
)
text = TextAssets(tiny.byte_tokenizer().to_str(), tiny.TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"}, 256, (257,))
checkpoint = replace(tiny.checkpoint(config, "int4", threshold=0.1), text=text, casting={"tokens": 0, "data": "random"})
write_cast_file(path, checkpoint)
messages = [{"role": "user", "content": "héllo"}]
tokens = Tokenizer(text, config.vocab_size).encode_chat(messages)
logits = tiny.reference_logits(checkpoint, tokens)[-1].round(3).tolist()
expected = {"messages": messages, "tokens": tokens, "logits": logits, "casting": checkpoint.casting}
path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
