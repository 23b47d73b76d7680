"""What every kind of cast shares: its source and its teacher, its text, and the judging and writing of the result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from castref.casting.options import Options
from castref.casting.teachers import find_teacher, fingerprint
from castref.data.scoring import Logits, score_windows
from castref.data.sequences import CorpusText, MixedText, PackedText, SampledText, Text, Writer
from castref.model import warn_if_ruined
from castref.text.tokenizer import Tokenizer
from castref.train.recipes import Recipe
from castref.train.runs import job
from castref.train.runs.job import Job
from castref.train.steps import planning
from castref.version import __version__
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import bytes_per_token
from castref_engine.checkpoint.sources import Source, locate, open_checkpoint, output_path
from castref_engine.errors import CastrefError, check_integer
from castref_engine.interface import Decoder

_RECORDED = ("read", "sparsity", "kl", "top1", "nll", "nll_against", "tokens", "bytes_per_token")
_AGAINST_THE_ORIGINAL = ("kl", "top1", "nll_against")  # which a fine-tune is meant to leave behind
_REPORTED = ("read", "sparsity", "kl", "kl_se", "top1", "bytes_per_token", "experts_per_token")


class UnopenedModel:
    """A model whose decoder is opened only if text has to be sampled."""

    def __init__(self, checkpoint: Checkpoint, owner: Job) -> None:
        self._checkpoint, self._owner = checkpoint, owner
        self.config, self.device = checkpoint.config, owner.ops.device
        self.tokenizer = Tokenizer(checkpoint.text, self.config.vocab_size)

    @cached_property
    def decoder(self) -> Decoder:
        return self._owner.open_model(self._checkpoint).decoder


class Cast(Job[Options]):
    """Its constructor refuses all that can be refused quickly."""

    def __init__(self, model: Source, out: Source, options: Options) -> None:
        super().__init__(options, out, options.unrounded)
        self._model, self._out, self._source_path = model, out, locate(model)
        self.source = open_checkpoint(self._source_path)
        config = self.source.config
        if (config.thinned or config.exact_rows) and not options.deep:
            raise CastrefError(
                f"{model} is already a light cast or a deep one; cast the model that it was made from instead, "
                "or train it further with --read and --recipe distill"
            )
        if options.context is not None:
            check_integer("context", options.context, 2, config.max_context)
        self.length = options.context or min(planning.LENGTH, config.max_context)
        self.fine_tunes = options.recipe_on(self.ops.device).fine_tunes
        self.sampled = 0.0  # the share of the text that the original writes
        self.eval_text = ""  # the held-out text, in words

    def open_files(self, size: int, recipe: Recipe) -> None:
        """Check that so many bytes can be written, open the resume file and the log, and find the teacher."""
        self.path = output_path(self._out, self._source_path, size)
        self.file, self.log = self.open_records()
        teacher = self._model if self.fine_tunes else self.options.teacher
        self.original, self._teacher = find_teacher(self.source, self._model, teacher)
        own = self._teacher["fingerprint"]
        if self.original is not self.source:
            output_path(self._out, locate(self._teacher["name"]), 0)
            own = fingerprint(self.source)
        # What the result depends on. A resumed run must repeat it, and the file records it.
        # The first difference is reported, so the recipe comes before the defaults that follow from it.
        self.settings: dict[str, Any] = {"model": own, "teacher": self._teacher["fingerprint"], "context": self.length}
        self.settings["recipe"] = recipe.describe()
        self.settings |= {"sampled": self.sampled, "seed": self.options.seed, "minutes": self.options.minutes}
        self.settings["price"] = None if self.options.price == "bytes" else self.options.price  # older files have none

    def open_text(self, original: Writer, windows: int, held_out_share: float = 1, prompts: Sequence[str] = ()) -> Text:
        """So many windows of training text, of which sampled ones may start with the prompts. Sets `held_out` too."""
        options, length = self.options, self.length
        held_out = 0 if options.eval_text else max(1, int(job.HELD_OUT_TOKENS * held_out_share) // length)
        text: Text
        if options.data is None:
            text = SampledText(original, length, windows, held_out, options.seed, self.world, prompts)
        else:
            sampled, kind = int(windows * self.sampled), PackedText if self.fine_tunes else CorpusText
            text = kind(original.tokenizer, self.data, length, windows - sampled, held_out, options.seed)
            if sampled:
                own = SampledText(original, length, sampled, 0, options.seed, self.world, prompts)
                text = MixedText(text, own, self.sampled)
        self.settings["data"] = text.fingerprint
        self.file.bind(self.settings)
        self.eval_text = self.hold_out(text, original.tokenizer, original.config.max_context)
        return text

    def record(self, **fields: Any) -> dict[str, Any]:
        """How the model was cast, for its file."""
        origin = {"teacher": self._teacher, "castref": __version__, "source_weights": self.source.source_weights}
        if self.fine_tunes:  # a later cast must learn from this model, or it would undo the fine-tuning
            origin |= {"teacher": None, "fine_tuned_from": self._teacher}
        return self.settings | origin | fields

    def judge(self, checkpoint: Checkpoint, against: Logits) -> dict[str, Any]:
        """Score a cast against the original on the held-out text, through the decoder that will run it."""
        self.ops.release()
        scored = {}
        if self.writes:
            scored = score_windows(self.open_model(checkpoint).decoder, self.held_out, against=against)
            scored["bytes_per_token"] = bytes_per_token(checkpoint, scored["read"])
        return self.world.first(scored)

    def with_quality(self, checkpoint: Checkpoint, scored: dict[str, Any]) -> Checkpoint:
        """The cast, with the figures of `judge` in its record."""
        return replace(checkpoint, casting={**(checkpoint.casting or {}), "quality": self._quality(scored)})

    def _quality(self, scored: dict[str, Any]) -> dict[str, Any]:
        left_out = _AGAINST_THE_ORIGINAL if self.fine_tunes else ()
        return {key: scored[key] for key in _RECORDED if key not in left_out} | {"text": self.eval_text}

    def report(self, checkpoint: Checkpoint, scored: dict[str, Any], size: int) -> dict[str, Any]:
        """What `cast` returns for a file of that size. A ruined cast is warned of."""
        casting = checkpoint.casting or {}
        warn_if_ruined(str(self.path), self._quality(scored))
        report = {"out": str(self.path), "bytes": size, "dtype": checkpoint.format.name, "device": self.ops.device}
        report |= {"recipe": casting["recipe"]["name"], "tokens": casting["tokens"]}
        report |= {"nll_before": scored["nll_against"], "nll_after": scored["nll"]}
        report |= {"eval_text": self.eval_text, "eval_tokens": scored["tokens"]}
        return report | {key: scored[key] for key in _REPORTED if key in scored}
