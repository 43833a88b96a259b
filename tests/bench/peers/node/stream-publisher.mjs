// A publisher on aws-lambda-stream's own source and SNS sink, with their defaults.
import { fromDynamodb, publishToSns, toPromise } from "aws-lambda-stream";
import { isEvent, toMessage } from "./envelope.mjs";

// Made once, so that its client keeps its connections between invocations.
const sink = publishToSns({ topicArn: process.env.EVENTS_TOPIC_ARN });

export const handler = async (event) => {
  await fromDynamodb(event, { eventTypePrefix: "event" })
    .filter(({ record }) => isEvent(record))
    .map((uow) => ({ ...uow, message: toMessage(uow.record) }))
    .through(sink)
    .through(toPromise);
  return { batchItemFailures: [] };
};
