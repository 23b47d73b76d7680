"""The stages of a light cast, in order: sample, measure, steer, round, tune and judge."""

import time
import warnings
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from castref.casting import choice, plan
from castref.casting import importance as worth
from castref.casting.base import Cast, UnopenedModel
from castref.casting.options import Options
from castref.casting.raising import raised
from castref.casting.rounding import Rounding
from castref.casting.state import State
from castref.casting.student import Student, light_checkpoint
from castref.casting.tuning import Tuner
from castref.data.prompts import PROMPTS
from castref.data.sequences import share_in_batches
from castref.progress import StageBar
from castref.train.network.frozen import FrozenMatrices, FrozenWeights
from castref.train.network.transformer import Network
from castref.train.ops.activations import Array
from castref.train.recipes import LightRecipe
from castref.train.runs import job
from castref.train.steps.trainer import Plan
from castref_engine.checkpoint.base import Checkpoint
from castref_engine.checkpoint.castfile import stored_bytes
from castref_engine.checkpoint.formats import INT8, GroupedFormat, WeightFormat, weight_format
from castref_engine.checkpoint.sources import Source
from castref_engine.errors import CastrefWarning
from castref_engine.tensors import Role

DEFAULT_READ = 0.6
_STEERING_SHARE = 0.2  # of a step's error in the read that the next step corrects, at the peak rate
_WINDOWS_AT_ONCE = 64  # between two chances to save the sampled text


