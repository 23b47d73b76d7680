"""The unrounded casts that a run writes beside its result."""

from pathlib import Path

from castref.casting.options import Options
from castref.train.steps.trainer import Plan
from castref_engine.checkpoint.sources import Source, output_path
from castref_engine.errors import CastrefError


class SideFiles:
    def __init__(self, options: Options, out: Path, models: list[Path], size: int) -> None:
        """Refuses names that would replace one of the models or another of the run's files. Each takes ``size``."""
        count = options.snapshots or 0
        names: list[Source] = [out.with_stem(f"{out.stem}.snapshot{number + 1}") for number in range(count)]
        names += [] if options.unrounded is None else [options.unrounded]
        taken = [out, out.with_name(out.name + ".resume"), *([Path(options.log).expanduser()] if options.log else [])]
        paths: list[Path] = []
        for name in names:
            for model in models:
                path = output_path(name, model, len(names) * size)
            if path.resolve() in [other.resolve() for other in taken + paths]:
                raise CastrefError(f"this cast would write {path} twice; give each file a name of its own")
            paths.append(path)
        self._snapshots, self.unrounded = paths[:count], None if options.unrounded is None else paths[-1]

    def snapshots(self, plan: Plan) -> dict[int, Path]:
        """By the step that each follows. They divide the run evenly, and none is at its end."""
        parts = len(self._snapshots) + 1
        if self._snapshots and plan.steps < parts:
            raise CastrefError(f"{parts - 1} snapshots need {parts} steps of {plan.step_tokens:,}; give more --tokens")
        return {plan.steps * number // parts: path for number, path in enumerate(self._snapshots, 1)}
