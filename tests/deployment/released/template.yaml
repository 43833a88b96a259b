AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: bank, an event log with its publisher, read models and outbox

Parameters:
  Architecture:
    Type: String
    Default: x86_64
    AllowedValues: [x86_64, arm64]
    Description: The functions' processor. Give sam build and sam deploy the same value.
  EventSource:
    Type: String
    Default: "bank"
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
    Description: Megabytes for the publisher, which holds no rows.
  LogRetentionDays:
    Type: Number
    Default: 30
    AllowedValues: [1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 3653]
    Description: How long the functions' logs are kept.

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

Conditions:
  HasLiveFrom: !Not [!Equals [!Ref LiveFrom, ""]]
  PublishesInOrder: !Equals [!Ref PublishInOrder, "true"]
  OwnsLog: !Equals [!Ref ExistingEventsStreamArn, ""]
  ProjectsFromStream: !Equals [!Ref ProjectorFeed, stream]
  ProjectsFromQueue: !Equals [!Ref ProjectorFeed, queue]
  Monitors: !Equals [!Ref Monitoring, "true"]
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
    Environment:
      Variables:
        EVENTS_TABLE: !If [OwnsLog, !Ref EventsTable, !Ref ExistingEventsTable]
        VIEWS_TABLE: !Ref ViewsTable
        EVENT_SOURCE: !Ref EventSource
        LIVE_FROM: !If [HasLiveFrom, !Ref LiveFrom, !Ref AWS::NoValue]
        METRICS: !If [Monitors, "on", "off"]
        METRICS_STACK: !Ref AWS::StackName

