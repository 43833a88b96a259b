// A publisher on SDK v3 that starts all its calls at once.
import { SNSClient, PublishBatchCommand } from "@aws-sdk/client-sns";
import { isEvent, toMessage } from "./envelope.mjs";

const sns = new SNSClient();

const publish = async (records) => {
  const { Failed = [] } = await sns.send(
    new PublishBatchCommand({
      TopicArn: process.env.EVENTS_TOPIC_ARN,
      PublishBatchRequestEntries: records.map((record, id) => ({ Id: `${id}`, ...toMessage(record) })),
    }),
  );
  return Failed.map(({ Id }) => ({ itemIdentifier: records[Id].dynamodb.SequenceNumber }));
};

export const handler = async ({ Records }) => {
  const records = Records.filter(isEvent);
  const calls = [];
  for (let at = 0; at < records.length; at += 10) calls.push(publish(records.slice(at, at + 10)));
  return { batchItemFailures: (await Promise.all(calls)).flat() };
};
