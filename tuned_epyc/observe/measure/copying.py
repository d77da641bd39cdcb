"""Times libc's copy loop on chosen CPUs and memory. As in STREAM, each byte counts twice."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from tuned_epyc.errors import HostError


class Worker(NamedTuple):
    cpu: int
    node: int  # Its memory is there.
    size: int  # It copies this many bytes at a time, so it needs twice that.


def bytes_per_second(workers: Sequence[Worker], seconds: float) -> float:
    """ctypes lets go of Python's lock during a copy, so threads are enough."""
    start = threading.Barrier(len(workers))
    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            futures = [pool.submit(_copy, worker, seconds, start) for worker in workers]
            return sum(future.result() for future in futures)
        finally:
            start.abort()


def _copy(worker: Worker, seconds: float, start: threading.Barrier) -> float:
    try:
        os.sched_setaffinity(0, [worker.cpu])
        with mmap.mmap(-1, 2 * worker.size, mmap.MAP_PRIVATE) as memory:
            source = _placed(memory, worker.node)
            target = source + worker.size
            ctypes.memset(source, 1, 2 * worker.size)
            start.wait()
            started, copies = time.perf_counter(), 0
            while not copies or time.perf_counter() < started + seconds:
                ctypes.memmove(target, source, worker.size)
                copies += 1
            return 2 * copies * worker.size / (time.perf_counter() - started)
    except threading.BrokenBarrierError:
        return 0  # The thread that broke it tells why.
    except BaseException:
        start.abort()
        raise


def _placed(memory: mmap.mmap, node: int) -> int:
    """Gives its address. Bound memory is also safe from NUMA balancing."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    with suppress(OSError):  # The kernel has no transparent hugepages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    if _libnuma().numa_available() >= 0:
        _libnuma().numa_tonode_memory(ctypes.c_void_p(address), ctypes.c_size_t(len(memory)), node)
    return address


@cache
def _libnuma() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libnuma.so.1")
    except OSError:
        raise HostError("measuring bandwidth needs libnuma; install numactl") from None
