"""Turns the launches of a decode step's layers into one, where their stages allow it; see layers.cuh."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from castref_engine.memory import round_up
from castref_gpu.formats import LAYOUTS
from castref_gpu.launch import ANY_FORMAT, THREADS, Launch, kernel_record
from castref_gpu.records import address
from castref_gpu.runtime import Runtime
from castref_gpu.tiling import Tiling

FEWEST_LAYERS = 4  # for which it is worth compiling kernels for the model's own sizes; each further kind needs one more
_WITH_MATRIX = ("output_major_gemv.gemv", "input_major_gemv.gemv", "ffn.feed_forward")
_RING_STAGES = (*_WITH_MATRIX, "partials.add_partials", "attention.attention")
_GRADED_STAGES = ("graded_gemv.gemv", "graded_finish.finish", "graded_ffn.feed_forward", "attention.attention")
_STAGES = {*_RING_STAGES, *_GRADED_STAGES}


class _Table(NamedTuple):
    """The stages' arguments that are not compiled in."""

    common: list[int]  # the words that all layers have alike
    own: list[tuple[int, ...]]  # each other word, by layer

    def place(self, words: tuple[int, ...]) -> str:
        """Take in a word of every layer, and return the C expression that reads it."""
        if len(set(words)) == 1:
            self.common.append(words[0])
            return f"common[{len(self.common) - 1}]"
        self.own.append(words)
        return f"own[{len(self.own) - 1}]"

    def words(self) -> np.ndarray:
        return np.array([*self.common, *(word for layer in zip(*self.own, strict=True) for word in layer)], np.int64)


def launches_of(runtime: Runtime, layers: list[list[Launch]], tokens: int) -> list[Launch]:
    """The quickest launches that run the layers in turn. All ways give the same bits."""
    special = [[launch.specialised() if launch.kernel in _STAGES else launch for launch in layer] for layer in layers]
    kinds = {tuple((launch.kernel, launch.format, launch.defines) for launch in layer) for layer in special}
    if len(layers) - (len(kinds) - 1) < FEWEST_LAYERS:
        return [launch for layer in layers for launch in layer]
    if tokens == 1 and runtime.cooperative and _are_stages_alike(special):  # a batch is quicker apart
        together = _run_layers(runtime, layers)
        if together.shared <= runtime.max_shared:
            return [_retag(runtime, layers), together]
    return [launch for layer in special for launch in layer]


def _is_graded(layer: list[Launch]) -> bool:
    return all(launch.kernel in _GRADED_STAGES for launch in layer)


def _are_stages_alike(layers: list[list[Launch]]) -> bool:
    def outline(launch: Launch) -> Any:
        return launch.kernel, launch.format, launch.blocks, launch.defines, [address(each) for each in launch.sent]

    first, graded = layers[0], _is_graded(layers[0])
    names, formats = (
        ["block"] if graded else ["x", "latent"],
        {each.format for each in first if each.kernel in _WITH_MATRIX},
    )
    inputs = [launch.arguments[name] for launch in first for name in names if name in launch.arguments]
    return (
        (graded or (all(launch.kernel in _RING_STAGES for launch in first) and len(formats) == 1))
        and all(x["size"] % 4 == 0 for x in inputs)
        and all(list(map(outline, layer)) == list(map(outline, first)) for layer in layers)
    )


def _statements(launches: tuple[Launch, ...], table: _Table) -> Iterator[str]:
    """The C that fills in ``p`` for one stage, given its launch in every layer."""
    record = kernel_record(launches[0].kernel)
    words = np.stack([np.frombuffer(launch.packed(), np.int64) for launch in launches], axis=1).tolist()
    for field, by_layer in zip(record.flat_fields(launches[0].arguments, "p"), words, strict=True):
        if field.constant is None:
            yield f"{field.path} = (decltype({field.path})){table.place(tuple(by_layer))};"
        yield field.fact


def _run_layers(runtime: Runtime, layers: list[list[Launch]]) -> Launch:
    first, table, stages = layers[0], _Table([], []), []
    for index, launches in enumerate(zip(*layers, strict=True)):
        struct, blocks = kernel_record(launches[0].kernel).name, launches[0].blocks
        statements = " ".join([f"blocks = {table.place((blocks,))};", *_statements(launches, table)])
        stages.append(f"STAGE({index}, {struct}, {-(-blocks // runtime.multiprocessors)}, {statements})")
    words, product = table.words(), next(launch for launch in first if launch.kernel.endswith(".feed_forward"))
    arguments = {"words": runtime.xp.array(words), "counts": product.arguments["counts"], "stamps": None}
    launch = (_with_queues if _is_graded(first) else _with_ring)(runtime, first, round_up(words.nbytes, 128))
    defines = {name: value for each in (*first, launch) for name, value in each.defines}
    defines |= {
        "PERSISTENT": 1,
        "LAYERS": len(layers),
        "COMMON_WORDS": len(table.common),
        "LAYER_WORDS": len(table.own),
        "STAGE_COUNT": len(stages),
        "STAGES": " ".join(stages),
    }
    inner = tuple(each.stage for layer in layers for each in layer)
    return launch._replace(
        arguments=arguments, defines=tuple(defines.items()), overlaps=False, cooperative=True, inner_stages=inner
    )


def _with_ring(runtime: Runtime, stages: list[Launch], words_bytes: int) -> Launch:
    format = next(launch.format for launch in stages if launch.kernel in _WITH_MATRIX)
    layout = next(each for each in LAYOUTS.values() if each.code == format)
    beside_ring = words_bytes + max(launch.beside_ring for launch in stages)
    launch = Tiling(runtime).launch("persistent.run_layers", layout, 1, runtime.multiprocessors, {}, beside_ring)
    return launch._replace(defines=(*launch.defines, ("RING_ROWS", launch.arguments["ring_rows"])))


def _with_queues(runtime: Runtime, stages: list[Launch], words_bytes: int) -> Launch:
    queue = min(int(value) for launch in stages for name, value in launch.defines if name == "QUEUE")
    threads, shared = Tiling(runtime).threads, words_bytes + max(launch.shared for launch in stages)
    launch = Launch("persistent_graded.run_layers", ANY_FORMAT, runtime.multiprocessors, threads, {}, shared)
    return launch._replace(defines=(("QUEUE", queue),))


def _retag(runtime: Runtime, layers: list[list[Launch]]) -> Launch:
    """The last stage's buffers hold the first layer's input. The others must not yet have that layer's tag."""
    stages, tag = layers[0], len(layers) % 2
    rows = [(address(each), each.size // 4, 1 - tag, 0) for launch in stages[:-1] for each in launch.sent]
    rows += [(address(each), each.size // 4, tag, 1) for each in stages[-1].sent]  # as `Tagged` of tags.cu
    arguments = {"buffers": runtime.xp.array(np.array(rows, np.int64)), "count": len(rows)}
    threads = min(THREADS, runtime.max_threads)
    return Launch("tags.retag", ANY_FORMAT, runtime.multiprocessors, threads, arguments, stage="embedding")
