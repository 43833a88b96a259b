# Written by the `template` command, from the application. Do not edit it: your own resources and
# settings go in template.overrides.yaml. This checksum shows whether someone has: b7b1fb85
AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: foldstream, an event log with its publisher, read models and outbox

Parameters:
  Architecture:
    Type: String
    Default: x86_64
    AllowedValues: [x86_64, arm64]
    Description: The functions' processor. Give sam build and sam deploy the same value.
  EventSource:
    Type: String
    Default: foldstream
    MinLength: 1
    MaxLength: 256
    Description: The "source" of every envelope.
  LiveFrom:
    Type: String
    Default: ""
    AllowedPattern: '^(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d))?$'
    ConstraintDescription: must be empty or an RFC 3339 time, such as 2027-01-31T09:00:00Z
    Description: Events before this time are folded, but cause no effects and stay off the FIFO topic.
  PublishInOrder:
    Type: String
    Default: "true"
    AllowedValues: ["true", "false"]
    Description: Whether events also go to the FIFO topic, at a checkpoint write per stream and batch.
  ExistingEventsTable:
    Type: String
    Default: ""
    AllowedPattern: '^([\w.-]{3,255})?$'
    ConstraintDescription: must be empty or the name of a table, not its ARN
    Description: The name of an event log to attach to. Empty, the stack creates its own.
  ExistingEventsStreamArn:
    Type: String
    Default: ""
    AllowedPattern: '^(arn:[\w-]+:dynamodb:[\w-]+:\d{12}:table/[\w.-]+/stream/.+)?$'
    ConstraintDescription: must be empty or the ARN of a DynamoDB stream
    Description: That table's stream, which must carry new images.
  EventsKeyPrefix:
    Type: String
    Default: ""
    AllowedPattern: '^[\w.:/@=+-]{0,128}$'
    ConstraintDescription: must have at most 128 letters, digits and characters of _.:/@=+-
    Description: The key prefix of this stack's streams, in a table that holds others too.
  EventsKmsKeyArn:
    Type: String
    Default: ""
    AllowedPattern: '^(arn:[\w-]+:kms:[\w-]+:\d{12}:key/[\w-]+)?$'
    ConstraintDescription: must be empty or the ARN of a KMS key, not of an alias
    Description: The customer-managed key of the event log, whether that exists or is the stack's own.
  ViewsKmsKeyArn:
    Type: String
    Default: ""
    AllowedPattern: '^(arn:[\w-]+:kms:[\w-]+:\d{12}:key/[\w-]+)?$'
    ConstraintDescription: must be empty or the ARN of a KMS key, not of an alias
    Description: A customer-managed key for the views table.
  EventsExclusive:
    Type: String
    AllowedValues: ["true", "false"]
    Default: "false"
    Description: Whether evt never uses the log, so that commits can leave out its two control items.
  EventsDatabaseUrl:
    Type: String
    Default: ""
    AllowedPattern: '^(?!.*password=)(postgres(ql)?://([^:@/]+@)?[^@]+)?$'
    ConstraintDescription: must be empty or a postgres:// URL with no password, which belongs in the secret
    Description: A PostgreSQL database for the event log, which the relay then publishes. Empty, the log is in DynamoDB.
  EventsDatabaseSecret:
    Type: String
    Default: ""
    AllowedPattern: '^(arn:[\w-]+:secretsmanager:[\w-]+:\d{12}:secret:.+)?$'
    ConstraintDescription: must be empty or the whole ARN of a secret in Secrets Manager
    Description: The secret with that database's password, alone or as RDS keeps it.
  MirrorDatabaseUrl:
    Type: String
    Default: ""
    AllowedPattern: '^(?!.*password=)(postgres(ql)?://([^:@/]+@)?[^@]+)?$'
    ConstraintDescription: must be empty or a postgres:// URL with no password, which belongs in the secret
    Description: A PostgreSQL database that the mirrored projections' rows are copied to. Empty, there is no mirror.
  MirrorDatabaseSecret:
    Type: String
    Default: ""
    AllowedPattern: '^(arn:[\w-]+:secretsmanager:[\w-]+:\d{12}:secret:.+)?$'
    ConstraintDescription: must be empty or the whole ARN of a secret in Secrets Manager
    Description: The secret with that database's password, alone or as RDS keeps it.
  DatabaseRootsSecret:
    Type: String
    Default: ""
    AllowedPattern: '^(arn:[\w-]+:secretsmanager:[\w-]+:\d{12}:secret:.+)?$'
    ConstraintDescription: must be empty or the whole ARN of a secret in Secrets Manager
    Description: A secret with the root certificates, as PEM, that the databases' certificates must come from.
  DatabaseSubnetIds:
    Type: String
    Default: ""
    AllowedPattern: '^(subnet-\w+(,subnet-\w+)*)?$'
    ConstraintDescription: must be empty or subnet ids with commas and no spaces between them
    Description: Subnets for the functions that use a database. They also need a way to the AWS services.
  DatabaseSecurityGroupIds:
    Type: String
    Default: ""
    AllowedPattern: '^(sg-\w+(,sg-\w+)*)?$'
    ConstraintDescription: must be empty or security group ids with commas and no spaces between them
    Description: Those functions' security groups.
  ProjectorFeed:
    Type: String
    Default: stream
    AllowedValues: [stream, queue]
    Description: With queue, the projector reads from the topic and leaves the stream a free reader.
  Monitoring:
    Type: String
    Default: "true"
    AllowedValues: ["true", "false"]
    Description: Whether there are metrics, alarms and a dashboard, which CloudWatch charges for.
  DeletionProtection:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Whether DynamoDB refuses to delete the stack's two tables.
  MemorySize:
    Type: Number
    Default: 256
    MinValue: 128
    MaxValue: 10240
    Description: Megabytes for each function but the publisher. Lambda gives processor time in proportion.
  PublisherMemorySize:
    Type: Number
    Default: 128
    MinValue: 128
    MaxValue: 10240
    Description: Megabytes for the publisher or the relay, which holds no rows.
  LogRetentionDays:
    Type: Number
    Default: 30
    AllowedValues: [1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 3653]
    Description: How long the functions' logs are kept.
  FailedBatchesExpiryDays:
    Type: Number
    Default: 0
    MinValue: 0
    MaxValue: 3653
    Description: How long the failure bucket keeps a batch, with any personal data in it. 0 is for ever.

Rules:
  AnExistingLogNeedsItsStreamAndLiveFrom:
    RuleCondition: !Not [!Equals [!Ref ExistingEventsTable, ""]]
    Assertions:
      - Assert: !Not [!Equals [!Ref ExistingEventsStreamArn, ""]]
        AssertDescription: ExistingEventsTable needs ExistingEventsStreamArn
      - Assert: !Not [!Equals [!Ref LiveFrom, ""]]
        AssertDescription: ExistingEventsTable needs LiveFrom, or its whole history would cause effects
  AnExistingStreamNeedsItsTable:
    RuleCondition: !Not [!Equals [!Ref ExistingEventsStreamArn, ""]]
    Assertions:
      - Assert: !Not [!Equals [!Ref ExistingEventsTable, ""]]
        AssertDescription: ExistingEventsStreamArn needs ExistingEventsTable
  ALogInPostgresNeedsItsSecretAndLiveFrom:
    RuleCondition: !Not [!Equals [!Ref EventsDatabaseUrl, ""]]
    Assertions:
      - Assert: !Not [!Equals [!Ref EventsDatabaseSecret, ""]]
        AssertDescription: EventsDatabaseUrl needs EventsDatabaseSecret
      - Assert: !Not [!Equals [!Ref LiveFrom, ""]]
        AssertDescription: EventsDatabaseUrl needs LiveFrom, or its whole history would cause effects
      - Assert: !And [!Equals [!Ref ExistingEventsTable, ""], !Equals [!Ref EventsKeyPrefix, ""], !Equals [!Ref EventsKmsKeyArn, ""]]
        AssertDescription: EventsDatabaseUrl excludes ExistingEventsTable, EventsKeyPrefix and EventsKmsKeyArn
  AMirrorNeedsItsSecret:
    RuleCondition: !Not [!Equals [!Ref MirrorDatabaseUrl, ""]]
    Assertions:
      - Assert: !Not [!Equals [!Ref MirrorDatabaseSecret, ""]]
        AssertDescription: MirrorDatabaseUrl needs MirrorDatabaseSecret
  AVpcNeedsSubnetsAndSecurityGroups:
    RuleCondition: !Not [!And [!Equals [!Ref DatabaseSubnetIds, ""], !Equals [!Ref DatabaseSecurityGroupIds, ""]]]
    Assertions:
      - Assert: !Not [!Or [!Equals [!Ref DatabaseSubnetIds, ""], !Equals [!Ref DatabaseSecurityGroupIds, ""]]]
        AssertDescription: DatabaseSubnetIds and DatabaseSecurityGroupIds need each other

