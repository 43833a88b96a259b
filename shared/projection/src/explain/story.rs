//! What each event did to the row.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldstream_log::{Event, Position, attributes};
use jiff::Timestamp;

use super::walk::Walk;
use super::{Agreement, Caused, Explained, Explanation, Fate, Telling};
use crate::catalog;
use crate::definition::Definition;
use crate::fold::{Draft, Fold, Taken};
use crate::format::outbox::effect_id;
use crate::format::row::Row;
use crate::pass::{Next, Pass, Reading, SharedEvent};
use crate::{Engine, Error};

/// Event types come from the log, so their number must not decide the memory.
const MAX_TYPES: usize = 100;

pub(super) struct Story<'a> {
    engine: &'a Engine,
    definition: &'a Definition,
    catalog: &'a catalog::Reading,
    at: Option<Timestamp>,
    draft: Draft,
    /// The draft's.
    json: Option<String>,
    /// Whether `at` has left out events that the stored row may have had.
    pub(super) is_cut_short: bool,
    passed_over: BTreeMap<String, u64>,
    unread: u64,
}

fn event_in(next: &Next) -> Option<&Event> {
    match next {
        Next::Event(shared) => Some(&shared.event),
        Next::Gap(..) => None,
    }
}

impl<'a> Story<'a> {
    pub(super) fn new(
        engine: &'a Engine,
        definition: &'a Definition,
        stored: &Row,
        catalog: &'a catalog::Reading,
        at: Option<Timestamp>,
    ) -> Self {
        Self {
            engine,
            definition,
            catalog,
            at,
            draft: Draft::new(Row::absent(stored.key.clone(), stored.location.clone())),
            json: None,
            is_cut_short: false,
            passed_over: BTreeMap::new(),
            unread: 0,
        }
    }

    pub(super) fn row(&self) -> &Row {
        &self.draft.row
    }

    pub(super) fn end(self, agreement: Agreement) -> Explanation {
        Explanation {
            row: self.json,
            agreement,
            passed_over: self.passed_over,
            unread: self.unread,
        }
    }

    /// Tells the walks' events, oldest first. Within one commit they go as they are folded: by source,
    /// and then by stream.
    pub(super) async fn follow(
        &mut self,
        pass: &Pass<'_>,
        walks: &mut [Walk],
        tell: &mut (dyn FnMut(Telling) + Send),
    ) -> Result<(), Error> {
        let (definition, fold) = (self.definition, Fold::new(pass, self.definition));
        let rank = |walk: &&mut Walk| {
            let event = walk.queue.front().and_then(event_in);
            event.map(|it| {
                (
                    it.time(),
                    it.metadata.commit_id.clone(),
                    definition.source_of(&it.entity_type),
                )
            })
        };
        while let Some(walk) = walks
            .iter_mut()
            .filter(|it| !it.queue.is_empty())
            .min_by_key(rank)
            && let Some(next) = walk.queue.pop_front()
        {
            let time = event_in(&next).and_then(Event::time);
            if self.at.is_some_and(|at| time > Some(at)) {
                self.is_cut_short |= next.sequence() <= walk.checkpoint;
                walk.end();
            } else if let Some(fate) = self.fate(&fold, walk, &next) {
                tell(Telling::Event(Box::new(Explained {
                    position: Position::new(&walk.stream, next.sequence()),
                    event_type: event_in(&next).map(|it| it.event_type.clone()),
                    time,
                    fate,
                })));
            }
            walk.refill(pass).await?;
        }
        Ok(())
    }

    /// `None` for an event that has nothing to do with the row.
    fn fate(&mut self, fold: &Fold<'_>, walk: &mut Walk, next: &Next) -> Option<Fate> {
        let sequence = next.sequence();
        let skipped = walk.skips.covering(sequence).map(|_| Fate::Skipped);
        let note = walk.note.as_ref().filter(|it| it.from == sequence);
        let parked = note.map(|it| Fate::Parked(it.reason.clone()));
        let shared = match next {
            Next::Event(shared) => shared,
            Next::Gap(_, gap) => {
                return self.unreadable(walk, skipped.or(parked), gap.reason(sequence));
            }
        };
        let source = match &*shared.read(self.definition) {
            Reading::Addressed { source, rows, .. } if rows.contains_key(&self.draft.row.key) => {
                *source
            }
            Reading::Addressed { .. } => {
                return parked.filter(|_| walk.is_related && sequence > walk.checkpoint);
            }
            Reading::Failed(reason) => {
                return self.unreadable(walk, skipped.or(parked), reason.clone());
            }
            Reading::PassedOver => {
                let event = &shared.event;
                let has_room = self.passed_over.len() < MAX_TYPES
                    || self.passed_over.contains_key(&event.event_type);
                if walk.is_related
                    && has_room
                    && parked.is_none()
                    && self.definition.source_of(&event.entity_type).is_some()
                {
                    *self
                        .passed_over
                        .entry(event.event_type.clone())
                        .or_default() += 1;
                }
                return parked.filter(|_| walk.is_related);
            }
        };
        walk.is_related = true;
        if skipped.is_some() || sequence <= walk.checkpoint {
            return skipped.or_else(|| Some(self.apply(fold, walk, shared)));
        }
        // A `latest` source's checkpoint does not move over an event that it rejects.
        let tried = || fold.evolve(&mut Draft::new(self.draft.row.clone()), shared);
        Some(
            match (parked, self.definition.sources[source].latest.then(tried)) {
                (Some(parked), _) => parked,
                (None, Some(Ok(Taken::Rejected(reason)))) => Fate::Rejected(reason),
                (None, _) => Fate::Waiting,
            },
        )
    }

    fn unreadable(&mut self, walk: &Walk, known: Option<Fate>, reason: String) -> Option<Fate> {
        self.unread += u64::from(!walk.is_related);
        walk.is_related
            .then(|| known.unwrap_or(Fate::Failed(reason)))
    }

    fn apply(&mut self, fold: &Fold<'_>, walk: &Walk, shared: &Arc<SharedEvent>) -> Fate {
        let effects = match fold.evolve(&mut self.draft, shared) {
            Ok(Taken::Accepted(effects)) => effects,
            Ok(Taken::Rejected(reason)) => return Fate::Rejected(reason),
            Err(reason) => return Fate::Failed(reason),
        };
        let (row, event) = (&self.draft.row, &shared.event);
        let after = match row.data(self.definition) {
            Ok(item) => {
                attributes::to_json(item.iter().filter(|(name, _)| !name.starts_with("_index")))
            }
            Err(reason) => return Fate::Failed(reason),
        };
        let after = matches!(row.value, Ok(Some(_))).then_some(after);
        let cause = event.position().to_string() + &walk.restores.suffix(event);
        let caused = effects
            .into_iter()
            .enumerate()
            .map(|(ordinal, (destination, body))| Caused {
                id: effect_id(&self.definition.name, &row.key, &cause, ordinal),
                destination,
                body,
                is_muted: self.is_muted(event.time()),
            });
        Fate::Applied {
            effects: caused.collect(),
            before: std::mem::replace(&mut self.json, after.clone()),
            after,
        }
    }

    fn is_muted(&self, time: Option<Timestamp>) -> bool {
        let permit = self
            .engine
            .catalog
            .permit(self.catalog, &self.definition.consumer());
        let is_declared = self
            .definition
            .effects
            .iter()
            .any(|(_, window)| window.contains(time));
        time < self.engine.live_from
            || !permit
                .and_then(|it| it.causes(time).ok())
                .unwrap_or(is_declared)
    }
}
