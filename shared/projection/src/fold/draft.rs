//! A row while events are folded into it.
//!
//! User code takes the row by value. Copying it for each event would make a growing row cost the
//! square of its events, so the draft hands over its only copy. If the event is then not accepted,
//! the row is made again from an earlier copy and the events since.

use std::sync::Arc;

use super::Rules;
use crate::definition::{Change, NewEffect, Value, Verdict};
use crate::format::row::Row;
use crate::pass::{Reading, SharedEvent};
use crate::reason::Brief;
use crate::{Effect, RowOutcome, user_code};

/// An effect's destination and body.
pub(crate) type Routed = (String, String);

/// What user code made of a row and an event.
pub(super) type Evolved = (Verdict<Value>, Vec<Routed>);

/// What a row made of an event.
pub(crate) enum Taken {
    Accepted(Vec<Routed>),
    Rejected(String),
}

/// A fold that never stores its row copies it once its events weigh this much, and lets go of them.
const MAX_UNSAVED_BYTES: usize = 2 << 20;

pub(crate) struct Draft {
    pub(crate) row: Row,
    pub(super) effects: Vec<Effect>,
    pub(super) outcome: Option<RowOutcome>,
    /// The row's value before `unsaved`.
    saved: Result<Option<Value>, String>,
    unsaved: Vec<Arc<SharedEvent>>,
    unsaved_bytes: usize,
}

impl Draft {
    pub(crate) fn new(row: Row) -> Self {
        let (saved, (effects, outcome, unsaved)) = (row.value.clone(), Default::default());
        Self {
            row,
            effects,
            outcome,
            saved,
            unsaved,
            unsaved_bytes: 0,
        }
    }

    /// Gives the row to user code. It is not usable again until [`accept`](Self::accept) or
    /// [`undo`](Self::undo).
    pub(super) fn evolve(
        &mut self,
        rules: &Rules<'_>,
        event: &SharedEvent,
    ) -> Result<Evolved, String> {
        let value = self.row.value.as_mut().map_err(|reason| reason.clone())?;
        // The stand-in keeps it known that the row existed.
        let value = value.as_mut().map(|it| std::mem::replace(it, Arc::new(())));
        evolve(rules, &self.row.key, value, event)
    }

    /// Takes what [`evolve`](Self::evolve) made of the row.
    pub(super) fn accept(
        &mut self,
        rules: &Rules<'_>,
        value: Option<Value>,
        event: &Arc<SharedEvent>,
    ) {
        self.row
            .set_value(value, event.event.time().unwrap_or(rules.now));
        self.row.follow_timers(rules.definition, Some(&event.event));
        self.unsaved.push(Arc::clone(event));
        self.unsaved_bytes += event.weight();
    }

    /// Keeps a long fold from holding all its events.
    pub(super) fn save_if_due(&mut self) {
        if self.unsaved_bytes >= MAX_UNSAVED_BYTES {
            (self.saved, self.unsaved_bytes) = (self.row.value.clone(), 0);
            self.unsaved.clear();
        }
    }

    /// Makes the row what it was before [`evolve`](Self::evolve). No event is folded again twice.
    pub(super) fn undo(&mut self, rules: &Rules<'_>) {
        let mut value = std::mem::replace(&mut self.saved, Ok(None));
        for event in self.unsaved.drain(..) {
            value = value.and_then(
                |value| match evolve(rules, &self.row.key, value, &event)?.0 {
                    Verdict::Put(value) => Ok(Some(value)),
                    Verdict::Remove => Ok(None),
                    Verdict::Reject(_) => Err(
                        "the projection is not pure: it rejected an event that it had accepted"
                            .to_owned(),
                    ),
                },
            );
        }
        (self.row.value, self.saved, self.unsaved_bytes) = (value.clone(), value, 0);
    }
}

fn evolve(
    rules: &Rules<'_>,
    key: &str,
    row: Option<Value>,
    shared: &SharedEvent,
) -> Result<Evolved, String> {
    let (cause, reading) = (&shared.event, shared.read(rules.definition));
    let Reading::Addressed { source, event, .. } = &*reading else {
        return Err("the event addresses no row".to_owned());
    };
    let source = &rules.definition.sources[*source];
    let evolved = user_code::run("evolving", || {
        let Change { verdict, effects } = (source.evolve)(key, row, event, cause)?;
        if effects.is_empty() || matches!(verdict, Verdict::Reject(_)) {
            return Ok((verdict, Vec::new()));
        }
        if source.latest {
            return Err("a `latest` source cannot cause effects".to_owned());
        }
        let effects = effects.into_iter().map(|effect| route(rules, effect));
        Ok((verdict, effects.collect::<Result<_, _>>()?))
    });
    let (key, event_type) = (Brief(key), Brief(&cause.event_type));
    evolved.map_err(|reason| format!("row {key:?}, event type {event_type:?}: {reason}"))
}

fn route(rules: &Rules<'_>, effect: Result<NewEffect, String>) -> Result<Routed, String> {
    let declared = rules.definition.effects.as_ref();
    let (usual, _) =
        declared.ok_or("it causes an effect, but the projection does not declare `effects`")?;
    let NewEffect { destination, body } = effect?;
    let destination = destination.unwrap_or_else(|| usual.clone());
    match rules.destinations.contains_key(&destination) {
        true => Ok((destination, body)),
        false => Err(format!(
            "the application has no destination {destination:?}"
        )),
    }
}
