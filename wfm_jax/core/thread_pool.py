"""A thread pool for NumPy work, which releases the global interpreter lock."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from joblib import cpu_count

_MAX_THREADS = 8


def map_in_threads[A, B](
    function: Callable[[A], B], items: Iterable[A], parallel: bool = True
) -> Iterator[B]:
    """Yield `function(item)` for each of `items` in order, using threads if `parallel`.

    At most one item for each thread is read ahead of the consumer, which bounds memory.
    """
    if not parallel:
        yield from map(function, items)
        return
    thread_count = min(_MAX_THREADS, cpu_count())
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=thread_count)
