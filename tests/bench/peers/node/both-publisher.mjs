// A publisher to a standard and a FIFO topic. For the second it keeps a checkpoint for each stream,
// and sends a stream's event only when the one before it was accepted. A gap fails the batch.
import { SNSClient, PublishBatchCommand } from "@aws-sdk/client-sns";
import { PutCommand } from "@aws-sdk/lib-dynamodb";
import { isEvent, toMessage } from "./envelope.mjs";
import { TableName, chunks, dynamodb, getAll, groupBy } from "./tables.mjs";

const sns = new SNSClient();
const key = (stream) => ({ pk: `publish#${stream}`, sk: "checkpoint" });

const publish = async (TopicArn, messages) => {
  const PublishBatchRequestEntries = messages.map((message, at) => ({ Id: `${at}`, ...message }));
  const { Failed = [] } = await sns.send(new PublishBatchCommand({ TopicArn, PublishBatchRequestEntries }));
  if (Failed.length) throw new Error("the topic refused a message");
};

// Ten streams share their calls.
const publishInOrder = async (streams, checkpoints) => {
  const queues = streams.map(([stream, events]) => {
    const checkpoint = checkpoints.get(key(stream).pk)?._sequence ?? 0;
    const unsent = events.filter(({ sequence }) => sequence > checkpoint).sort((a, b) => a.sequence - b.sequence);
    if (unsent.some(({ sequence }, at) => sequence !== checkpoint + at + 1)) throw new Error(`${stream} has a gap`);
    return unsent;
  });
  for (let at = 0; queues.some((queue) => queue[at]); at++) {
    const messages = queues.flatMap((queue) => queue[at] ?? []).map(({ stream, sequence, message }) => ({
      ...message,
      MessageGroupId: stream,
      MessageDeduplicationId: `${stream}:${sequence}`,
    }));
    await publish(process.env.EVENTS_FIFO_TOPIC_ARN, messages);
  }
  const save = ({ stream, sequence }) =>
    dynamodb.send(
      new PutCommand({
        TableName,
        Item: { ...key(stream), _sequence: sequence },
        ConditionExpression: "attribute_not_exists(pk) OR #sequence < :sequence",
        ExpressionAttributeNames: { "#sequence": "_sequence" },
        ExpressionAttributeValues: { ":sequence": sequence },
      }),
    );
  await Promise.all(queues.flatMap((queue) => queue.at(-1) ?? []).map(save));
};

export const handler = async ({ Records }) => {
  const events = Records.filter(isEvent).map((record) => ({
    stream: record.dynamodb.Keys.pk.S,
    sequence: Number(record.dynamodb.Keys.sk.N),
    message: toMessage(record),
  }));
  const ordered = async () => {
    const streams = [...groupBy(events, ({ stream }) => stream)];
    const checkpoints = await getAll(streams.map(([stream]) => key(stream)));
    await Promise.all(chunks(streams, 10).map((some) => publishInOrder(some, checkpoints)));
  };
  const standard = (some) => publish(process.env.EVENTS_TOPIC_ARN, some.map(({ message }) => message));
  await Promise.all([ordered(), ...chunks(events, 10).map(standard)]);
  return { batchItemFailures: [] };
};
