//! Stacks, deployed by the real SAM command line.

use std::collections::HashMap;
use std::process::Command;

use foldstream_log::{Append, DynamoLog, EventLog, NewEvent};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::aws::{Aws, variables};
use crate::template::root;

pub const BUILT_TEMPLATE: &str = ".aws-sam/build/template.yaml";
pub const EVENT_SOURCE: &str = "deployment-test";

pub struct Stack {
    outputs: HashMap<String, String>,
}

impl Stack {
    /// The foldstream stack that the tests share.
    pub async fn shared(aws: &Aws) -> &'static Self {
        static SHARED: OnceCell<Stack> = OnceCell::const_new();
        SHARED
            .get_or_init(|| async {
                let source = format!("EventSource={EVENT_SOURCE}");
                let stack = Self::deploy(aws, "shared", BUILT_TEMPLATE, &source).await;
                // ministack's CloudFormation drops `FifoTopic`, and the standard topic that it
                // makes instead drops group and deduplication ids. Its SNS takes the setting late.
                aws.sns
                    .set_topic_attributes()
                    .topic_arn(stack.output("EventsFifoTopicArn"))
                    .attribute_name("FifoTopic")
                    .attribute_value("true")
                    .send()
                    .await
                    .unwrap();
                stack
            })
            .await
    }

    /// Creates or updates a stack, with the repository's `samconfig.toml`.
    pub async fn deploy(aws: &Aws, name: &str, template: &str, parameter: &str) -> Self {
        let config = root().join("samconfig.toml");
        sam(&[
            &["deploy", "--no-confirm-changeset", "--stack-name", name],
            &[
                "--template-file",
                template,
                "--parameter-overrides",
                parameter,
            ],
            &["--config-file", config.to_str().unwrap()],
        ]);
        let described = aws
            .cloudformation
            .describe_stacks()
            .stack_name(name)
            .send()
            .await
            .unwrap();
        let outputs = described.stacks()[0].outputs().iter().cloned();
        let outputs =
            outputs.map(|output| (output.output_key.unwrap(), output.output_value.unwrap()));
        Self {
            outputs: outputs.collect(),
        }
    }

    pub fn output(&self, name: &str) -> &str {
        self.outputs
            .get(name)
            .unwrap_or_else(|| panic!("the stack has no output {name}"))
    }

    pub fn log(&self, aws: &Aws) -> DynamoLog {
        DynamoLog::new(aws.dynamodb.clone(), self.output("EventsTableName"))
    }

    /// Appends events in one commit. Nothing but the stack itself has prepared the log.
    pub async fn append(&self, aws: &Aws, entity_id: &str, events: &[(&str, Value)]) {
        let (entity_type, _) = events[0].0.split_once(':').unwrap();
        let events = events
            .iter()
            .map(|(kind, payload)| NewEvent::new(*kind, payload.to_string()));
        self.log(aws)
            .append(Append::new(entity_id, entity_type).events(events))
            .await
            .unwrap();
    }
}

/// Runs one SAM command at a time, since the first also creates the bucket that all of them use.
pub fn sam(arguments: &[&[&str]]) {
    try_sam(arguments).unwrap_or_else(|printed| panic!("{printed}"));
}

/// Gives what it printed, if it fails.
pub fn try_sam(arguments: &[&[&str]]) -> Result<(), String> {
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let arguments = arguments.concat();
    let output = {
        let _turn = ONE_AT_A_TIME.lock();
        Command::new("sam")
            .args(&arguments)
            .envs(variables())
            .current_dir(root())
            .output()
    };
    let output = output.expect("sam is not on the path: run scripts/test build deploy");
    match output.status.success() {
        true => Ok(()),
        false => Err(format!(
            "sam {} failed:\n{}{}",
            arguments.join(" "),
            String::from_utf8_lossy(&output.stdout),
            String::from_utf8_lossy(&output.stderr),
        )),
    }
}
