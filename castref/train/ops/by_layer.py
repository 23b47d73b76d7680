"""Runs the layers' factorisations side by side on the host.

LAPACK's own threads spin at thousands of barriers, and on a busy machine then take minutes over a second's work.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8  # each holds a layer's matrices in float64


def map_layers(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, on the threads that BLAS may use, with one for each call. Only that many items are held at once."""
    blas, items = ThreadpoolController().select(user_api="blas"), iter(items)
    threads = min([_MOST_THREADS, *(library["num_threads"] for library in blas.info())])
    while batch := list(islice(items, threads)):
        with blas.limit(limits=1), ThreadPoolExecutor(threads) as pool:
            results = list(pool.map(function, batch))
        yield from results