Conditions:
  HasLiveFrom: !Not [!Equals [!Ref LiveFrom, ""]]
  PublishesInOrder: !Equals [!Ref PublishInOrder, "true"]
  # The rules make a URL come with its secret. Saying so again here lets the linter see it.
  LogsToTable: !Or [!Equals [!Ref EventsDatabaseUrl, ""], !Equals [!Ref EventsDatabaseSecret, ""]]
  LogsToDatabase: !Not [!Condition LogsToTable]
  CreatesEventsTable: !And [!Condition LogsToTable, !Condition OwnsLog]
  OwnsLog: !Equals [!Ref ExistingEventsStreamArn, ""]
  HasDatabaseRoots: !Not [!Equals [!Ref DatabaseRootsSecret, ""]]
  HasVpc: !Not [!Or [!Equals [!Ref DatabaseSubnetIds, ""], !Equals [!Ref DatabaseSecurityGroupIds, ""]]]
  LogHasRoots: !And [!Condition LogsToDatabase, !Condition HasDatabaseRoots]
  LogIsInVpc: !And [!Condition LogsToDatabase, !Condition HasVpc]
  Mirrors: !Not [!Or [!Equals [!Ref MirrorDatabaseUrl, ""], !Equals [!Ref MirrorDatabaseSecret, ""]]]
  MirrorHasRoots: !And [!Condition Mirrors, !Condition HasDatabaseRoots]
  HasKeyPrefix: !Not [!Equals [!Ref EventsKeyPrefix, ""]]
  HasEventsKey: !Not [!Equals [!Ref EventsKmsKeyArn, ""]]
  HasViewsKey: !Not [!Equals [!Ref ViewsKmsKeyArn, ""]]
  HasAnyKey: !Or [!Condition HasEventsKey, !Condition HasViewsKey]
  ProjectsFromStream: !And [!Condition LogsToTable, !Equals [!Ref ProjectorFeed, stream]]
  ProjectsFromQueue: !Not [!Condition ProjectsFromStream]
  ProtectsTables: !Equals [!Ref DeletionProtection, "true"]
  ExpiresFailedBatches: !Not [!Equals [!Ref FailedBatchesExpiryDays, "0"]]
  Monitors: !Equals [!Ref Monitoring, "true"]
  MonitorsPublisher: !And [!Condition Monitors, !Condition LogsToTable]
  MonitorsRelay: !And [!Condition Monitors, !Condition LogsToDatabase]
  MonitorsMirror: !And [!Condition Monitors, !Condition Mirrors]
  MonitorsProjectorStream: !And [!Condition Monitors, !Condition ProjectsFromStream]
  MonitorsProjectorQueue: !And [!Condition Monitors, !Condition ProjectsFromQueue]

Globals:
  Function:
    Runtime: provided.al2023
    Handler: bootstrap
    Architectures: [!Ref Architecture]
    MemorySize: !Ref MemorySize
    Timeout: 60
    LoggingConfig:
      LogGroup: !Ref Logs
    VpcConfig: !If
      - LogIsInVpc
      - { SubnetIds: !Split [",", !Ref DatabaseSubnetIds], SecurityGroupIds: !Split [",", !Ref DatabaseSecurityGroupIds] }
      - !Ref AWS::NoValue
    Environment:
      Variables:
        EVENTS_TABLE: !If [LogsToTable, !If [OwnsLog, !Ref EventsTable, !Ref ExistingEventsTable], !Ref AWS::NoValue]
        EVENTS_DATABASE_URL: !If [LogsToDatabase, !Ref EventsDatabaseUrl, !Ref AWS::NoValue]
        EVENTS_DATABASE_SECRET: !If [LogsToDatabase, !Ref EventsDatabaseSecret, !Ref AWS::NoValue]
        EVENTS_DATABASE_ROOTS_SECRET: !If [LogHasRoots, !Ref DatabaseRootsSecret, !Ref AWS::NoValue]
        EVENTS_KEY_PREFIX: !If [HasKeyPrefix, !Ref EventsKeyPrefix, !Ref AWS::NoValue]
        EVENTS_EXCLUSIVE: !Ref EventsExclusive
        VIEWS_TABLE: !Ref ViewsTable
        EVENT_SOURCE: !Ref EventSource
        LIVE_FROM: !If [HasLiveFrom, !Ref LiveFrom, !Ref AWS::NoValue]
        METRICS: !If [Monitors, "on", "off"]
        METRICS_STACK: !Ref AWS::StackName

