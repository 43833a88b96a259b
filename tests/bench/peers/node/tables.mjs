// What the Node peers that keep state share: reading many items at once, and a guarded write.
import { DynamoDBClient } from "@aws-sdk/client-dynamodb";
import { BatchGetCommand, DynamoDBDocumentClient } from "@aws-sdk/lib-dynamodb";

const dynamodb = DynamoDBDocumentClient.from(new DynamoDBClient());
const TableName = process.env.VIEWS_TABLE;

const chunks = (list, size) =>
  Array.from({ length: Math.ceil(list.length / size) }, (_, at) => list.slice(at * size, (at + 1) * size));

// The items that exist, by partition key.
const getAll = async (keys) => {
  const found = new Map();
  const get = async (Keys) => {
    for (let RequestItems = { [TableName]: { Keys, ConsistentRead: true } }; RequestItems?.[TableName]; ) {
      const { Responses, UnprocessedKeys } = await dynamodb.send(new BatchGetCommand({ RequestItems }));
      for (const item of Responses[TableName]) found.set(item.pk, item);
      RequestItems = UnprocessedKeys;
    }
  };
  await Promise.all(chunks(keys, 100).map(get));
  return found;
};

const guardedPut = (row) => ({
  TableName,
  Item: { ...row, _revision: row._revision + 1 },
  ConditionExpression: "attribute_not_exists(pk) OR #revision = :read",
  ExpressionAttributeNames: { "#revision": "_revision" },
  ExpressionAttributeValues: { ":read": row._revision },
});

// The events that the row lacks, in order. It drops duplicates, and fails the batch on a gap.
function* unfolded(row, events) {
  for (const event of events.sort((a, b) => a.sequence - b.sequence)) {
    const checkpoint = row._checkpoints[event.stream] ?? 0;
    if (event.sequence <= checkpoint) continue;
    if (event.sequence > checkpoint + 1) throw new Error(`${event.stream} has a gap after ${checkpoint}`);
    row._checkpoints[event.stream] = event.sequence;
    yield event;
  }
}

const groupBy = (list, key) => {
  const groups = new Map();
  for (const member of list) {
    const name = key(member);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(member);
  }
  return groups;
};

const toEvent = ({ dynamodb: { NewImage: item } }) => ({
  stream: item.pk.S,
  sequence: Number(item.sk.N),
  type: item.type.S,
  payload: JSON.parse(item.payload.S),
});

export { TableName, chunks, dynamodb, getAll, groupBy, guardedPut, toEvent, unfolded };
