"""A function as a process, behind a Lambda Runtime API of its own."""

import asyncio
import json
import ssl
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from .server import Request, listen
from .services import Services
from .workload import SOURCE, VIEWS_TABLE, Batch

PATIENCE_SECONDS = 60
# All that a contender sees of the environment, so that none can find a way off this machine.
VARIABLES = {
    "AWS_ACCESS_KEY_ID": "local",
    "AWS_SECRET_ACCESS_KEY": "local",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "AWS_LAMBDA_FUNCTION_NAME": "bench",
    "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "1024",
    "AWS_LAMBDA_FUNCTION_VERSION": "$LATEST",
    "AWS_LAMBDA_LOG_GROUP_NAME": "bench",
    "AWS_LAMBDA_LOG_STREAM_NAME": "bench",
    "EVENT_SOURCE": SOURCE,
    "EVENTS_TABLE": "events",
    "VIEWS_TABLE": VIEWS_TABLE,
}


class BenchError(Exception):
    """A contender failed, or gave the wrong output."""


@dataclass
class Contender:
    name: str
    command: list[str]
    variables: dict[str, str]
    check: Callable[[Batch, Services], bool]
    # The floor has its messages already, and is invoked with an empty object.
    takes_batch: bool = True
    prefix: bytes = b""


@dataclass
class Tls:
    server: ssl.SSLContext
    # What makes each runtime trust the server.
    variables: dict[str, str]


@dataclass
class Sample:
    wall_ms: float
    since_start_ms: float
    cpu_ms: float
    peak_mib: float
    calls: int


@dataclass
class Function:
    contender: Contender
    services: Services
    # What the process has asked of the Runtime API, and when.
    requests: asyncio.Queue[tuple[Request, float]] = field(default_factory=asyncio.Queue)
    waiting: Request | None = None
    pid: int = 0
    started: float = 0

    def handle(self, request: Request) -> None:
        self.requests.put_nowait((request, time.perf_counter()))
        if not request.path.endswith("/next"):
            request.reply(b"", status="202 Accepted")

    async def expect(self, ending: str) -> tuple[Request, float]:
        try:
            request, at = await asyncio.wait_for(self.requests.get(), PATIENCE_SECONDS)
        except TimeoutError:
            raise BenchError(f"no {ending} request in {PATIENCE_SECONDS} s") from None
        if not request.path.endswith(ending):
            raise BenchError(f"{request.path} in place of {ending}: {request.body[:500]!r}")
        return request, at

    def cpu_ms(self) -> float:
        """User and system time of all threads, from the clock that `clock_getcpuclockid` names."""
        return time.clock_gettime((~self.pid << 3) | 2) * 1000

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    async def invoke(self, batch: Batch) -> Sample:
        """Runs one invocation, and checks its output once the clocks have stopped."""
        waiting = self.waiting or (await self.expect("/next"))[0]
        headers = (
            f"lambda-runtime-aws-request-id: request-{batch.head}\r\n"
            f"lambda-runtime-deadline-ms: {int((time.time() + PATIENCE_SECONDS) * 1000)}\r\n"
            "lambda-runtime-invoked-function-arn: "
            "arn:aws:lambda:us-east-1:123456789012:function:bench\r\n"
            "content-type: application/json\r\n"
        )
        payload = self.contender.prefix + batch.payload if self.contender.takes_batch else b"{}"
        calls, cpu, sent = self.services.calls, self.cpu_ms(), time.perf_counter()
        waiting.reply(payload, headers)
        response, answered = await self.expect("/response")
        self.waiting, _ = await self.expect("/next")
        sample = Sample(
            wall_ms=(answered - sent) * 1000,
            since_start_ms=(answered - self.started) * 1000,
            cpu_ms=self.cpu_ms() - cpu,
            peak_mib=self.peak_mib(),
            calls=self.services.calls - calls,
        )
        if json.loads(response.body) != {"batchItemFailures": []}:
            raise BenchError(f"{self.contender.name} handed records back: {response.body[:500]!r}")
        if not self.contender.check(batch, self.services):
            raise BenchError(f"{self.contender.name} did not produce the expected output")
        return sample


@asynccontextmanager
async def running(
    contender: Contender, delay_ms: float, tls: Tls | None = None
) -> AsyncIterator[Function]:
    function = Function(contender, Services(delay_ms))
    services = await function.services.start(tls.server if tls else None)
    api, address = await listen(function.handle)
    variables = VARIABLES | contender.variables | (tls.variables if tls else {})
    variables |= {"AWS_LAMBDA_RUNTIME_API": address, "AWS_ENDPOINT_URL": function.services.url}
    with tempfile.TemporaryFile() as log:
        function.started = time.perf_counter()
        process = subprocess.Popen(contender.command, env=variables, stdout=log, stderr=log)
        function.pid = process.pid
        try:
            yield function
        except BenchError as error:
            log.seek(0)
            if ending := log.read()[-1000:].decode(errors="replace"):
                error.add_note(f"The log of {contender.name} ends:\n{ending}")
            raise
        finally:
            process.kill()
            process.wait()
            services.close()
            api.close()
