"""Where a function's CPU goes, sampled by perf."""

import asyncio
import re
import signal
import subprocess
from collections import Counter
from pathlib import Path

from .function import Contender, running
from .workload import Batch, Workload

ROUNDS = 40
# The first that matches a sample's symbol.
PARTS = {
    "hashing and signing": r"sha2|sigv4|hmac|crc",
    "URL encoding": r"urlencoding|smithy_query",
    "the SDK otherwise": r"aws_|smithy",
    "HTTP and the runtime": r"hyper|http|tokio|mio|futures|lambda_runtime|bytes::|tracing",
    "JSON and base64": r"serde|base64|memchr",
    "foldstream": r"foldstream|jiff",
    "allocating and copying": r"alloc|free|mem(cpy|move|set|cmp)|unlink_chunk|drop_in_place",
    "the rest": r"",
}


async def sample_cpu(
    contender: Contender, workload: Workload, delay_ms: float, scratch: Path
) -> Counter[str]:
    """The samples, by where the innermost function belongs."""
    data = str(scratch / "perf.data")
    batches = [Batch(workload, number) for number in range(ROUNDS)]
    async with running(contender, delay_ms) as function:
        await function.invoke(batches[0])
        record = ["perf", "record", "-q", "-e", "cpu-clock", "-F", "5000", "-o", data]
        with subprocess.Popen([*record, "-p", str(function.pid)]) as perf:
            await asyncio.sleep(1)
            for batch in batches[1:]:
                await function.invoke(batch)
            perf.send_signal(signal.SIGINT)
    report = ["perf", "report", "-q", "--stdio", "--sort", "sym", "-F", "sample,sym", "-i", data]
    lines = subprocess.run(report, check=True, capture_output=True, text=True).stdout.splitlines()
    samples: Counter[str] = Counter()
    for count, place, symbol in (line.split(maxsplit=2) for line in lines if line.strip()):
        part = next(name for name, pattern in PARTS.items() if re.search(pattern, symbol))
        samples["the kernel" if place == "[k]" else part] += int(count)
    return samples
