"""What the casts that retrain every weight share: the plan, the two networks, the text and the start."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from castref.casting.base import Cast
from castref.casting.gate_fit import fit_gates
from castref.casting.options import Options
from castref.casting.raising import lowered
from castref.data.marks import unmarked
from castref.data.scoring import score_windows
from castref.data.sequences import LaterText, SampledText, Text, sampling_bytes
from castref.model import Model
from castref.train.network.frozen import FrozenWeights
from castref.train.network.parameters import Parameters
from castref.train.network.transformer import Network
from castref.train.ops.by_layer import map_layers
from castref.train.recipes import Recipe
from castref.train.runs.resume import ResumeFile
from castref.train.steps import planning
from castref.train.steps.trainer import Plan
from castref_engine.checkpoint.base import Checkpoint, Tensor
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.sources import Source, output_path

_GELUS = ("gelu", "gelu_tanh", "rg+", "raised_gelu")
_FIT_TOKENS = 16_384
_ESTIMATED_STEPS = 16  # a shorter run is not worth a step to estimate its time


class RetrainingCast(Cast):
    result: Checkpoint  # has the formats to write
    quantised = False  # whether training sees the matrices in those formats

    def __init__(self, model: Source, out: Source, options: Options) -> None:
        super().__init__(model, out, options)
        source, recipe = self.source, self._recipe_for(new_gate=False)
        self.config = options.config_from(source.config, recipe)  # of the student
        if self.config.activation != source.config.activation:
            self.source = lowered(source)
        self.sampled = options.sampled_share(recipe, source)
        self.new_gate = self.config.gate_rank != source.config.gate_rank
        self.recipe = self._recipe_for(self.new_gate)
        self.tokens = planning.DEFAULT_TOKENS[self.ops.device] if options.tokens is None else options.tokens

    def _recipe_for(self, new_gate: bool) -> Recipe:
        """A built-in recipe keeps the curve of a GELU gate, so it takes rg+ where it would take rs+."""
        options = self.options
        recipe = options.recipe_on(self.ops.device, new_gate=new_gate)
        if (
            isinstance(options.recipe, Recipe)
            or recipe.activation != "rs+"
            or self.source.config.activation not in _GELUS
        ):
            return recipe
        if options.resume and ResumeFile(output_path(self._out, None, 0), True, self.world).activation == "rs+":
            return recipe  # release 0.1.0 began this run
        return replace(recipe, activation="rg+")

    def open_run(self, plan: Plan, largest: Checkpoint, beside: int = 0) -> None:
        """Fit the plan to the memory, with ``beside`` more bytes in use, and check the disk for that result."""
        config, recipe = self.config, self.recipe
        beside += stored_bytes(self.source) + (self.sampled > 0) * sampling_bytes(config, self.length, self.ops.device)
        self.plan = planning.fit_memory(config, recipe, plan, self.ops, self.quantised, beside, self.world)
        # A resume file is written beside the one before it, and so is the scored result.
        size = stored_bytes(largest)
        self.open_files(size + max(size, 2 * planning.state_bytes(config, recipe) * (self.tokens > 0)), recipe)

    def bind_budget(self) -> None:
        self.file.bind(self.settings | {"tokens": self.tokens if self.options.minutes is None else self.file.tokens})

    def networks(self, with_teacher: bool) -> tuple[Network, Network | None]:
        config = self.config
        matrices = [name for name, shape in config.tensor_shapes().items() if len(shape) == 2 and self.quantised]
        formats: Any = {name: self.result.format_of(name) for name in matrices}
        shapes, known = config.tensor_shapes(), self.source.config.tensor_shapes()

        def read(name: str) -> np.ndarray:
            return self.source.read_float(name) if name in known else np.zeros(shapes[name], np.float32)  # fitted later

        student = Network(Parameters(self.ops, config, read, formats, self.world))
        if self.new_gate or (self.recipe.activation is not None and self.recipe.control != "threshold"):
            student.parameters.thresholds[:] = 0
        if not with_teacher:
            return student, None
        return student, Network(FrozenWeights.of(self.ops, self.original))

    def start(
        self, student: Network, teacher: Network | None, least: int, prompts: Sequence[str] = (), used: int = 0
    ) -> Text:
        """Settle the budget, and open ``least`` windows of text or more, after those that earlier runs have used."""
        original = self.open_model(self.original)
        self.settings["tokens"] = self._budget(student, teacher, original)
        self.say("reading the training text" if self.options.data else "sampling text from the model")
        windows = max(self.plan.steps * self.plan.windows, least, self._fitting if self.new_gate else 0)
        # With no training the file is for timing, and a rough figure for its quality is enough.
        text = self.open_text(original, used + windows, 1 if self.plan.steps or used else 0.25, prompts)
        before = score_windows(original.decoder, self.held_out)
        self.say(f"NLL {before['nll']:.3f} before casting, on {before['tokens']:,} tokens of {self.eval_text}")
        return LaterText(text, used) if used else text

    def prepare(self, student: Network, teacher: Network | None, text: Text) -> tuple[Recipe, Plan]:
        """Fit any new gates. Returns the recipe with its losses calibrated, and the plan with its rate."""
        recipe, plan, lr = self.recipe, self.plan, self.options.lr
        if self.new_gate:
            self.say("fitting the LoPA gates")
            fit_gates(student, self.source, self.batches(text, self._fitting))
        if not plan.steps:
            return recipe, plan
        if teacher:
            batches = self.batches(text, min(self._fitting, plan.steps * plan.windows))
            recipe = recipe.calibrated(self.ops, partial(teacher.residuals, batches))
        return recipe, replace(plan, rate=planning.peak_rate(recipe, student, plan.steps) if lr is None else lr)

    @property
    def _fitting(self) -> int:
        """The windows that gates are fitted and losses calibrated on."""
        return max(1, _FIT_TOKENS // self.length)

    def batches(self, text: Text, windows: int) -> list[np.ndarray]:
        size = self.plan.micro_windows
        return np.split(unmarked(text.windows(0, windows)), range(size, windows, size))

    def on_host(self, student: Network, like: Checkpoint) -> Checkpoint:
        """The student as it is now, held on the host in the format of ``like``. Every rank must call this."""
        trained = student.parameters.as_checkpoint(like)
        names = list(trained.config.tensors)

        def stored(named: tuple[str, Tensor]) -> Tensor:
            return replace(trained, source=dict([named]).__getitem__).read(named[0])

        tensors = map_layers(stored, ((name, trained.source(name)) for name in names))
        return replace(trained, source=dict(zip(names, tensors, strict=True)).__getitem__)

    def _budget(self, student: Network, teacher: Network | None, original: Model) -> int:
        """Settle the tokens to train on, and say how long they will take."""
        options, plan, estimate = self.options, self.plan, ""
        tokens = self.file.tokens or self.tokens
        worth_showing = self.world.first(self.shown) and plan.steps >= _ESTIMATED_STEPS
        if not options.resume and (options.minutes or worth_showing):
            self.say("timing a step")
            seconds = 1 / planning.measure_pace(student, teacher, self.recipe, plan, self.world)
            if self.sampled:
                seconds += self.sampled * SampledText(original, plan.length, 0, 0, 0, self.world).seconds_per_token()
            seconds = self.world.first(seconds)
            if options.minutes:
                tokens = max(1, round(60 * options.minutes / seconds / plan.step_tokens)) * plan.step_tokens
            estimate = f", about {tqdm.format_interval(tokens * seconds)} at {1 / seconds:,.0f} tok/s"
        self.plan = replace(plan, steps=-(-tokens // plan.step_tokens))
        ranks = f" on each of {self.world.size} ranks" * (self.world.size > 1)
        self.say(
            f"casting with {self.recipe.name} on {original.decoder.description}{ranks}: {tokens:,} tokens{estimate}"
        )
        return tokens
