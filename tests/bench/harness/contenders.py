"""Who is measured, and how each is started."""

import json
import ssl
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from .function import Contender, Tls
from .workload import (
    Batch,
    has_caused_effects,
    is_projected,
    is_published,
    is_published_in_order,
    is_published_to_both,
)

PEERS = Path(__file__).parent.parent / "peers"
SYSTEM_ROOTS = (
    Path("/etc/pki/tls/certs/ca-bundle.crt"),
    Path("/etc/ssl/certs/ca-certificates.crt"),
)
TOPIC = "arn:aws:sns:us-east-1:123456789012:events"
STANDARD = {"EVENTS_TOPIC_ARN": TOPIC}
FIFO = {"EVENTS_FIFO_TOPIC_ARN": f"{TOPIC}.fifo"}
# Only the queue's name: calls go to the stub.
EFFECTS = {"EFFECTS_QUEUE_URL": "http://127.0.0.1:9/123456789012/effects.fifo"}


def system_roots() -> Path:
    return next(file for file in SYSTEM_ROOTS if file.exists())


@dataclass
class Programs:
    """Where `scripts/bench` has put things."""

    functions: Path
    log: Path
    node: Path
    bundles: Path
    python: Path
    scratch: Path

    def rust(self, name: str) -> list[str]:
        return [str(self.functions / name / "bootstrap")]

    def bundle(self, name: str) -> list[str]:
        return [str(self.node), str(PEERS / "node/runtime.js"), str(self.bundles / f"{name}.js")]

    def publisher(self) -> Contender:
        return Contender("foldstream", self.rust("publisher"), STANDARD, is_published)

    def general_parser(self) -> Contender:
        """A payload that starts with a space is left to the parser for any route."""
        return replace(self.publisher(), name="foldstream, general parser", prefix=b" ")

    def ordered(self) -> Contender:
        return Contender("foldstream, FIFO", self.rust("publisher"), FIFO, is_published_in_order)

    def both(self) -> Contender:
        command = self.rust("publisher")
        return Contender("foldstream, both", command, STANDARD | FIFO, is_published_to_both)

    def projector(self) -> Contender:
        return Contender("foldstream", self.rust("projector"), EFFECTS, is_projected)

    def with_effects(self) -> Contender:
        return replace(self.projector(), check=has_caused_effects)

    def floor(self, batch: Batch) -> Contender:
        """Sends this batch's messages at every invocation."""
        file = self.scratch / "messages.json"
        file.write_text(json.dumps([vars(message) for message in batch.messages]))
        return Contender(
            "SDK floor",
            self.rust("floor"),
            STANDARD | {"MESSAGES_FILE": str(file)},
            lambda _, services: is_published(batch, services),
            takes_batch=False,
        )

    def node_publisher(self) -> Contender:
        return Contender("Node, SDK v3", self.bundle("sdk-publisher"), STANDARD, is_published)

    def node_both(self) -> Contender:
        command = self.bundle("both-publisher")
        return Contender("Node, SDK v3, both", command, STANDARD | FIFO, is_published_to_both)

    def node_with_effects(self) -> Contender:
        command = self.bundle("outbox-projector")
        return Contender("Node, SDK v3", command, EFFECTS, has_caused_effects)

    def default_roots(self) -> Contender:
        """Naming the folder leaves the roots to the SDK, which reads it beside the file."""
        folder = {"SSL_CERT_DIR": str(system_roots().parent)}
        return replace(
            self.both(),
            name="foldstream, both, the SDK's roots",
            variables=STANDARD | FIFO | folder,
        )

    def stream_publisher(self) -> Contender:
        command = self.bundle("stream-publisher")
        return Contender("Node, aws-lambda-stream", command, STANDARD, is_published)

    def python_publisher(self) -> Contender:
        command = [str(self.python), str(PEERS / "python/powertools_publisher.py")]
        return Contender("Python, Powertools", command, STANDARD, is_published)

    def node_projector(self) -> Contender:
        return Contender("Node, SDK v3", self.bundle("projector"), {}, is_projected)


def make_tls(scratch: Path) -> Tls:
    """An RSA certificate. Each client loads its authority beside all the usual roots."""
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    for arguments in (
        "-subj /CN=bench-ca -keyout ca.key -out ca.crt",
        "-subj /CN=bench -CA ca.crt -CAkey ca.key -keyout server.key -out server.crt"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        command = new + arguments.split()
        subprocess.run(command, cwd=scratch, check=True, capture_output=True)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(scratch / "server.crt", scratch / "server.key")

    authority, bundle = scratch / "ca.crt", scratch / "bundle.crt"
    bundle.write_text(system_roots().read_text() + authority.read_text())
    trust = {
        "SSL_CERT_FILE": bundle,
        "AWS_CA_BUNDLE": bundle,
        "NODE_EXTRA_CA_CERTS": authority,
    }
    return Tls(server, {name: str(file) for name, file in trust.items()})
