"""Tiny tokenizers of the kinds that real models have, as Hugging Face folders."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import tiny

PROSE = "Red fox runs far.\n\nThe fox, café 星星 ሀለ 😀 runs. Red star 星.\n"
SPECIAL = ["<unk>", "<s>", "</s>", "<turn>"]
TURNS = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": TURNS}
# The way in which each writes spaces, and its tokenizer_config.json.
KINDS = {
    "byte level": ("bytes", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "Mistral": ("first", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "Phi-3": ("prepended", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "Gemma": ("none", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "Llama 2": ("prepended", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    "legacy Llama": ("prepended", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
    "unspaced Llama": ("first", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
}


def byte_level():
    """Some of its tokens end inside a character."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    inner.train_from_iterator([PROSE], trainers.BpeTrainer(vocab_size=290, special_tokens=SPECIAL, **options))
    return inner


def sentencepiece(spaces):
    words = ["▁Red", "▁fox", "▁runs", "Red", "fox", "far.", "▁▁"]
    merges = list(dict.fromkeys((word[:i], word[i]) for word in words for i in range(1, len(word))))
    names = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁é", *map(chr, range(33, 127))]
    vocab = {name: i for i, name in enumerate(dict.fromkeys(names + [a + b for a, b in merges]))}
    inner = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if spaces == "first":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prepend = [normalizers.Prepend("▁")] if spaces == "prepended" else []
        inner.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")])
    strip = [] if spaces == "none" else [decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
    inner.add_special_tokens(SPECIAL)
    return inner


def write_tokenizer(folder, kind, **settings):
    spaces, stated = KINDS[kind]
    inner = byte_level() if spaces == "bytes" else sentencepiece(spaces)
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    inner.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(tiny.HF_CONFIG))
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | stated | settings))
    return folder
