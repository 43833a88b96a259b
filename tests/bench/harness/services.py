"""SNS, SQS and DynamoDB on one port, each call answered after a set delay."""

import asyncio
import hashlib
import json
import re
import ssl
from dataclasses import dataclass
from urllib.parse import parse_qsl

from .dynamodb import DynamoDb, Json
from .server import Request, listen

ENTRY_ID = re.compile(rb"\.Id=([^&]*)")
MESSAGE_ID = b"<MessageId>00000000-0000-4000-8000-000000000000</MessageId>"
XML = "content-type: text/xml\r\nx-amzn-requestid: 0\r\n"
JSON = "content-type: application/x-amz-json-1.0\r\nx-amzn-requestid: 0\r\n"


@dataclass
class Published:
    body: str
    attributes: dict[str, str]
    group: str | None = None
    deduplication_id: str | None = None


class Services:
    """One contender's own topic and tables."""

    url: str

    def __init__(self, delay_ms: float) -> None:
        self.delay_ms = delay_ms
        self.dynamodb = DynamoDb()
        self.calls = 0
        self.forms: list[bytes] = []
        self.queued: list[str] = []
        self.connections: set[asyncio.Transport] = set()

    async def start(self, tls: ssl.SSLContext | None = None) -> asyncio.Server:
        server, address = await listen(self.handle, tls)
        self.url = f"{'https' if tls else 'http'}://{address}"
        return server

    def handle(self, request: Request) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + self.delay_ms / 1000
        self.calls += 1
        self.connections.add(request.transport)
        target = request.headers.get("x-amz-target")
        if target == "AmazonSQS.SendMessageBatch":
            reply, headers = json.dumps(self.enqueue(json.loads(request.body))).encode(), JSON
        elif target:
            result = self.dynamodb.call(target.split(".")[1], json.loads(request.body))
            reply, headers = json.dumps(result).encode(), JSON
        else:
            # Decoding waits until the clock has stopped.
            self.forms.append(request.body)
            reply, headers = accept(request.body), XML
        loop.call_at(due, request.reply, reply, headers)

    def enqueue(self, request: Json) -> Json:
        accepted = []
        for entry in request["Entries"]:
            self.queued.append(entry["MessageBody"])
            digest = hashlib.md5(entry["MessageBody"].encode(), usedforsecurity=False).hexdigest()
            accepted.append({"Id": entry["Id"], "MessageId": "0", "MD5OfMessageBody": digest})
        return {"Successful": accepted, "Failed": []}

    def take_published(self) -> list[Published]:
        """The messages since the last call, in order of arrival."""
        forms, self.forms = self.forms, []
        return [message for form in forms for message in decode(form)]


def accept(form: bytes) -> bytes:
    if ids := ENTRY_ID.findall(form):
        members = b"".join(b"<member><Id>%s</Id>%s</member>" % (id, MESSAGE_ID) for id in ids)
        action, result = b"PublishBatch", b"<Failed/><Successful>%s</Successful>" % members
    else:
        action, result = b"Publish", MESSAGE_ID
    return (
        b'<%(action)sResponse xmlns="http://sns.amazonaws.com/doc/2010-03-31/">'
        b"<%(action)sResult>%(result)s</%(action)sResult></%(action)sResponse>"
    ) % {b"action": action, b"result": result}


def decode(form: bytes) -> list[Published]:
    fields = dict(parse_qsl(form.decode()))
    prefixes = [name.removesuffix("Message") for name in fields if name.endswith("Message")]
    messages = []
    for prefix in prefixes:
        attributes: dict[str, str] = {}
        while (entry := f"{prefix}MessageAttributes.entry.{len(attributes) + 1}.Name") in fields:
            attributes[fields[entry]] = fields[entry.removesuffix("Name") + "Value.StringValue"]
        group = fields.get(f"{prefix}MessageGroupId")
        deduplication_id = fields.get(f"{prefix}MessageDeduplicationId")
        messages.append(Published(fields[f"{prefix}Message"], attributes, group, deduplication_id))
    return messages
