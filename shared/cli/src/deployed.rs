//! The variables of a deployed stack, from its outputs.

use std::collections::BTreeMap;

use aws_config::SdkConfig;
use aws_sdk_cloudformation::error::ProvideErrorMetadata;
use foldstream_lambda::Config;

use crate::error::{Error, Result};
use crate::output;

/// Settings that decide what is sent or how long it is kept, and so are taken from the parameters if
/// no output gives them.
const PARAMETERS: [&str; 5] = [
    "EventSource",
    "LiveFrom",
    "PublishInOrder",
    "FailedBatchesExpiryDays",
    "LogRetentionDays",
];

/// The environment has no say: a variable left over from another stack would send effects to the
/// wrong queue, and a wrong `LIVE_FROM` would send those of history.
pub(crate) async fn config(sdk: &SdkConfig, name: &str) -> Result<Config> {
    let client = aws_sdk_cloudformation::Client::new(sdk);
    let reply = client.describe_stacks().stack_name(name).send().await;
    let reply = reply
        .map_err(|error| Error::new(format!("cannot read the stack {name:?}: {}", why(error))))?;
    let Some(stack) = reply.stacks().first() else {
        return Err(Error::new(format!("there is no stack {name:?}")));
    };
    let status = stack.stack_status().map_or("", |status| status.as_str());
    if status.ends_with("_IN_PROGRESS") {
        output::note(format_args!(
            "note: the stack is {status}, so its settings may be about to change"
        ));
    }
    let parameters = stack.parameters().iter();
    let parameters = parameters.filter_map(|it| it.parameter_key().zip(it.parameter_value()));
    let outputs = stack.outputs().iter();
    let outputs = outputs.filter_map(|it| it.output_key().zip(it.output_value()));
    let settings = parameters.filter(|(key, _)| PARAMETERS.contains(key));
    let variables = variables(settings.chain(outputs));
    if !variables.contains_key("EVENTS_TABLE") && !variables.contains_key("EVENTS_DATABASE_URL") {
        return Err(Error::new(format!(
            "the stack {name:?} ({status}) has no output EventsTableName: is it a foldstream stack?"
        )));
    }
    Ok(Config::from_pairs(variables))
}

/// What AWS said, or else why it could not be asked.
pub(crate) fn why(error: impl ProvideErrorMetadata + std::error::Error) -> String {
    match (error.code(), error.message()) {
        (Some(code), Some(message)) => format!("{code}: {message}"),
        (Some(code), None) => code.to_owned(),
        _ => Error::from(error).to_string(),
    }
}

fn variables<'a>(outputs: impl Iterator<Item = (&'a str, &'a str)>) -> BTreeMap<String, String> {
    let mut variables: BTreeMap<_, _> = outputs
        .map(|(key, value)| (variable(key), value.to_owned()))
        .collect();
    // The topic exists either way, but a command must not publish where the publisher does not.
    if variables.remove("PUBLISH_IN_ORDER").as_deref() == Some("false") {
        variables.remove("EVENTS_FIFO_TOPIC_ARN");
    }
    variables
}

/// `EffectsQueueUrl` is `EFFECTS_QUEUE_URL`, and `ViewsTableName` is `VIEWS_TABLE`.
pub(crate) fn variable(output: &str) -> String {
    let is_table = output.ends_with("TableName");
    let output = output
        .strip_suffix("Name")
        .filter(|_| is_table)
        .unwrap_or(output);
    let mut name = String::new();
    for c in output.chars() {
        if c.is_ascii_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(c.to_ascii_uppercase());
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_are_named_like_their_variables() {
        let names = ["ViewsTableName", "EventsBusName", "LiveFrom"].map(variable);
        assert_eq!(names, ["VIEWS_TABLE", "EVENTS_BUS_NAME", "LIVE_FROM"]);
    }

    #[test]
    fn a_fifo_topic_that_is_not_in_use_is_left_out() {
        for (in_order, kept) in [("true", 1), ("false", 0)] {
            let outputs = [("PublishInOrder", in_order), ("EventsFifoTopicArn", "arn")];
            assert_eq!(variables(outputs.into_iter()).len(), kept);
        }
    }
}
