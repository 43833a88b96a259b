"""What is measured, and the target for each figure."""

import asyncio
import json
import os
from dataclasses import replace

from .contenders import Programs, make_tls
from .function import BenchError, Sample, running
from .measure import cold, warm
from .profile import PARTS, sample_cpu
from .report import Row, Targets, table
from .services import Services
from .share import throttled
from .workload import Batch, Workload

SNS_DELAY_MS = 10
DYNAMODB_DELAY_MS = 5
THOUSAND = Workload()
ORDERS = Workload(events_per_stream=1, of_orders=True)
TEN_THOUSAND = Workload(streams=1000)
# Lambda delivers at most 6 MiB at a time.
FULL_BATCHES = (Workload(streams=450), Workload(streams=4, payload_bytes=156_000))
COLUMNS = ["Wall, ms", "CPU, ms", "Peak memory, MiB", "Calls"]


def row(name: str, sample: Sample) -> Row:
    return [name, sample.wall_ms, sample.cpu_ms, sample.peak_mib, sample.calls]


async def start(programs: Programs, targets: Targets) -> None:
    contenders = [
        programs.both(),
        programs.node_both(),
        programs.default_roots(),
        programs.publisher(),
        programs.node_publisher(),
        programs.stream_publisher(),
        programs.python_publisher(),
    ]
    plain, secure = await cold(contenders, None), await cold(contenders, make_tls(programs.scratch))
    names = [contender.name for contender in contenders]
    rows = zip(names, plain, secure, strict=True)
    table("Publisher, start to first response", ["", "Plain, ms", "TLS, ms"], rows)
    for label, (both, node_both, _, own, *of_nodes, _) in (("", plain), (" with TLS", secure)):
        targets.at_most(f"publisher start{label}, both topics / Node", both / node_both, 1 / 10)
        targets.at_most(f"publisher start{label} / best Node", own / min(of_nodes), 1 / 10)


async def publisher(programs: Programs, targets: Targets) -> None:
    quick = [
        programs.both(),
        programs.node_both(),
        programs.publisher(),
        programs.general_parser(),
        programs.ordered(),
        programs.floor(Batch(THOUSAND, 0)),
        programs.node_publisher(),
    ]
    # These take seconds over a batch, and so get fewer.
    slow = [programs.stream_publisher(), programs.python_publisher()]
    samples = await warm([(one, THOUSAND) for one in quick], SNS_DELAY_MS)
    samples += await warm([(one, THOUSAND) for one in slow], SNS_DELAY_MS, warm_up=2, rounds=3)
    rows = (row(one.name, own) for one, own in zip(quick + slow, samples, strict=True))
    table(f"Publisher, 1,000 events at {SNS_DELAY_MS} ms a call", ["", *COLUMNS], rows)

    both, node_both, ours, _, ordered, floor, node, stream, _ = samples
    least_cpu, least_memory = min(node.cpu_ms, stream.cpu_ms), min(node.peak_mib, stream.peak_mib)
    targets.at_most("publisher CPU, both topics / Node", both.cpu_ms / node_both.cpu_ms, 1 / 5)
    targets.at_most("publisher CPU / best Node", ours.cpu_ms / least_cpu, 1 / 5)
    targets.at_most("publisher CPU / SDK floor", ours.cpu_ms / floor.cpu_ms, 1.15)
    targets.at_most("publisher memory / best Node", ours.peak_mib / least_memory, 1 / 6)
    targets.at_most("publisher wall / Node, SDK v3", ours.wall_ms / node.wall_ms, 0.6)
    targets.at_most("FIFO publisher wall / standard", ordered.wall_ms / ours.wall_ms, 3)


async def projector(programs: Programs, targets: Targets) -> None:
    both = [programs.projector(), programs.node_projector()]
    samples = await warm([(one, THOUSAND) for one in both], DYNAMODB_DELAY_MS)
    rows = (row(one.name, own) for one, own in zip(both, samples, strict=True))
    title = f"Projector, 1,000 events over 100 rows at {DYNAMODB_DELAY_MS} ms a call"
    table(title, ["", *COLUMNS], rows)
    ours, node = samples
    targets.at_most("projector CPU / Node", ours.cpu_ms / node.cpu_ms, 1 / 5)
    targets.at_most("projector wall / Node", ours.wall_ms / node.wall_ms, 0.6)


