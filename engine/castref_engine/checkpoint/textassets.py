"""Reads a folder's tokenizer, chat templates and generation settings, from the files that transformers reads."""

import json
import re
from pathlib import Path
from typing import Any

from castref_engine.checkpoint.base import TextAssets
from castref_engine.checkpoint.textfile import read_json, read_text
from castref_engine.errors import CastrefError

TEXT_FILES = (  # every one that is read here
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# The settings of generation_config.json that change the text, and the values at which they do nothing.
_GENERATION_SETTINGS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("do_sample", "temperature", "top_k", "top_p", "max_new_tokens"), ()),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), (0,)),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("stop_strings", "bad_words_ids", "force_words_ids", "sequence_bias", "constraints"), ([],)),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "dola_layers"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("top_h", "max_time", "watermarking_config"), ()),
    "num_beams": (1,),
    "max_length": (20,),  # which old versions of transformers wrote into every config
}
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# The names that a tokenizer's class has where the files give none.
_CLASS_NAMES = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
# For these, transformers takes tokenizer.json as it is, whatever class is stated.
_FILE_DECIDES = ("mistral", "mixtral", "ministral", "phi3", "phimoe", "granite", "granitemoe", "olmo2", "olmo3")

Token = dict[str, Any]  # the keywords of a `tokenizers.AddedToken`


def read_text_assets(model: Path, config: dict[str, Any], folder: Path) -> TextAssets:
    """``config`` is the model's config.json. ``folder`` is the model's own, or that of an adapter.

    An adapter that has no tokenizer.json takes its base's, and also the base's settings and templates if it has none.
    """
    generation_file = model / "generation_config.json"
    generation = read_json(generation_file) if generation_file.is_file() else config
    vocabulary = folder if (folder / "tokenizer.json").is_file() else model
    settings_folder = folder if (folder / "tokenizer_config.json").is_file() else vocabulary
    try:
        templates = _templates(folder) or _templates(vocabulary)
        tokenizer, names = _tokenizer(read_text(vocabulary / "tokenizer.json"), settings_folder, config)
    except (CastrefError, OSError):
        raise
    except Exception as error:  # any value of these files may be of any type, and the library raises a plain Exception
        raise CastrefError(
            f"{folder}: tokenizer_config.json, special_tokens_map.json or added_tokens.json has a malformed token or "
            f"template ({error!r:.200}); mend it, or download the model again"
        ) from None
    end_ids: list[Any] = []
    for ids in (config.get("eos_token_id"), generation.get("eos_token_id")):
        end_ids += [token for token in (ids if isinstance(ids, list) else [ids]) if token not in (None, -1, *end_ids)]
    bos_id = config.get("bos_token_id", generation.get("bos_token_id"))
    return TextAssets(
        tokenizer=tokenizer,
        chat_template=templates.pop("default", None),
        special_tokens=names,
        bos_id=None if bos_id == -1 else bos_id,  # as some configs spell "none"
        end_ids=tuple(end_ids),
        named_templates=templates,
        generation={
            key: generation[key]
            for key, idle in _GENERATION_SETTINGS.items()
            if generation.get(key) not in (None, *idle)
        },
    )


