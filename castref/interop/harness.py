"""The model "castref" for lm-evaluation-harness. Running this module is `lm_eval`, with that model known.

python -m castref.interop.harness --model castref --model_args model=cast.safetensors --tasks piqa
"""

import sys
from typing import Any

import numpy as np

from castref import extras
from castref.model import Model, check_loaded_with, load
from castref.progress import progress_bar
from castref.text.generation import Generation, shared_length
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError
from castref_engine.sampling import broken_logits

try:
    extras.require("eval")
except CastrefError as error:
    if __name__ == "__main__":
        sys.exit(f"castref: error: {error}")
    raise

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs


@register_model("castref")
class CastrefLM(TemplateLM):
    """It takes requests one at a time, whatever the batch size, and keeps the cache between those that start alike."""

    def __init__(
        self,
        model: Source | Model,
        device: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        kv_dtype: str = "auto",
    ) -> None:
        super().__init__()
        device = "auto" if device == "cuda:0" else device  # the harness's default, which it passes on any machine
        if not isinstance(model, Model):
            model = load(model, device, threads, context=context, kv_dtype=kv_dtype)
        check_loaded_with(model, kv_dtype)
        self._model = model
        self._sequence, self.max_length = self._model.decoder.new_sequence(), self._model.decoder.context
        self._held: list[int] = []
        print(f"castref: running on {self._model.decoder.description}", file=sys.stderr)

    @property
    def eot_token_id(self) -> int:
        if (token := self._model.tokenizer.start_id) is None:
            raise CastrefError("the model has no start or end token to put before a text")
        return token

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        return self._model.tokenizer.encode(string, start=add_special_tokens is not False)

    def _loglikelihood_tokens(
        self, requests: Any, disable_tqdm: bool = False, **options: Any
    ) -> list[tuple[float, bool]]:
        results = []
        for key, context, continuation in progress_bar(not disable_tqdm, "scoring", iterable=requests):
            results.append(self._score(context, continuation))
            self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        if not 0 < len(continuation) <= self.max_length:
            raise CastrefError(f"a continuation needs 1 to {self.max_length:,} tokens; got {len(continuation):,}")
        decoder, inputs = self._model.decoder, (context + continuation)[-self.max_length - 1 : -1]
        unscored = len(inputs) - len(continuation)
        self._sequence.truncate(shared_length(self._held[: self._sequence.length], inputs[:unscored]))
        self._held = inputs
        if self._sequence.length < unscored:
            decoder.prefill(self._sequence, inputs[self._sequence.length : unscored])
        total, greedy, targets = 0.0, True, iter(continuation)
        for logits in decoder.score(self._sequence, inputs[unscored:]):
            if not np.isfinite(logits).all():
                raise broken_logits()
            for row, target in zip(logits - logits.max(axis=1, keepdims=True), targets, strict=False):
                total += float(row[target] - np.log(np.exp(row).sum(dtype=np.float64)))
                greedy &= int(row.argmax()) == target
        return total, greedy

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        results = []
        for request in progress_bar(not disable_tqdm, "scoring", iterable=requests):
            windows = utils.get_rolling_token_windows(
                self.tok_encode(*request.args), self.eot_token_id, self.max_length, 1
            )
            results.append(sum(self._score(*utils.make_disjoint_window(window))[0] for window in windows))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        results = []
        for request in progress_bar(not disable_tqdm, "generating", iterable=requests):
            asked = dict(normalize_gen_kwargs(request.args[1]))
            count, stop, sampled = asked.pop("max_gen_toks"), asked.pop("until"), asked.pop("do_sample")
            if unknown := sorted(asked.keys() - {"temperature", "top_k", "top_p", "seed"}):
                raise CastrefError(f"castref does not support the generation setting {unknown[0]}")
            if count >= self.max_length:
                raise CastrefError(f"{count:,} new tokens leave no room in the context of {self.max_length:,}")
            prompt = self._model.tokenizer.encode_prompt(request.args[0])[count - self.max_length :]
            options = {"temperature": float(sampled), "max_tokens": count, "stop": list(filter(None, stop))} | asked
            results.append(
                "".join(Generation(self._model.decoder.new_sequence(), self._model.tokenizer, prompt, **options))
            )
            self.cache_hook.add_partial("generate_until", request.args, results[-1])
        return results


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
