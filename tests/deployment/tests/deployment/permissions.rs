//! Who may send to our queues, and what each function may touch.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::template::{
    FUNCTION, MAPPING, QUEUE, Resource, SUBSCRIPTION, Template, every, one_or_many, referent,
};

const QUEUE_POLICY: &str = "AWS::SQS::QueuePolicy";

/// An action, and the name of the resource that it is allowed on (`*` for any).
type Grant<'a> = (&'a str, &'a str);

pub fn statements<'a>(function: Resource<'a>) -> Vec<&'a Value> {
    let mut documents: Vec<&Value> = one_or_many(function.get("/Policies")).iter().collect();
    if !function.get("/Role").is_null() {
        let role = function.follow("/Role");
        let inline = one_or_many(role.get("/Policies")).iter();
        documents.extend(inline.map(|policy| &policy["PolicyDocument"]));
        for policy in one_or_many(role.get("/ManagedPolicyArns")) {
            let name = referent(policy).expect("AWS's managed policies reach every resource");
            documents.push(function.template.resource(name).get("/PolicyDocument"));
        }
    }
    documents
        .into_iter()
        .flat_map(|document| document["Statement"].as_array().unwrap())
        .collect()
}

fn grants(function: Resource<'_>) -> BTreeSet<Grant<'_>> {
    let mut grants = BTreeSet::new();
    for statement in statements(function) {
        assert_eq!(statement["Effect"], "Allow", "{function}");
        for action in one_or_many(&statement["Action"]) {
            for resource in one_or_many(&statement["Resource"]) {
                grants.insert((action.as_str().unwrap(), referent(resource).unwrap_or("*")));
            }
        }
    }
    grants
}

#[test]
fn a_subscribed_queue_admits_its_topic_and_nobody_else() {
    for subscription in every(&Template::all(), SUBSCRIPTION) {
        let topic = subscription.get("/TopicArn");
        let only_the_topic = json!([
            {
                "Effect": "Allow",
                "Principal": { "Service": "sns.amazonaws.com" },
                "Action": "sqs:SendMessage",
                "Resource": "*",
                "Condition": { "ArnEquals": { "aws:SourceArn": topic } },
            },
            {
                "Effect": "Deny",
                "Principal": "*",
                "Action": "sqs:SendMessage",
                "Resource": "*",
                "Condition": {
                    "ArnNotEquals": { "aws:SourceArn": topic },
                    "StringNotEquals": { "aws:CalledViaLast": "sqs.amazonaws.com" },
                },
            },
        ]);
        for queue in ["/Endpoint", "/RedrivePolicy/deadLetterTargetArn"] {
            let queue = subscription.follow(queue);
            let policies = policies_of(queue);
            // A queue has one policy: a second resource would overwrite the first.
            let [policy] = policies[..] else {
                panic!("{queue} needs exactly one policy")
            };
            assert_eq!(
                policy.get("/PolicyDocument/Statement"),
                &only_the_topic,
                "{policy}"
            );
            assert!(subscription.depends_on(policy.name), "{subscription}");
        }
    }
}

#[test]
fn no_other_queue_admits_anyone_from_outside() {
    for queue in every(&Template::all(), QUEUE) {
        let subscribed = queue.template.resources(SUBSCRIPTION).any(|subscription| {
            ["/Endpoint", "/RedrivePolicy/deadLetterTargetArn"]
                .iter()
                .any(|pointer| subscription.follow(pointer).name == queue.name)
        });
        assert!(subscribed || policies_of(queue).is_empty(), "{queue}");
    }
}

fn policies_of(queue: Resource<'_>) -> Vec<Resource<'_>> {
    let reference = json!({ "Ref": queue.name });
    let policies = queue.template.resources(QUEUE_POLICY);
    policies
        .filter(|policy| one_or_many(policy.get("/Queues")).contains(&reference))
        .collect()
}

#[test]
fn functions_are_allowed_named_actions_on_named_resources() {
    for function in every(&Template::all(), FUNCTION) {
        for (action, resource) in grants(function) {
            assert!(!action.contains('*'), "{function}: {action}");
            assert!(
                // Neither can be limited to a resource. Which functions have the second is tested with the VPC.
                resource != "*" || action == "dynamodb:ListStreams" || action.starts_with("ec2:"),
                "{function}: {action}"
            );
        }
    }
}

#[test]
fn only_functions_that_run_processes_or_take_commands_may_write_events_and_none_may_delete() {
    let reads = [
        "GetItem",
        "Query",
        "Scan",
        "DescribeStream",
        "GetRecords",
        "GetShardIterator",
    ];
    let manifest_only =
        json!({ "ForAllValues:StringEquals": { "dynamodb:LeadingKeys": ["SYSTEM#FEATURES"] } });
    for function in every(&Template::variants(), FUNCTION) {
        let appends = [
            "ProjectorFunction",
            "SubscriberFunction",
            "OutboxFunction",
            "ApiFunction",
        ]
        .contains(&function.name);
        let append = json!(
            [
                "GetItem",
                "Query",
                "PutItem",
                "UpdateItem",
                "ConditionCheckItem"
            ]
            .map(|it| format!("dynamodb:{it}"))
        );
        for statement in statements(function) {
            let mut resources = one_or_many(&statement["Resource"]).iter();
            let on_the_log =
                resources.any(|resource| referent(resource) == Some(function.template.log()));
            let only_reads = one_or_many(&statement["Action"]).iter().all(|action| {
                reads
                    .iter()
                    .any(|read| *action == format!("dynamodb:{read}"))
            });
            assert!(
                !on_the_log
                    || only_reads
                    || statement["Condition"] == manifest_only
                    || (appends && statement["Action"] == append),
                "{function}: {statement}"
            );
        }
    }
}

#[test]
fn a_function_may_send_to_exactly_the_destinations_that_it_is_given() {
    let stack = Template::variants();
    // Setup is told of the FIFO topic only to learn which streams must keep their history.
    for function in every(&stack, FUNCTION)
        .into_iter()
        .filter(|f| f.name != "SetupFunction")
    {
        let variables = function.get("/Environment/Variables").as_object();
        let given: BTreeSet<Grant<'_>> = variables
            .into_iter()
            .flatten()
            .filter_map(|(name, value)| match name {
                name if name.ends_with("_TOPIC_ARN") => Some(("sns:Publish", referent(value)?)),
                name if name.ends_with("_QUEUE_URL") => Some(("sqs:SendMessage", referent(value)?)),
                _ => None,
            })
            .collect();
        let mut allowed = grants(function);
        allowed.retain(|(action, _)| ["sns:Publish", "sqs:SendMessage"].contains(action));
        assert_eq!(allowed, given, "{function}");
    }
}

#[test]
fn a_function_may_read_its_source_and_keep_its_failed_batches() {
    for mapping in every(&Template::all(), MAPPING) {
        let source = mapping.follow("/EventSourceArn");
        let needed = if source.is(QUEUE) {
            vec![
                ("sqs:ReceiveMessage", source.name),
                ("sqs:DeleteMessage", source.name),
                ("sqs:GetQueueAttributes", source.name),
            ]
        } else {
            let bucket = mapping.follow("/DestinationConfig/OnFailure/Destination");
            vec![
                ("dynamodb:DescribeStream", source.name),
                ("dynamodb:GetRecords", source.name),
                ("dynamodb:GetShardIterator", source.name),
                ("dynamodb:ListStreams", "*"),
                ("s3:PutObject", bucket.name),
                ("s3:ListBucket", bucket.name),
            ]
        };
        let allowed = grants(mapping.follow("/FunctionName"));
        for grant in needed {
            assert!(allowed.contains(&grant), "{mapping} needs {grant:?}");
        }
    }
}

#[test]
fn no_function_can_be_reached_over_http_without_iam() {
    let stack = Template::stack();
    let urls = stack
        .resources(FUNCTION)
        .map(|it| it.get("/FunctionUrlConfig"));
    let urls: Vec<_> = urls.filter(|it| !it.is_null()).collect();
    assert_eq!(urls, [&json!({ "AuthType": "AWS_IAM" })]);
}