Resources:
  # Storage. What is retained still goes if the stack fails to be created, since it is empty then.

  EventsTable:
    Type: AWS::DynamoDB::Table
    Condition: CreatesEventsTable
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - { AttributeName: pk, AttributeType: S }
        - { AttributeName: sk, AttributeType: "N" }
      KeySchema:
        - { AttributeName: pk, KeyType: HASH }
        - { AttributeName: sk, KeyType: RANGE }
      StreamSpecification: { StreamViewType: NEW_IMAGE }
      SSESpecification: !If
        - HasEventsKey
        - { SSEEnabled: true, SSEType: KMS, KMSMasterKeyId: !Ref EventsKmsKeyArn }
        - !Ref AWS::NoValue
      TimeToLiveSpecification: { AttributeName: ttl, Enabled: true }
      PointInTimeRecoverySpecification: { PointInTimeRecoveryEnabled: true }
      DeletionProtectionEnabled: !If [ProtectsTables, true, false]

  ViewsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: Delete
    # Rows can be folded again from the log, but the catalog and effects that are waiting cannot.
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - { AttributeName: pk, AttributeType: S }
        - { AttributeName: sk, AttributeType: S }
        - { AttributeName: _sweep, AttributeType: S }
        - { AttributeName: _due, AttributeType: "N" }
        - { AttributeName: _index1pk, AttributeType: S }
        - { AttributeName: _index1sk, AttributeType: S }
        - { AttributeName: _index2pk, AttributeType: S }
        - { AttributeName: _index2sk, AttributeType: S }
      KeySchema:
        - { AttributeName: pk, KeyType: HASH }
        - { AttributeName: sk, KeyType: RANGE }
      GlobalSecondaryIndexes:
        - IndexName: sweep
          KeySchema:
            - { AttributeName: _sweep, KeyType: HASH }
            - { AttributeName: _due, KeyType: RANGE }
          Projection: { ProjectionType: KEYS_ONLY }
        # Slots for the projections' own indexes. They are sparse, so an unused one costs nothing.
        - IndexName: index1
          KeySchema:
            - { AttributeName: _index1pk, KeyType: HASH }
            - { AttributeName: _index1sk, KeyType: RANGE }
          Projection: { ProjectionType: ALL }
        - IndexName: index2
          KeySchema:
            - { AttributeName: _index2pk, KeyType: HASH }
            - { AttributeName: _index2sk, KeyType: RANGE }
          Projection: { ProjectionType: ALL }
      StreamSpecification: !If [Mirrors, { StreamViewType: NEW_IMAGE }, !Ref AWS::NoValue]
      SSESpecification: !If
        - HasViewsKey
        - { SSEEnabled: true, SSEType: KMS, KMSMasterKeyId: !Ref ViewsKmsKeyArn }
        - !Ref AWS::NoValue
      TimeToLiveSpecification: { AttributeName: _expires, Enabled: true }
      PointInTimeRecoverySpecification: { PointInTimeRecoveryEnabled: true }
      DeletionProtectionEnabled: !If [ProtectsTables, true, false]

  # Stream batches that Lambda gave up on. A queue or topic here would get only their positions,
  # which are useless once the stream has expired.
  FailedBatchesBucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration: !If
        - ExpiresFailedBatches
        - Rules: [{ Status: Enabled, ExpirationInDays: !Ref FailedBatchesExpiryDays }]
        - !Ref AWS::NoValue

  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: !Ref LogRetentionDays

  # Topics and queues. All take 1 MiB, because the largest event's envelope is about 500 KB, and
  # queues keep messages for the longest time that SQS allows, 14 days.

  EventsTopic:
    Type: AWS::SNS::Topic
    Properties:
      MaximumMessageSize: 1048576

  EventsFifoTopic:
    Type: AWS::SNS::Topic
    Properties:
      TopicName: !Sub ${AWS::StackName}-events.fifo
      FifoTopic: true
      FifoThroughputScope: MessageGroup
      MaximumMessageSize: 1048576

  # Records and messages that hold no usable event, put here by the functions.
  DeadLetterQueue:
    Type: AWS::SQS::Queue
    Properties:
      MaximumMessageSize: 1048576
      MessageRetentionPeriod: 1209600

  EffectsQueue:
    Type: AWS::SQS::Queue
    Properties:
      FifoQueue: true
      DeduplicationScope: messageGroup
      FifoThroughputLimit: perMessageGroupId
      MaximumMessageSize: 1048576
      MessageRetentionPeriod: 1209600
      VisibilityTimeout: 180 # Enough for a consuming function with a timeout of 30 s.
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt EffectsDeadLetterQueue.Arn
        maxReceiveCount: 10

  EffectsDeadLetterQueue:
    Type: AWS::SQS::Queue
    Properties:
      FifoQueue: true
      MaximumMessageSize: 1048576
      MessageRetentionPeriod: 1209600

  SubscriberQueue:
    Type: AWS::SQS::Queue
    Properties:
      MaximumMessageSize: 1048576
      MessageRetentionPeriod: 1209600
      VisibilityTimeout: 361 # Six function timeouts and the batching window.
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt SubscriberDeadLetterQueue.Arn
        maxReceiveCount: 10

  SubscriberDeadLetterQueue:
    Type: AWS::SQS::Queue
    Properties:
      MaximumMessageSize: 1048576
      MessageRetentionPeriod: 1209600

  ProjectorQueue:
    Type: AWS::SQS::Queue
    Condition: ProjectsFromQueue
    Properties:
      MaximumMessageSize: 1048576
      MessageRetentionPeriod: 1209600
      VisibilityTimeout: 361
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt ProjectorDeadLetterQueue.Arn
        maxReceiveCount: 10

  ProjectorDeadLetterQueue:
    Type: AWS::SQS::Queue
    Condition: ProjectsFromQueue
    Properties:
      MaximumMessageSize: 1048576
      MessageRetentionPeriod: 1209600

  # The functions believe what they receive, so even this account's own roles may not send to them.
  SubscriberQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues:
        - !Ref SubscriberQueue
        - !Ref SubscriberDeadLetterQueue
        - !If [ProjectsFromQueue, !Ref ProjectorQueue, !Ref AWS::NoValue]
        - !If [ProjectsFromQueue, !Ref ProjectorDeadLetterQueue, !Ref AWS::NoValue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: sns.amazonaws.com }
            Action: sqs:SendMessage
            Resource: "*" # In a queue's policy, the queue itself.
            Condition:
              ArnEquals: { aws:SourceArn: !Ref EventsTopic }
          - Effect: Deny
            Principal: "*"
            Action: sqs:SendMessage
            Resource: "*"
            Condition:
              ArnNotEquals: { aws:SourceArn: !Ref EventsTopic }
              # Leaves redrive from the dead-letter queue possible.
              StringNotEquals: { aws:CalledViaLast: sqs.amazonaws.com }

  # No filter: a projection added later would silently miss the types that it left out.
  SubscriberSubscription:
    Type: AWS::SNS::Subscription
    DependsOn: SubscriberQueuePolicy
    Properties:
      TopicArn: !Ref EventsTopic
      Protocol: sqs
      Endpoint: !GetAtt SubscriberQueue.Arn
      RawMessageDelivery: true
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt SubscriberDeadLetterQueue.Arn

  ProjectorSubscription:
    Type: AWS::SNS::Subscription
    Condition: ProjectsFromQueue
    DependsOn: SubscriberQueuePolicy
    Properties:
      TopicArn: !Ref EventsTopic
      Protocol: sqs
      Endpoint: !GetAtt ProjectorQueue.Arn
      RawMessageDelivery: true
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt ProjectorDeadLetterQueue.Arn

  # Functions. All but setup depend on Setup, so no new code runs before it has been checked
  # against the catalog and the log is ready for it.

  SetupFunction:
    Type: AWS::Serverless::Function
    Metadata: { BuildMethod: rust-cargolambda }
    Properties:
      Description: Checks the build and prepares the log when the stack is created or updated
      CodeUri: functions/setup
      Role: !GetAtt SetupRole.Arn
      VpcConfig: !If
        - HasVpc
        - { SubnetIds: !Split [",", !Ref DatabaseSubnetIds], SecurityGroupIds: !Split [",", !Ref DatabaseSecurityGroupIds] }
        - !Ref AWS::NoValue
      Environment:
        Variables:
          EVENTS_FIFO_TOPIC_ARN: !If [PublishesInOrder, !Ref EventsFifoTopic, !Ref AWS::NoValue]
          APPLICATION_APPENDS: "true"
          SETUP_RELAY: !If [LogsToDatabase, "true", !Ref AWS::NoValue]
          MIRROR_DATABASE_URL: !If [Mirrors, !Ref MirrorDatabaseUrl, !Ref AWS::NoValue]
          MIRROR_DATABASE_SECRET: !If [Mirrors, !Ref MirrorDatabaseSecret, !Ref AWS::NoValue]
          MIRROR_DATABASE_ROOTS_SECRET: !If [MirrorHasRoots, !Ref DatabaseRootsSecret, !Ref AWS::NoValue]
      AutoPublishAlias: current

  Setup:
    Type: Custom::FoldstreamSetup
    Properties:
      ServiceToken: !GetAtt SetupFunction.Arn
      ServiceTimeout: 300 # A function that cannot even start would otherwise cost an hour.
      # CloudFormation calls the function again only when one of these changes.
      CodeVersion: !Ref SetupFunction.Version
      EventsTable: !If [LogsToTable, !If [OwnsLog, !Ref EventsTable, !Ref ExistingEventsTable], !Ref AWS::NoValue]
      EventsDatabaseUrl: !If [LogsToDatabase, !Ref EventsDatabaseUrl, !Ref AWS::NoValue]
      MirrorDatabaseUrl: !If [Mirrors, !Ref MirrorDatabaseUrl, !Ref AWS::NoValue]
      ViewsTable: !Ref ViewsTable
      PublishInOrder: !Ref PublishInOrder
      ApplicationAppends: "true"

  PublisherFunction:
    Type: AWS::Serverless::Function
    Condition: LogsToTable
    Metadata: { BuildMethod: rust-cargolambda }
    DependsOn: Setup
    Properties:
      Description: Publishes the log's events as envelopes
      CodeUri: functions/publisher
      MemorySize: !Ref PublisherMemorySize
      Role: !GetAtt PublisherRole.Arn
      VpcConfig: !Ref AWS::NoValue
      Environment:
        Variables:
          EVENTS_TOPIC_ARN: !Ref EventsTopic
          EVENTS_FIFO_TOPIC_ARN: !If [PublishesInOrder, !Ref EventsFifoTopic, !Ref AWS::NoValue]
          EVENTS_TOPIC_MAX_BYTES: "1048576"
          DEAD_LETTER_QUEUE_URL: !Ref DeadLetterQueue

  # It takes the publisher's place. Each run outlasts the minute to the next, so one is always listening.
  RelayFunction:
    Type: AWS::Serverless::Function
    Condition: LogsToDatabase
    Metadata: { BuildMethod: rust-cargolambda }
    DependsOn: [Setup, SubscriberSubscription, ProjectorSubscription]
    Properties:
      Description: Publishes the events of a PostgreSQL log as envelopes
      CodeUri: functions/relay
      MemorySize: !Ref PublisherMemorySize
      Timeout: 70
      Role: !GetAtt RelayRole.Arn
      Environment:
        Variables:
          EVENTS_TOPIC_ARN: !Ref EventsTopic
          EVENTS_FIFO_TOPIC_ARN: !If [PublishesInOrder, !Ref EventsFifoTopic, !Ref AWS::NoValue]
          EVENTS_TOPIC_MAX_BYTES: "1048576"
          DEAD_LETTER_QUEUE_URL: !Ref DeadLetterQueue
      EventInvokeConfig: { MaximumRetryAttempts: 0, MaximumEventAgeInSeconds: 60 }
      Events:
        Tick:
          Type: Schedule
          Properties: { Schedule: rate(1 minute) }

  MirrorFunction:
    Type: AWS::Serverless::Function
    Condition: Mirrors
    Metadata: { BuildMethod: rust-cargolambda }
    DependsOn: Setup
    Properties:
      Description: Copies rows from the views table to PostgreSQL
      CodeUri: functions/mirror
      Role: !GetAtt MirrorRole.Arn
      VpcConfig: !If
        - HasVpc
        - { SubnetIds: !Split [",", !Ref DatabaseSubnetIds], SecurityGroupIds: !Split [",", !Ref DatabaseSecurityGroupIds] }
        - !Ref AWS::NoValue
      Environment:
        Variables:
          MIRROR_DATABASE_URL: !If [Mirrors, !Ref MirrorDatabaseUrl, !Ref AWS::NoValue]
          MIRROR_DATABASE_SECRET: !If [Mirrors, !Ref MirrorDatabaseSecret, !Ref AWS::NoValue]
          MIRROR_DATABASE_ROOTS_SECRET: !If [MirrorHasRoots, !Ref DatabaseRootsSecret, !Ref AWS::NoValue]
          DEAD_LETTER_QUEUE_URL: !Ref DeadLetterQueue

  ProjectorFunction:
    Type: AWS::Serverless::Function
    Metadata: { BuildMethod: rust-cargolambda }
    DependsOn: Setup
    Properties:
      Description: Folds the log's events into rows and sends their effects
      CodeUri: functions/projector
      Role: !GetAtt ProjectorRole.Arn
      Environment:
        Variables:
          EFFECTS_QUEUE_URL: !Ref EffectsQueue
          DEAD_LETTER_QUEUE_URL: !Ref DeadLetterQueue

  SubscriberFunction:
    Type: AWS::Serverless::Function
    Metadata: { BuildMethod: rust-cargolambda }
    DependsOn: Setup
    Properties:
      Description: Folds envelopes from a queue into rows
      CodeUri: functions/subscriber
      Role: !GetAtt SubscriberRole.Arn
      Environment:
        Variables:
          DEAD_LETTER_QUEUE_URL: !Ref DeadLetterQueue

  OutboxFunction:
    Type: AWS::Serverless::Function
    Metadata: { BuildMethod: rust-cargolambda }
    DependsOn: Setup
    Properties:
      Description: Sends the effects that are left, fires timers and retries parked streams
      CodeUri: functions/outbox
      Role: !GetAtt OutboxRole.Arn
      Environment:
        Variables:
          EFFECTS_QUEUE_URL: !Ref EffectsQueue
          EVENTS_FIFO_TOPIC_ARN: !If [PublishesInOrder, !Ref EventsFifoTopic, !Ref AWS::NoValue]
          EVENTS_TOPIC_MAX_BYTES: "1048576"
      # The next sweep is the retry.
      EventInvokeConfig: { MaximumRetryAttempts: 0, MaximumEventAgeInSeconds: 60 }
      Events:
        Sweep:
          Type: Schedule
          Properties: { Schedule: rate(1 minute) }

  ApiFunction:
    Type: AWS::Serverless::Function
    Metadata: { BuildMethod: rust-cargolambda }
    DependsOn: Setup
    Properties:
      Description: Takes commands and serves rows over HTTP
      CodeUri: functions/api
      Role: !GetAtt ApiRole.Arn
      # The function trusts whoever reaches it. CallApi is the policy for those who may.
      FunctionUrlConfig: { AuthType: AWS_IAM }

  # It only stores effects. The outbox function sends them.
  BackfillFunction:
    Type: AWS::Serverless::Function
    Metadata: { BuildMethod: rust-cargolambda }
    DependsOn: Setup
    Properties:
      Description: Catches a projection up with one segment of the log
      CodeUri: functions/backfill
      Role: !GetAtt BackfillRole.Arn
      Timeout: 900 # An execution has room for about 3,500 calls, so each should be long.

  # The segments keep their places in the views table, so any call can be repeated, and a new
  # execution goes on where a failed one stopped.
  BackfillStateMachine:
    Type: AWS::Serverless::StateMachine
    Properties:
      Role: !GetAtt BackfillStateMachineRole.Arn
      Definition:
        StartAt: Start
        States:
          Start:
            Type: Task
            Resource: !GetAtt BackfillFunction.Arn
            Retry:
              - { ErrorEquals: [RefusedPayload, Configuration], MaxAttempts: 0 }
              - { ErrorEquals: [States.ALL], MaxAttempts: 8, IntervalSeconds: 2, BackoffRate: 2 }
            Next: Segments
          Segments:
            Type: Map
            ItemsPath: $.segments
            ItemSelector: { projection.$: $.projection, rate.$: $.rate, segment.$: $$.Map.Item.Value }
            ItemProcessor:
              ProcessorConfig: { Mode: INLINE }
              StartAt: Work
              States:
                Work:
                  Type: Task
                  Resource: !GetAtt BackfillFunction.Arn
                  Retry:
                    - { ErrorEquals: [RefusedPayload, Configuration], MaxAttempts: 0 }
                    - { ErrorEquals: [States.ALL], MaxAttempts: 8, IntervalSeconds: 2, BackoffRate: 2 }
                  ResultPath: $.progress
                  Next: IsDone
                IsDone:
                  Type: Choice
                  Choices: [{ Variable: $.progress.done, BooleanEquals: true, Next: Done }]
                  Default: Work
                Done: { Type: Succeed }
            ResultPath: $.results
            Next: Report
          Report:
            Type: Task
            Resource: !GetAtt BackfillFunction.Arn
            Retry:
              - { ErrorEquals: [RefusedPayload, Configuration], MaxAttempts: 0 }
              - { ErrorEquals: [States.ALL], MaxAttempts: 8, IntervalSeconds: 2, BackoffRate: 2 }
            Parameters: { projection.$: $.projection, report: true }
            End: true

  # Mappings. The two on the stream are all the readers that it allows. Their age limit, 12 hours,
  # moves a batch to the bucket well before the stream forgets it at 24.
  #
  # The first pattern passes events. The others pass what has an event's key but no metadata or no
  # type, so that a broken item or a stream without new images is reported, and not skipped for good.
  # evt's command outcomes have such a key too, and are told apart by their digest. With a key
  # prefix, all three pass only its items.

  PublisherMapping:
    Type: AWS::Lambda::EventSourceMapping
    Condition: LogsToTable
    # A topic keeps nothing for a later subscription. DependsOn takes no condition, but a
    # reference in the metadata has the same effect.
    DependsOn: SubscriberSubscription
    Metadata:
      After: !If [ProjectsFromQueue, !Ref ProjectorSubscription, none]
    Properties:
      FunctionName: !Ref PublisherFunction
      EventSourceArn: !If [OwnsLog, !GetAtt EventsTable.StreamArn, !Ref ExistingEventsStreamArn]
      StartingPosition: TRIM_HORIZON
      BatchSize: 1000
      FunctionResponseTypes: [ReportBatchItemFailures]
      BisectBatchOnFunctionError: true
      MaximumRecordAgeInSeconds: 43200
      MetricsConfig: !If [Monitors, { Metrics: [EventCount] }, !Ref AWS::NoValue]
      DestinationConfig:
        OnFailure: { Destination: !GetAtt FailedBatchesBucket.Arn }
      FilterCriteria:
        Filters: !If
          - HasKeyPrefix
          - - Pattern: !Sub '{"eventName":["INSERT"],"dynamodb":{"Keys":{"pk":{"S":[{"prefix":"SYSTEM#SPACE#${EventsKeyPrefix}#"}]}},"NewImage":{"metadata":{"S":[{"exists":true}]},"type":{"S":[{"exists":true}]}}}}'
            - Pattern: !Sub '{"eventName":["INSERT"],"dynamodb":{"Keys":{"pk":{"S":[{"prefix":"SYSTEM#SPACE#${EventsKeyPrefix}#"}]},"sk":{"N":[{"anything-but":["0","-1"]}]}},"NewImage":{"digest":{"S":[{"exists":false}]},"metadata":{"S":[{"exists":false}]}}}}'
            - Pattern: !Sub '{"eventName":["INSERT"],"dynamodb":{"Keys":{"pk":{"S":[{"prefix":"SYSTEM#SPACE#${EventsKeyPrefix}#"}]},"sk":{"N":[{"anything-but":["0","-1"]}]}},"NewImage":{"digest":{"S":[{"exists":false}]},"type":{"S":[{"exists":false}]}}}}'
          - - Pattern: '{"eventName":["INSERT"],"dynamodb":{"NewImage":{"metadata":{"S":[{"exists":true}]},"type":{"S":[{"exists":true}]}}}}'
            - Pattern: '{"eventName":["INSERT"],"dynamodb":{"Keys":{"sk":{"N":[{"anything-but":["0","-1"]}]}},"NewImage":{"digest":{"S":[{"exists":false}]},"metadata":{"S":[{"exists":false}]}}}}'
            - Pattern: '{"eventName":["INSERT"],"dynamodb":{"Keys":{"sk":{"N":[{"anything-but":["0","-1"]}]}},"NewImage":{"digest":{"S":[{"exists":false}]},"type":{"S":[{"exists":false}]}}}}'

  ProjectorMapping:
    Type: AWS::Lambda::EventSourceMapping
    Condition: ProjectsFromStream
    Properties:
      FunctionName: !Ref ProjectorFunction
      EventSourceArn: !If [OwnsLog, !GetAtt EventsTable.StreamArn, !Ref ExistingEventsStreamArn]
      StartingPosition: TRIM_HORIZON
      BatchSize: 1000
      FunctionResponseTypes: [ReportBatchItemFailures]
      BisectBatchOnFunctionError: true
      MaximumRecordAgeInSeconds: 43200
      MetricsConfig: !If [Monitors, { Metrics: [EventCount] }, !Ref AWS::NoValue]
      DestinationConfig:
        OnFailure: { Destination: !GetAtt FailedBatchesBucket.Arn }
      FilterCriteria:
        Filters: !If
          - HasKeyPrefix
          - - Pattern: !Sub '{"eventName":["INSERT"],"dynamodb":{"Keys":{"pk":{"S":[{"prefix":"SYSTEM#SPACE#${EventsKeyPrefix}#"}]}},"NewImage":{"metadata":{"S":[{"exists":true}]},"type":{"S":[{"exists":true}]}}}}'
            - Pattern: !Sub '{"eventName":["INSERT"],"dynamodb":{"Keys":{"pk":{"S":[{"prefix":"SYSTEM#SPACE#${EventsKeyPrefix}#"}]},"sk":{"N":[{"anything-but":["0","-1"]}]}},"NewImage":{"digest":{"S":[{"exists":false}]},"metadata":{"S":[{"exists":false}]}}}}'
            - Pattern: !Sub '{"eventName":["INSERT"],"dynamodb":{"Keys":{"pk":{"S":[{"prefix":"SYSTEM#SPACE#${EventsKeyPrefix}#"}]},"sk":{"N":[{"anything-but":["0","-1"]}]}},"NewImage":{"digest":{"S":[{"exists":false}]},"type":{"S":[{"exists":false}]}}}}'
          - - Pattern: '{"eventName":["INSERT"],"dynamodb":{"NewImage":{"metadata":{"S":[{"exists":true}]},"type":{"S":[{"exists":true}]}}}}'
            - Pattern: '{"eventName":["INSERT"],"dynamodb":{"Keys":{"sk":{"N":[{"anything-but":["0","-1"]}]}},"NewImage":{"digest":{"S":[{"exists":false}]},"metadata":{"S":[{"exists":false}]}}}}'
            - Pattern: '{"eventName":["INSERT"],"dynamodb":{"Keys":{"sk":{"N":[{"anything-but":["0","-1"]}]}},"NewImage":{"digest":{"S":[{"exists":false}]},"type":{"S":[{"exists":false}]}}}}'

  ProjectorQueueMapping:
    Type: AWS::Lambda::EventSourceMapping
    Condition: ProjectsFromQueue
    Properties:
      FunctionName: !Ref ProjectorFunction
      EventSourceArn: !GetAtt ProjectorQueue.Arn
      BatchSize: 100
      MaximumBatchingWindowInSeconds: 1
      FunctionResponseTypes: [ReportBatchItemFailures]

  SubscriberMapping:
    Type: AWS::Lambda::EventSourceMapping
    Properties:
      FunctionName: !Ref SubscriberFunction
      EventSourceArn: !GetAtt SubscriberQueue.Arn
      BatchSize: 100
      MaximumBatchingWindowInSeconds: 1
      FunctionResponseTypes: [ReportBatchItemFailures]

  MirrorMapping:
    Type: AWS::Lambda::EventSourceMapping
    Condition: Mirrors
    Properties:
      FunctionName: !Ref MirrorFunction
      EventSourceArn: !GetAtt ViewsTable.StreamArn
      StartingPosition: TRIM_HORIZON
      BatchSize: 1000
      FunctionResponseTypes: [ReportBatchItemFailures]
      BisectBatchOnFunctionError: true
      MaximumRecordAgeInSeconds: 43200
      MetricsConfig: !If [Monitors, { Metrics: [EventCount] }, !Ref AWS::NoValue]
      DestinationConfig:
        OnFailure: { Destination: !GetAtt FailedBatchesBucket.Arn }
      FilterCriteria:
        Filters:
          - Pattern: '{"dynamodb":{"Keys":{"sk":{"S":["row"]}}}}'

  # Roles, and the permissions that they share. SAM's own roles would be allowed to read every
  # stream and queue in the account. Setup may write the log's manifest. Only the functions that
  # run processes or take commands may append, and only if the application does.

  SetupRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
        - !If [HasAnyKey, !Ref DecryptTables, !Ref AWS::NoValue]
        - !If [HasVpc, !Ref JoinVpc, !Ref AWS::NoValue]
      Policies:
        - PolicyName: prepare-log
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - !If
                - LogsToTable
                - Effect: Allow
                  Action: [dynamodb:GetItem, dynamodb:Scan]
                  Resource: !If
                    - OwnsLog
                    - !GetAtt EventsTable.Arn
                    - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}
                - Effect: Allow
                  Action: secretsmanager:GetSecretValue
                  Resource: [!Ref EventsDatabaseSecret, !If [HasDatabaseRoots, !Ref DatabaseRootsSecret, !Ref AWS::NoValue]]
              - !If
                - LogsToTable
                - Effect: Allow
                  Action: dynamodb:PutItem
                  Resource: !If
                    - OwnsLog
                    - !GetAtt EventsTable.Arn
                    - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}
                  Condition:
                    ForAllValues:StringEquals: { dynamodb:LeadingKeys: ["SYSTEM#FEATURES"] }
                - !Ref AWS::NoValue
              - { Effect: Allow, Action: [dynamodb:GetItem, dynamodb:Scan], Resource: !GetAtt ViewsTable.Arn }
              - Effect: Allow
                Action: dynamodb:PutItem
                Resource: !GetAtt ViewsTable.Arn
                Condition:
                  ForAllValues:StringEquals: { dynamodb:LeadingKeys: [catalog] }
              - !If
                - Mirrors
                - Effect: Allow
                  Action: secretsmanager:GetSecretValue
                  Resource: [!Ref MirrorDatabaseSecret, !If [HasDatabaseRoots, !Ref DatabaseRootsSecret, !Ref AWS::NoValue]]
                - !Ref AWS::NoValue

  PublisherRole:
    Type: AWS::IAM::Role
    Condition: LogsToTable
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
        - !If [HasAnyKey, !Ref DecryptTables, !Ref AWS::NoValue]
        - !Ref ReadStream
        - !Ref SendDeadLetters
        - !If [PublishesInOrder, !Ref CatchUp, !Ref AWS::NoValue]
        - !If [PublishesInOrder, !Ref PublishFifo, !Ref AWS::NoValue]
      Policies:
        - PolicyName: publish
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - { Effect: Allow, Action: sns:Publish, Resource: !Ref EventsTopic }
              # To learn whether a record under another key prefix is of a stream that has moved there.
              - Effect: Allow
                Action: dynamodb:GetItem
                Resource: !If
                  - OwnsLog
                  - !GetAtt EventsTable.Arn
                  - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}

  RelayRole:
    Type: AWS::IAM::Role
    Condition: LogsToDatabase
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
        - !If [HasAnyKey, !Ref DecryptTables, !Ref AWS::NoValue]
        - !If [HasVpc, !Ref JoinVpc, !Ref AWS::NoValue]
        - !Ref SendDeadLetters
        - !If [PublishesInOrder, !Ref CatchUp, !Ref AWS::NoValue]
        - !If [PublishesInOrder, !Ref PublishFifo, !Ref AWS::NoValue]
      Policies:
        - PolicyName: relay
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - { Effect: Allow, Action: sns:Publish, Resource: !Ref EventsTopic }
              - Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: [!Ref EventsDatabaseSecret, !If [HasDatabaseRoots, !Ref DatabaseRootsSecret, !Ref AWS::NoValue]]

  MirrorRole:
    Type: AWS::IAM::Role
    Condition: Mirrors
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
        - !If [HasAnyKey, !Ref DecryptTables, !Ref AWS::NoValue]
        - !If [HasVpc, !Ref JoinVpc, !Ref AWS::NoValue]
        - !Ref SendDeadLetters
      Policies:
        - PolicyName: mirror
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: [!Ref MirrorDatabaseSecret, !If [HasDatabaseRoots, !Ref DatabaseRootsSecret, !Ref AWS::NoValue]]
              # A record that brings no higher revision is settled by the table.
              - { Effect: Allow, Action: [dynamodb:GetItem, dynamodb:BatchGetItem], Resource: !GetAtt ViewsTable.Arn }
              - Effect: Allow
                Action: [dynamodb:DescribeStream, dynamodb:GetRecords, dynamodb:GetShardIterator]
                Resource: !GetAtt ViewsTable.StreamArn
              # This action cannot be limited to a resource.
              - { Effect: Allow, Action: dynamodb:ListStreams, Resource: "*" }
              # The bucket's name could pass to another account if it were deleted.
              - Effect: Allow
                Action: [s3:PutObject, s3:ListBucket]
                Resource: [!GetAtt FailedBatchesBucket.Arn, !Sub "${FailedBatchesBucket.Arn}/*"]
                Condition:
                  StringEquals: { s3:ResourceAccount: !Ref AWS::AccountId }

  ProjectorRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
        - !If [HasAnyKey, !Ref DecryptTables, !Ref AWS::NoValue]
        - !If [LogIsInVpc, !Ref JoinVpc, !Ref AWS::NoValue]
        - !If [ProjectsFromQueue, !Ref ReadProjectorQueue, !Ref ReadStream]
        - !Ref SendDeadLetters
        - !Ref CatchUp
        - !Ref SendEffects
        - !Ref AppendToLog

  SubscriberRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
        - !If [HasAnyKey, !Ref DecryptTables, !Ref AWS::NoValue]
        - !If [LogIsInVpc, !Ref JoinVpc, !Ref AWS::NoValue]
        - !Ref SendDeadLetters
        - !Ref CatchUp
        - !Ref AppendToLog
      Policies:
        - PolicyName: receive
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
                Resource: !GetAtt SubscriberQueue.Arn

  OutboxRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
        - !If [HasAnyKey, !Ref DecryptTables, !Ref AWS::NoValue]
        - !If [LogIsInVpc, !Ref JoinVpc, !Ref AWS::NoValue]
        - !Ref CatchUp
        - !Ref SendEffects
        - !Ref AppendToLog
        - !If [PublishesInOrder, !Ref PublishFifo, !Ref AWS::NoValue]

  ApiRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
        - !If [HasAnyKey, !Ref DecryptTables, !Ref AWS::NoValue]
        - !If [LogIsInVpc, !Ref JoinVpc, !Ref AWS::NoValue]
        - !Ref AppendToLog
      Policies:
        - PolicyName: read-rows
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - { Effect: Allow, Action: [dynamodb:GetItem, dynamodb:BatchGetItem], Resource: !GetAtt ViewsTable.Arn }

  BackfillRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
        - !If [HasAnyKey, !Ref DecryptTables, !Ref AWS::NoValue]
        - !If [LogIsInVpc, !Ref JoinVpc, !Ref AWS::NoValue]
        - !Ref CatchUp
      Policies:
        - PolicyName: list-streams
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - !If
                - LogsToTable
                - Effect: Allow
                  Action: dynamodb:Scan
                  Resource: !If
                    - OwnsLog
                    - !GetAtt EventsTable.Arn
                    - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}
                - Effect: Allow
                  Action: secretsmanager:GetSecretValue
                  Resource: [!Ref EventsDatabaseSecret, !If [HasDatabaseRoots, !Ref DatabaseRootsSecret, !Ref AWS::NoValue]]

  BackfillStateMachineRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: states.amazonaws.com } }
      Policies:
        - PolicyName: invoke
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - { Effect: Allow, Action: lambda:InvokeFunction, Resource: !GetAtt BackfillFunction.Arn }

  WriteLogs:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [logs:CreateLogStream, logs:PutLogEvents]
            Resource: !GetAtt Logs.Arn

  # Lambda makes the network interfaces in a function's name, and asks for these on every resource.
  JoinVpc:
    Type: AWS::IAM::ManagedPolicy
    Condition: HasVpc
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action:
              - ec2:CreateNetworkInterface
              - ec2:DescribeNetworkInterfaces
              - ec2:DescribeSubnets
              - ec2:DeleteNetworkInterface
              - ec2:AssignPrivateIpAddresses
              - ec2:UnassignPrivateIpAddresses
            Resource: "*"

  # DynamoDB decrypts a table's key in the name of each caller, readers of its stream included.
  DecryptTables:
    Type: AWS::IAM::ManagedPolicy
    Condition: HasAnyKey
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: kms:Decrypt
            Resource:
              - !If [HasEventsKey, !Ref EventsKmsKeyArn, !Ref AWS::NoValue]
              - !If [HasViewsKey, !Ref ViewsKmsKeyArn, !Ref AWS::NoValue]

  ReadStream:
    Type: AWS::IAM::ManagedPolicy
    Condition: LogsToTable
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [dynamodb:DescribeStream, dynamodb:GetRecords, dynamodb:GetShardIterator]
            # By the table's name, so that a mapping to another table's stream is refused.
            Resource: !If
              - OwnsLog
              - !GetAtt EventsTable.StreamArn
              - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}/stream/*
          # This action cannot be limited to a resource.
          - { Effect: Allow, Action: dynamodb:ListStreams, Resource: "*" }
          # The bucket's name could pass to another account if it were deleted.
          - Effect: Allow
            Action: [s3:PutObject, s3:ListBucket]
            Resource: [!GetAtt FailedBatchesBucket.Arn, !Sub "${FailedBatchesBucket.Arn}/*"]
            Condition:
              StringEquals: { s3:ResourceAccount: !Ref AWS::AccountId }

  ReadProjectorQueue:
    Type: AWS::IAM::ManagedPolicy
    Condition: ProjectsFromQueue
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:GetQueueAttributes]
            Resource: !GetAtt ProjectorQueue.Arn

  # Reads the log, and keeps rows, checkpoints, notes and effects. IAM judges a transaction by the
  # puts and updates in it.
  CatchUp:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - !If
            - LogsToTable
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:Query]
              Resource: !If
                - OwnsLog
                - !GetAtt EventsTable.Arn
                - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}
            - Effect: Allow
              Action: secretsmanager:GetSecretValue
              Resource: [!Ref EventsDatabaseSecret, !If [HasDatabaseRoots, !Ref DatabaseRootsSecret, !Ref AWS::NoValue]]
          - Effect: Allow
            Action:
              - dynamodb:GetItem
              - dynamodb:BatchGetItem
              - dynamodb:Query
              - dynamodb:PutItem
              - dynamodb:UpdateItem
              - dynamodb:DeleteItem
              - dynamodb:BatchWriteItem
            Resource: !GetAtt ViewsTable.Arn
          - { Effect: Allow, Action: dynamodb:Query, Resource: !Sub "${ViewsTable.Arn}/index/*" }

  # Also for your own writers, which is why it is there even if no function has it.
  AppendToLog:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - !If
            - LogsToTable
            - Effect: Allow
              Action: [dynamodb:GetItem, dynamodb:Query, dynamodb:PutItem, dynamodb:UpdateItem, dynamodb:ConditionCheckItem]
              Resource: !If
                - OwnsLog
                - !GetAtt EventsTable.Arn
                - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}
            - Effect: Allow
              Action: secretsmanager:GetSecretValue
              Resource: [!Ref EventsDatabaseSecret, !If [HasDatabaseRoots, !Ref DatabaseRootsSecret, !Ref AWS::NoValue]]
          - !If
            - HasEventsKey
            - { Effect: Allow, Action: kms:Decrypt, Resource: !Ref EventsKmsKeyArn }
            - !Ref AWS::NoValue

  # For writers in any language. A function URL asks for both actions.
  CallApi:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: lambda:InvokeFunctionUrl
            Resource: !GetAtt ApiFunction.Arn
            Condition:
              StringEquals: { lambda:FunctionUrlAuthType: AWS_IAM }
          - Effect: Allow
            Action: lambda:InvokeFunction
            Resource: !GetAtt ApiFunction.Arn
            Condition:
              Bool: { lambda:InvokedViaFunctionUrl: "true" }

  PublishFifo:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sns:Publish, Resource: !Ref EventsFifoTopic }

  SendEffects:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sqs:SendMessage, Resource: !GetAtt EffectsQueue.Arn }

  SendDeadLetters:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sqs:SendMessage, Resource: !GetAtt DeadLetterQueue.Arn }

  # Monitoring. The topic keeps the default message size: a larger one allows no e-mail subscription.

  AlarmTopic:
    Type: AWS::SNS::Topic

  ParkedStreamsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-ParkedStreams
      AlarmDescription: !Sub 'Streams have been parked for five minutes. In the application, run: cargo run -- parked list --stack ${AWS::StackName}'
      Namespace: foldstream
      MetricName: ParkedStreams
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Minimum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: ignore
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  ParkedEffectsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-ParkedEffects
      AlarmDescription: !Sub 'An effect has used up its attempts. In the application, run: cargo run -- parked list --stack ${AWS::StackName}'
      Namespace: foldstream
      MetricName: ParkedEffects
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: ignore
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  OldestEffectAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-OldestEffect
      AlarmDescription: !Sub 'An effect has waited for 15 minutes. In the application, run: cargo run -- status --stack ${AWS::StackName}'
      Namespace: foldstream
      MetricName: OldestEffectAge
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 900
      TreatMissingData: ignore
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  LateTimerAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-LateTimer
      AlarmDescription: !Sub 'A timer has been due for ten minutes. In the application, run: cargo run -- status --stack ${AWS::StackName}'
      Namespace: foldstream
      MetricName: TimerLateness
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Minimum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 600
      TreatMissingData: notBreaching # An application without timers does not report it.
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  SweepStoppedAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-SweepStopped
      AlarmDescription: The outbox function has not reported for ten minutes. Read its log.
      Namespace: foldstream
      MetricName: Surveys
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: breaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  DeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-DeadLetters
      AlarmDescription: A function could not use a record. The reason is an attribute of the dead letter.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{ Name: QueueName, Value: !GetAtt DeadLetterQueue.QueueName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  SubscriberDeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-SubscriberDeadLetters
      AlarmDescription: Envelopes did not get through the subscriber. Redrive them.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{ Name: QueueName, Value: !GetAtt SubscriberDeadLetterQueue.QueueName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  ProjectorDeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsProjectorQueue
    Properties:
      AlarmName: !Sub ${AWS::StackName}-ProjectorDeadLetters
      AlarmDescription: Envelopes did not get through the projector. Redrive them.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{ Name: QueueName, Value: !GetAtt ProjectorDeadLetterQueue.QueueName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  EffectsDeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-EffectsDeadLetters
      AlarmDescription: The consumer of the effects gave up on some. Mend it, and redrive them.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{ Name: QueueName, Value: !GetAtt EffectsDeadLetterQueue.QueueName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  PublisherIteratorAgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsPublisher
    Properties:
      AlarmName: !Sub ${AWS::StackName}-PublisherIteratorAge
      AlarmDescription: The publisher is five minutes behind the stream. Read its log.
      Namespace: AWS/Lambda
      MetricName: IteratorAge
      Dimensions: [{ Name: FunctionName, Value: !Ref PublisherFunction }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 300000
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  ProjectorIteratorAgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsProjectorStream
    Properties:
      AlarmName: !Sub ${AWS::StackName}-ProjectorIteratorAge
      AlarmDescription: The projector is five minutes behind the stream. Read its log.
      Namespace: AWS/Lambda
      MetricName: IteratorAge
      Dimensions: [{ Name: FunctionName, Value: !Ref ProjectorFunction }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 300000
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  QueueAgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-QueueAge
      AlarmDescription: The subscriber is 15 minutes behind its queue. Read its log.
      Namespace: AWS/SQS
      MetricName: ApproximateAgeOfOldestMessage
      Dimensions: [{ Name: QueueName, Value: !GetAtt SubscriberQueue.QueueName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 900
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  ProjectorQueueAgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsProjectorQueue
    Properties:
      AlarmName: !Sub ${AWS::StackName}-ProjectorQueueAge
      AlarmDescription: The projector is 15 minutes behind its queue. Read its log.
      Namespace: AWS/SQS
      MetricName: ApproximateAgeOfOldestMessage
      Dimensions: [{ Name: QueueName, Value: !GetAtt ProjectorQueue.QueueName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 900
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  # A queue's age leaves out messages that were received three times, so it misses a function that
  # fails them all. These see it. A message comes back after six minutes, hence two periods of three.

  HandedBackAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-HandedBack
      AlarmDescription: A function keeps handing records back. Read its log.
      Namespace: foldstream
      MetricName: HandedBack
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 3
      DatapointsToAlarm: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  PublisherErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsPublisher
    Properties:
      AlarmName: !Sub ${AWS::StackName}-PublisherErrors
      AlarmDescription: Invocations of the publisher keep failing. Read its log.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{ Name: FunctionName, Value: !Ref PublisherFunction }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 3
      DatapointsToAlarm: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  ProjectorErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-ProjectorErrors
      AlarmDescription: Invocations of the projector keep failing. Read its log.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{ Name: FunctionName, Value: !Ref ProjectorFunction }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 3
      DatapointsToAlarm: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  SubscriberErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-SubscriberErrors
      AlarmDescription: Invocations of the subscriber keep failing. Read its log.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{ Name: FunctionName, Value: !Ref SubscriberFunction }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 3
      DatapointsToAlarm: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  ApiErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-ApiErrors
      AlarmDescription: Invocations of the api keep failing. Read its log.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{ Name: FunctionName, Value: !Ref ApiFunction }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 3
      DatapointsToAlarm: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  PublisherDroppedRecordsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsPublisher
    Properties:
      AlarmName: !Sub ${AWS::StackName}-PublisherDroppedRecords
      AlarmDescription: !Sub 'Lambda gave up on stream records. In the application, run: cargo run -- heal FILES_FROM_THE_BUCKET --stack ${AWS::StackName}'
      Namespace: AWS/Lambda
      MetricName: OnFailureDestinationDeliveredEventCount
      Dimensions: [{ Name: EventSourceMappingUUID, Value: !Ref PublisherMapping }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  ProjectorDroppedRecordsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsProjectorStream
    Properties:
      AlarmName: !Sub ${AWS::StackName}-ProjectorDroppedRecords
      AlarmDescription: !Sub 'Lambda gave up on stream records. In the application, run: cargo run -- heal FILES_FROM_THE_BUCKET --stack ${AWS::StackName}'
      Namespace: AWS/Lambda
      MetricName: OnFailureDestinationDeliveredEventCount
      Dimensions: [{ Name: EventSourceMappingUUID, Value: !Ref ProjectorMapping }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  PublisherLostRecordsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsPublisher
    Properties:
      AlarmName: !Sub ${AWS::StackName}-PublisherLostRecords
      AlarmDescription: !Sub 'Lambda gave up on stream records, and could not keep them. In the application, run: cargo run -- republish --to topic --since TIME --restart --stack ${AWS::StackName}'
      Namespace: AWS/Lambda
      MetricName: DroppedEventCount
      Dimensions: [{ Name: EventSourceMappingUUID, Value: !Ref PublisherMapping }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  ProjectorLostRecordsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsProjectorStream
    Properties:
      AlarmName: !Sub ${AWS::StackName}-ProjectorLostRecords
      AlarmDescription: !Sub 'Lambda gave up on stream records, and could not keep them. In the application, run: cargo run -- backfill PROJECTION --restart --stack ${AWS::StackName}'
      Namespace: AWS/Lambda
      MetricName: DroppedEventCount
      Dimensions: [{ Name: EventSourceMappingUUID, Value: !Ref ProjectorMapping }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  RelayAgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsRelay
    Properties:
      AlarmName: !Sub ${AWS::StackName}-RelayAge
      AlarmDescription: !Sub 'An event has waited five minutes for the relay, or the relay does not report. In the application, run: cargo run -- status --stack ${AWS::StackName}'
      Namespace: foldstream
      MetricName: RelayAge
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 300
      TreatMissingData: breaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  RelayDepthAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsRelay
    Properties:
      AlarmName: !Sub ${AWS::StackName}-RelayDepth
      AlarmDescription: !Sub 'Over 10,000 events have been waiting for the relay for five minutes. In the application, run: cargo run -- status --stack ${AWS::StackName}'
      Namespace: foldstream
      MetricName: RelayDepth
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Minimum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 10000
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  RelayErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsRelay
    Properties:
      AlarmName: !Sub ${AWS::StackName}-RelayErrors
      AlarmDescription: Invocations of the relay keep failing. Read its log.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{ Name: FunctionName, Value: !Ref RelayFunction }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 3
      DatapointsToAlarm: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  MirrorIteratorAgeAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsMirror
    Properties:
      AlarmName: !Sub ${AWS::StackName}-MirrorIteratorAge
      AlarmDescription: The mirror is five minutes behind the views table. Read its log.
      Namespace: AWS/Lambda
      MetricName: IteratorAge
      Dimensions: [{ Name: FunctionName, Value: !Ref MirrorFunction }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 300000
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  MirrorErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsMirror
    Properties:
      AlarmName: !Sub ${AWS::StackName}-MirrorErrors
      AlarmDescription: Invocations of the mirror keep failing. Read its log.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{ Name: FunctionName, Value: !Ref MirrorFunction }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 3
      DatapointsToAlarm: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  MirrorDroppedRecordsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsMirror
    Properties:
      AlarmName: !Sub ${AWS::StackName}-MirrorDroppedRecords
      AlarmDescription: !Sub 'Lambda gave up on changes of rows. In the application, run: cargo run -- mirror --load --stack ${AWS::StackName}'
      Namespace: AWS/Lambda
      MetricName: OnFailureDestinationDeliveredEventCount
      Dimensions: [{ Name: EventSourceMappingUUID, Value: !Ref MirrorMapping }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  MirrorLostRecordsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: MonitorsMirror
    Properties:
      AlarmName: !Sub ${AWS::StackName}-MirrorLostRecords
      AlarmDescription: !Sub 'Lambda gave up on changes of rows, and could not keep them. In the application, run: cargo run -- mirror --load --stack ${AWS::StackName}'
      Namespace: AWS/Lambda
      MetricName: DroppedEventCount
      Dimensions: [{ Name: EventSourceMappingUUID, Value: !Ref MirrorMapping }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  Dashboard:
    Type: AWS::CloudWatch::Dashboard
    Condition: Monitors
    Properties:
      DashboardName: !Sub ${AWS::StackName}-${AWS::Region} # The name is shared by all Regions.
      DashboardBody: !Sub
        - |
          {"widgets": [
            {"type": "metric", "width": 8, "height": 6, "properties": {
              "title": "Events", "stat": "Sum", "period": 60, "region": "${AWS::Region}", "metrics": [
                ["foldstream", "Published", "Stack", "${AWS::StackName}"],
                ["foldstream", "Folded", "Stack", "${AWS::StackName}"],
                ["foldstream", "Rejected", "Stack", "${AWS::StackName}"],
                ["foldstream", "PassedOver", "Stack", "${AWS::StackName}"],
                ["foldstream", "OtherKeySpace", "Stack", "${AWS::StackName}"],
                ["foldstream", "Backfilled", "Stack", "${AWS::StackName}"]]}},
            {"type": "metric", "width": 8, "height": 6, "properties": {
              "title": "Lag", "stat": "Maximum", "period": 60, "region": "${AWS::Region}", "metrics": [
                ["foldstream", "Lag", "Stack", "${AWS::StackName}", "Function", "projector"],
                ["foldstream", "Lag", "Stack", "${AWS::StackName}", "Function", "subscriber"],
                ["foldstream", "Lag", "Stack", "${AWS::StackName}", "Function", "${Duty}"]]}},
            {"type": "metric", "width": 8, "height": 6, "properties": {
              "title": "Iterator age", "stat": "Maximum", "period": 60, "region": "${AWS::Region}", "metrics": [
                ["AWS/Lambda", "IteratorAge", "FunctionName", "${ProjectorFunction}"],
                ["AWS/Lambda", "IteratorAge", "FunctionName", "${Publisher}"]]}},
            {"type": "metric", "width": 8, "height": 6, "properties": {
              "title": "Effects", "stat": "Sum", "period": 60, "region": "${AWS::Region}", "metrics": [
                ["foldstream", "EffectsSent", "Stack", "${AWS::StackName}"],
                ["foldstream", "EffectsMuted", "Stack", "${AWS::StackName}"],
                ["foldstream", "TimersFired", "Stack", "${AWS::StackName}"],
                ["foldstream", "CommandsRejected", "Stack", "${AWS::StackName}"],
                ["foldstream", "EffectsFailed", "Stack", "${AWS::StackName}"]]}},
            {"type": "metric", "width": 8, "height": 6, "properties": {
              "title": "Waiting", "stat": "Maximum", "period": 60, "region": "${AWS::Region}", "metrics": [
                ["foldstream", "ParkedStreams", "Stack", "${AWS::StackName}"],
                ["foldstream", "ParkedEffects", "Stack", "${AWS::StackName}"],
                ["foldstream", "PendingEffects", "Stack", "${AWS::StackName}"]]}},
            {"type": "metric", "width": 8, "height": 6, "properties": {
              "title": "Oldest effect and timer", "stat": "Maximum", "period": 60, "region": "${AWS::Region}", "metrics": [
                ["foldstream", "TimerLateness", "Stack", "${AWS::StackName}"],
                ["foldstream", "OldestEffectAge", "Stack", "${AWS::StackName}"]]}},
            {"type": "metric", "width": 8, "height": 6, "properties": {
              "title": "Friction", "stat": "Sum", "period": 60, "region": "${AWS::Region}", "metrics": [
                ["foldstream", "GapFilled", "Stack", "${AWS::StackName}"],
                ["foldstream", "Conflicts", "Stack", "${AWS::StackName}"],
                ["foldstream", "HandedBack", "Stack", "${AWS::StackName}"],
                ["foldstream", "Parked", "Stack", "${AWS::StackName}"],
                ["foldstream", "Healed", "Stack", "${AWS::StackName}"],
                ["foldstream", "DeadLettered", "Stack", "${AWS::StackName}"]]}},
            {"type": "metric", "width": 8, "height": 6, "properties": {
              "title": "Dead letters", "stat": "Maximum", "period": 60, "region": "${AWS::Region}", "metrics": [
                ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${SubscriberDeadLetterQueue.QueueName}"],
                ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${EffectsDeadLetterQueue.QueueName}"],
                ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${DeadLetterQueue.QueueName}"]]}},
            {"type": "metric", "width": 8, "height": 6, "properties": {
              "title": "Failed invocations", "stat": "Sum", "period": 60, "region": "${AWS::Region}", "metrics": [
                ["AWS/Lambda", "Errors", "FunctionName", "${ProjectorFunction}"],
                ["AWS/Lambda", "Errors", "FunctionName", "${SubscriberFunction}"],
                ["AWS/Lambda", "Errors", "FunctionName", "${OutboxFunction}"],
                ["AWS/Lambda", "Errors", "FunctionName", "${BackfillFunction}"],
                ["AWS/Lambda", "Errors", "FunctionName", "${Publisher}"]]}}
          ]}
        - Publisher: !If [LogsToTable, !Ref PublisherFunction, !Ref RelayFunction]
          Duty: !If [LogsToTable, publisher, relay]

Outputs:
  EventsTableName: { Condition: LogsToTable, Value: !If [OwnsLog, !Ref EventsTable, !Ref ExistingEventsTable] }
  ViewsTableName: { Value: !Ref ViewsTable }
  EventsTopicArn: { Value: !Ref EventsTopic }
  EventsFifoTopicArn: { Value: !Ref EventsFifoTopic }
  EffectsQueueUrl: { Value: !Ref EffectsQueue }
  EffectsQueueArn: { Value: !GetAtt EffectsQueue.Arn }
  EffectsDeadLetterQueueUrl: { Value: !Ref EffectsDeadLetterQueue }
  DeadLetterQueueUrl: { Value: !Ref DeadLetterQueue }
  SubscriberDeadLetterQueueUrl: { Value: !Ref SubscriberDeadLetterQueue }
  FailedBatchesBucketName: { Value: !Ref FailedBatchesBucket }
  LogGroupName: { Value: !Ref Logs }
  ProjectorDeadLetterQueueUrl: { Condition: ProjectsFromQueue, Value: !Ref ProjectorDeadLetterQueue }
  # A redrive must be given its destination, since SQS cannot tell that of what SNS dead-lettered.
  SubscriberQueueArn: { Value: !GetAtt SubscriberQueue.Arn }
  SubscriberDeadLetterQueueArn: { Value: !GetAtt SubscriberDeadLetterQueue.Arn }
  ProjectorQueueArn: { Condition: ProjectsFromQueue, Value: !GetAtt ProjectorQueue.Arn }
  ProjectorDeadLetterQueueArn: { Condition: ProjectsFromQueue, Value: !GetAtt ProjectorDeadLetterQueue.Arn }
  AlarmTopicArn: { Value: !Ref AlarmTopic }
  BackfillStateMachineArn: { Value: !Ref BackfillStateMachine }
  ApiUrl: { Value: !GetAtt ApiFunctionUrl.FunctionUrl }
  ApiCallerPolicyArn: { Value: !Ref CallApi }
  WriterPolicyArn: { Value: !Ref AppendToLog }
  # The command line reads these, so that it acts as the functions do.
  EventSource: { Value: !Ref EventSource }
  EventsKeyPrefix: { Condition: HasKeyPrefix, Value: !Ref EventsKeyPrefix }
  EventsExclusive: { Value: !Ref EventsExclusive }
  LiveFrom: { Condition: HasLiveFrom, Value: !Ref LiveFrom }
  PublishInOrder: { Value: !Ref PublishInOrder }
  EventsDatabaseUrl: { Condition: LogsToDatabase, Value: !Ref EventsDatabaseUrl }
  EventsDatabaseSecret: { Condition: LogsToDatabase, Value: !Ref EventsDatabaseSecret }
  EventsDatabaseRootsSecret: { Condition: LogHasRoots, Value: !Ref DatabaseRootsSecret }
  MirrorDatabaseUrl: { Condition: Mirrors, Value: !Ref MirrorDatabaseUrl }
  MirrorDatabaseSecret: { Condition: Mirrors, Value: !Ref MirrorDatabaseSecret }
  MirrorDatabaseRootsSecret: { Condition: MirrorHasRoots, Value: !Ref DatabaseRootsSecret }
