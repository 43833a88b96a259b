// The payments side of `order-balance`: reads the rows together, folds them, and conditionally writes
// them all at once. A lost race fails the batch.
import { PutCommand } from "@aws-sdk/lib-dynamodb";
import { isEvent } from "./envelope.mjs";
import { dynamodb, getAll, groupBy, guardedPut, toEvent, unfolded } from "./tables.mjs";

const key = (orderId) => ({ pk: `row#order-balance#1#${orderId}`, sk: "row" });

export const handler = async ({ Records }) => {
  const payments = Records.filter(isEvent).map(toEvent).filter(({ type }) => type === "payment:captured");
  const orders = groupBy(payments, ({ payload }) => payload.orderId);
  const rows = await getAll([...orders.keys()].map(key));
  const fold = ([orderId, events]) => {
    const fresh = { ...key(orderId), orderId, dueCents: 0, paidCents: 0, _checkpoints: {}, _revision: 0 };
    const row = rows.get(fresh.pk) ?? fresh;
    for (const { payload } of unfolded(row, events)) row.paidCents += payload.amountCents;
    return dynamodb.send(new PutCommand(guardedPut(row)));
  };
  await Promise.all([...orders].map(fold));
  return { batchItemFailures: [] };
};
