"""`load` and `Model`: a decoder on one device, with the model's tokenizer."""

import secrets
import warnings
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from castref.devices import open_decoder
from castref.dial import at_bits, check_bits, expected_bits
from castref.mpi import world_of
from castref.quality import RUINOUS_KL, is_ruined, valid_metrics
from castref.text.generation import Generation
from castref.text.messages import Message, checked_variables, starts_a_reply
from castref.text.replies.format import ReplyFormat, thinking_of
from castref.text.settings import settle, warn_of_unsupported
from castref.text.structured.rules import json_grammar
from castref.text.structured.schemas import asked_schema
from castref.text.thinking import chosen_budget, switched, with_thinking
from castref.text.tokenizer import Tokenizer, TooLong
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.sources import Source, open_checkpoint
from castref_engine.errors import CastrefError, CastrefWarning
from castref_engine.host import release_heap
from castref_engine.world import ALONE, World

Prompt = str | Sequence[Message]

DEMO = Path(__file__).parent / "demo/demo.safetensors"
# Parsing takes some twelve bytes for each character, and keeps four. So from this size it comes before the weights.
_LARGE_TOKENIZER = 1 << 22


def load(
    source: Source,
    device: str = "auto",
    threads: int | None = None,
    *,
    context: int | None = None,
    comm: Any = None,
    kv_dtype: str = "auto",
    bits: float | None = None,
) -> "Model":
    """Load a cast file, a Hugging Face folder or a hub id.

    Args:
        device: "cpu", "cuda", or "auto" for CUDA where it works. `Model.device` says which was taken.
        threads: CPU threads; by default the usable performance cores, or fewer for a small model.
        context: the most tokens that a text may have; by default the model's own limit.
        comm: an mpi4py communicator whose ranks share the FFNs. All must make the same calls; see docs/parallel.md.
        kv_dtype: "int8" about halves the KV cache, on the CPU. "auto" is bf16, or float32 for an f32 file.
        bits: for a graded file, the mean bits that a token is to read for each weight, from 1.8 to 6, which reads
            every plane. Fewer are faster, and further from the original. By default it is the file's own setting.
    """
    check_bits(bits)  # before any download
    checkpoint = at_bits(open_checkpoint(source), bits)
    if (checkpoint.casting or {}).get("timing_only"):
        warnings.warn(
            f"{source} was cast with no training, so it is for timing only: its text will be poor",
            CastrefWarning,
            stacklevel=2,
        )
    warn_if_ruined(source, (checkpoint.casting or {}).get("quality"))
    return Model(checkpoint, device, threads, context, world_of(comm), kv_dtype)


def check_loaded_with(model: "Model", kv_dtype: str, bits: float | None) -> None:
    """Refuse a ``kv_dtype`` or ``bits`` that comes too late, with a model that is already loaded."""
    if at_bits(model.checkpoint, bits).config != model.config:
        raise CastrefError(f"the model is already loaded with other bits than {bits:g}; give them to castref.load")
    if kv_dtype not in ("auto", model.kv_dtype):
        raise CastrefError(f"the model is already loaded without kv_dtype {kv_dtype!r:.80}; give that to castref.load")


def warn_if_ruined(name: object, quality: object) -> None:
    """Warn if a cast's ``quality`` record, which may come from any file, has a KL above `RUINOUS_KL`."""
    if is_ruined(quality):
        kl = valid_metrics(quality).get("kl")
        measured = "" if kl is None else f"{kl:.2f}, "
        warnings.warn(
            f"{name} is ruined: its cast's KL from the original is {measured}above {RUINOUS_KL:g}; "
            "cast the original again with a higher --read, more bits or more --tokens",
            CastrefWarning,
            stacklevel=3,
        )