def _templates(folder: Path) -> dict[str, Any]:
    """By name. Any template in a file of its own sets aside all those of tokenizer_config.json."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in sorted((folder / "additional_chat_templates").glob("*.jinja"))}
    if found := {name: text for name, file in files.items() if (text := read_text(file))}:
        return {name: text.replace("\r\n", "\n") for name, text in found.items()}
    if (stated := read_json(folder / "tokenizer_config.json").get("chat_template")) is None:
        return {}
    if isinstance(stated, list):
        return {entry["name"]: entry["template"] for entry in stated}
    return dict(stated) if isinstance(stated, dict) else {"default": stated}


def _tokenizer(text: str | None, folder: Path, config: dict[str, Any]) -> tuple[str | None, dict[str, str]]:
    """The text of a tokenizer.json with what the folder's other files add to it, and the named tokens."""
    settings = read_json(folder / "tokenizer_config.json")
    own = _added_tokens_in(text or "")
    kind = str(settings.get("tokenizer_class") or config.get("tokenizer_class")).removesuffix("Fast")
    kind = "" if config["model_type"] in _FILE_DECIDES else kind
    known = {token["content"] for token in (own or {}).values()}
    implied = {name: token for name, token in _CLASS_NAMES.get(kind, {}).items() if token in known}
    named, listed = _stated_tokens(folder, implied | settings, own or {})
    names = {name: token["content"] for name, token in named.items()}
    if text is None or own is None:  # whoever first needs the tokenizer reports that
        return text, names

    wanted: dict[str, Token] = {}
    for token in listed:
        is_named = token["content"] in names.values() and (kind in _CLASS_NAMES or token not in own.values())
        wanted.setdefault(token["content"], token | {"special": True} if is_named else token)
    extra = [token for token in wanted.values() if token not in own.values()]
    sentencepiece = kind == "LlamaTokenizer" and re.search(r'"byte_fallback":\s*true', text)
    if not extra and not sentencepiece:
        return text, names

    import tokenizers  # most folders need no change, and parsing a large vocabulary takes a second

    try:
        inner = tokenizers.Tokenizer.from_str(text)
    except Exception:
        return text, names
    if sentencepiece:
        _follow_llama_settings(inner, settings)
    inner.add_tokens([tokenizers.AddedToken(**token) for token in extra])
    return inner.to_str(), names


def _stated_tokens(
    folder: Path, settings: dict[str, Any], own: dict[int, Token]
) -> tuple[dict[str, Token], list[Token]]:
    """The named tokens, and every added token in the order in which new ones get their ids.

    Of two with the same content, the first counts. ``own`` are those of tokenizer.json, by id.
    """
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    older: dict[str, Any] = {}
    if "added_tokens_decoder" not in settings:  # which replaced the two older files
        older = read_json(folder / "special_tokens_map.json")
    stated = dict.fromkeys(_STANDARD_NAMES) | settings | older
    stated = {name: token for name, token in stated.items() if name.endswith("_token")}
    unnamed: list[Token] = []
    for more in (extra, older.get("extra_special_tokens") or []):
        if isinstance(more, dict):
            stated |= more
        else:
            unnamed += [_token(token, special=True) for token in more]
    named = {
        name: _token(token, special=True) for name, token in stated.items() if token and isinstance(token, str | dict)
    }
    if "added_tokens_decoder" in settings:
        by_id = {int(id_): _token(token) for id_, token in settings["added_tokens_decoder"].items()}
    else:
        special = {token["content"] for token in (*named.values(), *unnamed)}
        ids = read_json(folder / "added_tokens.json")
        by_id = {id_: _token(content, special=content in special) for content, id_ in ids.items()} | own
    unnamed = unnamed or [_token(token, special=True) for token in older.get("additional_special_tokens") or []]
    return named, [*(by_id[id_] for id_ in sorted(by_id)), *own.values(), *named.values(), *unnamed]


def _token(stated: Any, special: bool = False) -> Token:
    stated = stated if isinstance(stated, dict) else {"content": stated}
    if not isinstance(stated["content"], str):
        raise TypeError(f"{stated['content']!r} is not text")
    special = special or stated.get("special", False)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"content": stated["content"], "special": special} | {key: stated.get(key, flags[key]) for key in flags}


def _added_tokens_in(tokenizer: str) -> dict[int, Token] | None:
    """By id, or None if the file is damaged. The megabytes of vocabulary are not parsed."""
    found = re.search(r'"added_tokens"\s*:\s*(?=\[)', tokenizer)
    try:
        tokens = json.JSONDecoder().raw_decode(tokenizer, found.end())[0] if found else []
        return {token["id"]: _token(token) for token in tokens}
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _follow_llama_settings(inner: Any, settings: dict[str, Any]) -> None:
    """Llama's class takes only the vocabulary from tokenizer.json. Its settings say which texts get a leading space."""
    from tokenizers import decoders, pre_tokenizers

    spaced = settings.get("add_prefix_space") is not False
    scheme = "never" if not spaced else "always" if settings.get("legacy") else "first"
    inner.normalizer, inner.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if spaced else steps)