class LightCast(Cast):
    def __init__(self, model: Source, out: Source, options: Options) -> None:
        super().__init__(model, out, options)
        recipe = options.recipe_on(self.ops.device)
        assert isinstance(recipe, LightRecipe)
        self.recipe, self.sampled = recipe, options.sampled_share(recipe, self.source)
        self.read = options.read or DEFAULT_READ  # with max_kl, an estimate takes its place
        self.thinned = self.read < 1
        self.start = raised(self.source) if self.thinned else self.source  # of the student; it computes the same
        # With max_kl and no dtype, the format is chosen later. Memory and disk are checked for the largest likely one.
        usual = INT8 if options.max_kl else self.source.format
        self.result = self._light(weight_format(options.dtype or usual.name))
        tokens = plan.DEFAULT_TOKENS[self.ops.device] if options.tokens is None else options.tokens
        self._plan_for(tokens)
        self.open_files(3 * stored_bytes(self.result), recipe)  # a resume file is written beside the one before it
        self.settings |= {"lr": self.plan.rate, "dtype": options.dtype}
        self.settings |= {"read": None if options.max_kl else self.read, "max_kl": options.max_kl}
        self.settings["tokens"] = tokens if options.minutes is None else self.file.tokens
        self.file.bind(self.settings)

    def _light(self, format: WeightFormat) -> Checkpoint:
        return light_checkpoint(self.start, format, self.thinned, self.recipe.exact_rows)

    def _plan_for(self, tokens: int) -> None:
        rate = self.recipe.relative_rate if self.options.lr is None else self.options.lr
        steps = plan.make_plan(tokens, self.length, rate, self.ops.device)
        self.plan = plan.fit_memory(steps, self.source, self.result, self.sampled > 0, self.ops, self.world)
        self.work = self._work_of(self.plan)

    def _work_of(self, steps: Plan) -> plan.Work:
        return plan.work_of(steps, self.sampled, job.HELD_OUT_TOKENS, self.options.max_kl is not None)

    def run(self) -> dict[str, Any]:
        if self.options.minutes:
            self.settings["tokens"] = self.file.tokens or self._tokens_in(60 * self.options.minutes)
            self._plan_for(self.settings["tokens"])
        self.state, started = State(self.file, self.ops), time.monotonic()
        tokens = self.plan.steps * self.plan.step_tokens
        self.say(f"light cast on {self.ops.device}, with {tokens:,} tokens")
        with self.state.kept_if_stopped(self.say):
            with StageBar(self.shown, sum(self.work)) as self.bar:
                self.text = self._sample()
                checkpoint, scored = self._cast(self.record(tokens=tokens))
            size = self.write(self.path, self.with_quality(checkpoint, scored))
        self.file.remove()
        report = self.report(checkpoint, scored, size)
        for message in choice.shortfalls(scored, self.read, self.options.max_kl, self.result.format):
            warnings.warn(message, CastrefWarning, stacklevel=3)
        return report | {"training_seconds": time.monotonic() - started}

    def _tokens_in(self, seconds: float) -> int:
        """The budget that takes about that long."""
        pace = self.world.first(plan.forward_pace(Network(FrozenWeights.of(self.ops, self.source)), self.plan))
        return plan.tokens_within(seconds * self.world.size * pace, self.length, self.ops.device, self._work_of)

    def _sample(self) -> np.ndarray:
        """All (windows, T + 1) tokens of the run. The original's decoder is in memory only while it samples some."""
        self.bar.stage("reading text" if self.options.data else "sampling text", self.work.sampling)
        count = plan.windows_of(self.plan, True).sampled
        windows, self.held_out = self._saved_windows("text"), list(self._saved_windows("held_out"))
        text = self.open_text(UnopenedModel(self.original, self), count, prompts=PROMPTS)
        held_out = {} if self.options.eval_text else {"held_out": _as_bytes(np.stack(self.held_out))}
        while len(windows) < count:
            more = text.windows(len(windows), min(_WINDOWS_AT_ONCE, count - len(windows)))
            windows = np.concatenate([windows, more])
            self.state.add({"text": _as_bytes(windows), **held_out})
            self.bar.advance(self.work.sampling * len(more) / count)
        return windows

    def _saved_windows(self, name: str) -> np.ndarray:
        if name not in self.state:
            return np.zeros((0, self.length + 1), np.int64)
        return self.state.get(name, (-1, 4 * (self.length + 1)), np.uint8).view(np.int32).astype(np.int64)

    def _batches(self, stop: int, start: int = 0) -> list[np.ndarray]:
        """This rank's share of those windows, in micro-batches."""
        return share_in_batches(self.text[start:stop], self.plan.micro_windows, self.world)

    def _cast(self, record: dict[str, Any]) -> tuple[Checkpoint, dict[str, Any]]:
        ops, source = self.ops, self.start
        matrices = FrozenMatrices(ops, source)
        plain = Network(FrozenWeights(ops, source.config, matrices, source.read_float))
        self.teacher = plain if self.original is self.source else Network(FrozenWeights.of(ops, self.original))
        self.student = Student(ops, source, matrices, self.result.config)
        measures = self._measure(plain)
        at_zero = worth.thresholds_at_zero(
            source.config, measures, worth.site_prices(source.config, self.options.price)
        )
        self.level = worth.Level(self.student.network, at_zero, source.source_weights, self.world)
        if self.thinned:
            self._steer()
        if isinstance(self.result.format, GroupedFormat):
            self._round()
        untuned = self.student.network.parameters.values.copy()
        self.log.keep(self.state.steps)
        if self.plan.steps:
            self._tune(measures)
        return self._judge(record | {"dtype": self.result.format.name}, untuned)

    def _measure(self, network: Network) -> worth.Measures:
        self.bar.stage("measuring", self.work.measuring)
        shapes = worth.site_shapes(network.config)
        names = [{site: f"{kind}.{site.value}" for site in shapes} for kind in worth.Measures._fields]
        if any(name not in self.state for name in names[0].values()):
            batches = self.bar.each(self._batches(plan.windows_of(self.plan, True).measuring))
            found = worth.measure(network, batches, self.world, self.plan.recompute)
            self.state.add({named[site]: each[site] for named, each in zip(names, found, strict=True) for site in each})
            self.ops.release()
        return worth.Measures(*({site: self.state.get(named[site], shapes[site]) for site in named} for named in names))

    def _steer(self) -> None:
        """Set the level that the matrices are rounded at, and with max_kl the format and the read to hold."""
        self.bar.stage("setting thresholds", self.work.steering)
        count, max_kl = plan.windows_of(self.plan, True).settling, self.options.max_kl
        on_pass = partial(self.bar.advance, count * self.length)
        if "first_level" not in self.state and max_kl:
            probe = choice.Probe(self.teacher, self.text[:count], on_pass, self.world)
            given = self.result.format if self.options.dtype else None
            chosen = choice.choose(self.student.network, self.start, self.level, probe, max_kl, given)
            if chosen.floor >= max_kl:
                self.bar.say(f"{chosen.format.name} alone costs a KL of about {chosen.floor:.3g}, so it may not fit")
            format = np.frombuffer(chosen.format.name.encode(), np.uint8)
            self.state.add({"first_level": chosen.level, "read": chosen.read, "format": format})
        elif "first_level" not in self.state:
            self.level.set(0.0)
            self.level.settle(self._batches(count), self.read, on_pass)
            self.state.add({"first_level": self.level.value})
        self.level.set(self.state.number("first_level"))
        if max_kl:
            name = self.state.get("format", (-1,), np.uint8).tobytes().decode(errors="replace")
            self.read, self.result = self.state.number("read"), self._light(weight_format(name))
            self.bar.say(f"a KL of {max_kl} allows {name} at a read of about {self.read:.2f}")

    def _round(self) -> None:
        self.bar.stage("rounding", self.work.rounding)
        config, state, result = self.result.config, self.state, self.result
        names: dict[int | None, list[str]] = {}
        for spec in config.tensors.values():
            if spec.quantised or spec.role is Role.ROUGH_HEAD:
                names.setdefault(spec.layer, []).append(spec.name)
        if "embedding" in state:  # which comes last
            self.student.keep(state.tensors(result, [name for each in names.values() for name in each]))
            return
        batches = self._batches(plan.windows_of(self.plan, calibrated=result.format is not INT8).rounding)
        rounding = Rounding(self.student, result, batches, self.recipe.damping, self.world)
        for layer in self.bar.each(range(config.n_layers)):
            if names[layer][0] in state:
                rounding.pass_layer(layer)
            else:
                state.add(rounding.round_layer(layer))
            self.student.keep(state.tensors(result, names[layer]))
        self.ops.release()
        state.add(rounding.round_ends())
        self.student.keep(state.tensors(result, names[None]))

    def _tune(self, measures: worth.Measures) -> None:
        self.bar.stage("tuning", self.work.tuning)
        ops, state, steps = self.ops, self.state, self.plan
        tuner = Tuner(self.student.network, self.teacher, self.recipe, measures, steps, self.world)
        if state.steps:
            for name, array in tuner.state.items():
                array[:] = ops.xp.asarray(state.get(name, array.shape))
            tuner.apply()
            self.level.set(state.number("level"))
        self.level.take_read()
        for done in range(state.steps, steps.steps):
            report = tuner.step(done, self._batches((done + 1) * steps.windows, done * steps.windows))
            if self.thinned:
                self.level.follow(self.read, _STEERING_SHARE * self.recipe.schedule(done, steps.steps))
            self.log.add(report)
            arrays = {name: ops.to_host(array).copy() for name, array in tuner.state.items()}
            state.add({**arrays, "level": self.level.value}, done + 1)
            self.bar.advance(self.work.tuning / steps.steps)

    def _judge(self, record: dict[str, Any], untuned: Array) -> tuple[Checkpoint, dict[str, Any]]:
        """The finished cast and its figures. With max_kl, the level is first searched for on the held-out text."""
        self.bar.stage("scoring", self.work.judging)
        ops, teacher = self.ops, self.teacher

        @cache
        def last_residual(tokens: tuple[int, ...]) -> Array:
            return teacher.last_residual(ops.xp.asarray([tokens]))

        def against(tokens: np.ndarray) -> Iterator[np.ndarray]:
            self.bar.advance(2 * len(tokens))
            return map(ops.to_host, teacher.logits(last_residual(tuple(tokens.tolist()))))

        @cache
        def judged(level: float) -> tuple[Checkpoint, dict[str, Any]]:
            self.level.set(level)
            checkpoint = self.student.as_checkpoint(self.result, record)
            return checkpoint, self.judge(checkpoint, against)

        if (max_kl := self.options.max_kl) is None:
            return judged(self.level.value)
        first = self.level.value
        results = [judged(choice.search(lambda level: judged(level)[1]["kl"], first, max_kl))]
        if results[0][1]["kl"] > max_kl and self.plan.steps:  # tuning's own noise can be more than a tight limit
            self.bar.say(f"the tuned cast is above {max_kl}, so the untuned one is tried too")
            self.student.network.parameters.values[:] = untuned
            judged.cache_clear()
            record = record | {"tokens": 0}
            results.append(judged(choice.search(lambda level: judged(level)[1]["kl"], first, max_kl)))
        return min(results, key=lambda result: result[1]["kl"])


def _as_bytes(windows: np.ndarray) -> np.ndarray:
    return windows.astype(np.int32).view(np.uint8)