async def effects(programs: Programs, targets: Targets) -> None:
    both = [programs.with_effects(), programs.node_with_effects()]
    rows: list[Row] = []
    for streams, each in ((100, 1), (1000, 1), (100, 10)):
        workload = replace(ORDERS, streams=streams, events_per_stream=each)
        # Node's compiler needs some thousands of events.
        warm_up = max(5, 5000 // (streams * each))
        samples = await warm([(one, workload) for one in both], DYNAMODB_DELAY_MS, warm_up, 9)
        names = (f"{streams:,} orders of {each}: {one.name}" for one in both)
        rows += (row(name, own) for name, own in zip(names, samples, strict=True))
    title = f"Projector, an effect for each event, at {DYNAMODB_DELAY_MS} ms a call"
    table(title, ["", *COLUMNS], rows)


async def share(programs: Programs, targets: Targets) -> None:
    batch, tls, rows = (
        Batch(Workload(streams=1000, events_per_stream=1), 0),
        make_tls(programs.scratch),
        [],
    )
    for megabytes in (128, 256, 512):
        contender = programs.both()
        contender.variables |= {"AWS_LAMBDA_FUNCTION_MEMORY_SIZE": str(megabytes)}
        samples = []
        for _ in range(3):
            async with running(contender, SNS_DELAY_MS, tls) as function:
                with throttled(function, megabytes):
                    sample = await function.invoke(batch)
                samples.append((sample, len(function.services.connections)))
        sample, connections = sorted(samples, key=lambda it: it[0].wall_ms)[1]
        billed = sample.wall_ms / 1000 * megabytes / 1024
        rows.append([*row(f"{megabytes} MB", sample), connections, billed])
    title = "Publisher to both topics, a cold batch of 1,000 streams over TLS"
    table(title, ["", *COLUMNS, "Connections", "GB-seconds"], rows)


async def profile(programs: Programs, targets: Targets) -> None:
    subjects = {
        "Publisher": (programs.publisher(), THOUSAND, SNS_DELAY_MS),
        "SDK floor": (programs.floor(Batch(THOUSAND, 0)), THOUSAND, SNS_DELAY_MS),
        "Both topics": (programs.both(), THOUSAND, SNS_DELAY_MS),
        "Projector": (programs.projector(), THOUSAND, DYNAMODB_DELAY_MS),
        "With effects": (programs.with_effects(), ORDERS, DYNAMODB_DELAY_MS),
    }
    found = [await sample_cpu(*it, programs.scratch) for it in subjects.values()]
    parts = ["the kernel", *PARTS]
    rows: list[Row] = [
        [part, *(round(100 * it[part] / it.total()) for it in found)] for part in parts
    ]
    table("Where the CPU goes, in percent", ["", *subjects], rows)


async def scale(programs: Programs, targets: Targets) -> None:
    growth: list[Row] = []
    for name, contender, delay in (
        ("publisher", programs.publisher(), SNS_DELAY_MS),
        ("FIFO publisher", programs.ordered(), SNS_DELAY_MS),
        ("projector", programs.projector(), DYNAMODB_DELAY_MS),
    ):
        sizes = [(contender, THOUSAND), (contender, TEN_THOUSAND)]
        small, large = await warm(sizes, delay)
        growth.append(row(name, large))
        targets.at_most(f"{name} wall, ten times the size", large.wall_ms / small.wall_ms, 11)
        targets.at_most(f"{name} CPU, ten times the size", large.cpu_ms / small.cpu_ms, 11)
        targets.at_most(f"{name} memory, ten times the size", large.peak_mib / small.peak_mib, 10)
    table("10,000 events over 1,000 streams", ["", *COLUMNS], growth)


async def memory(programs: Programs, targets: Targets) -> None:
    rows: list[Row] = []
    for name, contender in (
        ("publisher", programs.publisher()),
        ("FIFO publisher", programs.ordered()),
        ("publisher to both", programs.both()),
        ("projector", programs.projector()),
    ):
        entries = [(contender, batch) for batch in FULL_BATCHES]
        peaks = [one.peak_mib for one in await warm(entries, SNS_DELAY_MS, warm_up=1, rounds=2)]
        rows.append([name, *peaks])
        targets.at_most(f"{name} memory on a 6 MB batch / 128 MiB", max(peaks) / 128, 0.5)
    shapes = (f"{one.streams * one.events_per_stream:,} records, MiB" for one in FULL_BATCHES)
    table("Peak memory on batches of 6 MB", ["", *shapes], rows)


async def log(programs: Programs, targets: Targets) -> None:
    stub = Services(DYNAMODB_DELAY_MS)
    async with await stub.start():
        on_dynamodb = await time_log(programs, "DynamoDB", stub.url, rounds=40)
    database = f"{os.environ['FOLDSTREAM_TEST_DATABASE_URL']}?sslmode=disable"
    on_postgres = await time_log(programs, "PostgreSQL", database, rounds=300)
    for store, times in (("DynamoDB", on_dynamodb), ("PostgreSQL", on_postgres)):
        libraries = sorted(times["load"], key=lambda name: name != "foldstream")
        rows: list[Row] = [[name, *(ms[one] for one in libraries)] for name, ms in times.items()]
        table(f"Log on {store}, ms", ["", *libraries], rows)
        for name, ms in times.items():
            limit = 0.5 if (store, name) == ("PostgreSQL", "append 10") else 1
            ratio = ms["foldstream"] / ms["photon-evt"]
            targets.at_most(f"{store} {name} / photon-evt", ratio, limit)
        for small, large in (("append 1", "append 10"), ("read 100", "read 1000")):
            ratio = times[large]["foldstream"] / times[small]["foldstream"]
            targets.at_most(f"{store} {large} / {small}", ratio, 11)


async def time_log(
    programs: Programs, store: str, url: str, rounds: int
) -> dict[str, dict[str, float]]:
    """Milliseconds by measure and library."""
    process = await asyncio.create_subprocess_exec(
        programs.log, store, url, str(rounds), stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    if process.returncode:
        raise BenchError(f"the log's benchmark failed on {store}")
    times: dict[str, dict[str, float]] = {}
    for line in map(json.loads, output.splitlines()):
        times.setdefault(line["measure"], {})[line["library"]] = line["ms"]
    return times


STAGES = {
    stage.__name__: stage
    for stage in (start, publisher, projector, effects, share, scale, memory, log, profile)
}
