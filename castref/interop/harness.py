"""The model "castref" for lm-evaluation-harness. Running this module is `lm_eval`, with that model known.

python -m castref.interop.harness --model castref --model_args model=cast.safetensors --tasks piqa
"""

import hashlib
import sys
import warnings
from typing import Any

from castref import extras
from castref.model import Model, check_loaded_with, load
from castref.progress import progress_bar
from castref.text.generation import Generation
from castref.text.likelihood import ContinuationScorer
from castref.text.messages import checked_messages, checked_variables
from castref.text.replies.parser import Part
from castref.text.settings import SAMPLING_KEYS, settle
from castref.text.template import TemplateFailed, chosen_template, render
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefError, CastrefWarning

try:
    extras.require("eval")
except CastrefError as error:
    if __name__ == "__main__":
        sys.exit(f"castref: error: {error}")
    raise

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, has_bos_prefix, normalize_gen_kwargs, postprocess_generated_text

_TRANSFORMERS_TOP_K = 50  # where neither a task nor the model states one


@register_model("castref")
class CastrefLM(TemplateLM):
    """It takes requests one at a time, whatever the batch size, and keeps the cache between those that start alike.

    The arguments from ``add_bos_token`` to ``think_end_token`` are those of the harness's Hugging Face back end.
    """

    def __init__(
        self,
        model: Source | Model,
        device: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        kv_dtype: str = "auto",
        add_bos_token: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        bits: float | None = None,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise CastrefError("enable_thinking needs think_end_token, so that only the answer is scored")
        device = "auto" if device == "cuda:0" else device  # the harness's default, which it passes on any machine
        if not isinstance(model, Model):
            model = load(model, device, threads, context=context, kv_dtype=kv_dtype, bits=bits)
        check_loaded_with(model, kv_dtype, bits)
        self._model = model
        self._scorer, self.max_length = ContinuationScorer(model.decoder), model.decoder.context
        self._add_bos_token, self._variables = add_bos_token is not False, checked_variables(chat_template_args)
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking
        self._think_end = int(str(think_end_token)) if str(think_end_token).isdigit() else think_end_token
        print(f"castref: running {model.description}", file=sys.stderr)

    @property
    def eot_token_id(self) -> int:
        return self._named_token("eos_token")

    @property
    def prefix_token_id(self) -> int:
        return self._named_token("bos_token", "eos_token")

    def _named_token(self, *names: str) -> int:
        """The first that the tokenizer has of these, which the harness prefers to config.json's ids."""
        tokenizer = self._model.tokenizer
        token = next((tokenizer.named_ids[name] for name in names if name in tokenizer.named_ids), tokenizer.start_id)
        if token is None:
            raise CastrefError("the model has no start or end token to put before a text")
        return token

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of requests, which depend on the template and its variables."""
        assets = self._model.tokenizer.assets
        described = repr((assets.chat_templates, assets.special_tokens, self._variables))
        return f"castref-{hashlib.sha256(described.encode(errors='replace')).hexdigest()[:16]}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the harness's record of the run. A name also chooses the template that is applied."""
        if isinstance(chat_template, str) and len(self._model.tokenizer.assets.chat_templates) > 1:
            self._variables["chat_template"] = chat_template
        return chosen_template(self._model.tokenizer.assets, self._variables) if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        assets, messages = self._model.tokenizer.assets, checked_messages(chat_history)
        variables = self._variables | {"continue_final_message": not add_generation_prompt}
        try:
            return render(assets, messages, variables)
        except TemplateFailed as error:  # the harness's own back end takes this to mean that there is no system role
            text = render(assets, [message for message in messages if message["role"] != "system"], variables)
            warnings.warn(f"{error}; the system message is left out", CastrefWarning, stacklevel=2)
            return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        tokenizer = self._model.tokenizer
        if add_special_tokens is None:  # a chat template may have written the start token already
            started = has_bos_prefix(string, tokenizer.decode([self.prefix_token_id], special=True))
            add_special_tokens = self._add_bos_token and not started
        return tokenizer.encode(string, start=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: Any, disable_tqdm: bool = False, **options: Any
    ) -> list[tuple[float, bool]]:
        results = []
        for key, context, continuation in progress_bar(not disable_tqdm, "scoring", iterable=requests):
            results.append(self._scorer.score(context, continuation))
            self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        results = []
        for request in progress_bar(not disable_tqdm, "scoring", iterable=requests):
            windows = utils.get_rolling_token_windows(
                self.tok_encode(*request.args), self.prefix_token_id, self.max_length, 1
            )
            results.append(sum(self._scorer.score(*utils.make_disjoint_window(window))[0] for window in windows))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        results = []
        for request in progress_bar(not disable_tqdm, "generating", iterable=requests):
            results.append(self._generate(*request.args))
            self.cache_hook.add_partial("generate_until", request.args, results[-1])
        return results

    def _generate(self, context: str, settings: dict[str, Any]) -> str:
        tokenizer, asked = self._model.tokenizer, dict[str, Any](normalize_gen_kwargs(settings))
        count, until, sampled = asked.pop("max_gen_toks"), asked.pop("until"), asked.pop("do_sample")
        if unknown := sorted(asked.keys() - {*SAMPLING_KEYS, "seed"}):
            raise CastrefError(f"castref does not support the generation setting {unknown[0]}")
        if count >= self.max_length:
            raise CastrefError(f"{count:,} new tokens leave no room in the context of {self.max_length:,}")
        started = has_bos_prefix(context, tokenizer.assets.special_tokens.get("bos_token"))
        prompt = tokenizer.encode(context, start=self._add_bos_token and not started) or [self.prefix_token_id]
        given = {"temperature": float(sampled), "max_tokens": count, "stop": []} | asked
        options = {"top_k": _TRANSFORMERS_TOP_K} | settle(self._model.generation_config, given)
        until = handle_stop_sequences(list(filter(None, until)), tokenizer.assets.special_tokens.get("eos_token"))
        answer = _Answer(self._model, prompt[count - self.max_length :], until, options)
        for _ in answer:
            pass
        if not isinstance(self._think_end, int):
            return postprocess_generated_text(tokenizer.decode(answer.tokens), until, self._think_end)
        start = max((i + 1 for i, token in enumerate(answer.tokens) if token == self._think_end), default=0)
        return postprocess_generated_text(tokenizer.decode(answer.tokens[start:]).lstrip(), until, None)


class _Answer(Generation):
    """Stops where the harness's own back end does: once its last few tokens, decoded alone, hold a stop string."""

    def __init__(self, model: Model, prompt: list[int], until: list[str], options: dict[str, Any]) -> None:
        super().__init__(model.decoder.new_sequence(), model.tokenizer, prompt, **options)
        self._tokenizer = model.tokenizer
        self._reach = {stop: len(model.tokenizer.encode(stop, start=False)) + 2 for stop in until}  # in tokens

    def add(self, token: int) -> list[Part]:
        parts = super().add(token)
        if any(stop in self._tokenizer.decode(self.tokens[-n:], special=True) for stop, n in self._reach.items()):
            self.finish_reason = "stop"
        return parts


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