Resources:
  # Storage

  EventsTable:
    Type: AWS::DynamoDB::Table
    Condition: OwnsLog
    DeletionPolicy: Retain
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
      TimeToLiveSpecification: { AttributeName: ttl, Enabled: true }
      PointInTimeRecoverySpecification: { PointInTimeRecoveryEnabled: true }

  ViewsTable:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: Delete
    # Rows can be folded again from the log, but effects that are still waiting cannot.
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
      TimeToLiveSpecification: { AttributeName: _expires, Enabled: true }

  # Stream batches that Lambda gave up on. A queue or topic here would get only their positions,
  # which are useless once the stream has expired.
  FailedBatchesBucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true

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

  # Functions. All but setup depend on Setup, so no new code runs before the log is ready for it.

  SetupFunction:
    Type: AWS::Serverless::Function
    Metadata: { BuildMethod: rust-cargolambda }
    Properties:
      Description: Prepares the log when the stack is created or updated
      CodeUri: functions/setup
      Role: !GetAtt SetupRole.Arn
      Environment:
        Variables:
          EVENTS_FIFO_TOPIC_ARN: !If [PublishesInOrder, !Ref EventsFifoTopic, !Ref AWS::NoValue]
      AutoPublishAlias: current

  Setup:
    Type: Custom::FoldstreamSetup
    Properties:
      ServiceToken: !GetAtt SetupFunction.Arn
      ServiceTimeout: 300 # A function that cannot even start would otherwise cost an hour.
      # CloudFormation calls the function again only when one of these changes.
      CodeVersion: !Ref SetupFunction.Version
      EventsTable: !If [OwnsLog, !Ref EventsTable, !Ref ExistingEventsTable]
      ViewsTable: !Ref ViewsTable
      PublishInOrder: !Ref PublishInOrder

  PublisherFunction:
    Type: AWS::Serverless::Function
    Metadata: { BuildMethod: rust-cargolambda }
    DependsOn: Setup
    Properties:
      Description: Publishes the log's events as envelopes
      CodeUri: functions/publisher
      MemorySize: !Ref PublisherMemorySize
      Role: !GetAtt PublisherRole.Arn
      Environment:
        Variables:
          EVENTS_TOPIC_ARN: !Ref EventsTopic
          EVENTS_FIFO_TOPIC_ARN: !If [PublishesInOrder, !Ref EventsFifoTopic, !Ref AWS::NoValue]
          EVENTS_TOPIC_MAX_BYTES: "1048576"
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
      Description: Sends the effects that are left and retries parked streams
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
  # evt's command outcomes have such a key too, and are told apart by their digest.

  PublisherMapping:
    Type: AWS::Lambda::EventSourceMapping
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
        Filters:
          - Pattern: '{"eventName":["INSERT"],"dynamodb":{"NewImage":{"metadata":{"S":[{"exists":true}]},"type":{"S":[{"exists":true}]}}}}'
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
        Filters:
          - Pattern: '{"eventName":["INSERT"],"dynamodb":{"NewImage":{"metadata":{"S":[{"exists":true}]},"type":{"S":[{"exists":true}]}}}}'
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

  # Roles, and the permissions that they share. SAM's own roles would be allowed to read every
  # stream and queue in the account. Only setup may write to the log, and only to its manifest.

  SetupRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns: [!Ref WriteLogs]
      Policies:
        - PolicyName: prepare-log
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [dynamodb:GetItem, dynamodb:Scan]
                Resource: !If
                  - OwnsLog
                  - !GetAtt EventsTable.Arn
                  - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}
              - Effect: Allow
                Action: dynamodb:PutItem
                Resource: !If
                  - OwnsLog
                  - !GetAtt EventsTable.Arn
                  - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}
                Condition:
                  ForAllValues:StringEquals: { dynamodb:LeadingKeys: ["SYSTEM#FEATURES"] }

  PublisherRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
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

  ProjectorRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns:
        - !Ref WriteLogs
        - !If [ProjectsFromQueue, !Ref ReadProjectorQueue, !Ref ReadStream]
        - !Ref SendDeadLetters
        - !Ref CatchUp
        - !Ref SendEffects

  SubscriberRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns: [!Ref WriteLogs, !Ref SendDeadLetters, !Ref CatchUp]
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
        - !Ref CatchUp
        - !Ref SendEffects
        - !If [PublishesInOrder, !Ref PublishFifo, !Ref AWS::NoValue]

  BackfillRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Action: sts:AssumeRole, Principal: { Service: lambda.amazonaws.com } }
      ManagedPolicyArns: [!Ref WriteLogs, !Ref CatchUp]
      Policies:
        - PolicyName: list-streams
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: dynamodb:Scan
                Resource: !If
                  - OwnsLog
                  - !GetAtt EventsTable.Arn
                  - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}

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

  ReadStream:
    Type: AWS::IAM::ManagedPolicy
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
          - Effect: Allow
            Action: [dynamodb:GetItem, dynamodb:Query]
            Resource: !If
              - OwnsLog
              - !GetAtt EventsTable.Arn
              - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${ExistingEventsTable}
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
      AlarmDescription: Streams have been parked for five minutes. Run foldstream parked list.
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
      AlarmDescription: An effect has used up its attempts. Run foldstream parked list.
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
      AlarmDescription: An effect has waited for 15 minutes. Run foldstream status.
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
    Condition: Monitors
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

  PublisherDroppedRecordsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: Monitors
    Properties:
      AlarmName: !Sub ${AWS::StackName}-PublisherDroppedRecords
      AlarmDescription: Lambda gave up on stream records. Run foldstream republish.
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
      AlarmDescription: Lambda gave up on stream records. Run foldstream backfill.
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

  Dashboard:
    Type: AWS::CloudWatch::Dashboard
    Condition: Monitors
    Properties:
      DashboardName: !Sub ${AWS::StackName}-${AWS::Region} # The name is shared by all Regions.
      DashboardBody: !Sub |
        {"widgets": [
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Events", "stat": "Sum", "period": 60, "region": "${AWS::Region}", "metrics": [
              ["foldstream", "Published", "Stack", "${AWS::StackName}"],
              ["foldstream", "Folded", "Stack", "${AWS::StackName}"],
              ["foldstream", "Rejected", "Stack", "${AWS::StackName}"],
              ["foldstream", "PassedOver", "Stack", "${AWS::StackName}"],
              ["foldstream", "Backfilled", "Stack", "${AWS::StackName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Lag", "stat": "Maximum", "period": 60, "region": "${AWS::Region}", "metrics": [
              ["foldstream", "Lag", "Stack", "${AWS::StackName}", "Function", "publisher"],
              ["foldstream", "Lag", "Stack", "${AWS::StackName}", "Function", "projector"],
              ["foldstream", "Lag", "Stack", "${AWS::StackName}", "Function", "subscriber"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Iterator age", "stat": "Maximum", "period": 60, "region": "${AWS::Region}", "metrics": [
              ["AWS/Lambda", "IteratorAge", "FunctionName", "${PublisherFunction}"],
              ["AWS/Lambda", "IteratorAge", "FunctionName", "${ProjectorFunction}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Effects", "stat": "Sum", "period": 60, "region": "${AWS::Region}", "metrics": [
              ["foldstream", "EffectsSent", "Stack", "${AWS::StackName}"],
              ["foldstream", "EffectsMuted", "Stack", "${AWS::StackName}"],
              ["foldstream", "EffectsFailed", "Stack", "${AWS::StackName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Waiting", "stat": "Maximum", "period": 60, "region": "${AWS::Region}", "metrics": [
              ["foldstream", "ParkedStreams", "Stack", "${AWS::StackName}"],
              ["foldstream", "ParkedEffects", "Stack", "${AWS::StackName}"],
              ["foldstream", "PendingEffects", "Stack", "${AWS::StackName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Oldest effect", "stat": "Maximum", "period": 60, "region": "${AWS::Region}", "metrics": [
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
              ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${DeadLetterQueue.QueueName}"],
              ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${SubscriberDeadLetterQueue.QueueName}"],
              ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${EffectsDeadLetterQueue.QueueName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Failed invocations", "stat": "Sum", "period": 60, "region": "${AWS::Region}", "metrics": [
              ["AWS/Lambda", "Errors", "FunctionName", "${PublisherFunction}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${ProjectorFunction}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${SubscriberFunction}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${OutboxFunction}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${BackfillFunction}"]]}}
        ]}

Outputs:
  EventsTableName: { Value: !If [OwnsLog, !Ref EventsTable, !Ref ExistingEventsTable] }
  ViewsTableName: { Value: !Ref ViewsTable }
  EventsTopicArn: { Value: !Ref EventsTopic }
  EventsFifoTopicArn: { Value: !Ref EventsFifoTopic }
  EffectsQueueUrl: { Value: !Ref EffectsQueue }
  EffectsQueueArn: { Value: !GetAtt EffectsQueue.Arn }
  DeadLetterQueueUrl: { Value: !Ref DeadLetterQueue }
  EffectsDeadLetterQueueUrl: { Value: !Ref EffectsDeadLetterQueue }
  SubscriberDeadLetterQueueUrl: { Value: !Ref SubscriberDeadLetterQueue }
  FailedBatchesBucketName: { Value: !Ref FailedBatchesBucket }
  LogGroupName: { Value: !Ref Logs }
  ProjectorDeadLetterQueueUrl: { Condition: ProjectsFromQueue, Value: !Ref ProjectorDeadLetterQueue }
  AlarmTopicArn: { Value: !Ref AlarmTopic }
  BackfillStateMachineArn: { Value: !Ref BackfillStateMachine }
  # The command line reads these, so that it acts as the functions do.
  EventSource: { Value: !Ref EventSource }
  LiveFrom: { Condition: HasLiveFrom, Value: !Ref LiveFrom }
  PublishInOrder: { Value: !Ref PublishInOrder }
