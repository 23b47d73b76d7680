"""Reads PEFT's adapter_config.json. What castref would compute differently from PEFT is refused."""

import re
from pathlib import Path
from typing import Any

from castref_engine.checkpoint.textfile import read_json
from castref_engine.errors import CastrefError, check_choice, check_integer, check_number

ADAPTER_CONFIG = "adapter_config.json"
MERGE = "merge the adapter with PEFT's merge_and_unload(), and give the saved model"
_DEFAULTS: dict[str, Any] = {"r": 8, "lora_alpha": 8, "task_type": "CAUSAL_LM", "init_lora_weights": True}
_HONOURED = {
    *("peft_type", "base_model_name_or_path", "revision", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "modules_to_save", "trainable_token_indices"),
    *("lora_bias", *_DEFAULTS),
}
# These act only in training, or show in the tensors that were saved.
_HARMLESS = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "bias", "fan_in_fan_out"),
    *("layers_pattern", "ensure_weight_tying", "megatron_core", "qalora_group_size", "velora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# The other ways to start (PiSSA, OLoRA, LoftQ, ...) change the base's own weights, which the adapter does not hold.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterConfig:
    def __init__(self, folder: Path) -> None:
        self.path = folder / ADAPTER_CONFIG
        self.values = _DEFAULTS | {key: value for key, value in read_json(self.path).items() if value is not None}
        try:
            self._check()
        except CastrefError as error:
            raise CastrefError(f"{self.path}: {error}") from None
        except (TypeError, AttributeError, re.error) as error:
            raise CastrefError(f"{self.path} is damaged ({error}); save the adapter again") from None

    def _check(self) -> None:
        values = self.values
        for key, choices in (("peft_type", ["LORA"]), ("init_lora_weights", _PLAIN_STARTS)):
            if values.get(key) not in choices:
                raise CastrefError(f"{key} {values.get(key)!r:.80} is not supported; {MERGE}")
        check_choice("task_type", values["task_type"], ["CAUSAL_LM"])
        for key in values.keys() - _HONOURED - _HARMLESS:  # PEFT's later options too, which are off by default
            if values[key]:
                raise CastrefError(f"{key:.80} is not supported; {MERGE}")
        for rank in (values["r"], *values.get("rank_pattern", {}).values()):
            check_integer("a rank (r)", rank, 1, 1 << 20)
        for alpha in (values["lora_alpha"], *values.get("alpha_pattern", {}).values()):
            check_number("lora_alpha", alpha, -1e30, 1e30)
        for ids in self._token_ids().values():
            for token in ids:
                check_integer("an entry of trainable_token_indices", token, 0)
        for key in ("rank_pattern", "alpha_pattern"):  # so that a bad pattern fails here
            for pattern in values.get(key, ()):
                _ends_with(pattern, "")
        for key in ("target_modules", "exclude_modules", "modules_to_save"):
            _names(values.get(key, ()), "")

    def copies(self, tensor: str) -> bool:
        """Whether the adapter has its own copy of the module that holds a tensor."""
        return tensor.rpartition(".")[0].endswith(tuple(map(str, self.values.get("modules_to_save", ()))))

    def token_ids(self, module: str) -> list[int]:
        """The tokens whose rows of an embedding or a head were trained whole."""
        by_module = self._token_ids()
        named = (ids for name, ids in by_module.items() if module.endswith(name))
        return list(next(named, next(iter(by_module.values()), ())))  # a tied head follows its embedding

    def _token_ids(self) -> dict[str, Any]:
        stated = self.values.get("trainable_token_indices", {})
        return stated if isinstance(stated, dict) else {"embed_tokens": stated}

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        """Of a module that the adapter has matrices for."""
        if not self._targets(module):
            raise CastrefError(
                f"{self.path} does not target {module}, so PEFT would ignore its matrices; correct target_modules, "
                "exclude_modules or layers_to_transform"
            )
        rank, alpha = self._own("rank_pattern", "r", module), self._own("alpha_pattern", "lora_alpha", module)
        return rank, alpha / (rank**0.5 if self.values.get("use_rslora") else rank)

    def _own(self, exceptions: str, default: str, module: str) -> Any:
        matching = (value for pattern, value in self.values.get(exceptions, {}).items() if _ends_with(pattern, module))
        return next(matching, self.values[default])

    def _targets(self, module: str) -> bool:
        targets, layers = self.values.get("target_modules", "all-linear"), self.values.get("layers_to_transform", [])
        if _names(self.values.get("exclude_modules", ()), module):
            return False
        if targets == "all-linear" or (self.values.get("ensure_weight_tying") and _layer_of(module) is None):
            return True
        if layers != [] and isinstance(targets, list) and module not in targets:
            layers = layers if isinstance(layers, list) else [layers]
            return _names(targets, module) and _layer_of(module) in layers
        return _names(targets, module)


def _layer_of(module: str) -> int | None:
    found = re.search(r"\.(\d+)\.", module)
    return int(found[1]) if found else None


def _names(names: Any, module: str) -> bool:
    """Whether a pattern for the whole name, or a list of endings, names the module."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _ends_with(pattern: str, module: str) -> bool:
    return bool(re.search(rf"(?:^|\.)(?:{pattern})$", module))
