"""Just enough of DynamoDB for one writer at a time: it keeps items, and evaluates no condition."""

import bisect
import operator
import re
from collections import defaultdict
from typing import Any

Json = dict[str, Any]

# The partition and sort keys of our tables and photon-evt's, then of dynamo-es's.
KEYS = (("pk", "sk"), ("AggregateTypeAndId", "AggregateIdSequence"))
CLAUSE = re.compile(r"\b(SET|REMOVE) (.*?)(?= (?:SET|REMOVE) |$)")
ASSIGNMENT = re.compile(r"([#\w]+) = (?:if_not_exists\([#\w]+, (:\w+)\)|(:\w+))(?:, |$)")
KEY_CONDITION = re.compile(r"[#\w]+ = (:\w+)(?: AND [#\w]+ (\S+) (:\w+)(?: AND (:\w+))?)?")
COMPARISONS = {
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def scalar(value: Json) -> Any:
    return int(value["N"]) if "N" in value else value["S"]


class DynamoDb:
    def __init__(self) -> None:
        # By table and partition key, then by sort key.
        self.partitions: dict[tuple[str, str], dict[Any, Json]] = defaultdict(dict)

    def call(self, operation: str, request: Json) -> Json:
        match operation:
            case "GetItem":
                item = self.get(request["TableName"], request["Key"])
                return {"Item": item} if item else {}
            case "BatchGetItem":
                found = {
                    table: [item for key in wanted["Keys"] if (item := self.get(table, key))]
                    for table, wanted in request["RequestItems"].items()
                }
                return {"Responses": found, "UnprocessedKeys": {}}
            case "Query":
                return self.query(request)
            case "Scan":
                items = self.items(request["TableName"])
                return {"Items": items, "Count": len(items)}
            case "PutItem" | "Put":
                partition, sort = self.locate(request["TableName"], request["Item"])
                partition[sort] = request["Item"]
                return {}
            case "UpdateItem" | "Update":
                item = self.update(request)
                return {"Attributes": item} if request.get("ReturnValues") == "ALL_NEW" else {}
            case "TransactWriteItems":
                for action in request["TransactItems"]:
                    self.call(*action.popitem())
                return {}
            case "BatchWriteItem":
                for table, writes in request["RequestItems"].items():
                    for write in writes:
                        partition, sort = self.locate(table, write["DeleteRequest"]["Key"])
                        partition.pop(sort, None)
                return {"UnprocessedItems": {}}
            case "ConditionCheck":
                return {}
        raise ValueError(f"the stub has no {operation}")

    def items(self, table: str) -> list[Json]:
        partitions = (items for (name, _), items in self.partitions.items() if name == table)
        return [item for partition in partitions for item in partition.values()]

    def locate(self, table: str, item: Json) -> tuple[dict[Any, Json], Any]:
        partition, sort = next(keys for keys in KEYS if keys[0] in item)
        place = scalar(item[sort]) if sort in item else 0
        return self.partitions[table, item[partition]["S"]], place

    def get(self, table: str, key: Json) -> Json | None:
        partition, sort = self.locate(table, key)
        return partition.get(sort)

    def update(self, request: Json) -> Json:
        partition, sort = self.locate(request["TableName"], request["Key"])
        item = partition.setdefault(sort, request["Key"])
        names = request.get("ExpressionAttributeNames", {})
        values = request.get("ExpressionAttributeValues", {})
        expression = request["UpdateExpression"]
        if CLAUSE.sub("", expression).strip():
            raise ValueError(f"the stub cannot apply {expression}")
        for verb, clause in CLAUSE.findall(expression):
            if verb == "REMOVE":
                for name in clause.split(", "):
                    item.pop(names.get(name, name), None)
                continue
            if ASSIGNMENT.sub("", clause):
                raise ValueError(f"the stub cannot apply {expression}")
            for name, default, value in ASSIGNMENT.findall(clause):
                if value or names.get(name, name) not in item:
                    item[names.get(name, name)] = values[value or default]
        return item

    def query(self, request: Json) -> Json:
        """All that matches, up to `Limit`. Pages are not cut at 1 MB."""
        condition = KEY_CONDITION.fullmatch(request["KeyConditionExpression"])
        if not condition:
            raise ValueError(f"the stub cannot query {request['KeyConditionExpression']}")
        key, comparison, low, high = condition.groups()
        values = request["ExpressionAttributeValues"]
        partition = self.partitions[request["TableName"], values[key]["S"]]
        places = sorted(partition)
        if comparison == "BETWEEN":
            start = bisect.bisect_left(places, scalar(values[low]))
            places = places[start : bisect.bisect_right(places, scalar(values[high]))]
        elif comparison:
            holds, bound = COMPARISONS[comparison], scalar(values[low])
            places = [place for place in places if holds(place, bound)]
        if not request.get("ScanIndexForward", True):
            places.reverse()
        if cursor := request.get("ExclusiveStartKey"):
            places = places[places.index(self.locate(request["TableName"], cursor)[1]) + 1 :]
        items = [partition[place] for place in places[: request.get("Limit")]]
        page: Json = {"Items": items, "Count": len(items)}
        if len(items) == request.get("Limit"):
            names = (name for keys in KEYS for name in keys if name in items[-1])
            page["LastEvaluatedKey"] = {name: items[-1][name] for name in names}
        return page
