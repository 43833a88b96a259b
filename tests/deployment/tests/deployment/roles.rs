//! Each function's role, against the calls that the function really makes.

use std::collections::BTreeSet;

use foldstream_local::{Request, Service};
use serde_json::{Value, json};

use crate::permissions::statements;
use crate::rehearsal::{Rehearsal, arn, rehearsal_on_postgres, rehearsals, text};
use crate::template::{FUNCTION, Template, one_or_many};

/// What Lambda itself does in a function's name. `permissions` checks those against the mappings.
const FOR_LAMBDA: [&str; 11] = [
    "logs:CreateLogStream",
    "logs:PutLogEvents",
    "dynamodb:DescribeStream",
    "dynamodb:GetRecords",
    "dynamodb:GetShardIterator",
    "dynamodb:ListStreams",
    "s3:ListBucket",
    "s3:PutObject",
    "sqs:DeleteMessage",
    "sqs:GetQueueAttributes",
    "sqs:ReceiveMessage",
];

/// One question to IAM.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Need {
    action: String,
    resource: String,
    /// Of a single item.
    partition: Option<String>,
}

/// One action of one statement, on one resource.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Permission {
    action: String,
    resource: String,
    partitions: Option<Vec<String>>,
}

/// IAM judges a transaction by each action in it, and a batch of messages as single sends.
fn needs(request: &Request) -> Vec<Need> {
    let on_table = |action: &str, body: &Value| {
        let index = body["IndexName"].as_str();
        let table = arn(Service::DynamoDb, body["TableName"].as_str().unwrap());
        let key = body.get("Key").unwrap_or(&body["Item"]);
        Need {
            action: format!("dynamodb:{action}"),
            resource: table
                + &index
                    .map(|name| format!("/index/{name}"))
                    .unwrap_or_default(),
            partition: key["pk"]["S"].as_str().map(Into::into),
        }
    };
    let on_each = |action: &str| {
        let need = |name: &String| Need {
            action: action.into(),
            resource: arn(request.service, name),
            partition: None,
        };
        request.resources.iter().map(need).collect()
    };
    match request.operation.as_str() {
        "TransactWriteItems" => one_or_many(&request.body["TransactItems"])
            .iter()
            .flat_map(|action| action.as_object().unwrap())
            .map(|(kind, body)| on_table(&format!("{kind}Item"), body))
            .collect(),
        batch @ ("BatchGetItem" | "BatchWriteItem") => on_each(&format!("dynamodb:{batch}")),
        "PublishBatch" => on_each("sns:Publish"),
        "SendMessageBatch" => on_each("sqs:SendMessage"),
        single if request.service == Service::DynamoDb => vec![on_table(single, &request.body)],
        other => panic!("these tests do not know which permission {other} needs"),
    }
}

fn permissions(stack: &Template, function: &str) -> Vec<Permission> {
    let mut permissions = Vec::new();
    for statement in statements(stack.resource(function)) {
        let actions = one_or_many(&statement["Action"]).iter();
        let actions = actions.map(|action| action.as_str().unwrap());
        for action in actions.filter(|action| !FOR_LAMBDA.contains(action)) {
            let partitions = statement.get("Condition").map(|condition| {
                let keys = &condition["ForAllValues:StringEquals"]["dynamodb:LeadingKeys"];
                let known =
                    json!({ "ForAllValues:StringEquals": { "dynamodb:LeadingKeys": keys } });
                assert_eq!(*condition, known, "these tests know no other condition");
                serde_json::from_value(keys.clone()).unwrap()
            });
            assert_eq!(statement["Effect"], "Allow");
            permissions.extend(one_or_many(&statement["Resource"]).iter().map(|resource| {
                Permission {
                    action: action.into(),
                    resource: text(stack, resource),
                    partitions: partitions.clone(),
                }
            }));
        }
    }
    permissions
}

impl Permission {
    fn allows(&self, need: &Need) -> bool {
        let on_the_resource = match self.resource.strip_suffix('*') {
            Some(prefix) => need.resource.starts_with(prefix),
            None => need.resource == self.resource,
        };
        let in_the_partitions = self.partitions.as_ref().is_none_or(|allowed| {
            need.partition
                .as_ref()
                .is_some_and(|partition| allowed.contains(partition))
        });
        self.action == need.action && on_the_resource && in_the_partitions
    }
}

/// The calls that would be denied if no role had the permission `removed`.
fn denied<'a>(rehearsal: &'a Rehearsal, removed: Option<&Permission>) -> BTreeSet<(&'a str, Need)> {
    let mut denied = BTreeSet::new();
    for function in rehearsal.stack.resources(FUNCTION) {
        let mut allowed = permissions(&rehearsal.stack, function.name);
        allowed.retain(|permission| Some(permission) != removed);
        let requests = &rehearsal.requests[function.name];
        assert!(!requests.is_empty(), "{function} made no call");
        let needed = requests.iter().flat_map(needs);
        let refused =
            needed.filter(|need| !allowed.iter().any(|permission| permission.allows(need)));
        denied.extend(refused.map(|need| (function.name, need)));
    }
    denied
}

#[tokio::test]
async fn each_role_allows_every_call_that_its_function_makes() {
    for rehearsal in rehearsals().await {
        let denied = denied(rehearsal, None);
        assert!(denied.is_empty(), "{}: {denied:#?}", rehearsal.stack.label);
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn the_roles_allow_the_calls_of_the_relay_and_the_mirror() {
    let Rehearsal {
        stack, requests, ..
    } = rehearsal_on_postgres().await;
    for function in ["SetupFunction", "RelayFunction", "MirrorFunction"] {
        let allowed = permissions(stack, function);
        assert!(!requests[function].is_empty());
        for need in requests[function].iter().flat_map(needs) {
            assert!(
                allowed.iter().any(|it| it.allows(&need)),
                "{function}: {need:?}"
            );
        }
    }
}

#[tokio::test]
async fn taking_away_any_permission_denies_a_call() {
    for rehearsal in rehearsals().await {
        let stack = &rehearsal.stack;
        let all: BTreeSet<_> = (stack.resources(FUNCTION))
            .flat_map(|function| permissions(stack, function.name))
            .collect();
        let unused: Vec<_> = (all.iter())
            .filter(|permission| denied(rehearsal, Some(permission)).is_empty())
            .collect();
        assert!(unused.is_empty(), "{}: {unused:#?}", stack.label);
    }
}

#[test]
fn the_state_machine_may_invoke_the_function_of_each_of_its_tasks() {
    let stack = Template::stack();
    let machine = stack.resource("BackfillStateMachine");
    let [statement] = statements(machine)[..] else {
        panic!("{machine} needs exactly one statement")
    };
    assert_eq!(statement["Action"], "lambda:InvokeFunction");
    for task in ["Start", "Segments/ItemProcessor/States/Work", "Report"] {
        let function = machine.get(&format!("/Definition/States/{task}/Resource"));
        assert_eq!(*function, statement["Resource"], "{task}");
    }
}
