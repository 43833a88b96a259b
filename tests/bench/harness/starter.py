"""A new application beside the one that the first release wrote: build times, and start-up."""

import argparse
import asyncio
import resource
import subprocess
import sys
import time
from pathlib import Path

from .contenders import EFFECTS, FIFO, STANDARD, make_tls
from .function import Contender
from .measure import cold
from .report import Row, Targets, table
from .workload import is_published_to_both

COLUMNS = ["", "5804e9a", "Today"]
# The two differ by fractions of a millisecond, which the usual seven starts cannot tell apart.
STARTS = 101
EDIT = ("src/balances.rs", "row.cents < ", "row.cents <= ")


def children_cpu() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def build(application: Path) -> tuple[float, float]:
    """The wall and CPU seconds of `sam build`."""
    cpu, began = children_cpu(), time.perf_counter()
    subprocess.run(["sam", "build"], cwd=application, check=True, stdout=sys.stderr)
    return time.perf_counter() - began, children_cpu() - cpu


def change_a_line(application: Path) -> None:
    name, old, new = EDIT
    text = (application / name).read_text()
    if text.count(old) != 1:
        sys.exit(f"scripts/bench: {application / name} must have {old!r} once")
    (application / name).write_text(text.replace(old, new))


def time_builds(applications: list[Path], targets: Targets) -> None:
    first = [build(application) for application in applications]
    for application in applications:
        change_a_line(application)
    again = [build(application) for application in applications]
    rows: list[Row] = []
    for name, (old, new), limit in (("cold", first, 0.6), ("after a changed line", again, 0.25)):
        rows += [[f"{name}: wall, s", old[0], new[0]], [f"{name}: CPU, s", old[1], new[1]]]
        targets.at_most(f"sam build, {name} / 5804e9a", new[0] / old[0], limit)
    table("sam build", COLUMNS, rows)


async def time_starts(applications: list[Path], scratch: Path, targets: Targets) -> None:
    binaries = [it / ".aws-sam/build/PublisherFunction/bootstrap" for it in applications]
    variables = STANDARD | FIFO | EFFECTS | {"_HANDLER": "publisher"}
    contenders = [Contender(str(it), [str(it)], variables, is_published_to_both) for it in binaries]
    rows: list[Row] = [["binary, MB", *(it.stat().st_size / 1e6 for it in binaries)]]
    for name, tls in (("start", None), ("start with TLS", make_tls(scratch))):
        old, new = await cold(contenders, tls, STARTS)
        rows.append([f"{name}, ms", old, new])
        targets.at_most(f"publisher {name} / 5804e9a", new / old, 1.1)
    table("Publisher to both topics", COLUMNS, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench starter")
    parser.add_argument("applications", nargs=2, type=Path)
    parser.add_argument("--scratch", type=Path, required=True)
    arguments, targets = parser.parse_args(), Targets()
    time_builds(arguments.applications, targets)
    asyncio.run(time_starts(arguments.applications, arguments.scratch, targets))
    targets.show()


if __name__ == "__main__":
    main()
