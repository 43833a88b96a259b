//! Building one transaction and sending it, again where that is safe and likely to help.

use std::collections::HashMap;

use aws_sdk_dynamodb::error::{BuildError, ProvideErrorMetadata, SdkError};
use aws_sdk_dynamodb::operation::transact_write_items::TransactWriteItemsError as SendError;
use aws_sdk_dynamodb::types::{ConditionCheck, Put, TransactWriteItem, Update};

use super::wire::{Item, number, text};
use super::{CONTENTION, DynamoLog, KeySpace};
use crate::commit::action::{Action, Operation, TTL_NAME, Value};
use crate::failure::dynamodb::Code;
use crate::{Error, ErrorKind};

/// Sends that may end in throttling or without an answer: as many as the SDK would make.
const MAX_FAILED_SENDS: u32 = 3;

/// A transaction that DynamoDB did not confirm.
pub(super) struct Unconfirmed {
    /// A code for each action if the last send was cancelled, else none.
    pub(super) codes: Vec<Code>,
    /// Whether some send went unanswered, and so may have been applied.
    pub(super) in_doubt: bool,
    /// The token of such a send, under which asking again is harmless.
    pub(super) token: String,
    /// What to report if no failed condition explains it.
    pub(super) error: Error,
}

impl Unconfirmed {
    pub(super) fn first_failed(&self) -> Option<usize> {
        self.codes.iter().position(|code| *code == Code::Failed)
    }

    /// The error for a write that is harmless to repeat, and so needs no settling.
    pub(super) fn into_error(self) -> Error {
        match self.error.kind() {
            ErrorKind::Backend => self.error,
            _ if self.in_doubt => self.error.with_kind(ErrorKind::Backend),
            _ => self.error.with_kind(ErrorKind::Transient),
        }
    }
}

/// Whether nothing is wrong but collisions on the first `control` actions.
fn is_control_collision(codes: &[Code], control: usize) -> bool {
    let harmless = |(at, code): (usize, &Code)| {
        *code == Code::None || (*code == Code::Collided && at < control)
    };
    codes.contains(&Code::Collided) && codes.iter().enumerate().all(harmless)
}

/// The kind of a cancellation in which no condition failed.
fn kind_of(codes: &[Code], control: usize) -> ErrorKind {
    if is_control_collision(codes, control) || codes.contains(&Code::Throttled) {
        ErrorKind::Transient
    } else if codes.contains(&Code::Collided) {
        ErrorKind::Conflict
    } else {
        ErrorKind::Backend
    }
}

fn may_have_applied(error: &SdkError<SendError>) -> bool {
    match error {
        SdkError::ConstructionFailure(_) => false,
        SdkError::ServiceError(reply) => {
            !reply.raw().status().is_client_error()
                || reply.err().is_transaction_in_progress_exception()
        }
        _ => true,
    }
}

fn build(space: &KeySpace, action: Action<'_>) -> Result<TransactWriteItem, BuildError> {
    let table = space.table();
    let condition = Some(action.condition.to_owned()).filter(|it| !it.is_empty());
    let names = action
        .names_ttl()
        .then(|| HashMap::from([(TTL_NAME.0.into(), TTL_NAME.1.into())]));
    let values = action
        .values
        .iter()
        .map(|(name, value)| ((*name).to_owned(), number(*value)));
    let values = Some(values.collect::<Item>()).filter(|values| !values.is_empty());
    let attributes = action
        .attributes
        .into_iter()
        .map(|(name, value)| match value {
            // The control items are the table's, whatever prefixes it holds.
            Value::S(pk) if name == "pk" && action.operation != Operation::Control => {
                (name.to_owned(), text(space.pk(&pk)))
            }
            Value::S(value) => (name.to_owned(), text(value)),
            Value::N(value) => (name.to_owned(), number(value)),
        });
    let attributes = Some(attributes.collect());
    let item = TransactWriteItem::builder();
    let item = match action.operation {
        Operation::Control | Operation::Check => item.condition_check(
            ConditionCheck::builder()
                .table_name(table)
                .set_key(attributes)
                .condition_expression(action.condition)
                .set_expression_attribute_values(values)
                .build()?,
        ),
        Operation::Put => item.put(
            Put::builder()
                .table_name(table)
                .set_item(attributes)
                .set_condition_expression(condition)
                .set_expression_attribute_names(names)
                .set_expression_attribute_values(values)
                .build()?,
        ),
        Operation::Update(update) => item.update(
            Update::builder()
                .table_name(table)
                .set_key(attributes)
                .update_expression(update)
                .condition_expression(action.condition)
                .set_expression_attribute_names(names)
                .set_expression_attribute_values(values)
                .build()?,
        ),
    };
    Ok(item.build())
}

impl DynamoLog {
    pub(super) fn transact_item(&self, action: Action<'_>) -> Result<TransactWriteItem, Error> {
        build(&self.space, action).map_err(Error::backend)
    }

    /// Sends a transaction whose first `control` actions check control items.
    pub(super) async fn send(
        &self,
        doing: &str,
        items: Vec<TransactWriteItem>,
        control: usize,
    ) -> Result<(), Unconfirmed> {
        self.send_after(None, doing, &items, control).await
    }

    /// The same, after an `unanswered` send with that token.
    pub(super) async fn send_after(
        &self,
        unanswered: Option<String>,
        doing: &str,
        items: &[TransactWriteItem],
        control: usize,
    ) -> Result<(), Unconfirmed> {
        let (mut backoff, mut in_doubt) = (CONTENTION.start(), unanswered.is_some());
        let (mut token, mut failed_sends) = (unanswered.unwrap_or_default(), 0);
        loop {
            // Under its first token, a transaction that was applied unseen succeeds again.
            if !in_doubt {
                token = ulid::Ulid::generate().to_string();
            }
            let request = self
                .single_shot
                .transact_write_items()
                .client_request_token(&token);
            let request = request.set_return_consumed_capacity(self.wants_capacity());
            let error = match request
                .set_transact_items(Some(items.to_vec()))
                .send()
                .await
            {
                Ok(reply) => {
                    self.count_write(reply.consumed_capacity());
                    return Ok(());
                }
                Err(error) => error,
            };
            let codes: Vec<Code> = match error.as_service_error() {
                Some(SendError::TransactionCanceledException(cancelled)) => cancelled
                    .cancellation_reasons()
                    .iter()
                    .map(|reason| Code::of(reason.code()))
                    .collect(),
                _ => Vec::new(),
            };
            let unanswered = may_have_applied(&error);
            in_doubt |= unanswered;
            let again = if unanswered || Code::of(error.code()) == Code::Throttled {
                failed_sends += 1;
                failed_sends < MAX_FAILED_SENDS
            } else {
                is_control_collision(&codes, control)
            };
            if !(again && backoff.wait().await) {
                let mut error = self.failure(doing, error);
                if !codes.is_empty() {
                    error = error.with_kind(kind_of(&codes, control));
                }
                return Err(Unconfirmed {
                    codes,
                    in_doubt,
                    token,
                    error,
                });
            }
        }
    }
}
