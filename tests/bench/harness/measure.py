"""The two ways of measuring a function. In both, contenders take turns, so they share any noise."""

from contextlib import AsyncExitStack
from statistics import median

from .function import Contender, Sample, Tls, running
from .workload import Batch, Workload

COLD_STARTS = 7
FIRST_BATCH = Workload(streams=1)


async def cold(
    contenders: list[Contender], tls: Tls | None, starts: int = COLD_STARTS
) -> list[float]:
    """Milliseconds from starting the process to its first response, with no delay per call."""
    batch = Batch(FIRST_BATCH, 0)
    times: list[list[float]] = [[] for _ in contenders]
    # The first start is not counted: it brings the program into the page cache.
    for _ in range(1 + starts):
        for contender, own in zip(contenders, times, strict=True):
            async with running(contender, 0, tls) as function:
                own.append((await function.invoke(batch)).since_start_ms)
    return [median(own[1:]) for own in times]


async def warm(
    entries: list[tuple[Contender, Workload]], delay_ms: float, warm_up: int = 5, rounds: int = 15
) -> list[Sample]:
    """For each entry, the medians of one process's later invocations, and its peak over all."""
    samples: list[list[Sample]] = [[] for _ in entries]
    async with AsyncExitStack() as stack:
        functions = [await stack.enter_async_context(running(c, delay_ms)) for c, _ in entries]
        for number in range(warm_up + rounds):
            batches = {work: Batch(work, number) for work in {work for _, work in entries}}
            for function, (_, work), own in zip(functions, entries, samples, strict=True):
                own.append(await function.invoke(batches[work]))
    return [
        Sample(
            wall_ms=median(sample.wall_ms for sample in own[warm_up:]),
            since_start_ms=own[0].since_start_ms,
            cpu_ms=median(sample.cpu_ms for sample in own[warm_up:]),
            peak_mib=own[-1].peak_mib,
            calls=own[-1].calls,
        )
        for own in samples
    ]