def _as_messages(prompt: Prompt) -> Sequence[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


class Model:
    """A loaded model. Python threads may share it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        world: World = ALONE,
        kv_dtype: str = "auto",
    ) -> None:
        self.config, self.dtype, self.casting = checkpoint.config, checkpoint.format.name, checkpoint.casting
        self.checkpoint, self.has_tokenizer = checkpoint, checkpoint.text.tokenizer is not None
        if len(checkpoint.text.tokenizer or "") > _LARGE_TOKENIZER:
            with suppress(CastrefError):  # whatever needs it will be told why not
                _ = self.tokenizer
            release_heap()
        self.decoder = open_decoder(checkpoint, device, threads, context, world, kv_dtype)
        self.device, self.world, self.kv_dtype = self.decoder.device, world, kv_dtype
        world.agree({"models": (self.config, self.dtype, self.decoder.context, kv_dtype), "chunks": self.decoder.chunk})

    @cached_property
    def bits(self) -> float | None:
        """The mean bits that a token is expected to read for each weight, or None if the file does not tell."""
        return expected_bits(self.checkpoint)

    @property
    def description(self) -> str:
        """The format and the device, in words."""
        setting = f" at {self.bits:.2f} bits" if self.config.graded and self.bits is not None else ""
        return f"{self.dtype}{setting} on {self.decoder.description}"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.text, self.config.vocab_size)

    @cached_property
    def generation_config(self) -> Mapping[str, Any]:
        """The settings of the model's generation_config.json. The first look warns of what is not applied."""
        warn_of_unsupported(self.checkpoint.text.generation, self.decoder.context)
        return self.checkpoint.text.generation

    def logits(self, token_ids: ArrayLike, *, dense: bool = False) -> np.ndarray:
        """(T, vocab) float32: after each token, the scores of the next."""
        chunks = self.decoder.score(self.decoder.new_sequence(dense=dense), token_ids)
        return np.concatenate([np.empty((0, self.config.vocab_size), np.float32), *chunks])

    def generate(self, prompt: Prompt = "", **options: Any) -> str:
        """The text that follows the prompt. The options are those of `stream`."""
        return "".join(self.stream(prompt, **options))

    def stream(
        self,
        prompt: Prompt = "",
        *,
        chat: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        dense: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        logit_bias: Mapping[Any, float] | None = None,
        response_format: Mapping[str, Any] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        think: bool | None = None,
        thinking_budget: int | None = None,
    ) -> Generation:
        """An iterator over pieces of the text that follows the prompt, which also keeps statistics.

        A setting that is None is that of the model's generation_config.json, or else castref's default: 128 tokens,
        at a temperature of 0.7, with no other filter or penalty. JSON that is cut short is of no use, so with a schema
        only the context limits it, unless ``max_tokens`` is given.

        Args:
            prompt: text, or a conversation as dicts with "role" and "content".
            chat: put a text prompt into the model's chat template, as the user's turn.
            temperature: 0 is greedy.
            top_k: sample from this many tokens; 0 is all.
            top_p: sample from the likeliest tokens that hold this share of the probability.
            min_p: sample from the tokens that have this share of the likeliest one's probability.
            repetition_penalty: above 1, makes the tokens of the prompt and of the text so far less likely.
            stop: end before the first of these strings.
            ignore_eos: go on past the model's end tokens.
            dense: read every weight, even those that could be skipped, for comparison.
            tools: JSON schemas of functions, for the chat template.
            chat_template_kwargs: further variables for the chat template, such as ``enable_thinking``.
            frequency_penalty: from -2 to 2, subtracted from a token's logit for each time that it was generated.
            presence_penalty: from -2 to 2, subtracted from the logit of each token that was generated.
            logit_bias: for token ids, a number from -100 to 100 that is added to their logits.
            response_format: as in OpenAI's API, such as ``{"type": "json_object"}``. It needs the extra ``serve``.
            json_schema: short for a ``response_format`` with this schema.
            think: turn a chat model's thinking on or off; by default its template decides.
            thinking_budget: the tokens after which a thought is closed, so that the answer follows.
        """
        is_chat, schema = chat or not isinstance(prompt, str), asked_schema(response_format, json_schema)
        if not is_chat and (think is not None or thinking_budget is not None):
            raise CastrefError("thinking is a part of the chat template; give --chat, or messages")
        if think and schema is not None:
            raise CastrefError("with a schema the whole text is JSON, so the model cannot think; leave out --think")
        if schema is not None and is_chat:  # some templates open a thought unless they are told not to
            chat_template_kwargs = switched(self.checkpoint.text, False) | checked_variables(chat_template_kwargs)
        chat_template_kwargs = with_thinking(self.checkpoint.text, chat_template_kwargs, think)
        ids = self.encode(prompt, chat=chat, tools=tools, chat_template_kwargs=chat_template_kwargs)
        given: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        given |= {"min_p": min_p, "repetition_penalty": repetition_penalty, "stop": stop, "ignore_eos": ignore_eos}
        given |= {"frequency_penalty": frequency_penalty, "presence_penalty": presence_penalty}
        given |= {"logit_bias": logit_bias}
        if schema is not None and max_tokens is None:
            given["max_tokens"] = self.decoder.context
        options = settle(self.generation_config, given)
        options["reply"] = is_chat and starts_a_reply(chat_template_kwargs)
        budget, thinking = chosen_budget(think, thinking_budget), None
        if is_chat and schema is None:
            thinking = thinking_of(self.tokenizer, ids, _as_messages(prompt), chat_template_kwargs, budget)
        options["format"] = ReplyFormat(thinking)
        if self.world.size > 1:
            seed = self.world.first(secrets.randbits(64) if seed is None else seed)
            inputs = {"prompts": zlib.crc32(np.array(ids).data), "schemas": schema}
            self.world.agree(dict.fromkeys(given) | options | inputs)
        if schema is not None:
            options["grammar"] = json_grammar(self.tokenizer, schema)
        return Generation(self.decoder.new_sequence(dense=dense), self.tokenizer, ids, seed=seed, **options)

    def encode(
        self,
        prompt: Prompt,
        *,
        chat: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        context: int | None = None,
        readable_calls: bool = False,
    ) -> list[int]:
        """The tokens of a prompt, as `stream` reads it. One far beyond ``context`` is refused, in little memory."""
        if not isinstance(prompt, Sequence):
            raise CastrefError(f"the prompt must be text or a list of messages; got {type(prompt).__name__}")
        messages = _as_messages(prompt)
        size = sum(len(str(message.get("content"))) for message in messages if isinstance(message, Mapping))
        if size > self.max_characters:
            raise TooLong(
                f"the prompt has {size:,} characters, far too many for the context of {self.decoder.context:,} tokens"
            )
        if chat or not isinstance(prompt, str):
            return self.tokenizer.encode_chat(
                messages,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
                context=context,
                readable_calls=readable_calls,
            )
        if tools or chat_template_kwargs:
            raise CastrefError("tools and chat_template_kwargs are for the chat template; give --chat, or messages")
        return self.tokenizer.encode_prompt(prompt, context)

    @property
    def max_characters(self) -> int:
        """A longer prompt is refused before it is tokenised, which would take long."""
        return max(1 << 20, 32 * self.decoder.context)
