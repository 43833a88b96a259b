"""The batches, and the output that each must lead to."""

import base64
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .services import Published, Services

SOURCE = "bench"
VIEWS_TABLE = "views"
CENTS = 250


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


@dataclass(frozen=True)
class Workload:
    """Payment streams, each with its own order, and so its own row of `order-balance`."""

    streams: int = 100
    events_per_stream: int = 10
    payload_bytes: int = 500
    # In place of payments, orders: each is placed, and then gains items, which cause effects.
    of_orders: bool = False


@dataclass(frozen=True)
class Payment:
    stream: int
    sequence: int
    payload_bytes: int

    @property
    def event_type(self) -> str:
        return "payment:captured"

    @property
    def entity_type(self) -> str:
        return self.event_type.split(":")[0]

    @property
    def entity_id(self) -> str:
        return f"{self.entity_type}-{self.stream}"

    @property
    def fields(self) -> dict[str, Any]:
        return {"orderId": f"order-{self.stream}", "amountCents": CENTS}

    @property
    def command_id(self) -> str:
        return f"command-{self.stream}-{self.sequence}"

    @cached_property
    def payload(self) -> str:
        fields = self.fields | {"note": ""}
        room = self.payload_bytes - len(compact(fields))
        return compact(fields | {"note": ("paid by card, " * (room // 14 + 1))[:room]})

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return {
            "commandId": self.command_id,
            "trace": None,
            "origin": None,
            "address": None,
            "region": "us-east-1",
            "timestamp": "2026-12-01T09:00:00Z",
            "principalId": None,
            "causationId": self.command_id,
            "extensions": {},
            "commitId": f"01KBCJ4X00{self.stream:08}{self.sequence:08}",
        }

    def record(self, position: int) -> dict[str, Any]:
        keys = {"pk": {"S": self.entity_id}, "sk": {"N": str(self.sequence)}}
        image = {
            "type": {"S": self.event_type},
            "version": {"N": "1"},
            "entityType": {"S": self.entity_type},
            "payload": {"S": self.payload},
            "metadata": {"S": compact(self.metadata)},
        }
        return {
            "eventID": f"{position:032x}",
            "eventName": "INSERT",
            "eventVersion": "1.1",
            "eventSource": "aws:dynamodb",
            "awsRegion": "us-east-1",
            "dynamodb": {
                "ApproximateCreationDateTime": 1796115600,
                "Keys": keys,
                "NewImage": keys | image,
                "SequenceNumber": f"41{position:020}",
                "SizeBytes": self.payload_bytes + 400,
                "StreamViewType": "NEW_IMAGE",
            },
            "eventSourceARN": "arn:aws:dynamodb:us-east-1:123456789012:table/events"
            "/stream/2026-12-01T08:00:00.000",
        }

    def message(self) -> Published:
        event_id = f"{self.entity_id}:{self.sequence}"
        envelope = {
            "version": "",
            "id": event_id,
            "detail-type": "payment:captured",
            "source": SOURCE,
            "account": "",
            "time": "0001-01-01T00:00:00Z",
            "region": "",
            "resources": None,
            "detail": {
                "id": event_id,
                "sequence": self.sequence,
                "type": "payment:captured",
                "version": 1,
                "entityId": self.entity_id,
                "entityType": "payment",
                "payload": base64.b64encode(self.payload.encode()).decode(),
                "metadata": self.metadata,
            },
        }
        attributes = {
            "entityType": "payment",
            "eventType": "payment:captured",
            "commandId": self.command_id,
            "correlationId": self.command_id,
        }
        return Published(compact(envelope), attributes, self.entity_id, event_id)


class OrderEvent(Payment):
    @property
    def event_type(self) -> str:
        return "order:placed" if self.sequence == 1 else "order:item-added"

    @property
    def fields(self) -> dict[str, Any]:
        if self.sequence == 1:
            return {"customerId": f"customer-{self.stream}"}
        return {"sku": f"sku-{self.sequence}", "quantity": 1, "unitCents": CENTS}


class Batch:
    """The next events of every stream, interleaved. The first batch is number 0."""

    def __init__(self, workload: Workload, number: int) -> None:
        self.streams = workload.streams
        self.head = (number + 1) * workload.events_per_stream
        kind = OrderEvent if workload.of_orders else Payment
        self.events = [
            kind(stream, sequence + 1, workload.payload_bytes)
            for sequence in range(self.head - workload.events_per_stream, self.head)
            for stream in range(workload.streams)
        ]
        records = [event.record(position) for position, event in enumerate(self.events)]
        self.payload = compact({"Records": records}).encode()

    @cached_property
    def messages(self) -> list[Published]:
        return [event.message() for event in self.events]


def is_published(batch: Batch, services: Services) -> bool:
    """Each envelope once, byte for byte, with its attributes."""

    def contents(messages: list[Published]) -> list[tuple[str, dict[str, str]]]:
        pairs = ((message.body, message.attributes) for message in messages)
        return sorted(pairs, key=lambda pair: pair[0])

    return contents(services.take_published()) == contents(batch.messages)


def is_published_in_order(batch: Batch, services: Services) -> bool:
    """The same, with the FIFO ids, each stream in sequence, and its checkpoint saved."""

    def by_group(messages: list[Published]) -> list[Published]:
        return sorted(messages, key=lambda message: message.group or "")

    saved = [int(item["_sequence"]["N"]) for item in services.dynamodb.items(VIEWS_TABLE)]
    in_order = by_group(services.take_published()) == by_group(batch.messages)
    return in_order and saved == [batch.head] * batch.streams


def is_published_to_both(batch: Batch, services: Services) -> bool:
    forms = services.forms
    services.forms = [form for form in forms if b"MessageGroupId" not in form]
    standard = is_published(batch, services)
    services.forms = [form for form in forms if b"MessageGroupId" in form]
    return standard and is_published_in_order(batch, services)


def is_projected(batch: Batch, services: Services) -> bool:
    """Exactly the expected rows, with their fields and checkpoints."""
    expected = {
        f"row#order-balance#1#order-{stream}": {
            "orderId": {"S": f"order-{stream}"},
            "dueCents": {"N": "0"},
            "paidCents": {"N": str(CENTS * batch.head)},
            "_checkpoints": {"M": {f"payment-{stream}": {"N": str(batch.head)}}},
        }
        for stream in range(batch.streams)
    }
    fields = ("orderId", "dueCents", "paidCents", "_checkpoints")
    rows = [item for item in services.dynamodb.items(VIEWS_TABLE) if item["sk"]["S"] == "row"]
    return {row["pk"]["S"]: {name: row.get(name) for name in fields} for row in rows} == expected


def has_caused_effects(batch: Batch, services: Services) -> bool:
    """Both rows of each order with their totals, each item's effect once, and none left over."""
    items, total = services.dynamodb.items(VIEWS_TABLE), {"N": str(CENTS * (batch.head - 1))}
    rows = [item for item in items if item["sk"]["S"] == "row"]
    totals = [row.get("totalCents", row.get("dueCents")) for row in rows]
    effects = [
        compact({"kind": "reserve-stock", "orderId": it.entity_id, "sku": sku, "quantity": 1})
        for it in batch.events
        if (sku := it.fields.get("sku"))
    ]
    queued, services.queued = services.queued, []
    is_settled = not any("_due" in item for item in items)
    return (
        totals == [total] * 2 * batch.streams and sorted(queued) == sorted(effects) and is_settled
    )
