// `open-orders` and the orders side of `order-balance`, with a transactional outbox. Each effect is
// an item in its row's transaction. They are then sent ten to a call, and deleted 25 to a call. It
// takes no claim, so its sweep, which is not here, could send a row's effects out of order.
import { SQSClient, SendMessageBatchCommand } from "@aws-sdk/client-sqs";
import { BatchWriteCommand, PutCommand, TransactWriteCommand } from "@aws-sdk/lib-dynamodb";
import { isEvent } from "./envelope.mjs";
import { TableName, chunks, dynamodb, getAll, groupBy, guardedPut, toEvent, unfolded } from "./tables.mjs";

const sqs = new SQSClient({ useQueueUrlAsEndpoint: false });
const key = (projection, orderId) => ({ pk: `row#${projection}#1#${orderId}`, sk: "row" });
const read = (rows, projection, orderId, fields) => {
  const fresh = { ...key(projection, orderId), orderId, ...fields, _checkpoints: {}, _revision: 0 };
  return rows.get(fresh.pk) ?? fresh;
};

const foldBalance = (rows, orderId, events) => {
  const row = read(rows, "order-balance", orderId, { dueCents: 0, paidCents: 0 });
  for (const { type, payload } of unfolded(row, events)) {
    if (type === "order:item-added") row.dueCents += payload.quantity * payload.unitCents;
  }
  return dynamodb.send(new PutCommand(guardedPut(row)));
};

const foldOrder = async (rows, orderId, events) => {
  const [row, effects] = [read(rows, "open-orders", orderId, { skus: [], totalCents: 0 }), []];
  for (const { type, sequence, payload } of unfolded(row, events)) {
    if (type === "order:placed") {
      row.customerId = payload.customerId;
      [row._index1pk, row._index1sk] = [`open-orders#1#by-customer#${payload.customerId}`, `#${orderId}`];
    } else if (type === "order:item-added") {
      const { sku, quantity, unitCents } = payload;
      row.skus.push(sku);
      row.totalCents += quantity * unitCents;
      const body = JSON.stringify({ kind: "reserve-stock", orderId, sku, quantity });
      effects.push({ pk: row.pk, sk: `effect#${sequence}`, id: `${orderId}:${sequence}`, body, _sweep: "effects", _due: Date.now() });
    }
  }
  const puts = [guardedPut(row), ...effects.map((Item) => ({ TableName, Item }))];
  const TransactItems = puts.map((Put) => ({ Put }));
  await dynamodb.send(effects.length ? new TransactWriteCommand({ TransactItems }) : new PutCommand(puts[0]));
  return effects;
};

const send = async (effects) => {
  const Entries = effects.map(({ pk, id, body }, at) => ({
    Id: `${at}`,
    MessageBody: body,
    MessageGroupId: pk,
    MessageDeduplicationId: id,
    MessageAttributes: { effectId: { DataType: "String", StringValue: id } },
  }));
  const { Failed = [] } = await sqs.send(new SendMessageBatchCommand({ QueueUrl: process.env.EFFECTS_QUEUE_URL, Entries }));
  return effects.filter((_, at) => !Failed.some(({ Id }) => Id === `${at}`));
};

const remove = (effects) => {
  const deletes = effects.map(({ pk, sk }) => ({ DeleteRequest: { Key: { pk, sk } } }));
  return dynamodb.send(new BatchWriteCommand({ RequestItems: { [TableName]: deletes } }));
};

export const handler = async ({ Records }) => {
  const orders = [...groupBy(Records.filter(isEvent).map(toEvent), ({ stream }) => stream)];
  const rows = await getAll(orders.flatMap(([id]) => [key("open-orders", id), key("order-balance", id)]));
  const dispatch = async () => {
    const effects = await Promise.all(orders.map((order) => foldOrder(rows, ...order)));
    const sent = await Promise.all(chunks(effects.flat(), 10).map(send));
    await Promise.all(chunks(sent.flat(), 25).map(remove));
  };
  await Promise.all([dispatch(), ...orders.map((order) => foldBalance(rows, ...order))]);
  return { batchItemFailures: [] };
};
