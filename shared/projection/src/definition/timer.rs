//! Timers: effects that a row asks for at a later time.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::{Definition, Value};
use crate::user_code;

/// The most timers that a row can ask for at once. They must all be able to fire in one transaction.
pub const MAX_TIMERS_PER_ROW: usize = 64;

/// An effect that a row asks for at a time. See [`Projection::timer`](super::Projection::timer).
#[derive(Clone, Debug)]
pub struct Timer {
    at: Timestamp,
    body: Result<String, String>,
}

impl Timer {
    /// An effect with the JSON of `body`, at `at` or soon after.
    pub fn new(at: Timestamp, body: &impl Serialize) -> Self {
        let body =
            serde_json::to_string(body).map_err(|error| format!("its effect is not JSON: {error}"));
        Self { at, body }
    }
}

type Ask = dyn Fn(&Value) -> Vec<Timer> + Send + Sync;

#[derive(Clone)]
pub(crate) struct TimerDefinition {
    pub(crate) name: String,
    pub(crate) destination: String,
    pub(crate) ask: Arc<Ask>,
}

/// A timer's name and time, which tell it from the row's others.
pub(crate) type TimerKey = (String, Timestamp);

/// The timers that a row asks for, each with its effect's body.
pub(crate) type Asked = BTreeMap<TimerKey, String>;

impl Definition {
    pub(crate) fn timer(&self, name: &str) -> Option<&TimerDefinition> {
        self.timers.iter().find(|it| it.name == name)
    }

    pub(crate) fn asked_by(&self, row: Option<&Value>) -> Result<Asked, String> {
        let mut asked = Asked::new();
        let Some(row) = row else { return Ok(asked) };
        for TimerDefinition { name, ask, .. } in &self.timers {
            user_code::run(&format!("timer {name:?}"), || {
                for Timer { at, body } in ask(row) {
                    if asked.insert((name.clone(), at), body?).is_some() {
                        return Err("the row asks for it twice at the same time".to_owned());
                    }
                    if asked.len() > MAX_TIMERS_PER_ROW {
                        return Err(format!(
                            "a row can have {MAX_TIMERS_PER_ROW} timers at most"
                        ));
                    }
                }
                Ok(())
            })?;
        }
        Ok(asked)
    }

    /// Whether each row has one stream, whose id is its key.
    pub(crate) fn has_row_per_stream(&self) -> bool {
        self.sources.iter().all(|it| it.is_keyed_by_stream)
    }
}
