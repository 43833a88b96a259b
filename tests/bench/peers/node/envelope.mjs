// What the Node peers share: which records are events, and an event's message.

export const isEvent = ({ eventName, dynamodb }) =>
  eventName === "INSERT" && Number(dynamodb.Keys.sk.N) >= 1 && "type" in dynamodb.NewImage;

export const toMessage = ({ dynamodb: { NewImage: item } }) => {
  const id = `${item.pk.S}:${item.sk.N}`;
  const metadata = JSON.parse(item.metadata.S);
  const text = (StringValue) => ({ DataType: "String", StringValue });
  return {
    Message: JSON.stringify({
      version: "",
      id,
      "detail-type": item.type.S,
      source: process.env.EVENT_SOURCE,
      account: "",
      time: "0001-01-01T00:00:00Z",
      region: "",
      resources: null,
      detail: {
        id,
        sequence: Number(item.sk.N),
        type: item.type.S,
        version: Number(item.version.N),
        entityId: item.pk.S,
        entityType: item.entityType.S,
        payload: Buffer.from(item.payload.S).toString("base64"),
        metadata,
      },
    }),
    MessageAttributes: {
      entityType: text(item.entityType.S),
      eventType: text(item.type.S),
      ...(metadata.commandId && {
        commandId: text(metadata.commandId),
        correlationId: text(metadata.commandId),
      }),
    },
  };
};
