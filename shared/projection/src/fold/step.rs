//! One step: as many whole events as fit one write. Pure: rows and events in, writes out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldstream_log::{Event, Metadata, Sequence};

use super::draft::{Draft, Evolved};
use super::input::{Input, InputEvents};
use super::{Rules, fire};
use crate::catalog::{Acceptance, Fact, Objection};
use crate::definition::{Verdict, check_time};
use crate::format::audit::Audit;
use crate::format::checkpoint::Checkpoint;
use crate::format::marks::Restores;
use crate::format::outbox::{Outbox, effect_id};
use crate::format::row::Row;
use crate::pass::{Lane, Next, Reading, Scope, SharedEvent};
use crate::reason::Brief;
use crate::store::Write;
use crate::store::limits::{self, MAX_ACTIONS, MAX_TRANSACTION_BYTES};
use crate::{Counts, Effect, Risk, RowOutcome};

pub(crate) type RowsByKey = BTreeMap<String, Row>;

/// How far a step took one input.
#[derive(Default)]
pub(super) struct Reach {
    /// The new checkpoint.
    pub(super) checkpoint: Option<Sequence>,
    /// The event that it cannot get past.
    pub(super) failure: Option<(Sequence, String)>,
    /// Nothing is left for the input to do, wherever its checkpoint is.
    pub(super) exhausted: bool,
}

#[derive(Default)]
pub(super) struct Step {
    pub(super) drafts: BTreeMap<String, Draft>,
    /// For each input that was looked at, in order.
    pub(super) reaches: Vec<Reach>,
    /// The input and sequence of each event that was taken.
    pub(super) taken: Vec<(usize, Sequence)>,
    /// The row, the event's id and the reason.
    pub(super) rejections: Vec<(String, String, String)>,
    pub(super) counts: Counts,
    /// What the catalog must say before this step may be stored.
    pub(super) facts: BTreeSet<Fact>,
    actions: usize,
    effect_bytes: usize,
}

enum NotTaken {
    /// The event must wait for the next step.
    Full,
    Failed(String),
}

fn too_many_writes(actions: usize) -> NotTaken {
    NotTaken::Failed(format!(
        "the event's rows and effects take {actions} writes, and a transaction holds {MAX_ACTIONS}"
    ))
}

/// Says why this build cannot write the row without losing what another has put there.
pub(super) fn check_attributes(rules: &Rules<'_>, row: &Row) -> Result<(), String> {
    let Some(permit) = rules.permit.filter(|it| !it.accepts(Risk::LostAttributes)) else {
        return Ok(());
    };
    let field = || {
        row.audit
            .kept
            .keys()
            .filter(|name| permit.knows_field(name))
            .min()
    };
    match row
        .audit
        .unknown
        .iter()
        .find(|it| !permit.has_erased(it))
        .or_else(field)
    {
        None => Ok(()),
        Some(name) => Err(format!(
            "row {:?} holds data in attribute {:?} that this build does not know; deploy the build that wrote it, or add `{}` to erase it",
            Brief(&row.key),
            Brief(name),
            Acceptance(rules.definition.consumer(), Risk::LostAttributes)
        )),
    }
}

impl Step {
    /// Folds the inputs' events, one input after another, until the step is full.
    pub(super) fn fold(rules: &Rules<'_>, rows: &RowsByKey, inputs: &[Input]) -> Self {
        let mut step = Self::default();
        for (place, input) in inputs.iter().enumerate() {
            step.reaches.push(Reach::default());
            let folded = match (step.obstacle(rules, rows, input), &input.events) {
                // The fault is the row's, so it is laid at an event that addresses the row.
                (Some(reason), _) => {
                    let failure = input.first_wanted().map(|sequence| (sequence, reason));
                    step.reaches[place].exhausted = failure.is_none();
                    step.reaches[place].failure = failure;
                    Some(())
                }
                (None, InputEvents::InOrder(lane)) => {
                    step.fold_in_order(rules, rows, (place, input), lane)
                }
                (None, InputEvents::Latest { candidates, .. }) => {
                    step.fold_newest(rules, rows, (place, input), candidates)
                }
            };
            if folded.is_none() {
                break;
            }
        }
        step
    }

    fn current<'a>(&'a self, rows: &'a RowsByKey, key: &str) -> Option<&'a Row> {
        self.drafts
            .get(key)
            .map(|draft| &draft.row)
            .or_else(|| rows.get(key))
    }

    fn obstacle(&self, rules: &Rules<'_>, rows: &RowsByKey, input: &Input) -> Option<String> {
        if let Some(reason) = rules.permit.and_then(|permit| permit.obstacle()) {
            return Some(reason);
        }
        let Scope::Row(key) = rules.scope else {
            return None;
        };
        let row = self.current(rows, key)?;
        let admitted = || row.admits(rules.definition, input.source, input.stream());
        row.value
            .clone()
            .and_then(|_| admitted())
            .and_then(|()| check_attributes(rules, row))
            .err()
    }

    /// Gives `None` for an answer that stands only once a fact is recorded.
    fn heed<T>(&mut self, answer: Option<Result<T, Objection>>) -> Result<Option<T>, NotTaken> {
        match answer.transpose() {
            Ok(answer) => Ok(answer),
            Err(Objection::Park(reason)) => Err(NotTaken::Failed(reason)),
            Err(Objection::Record(fact)) => {
                self.facts.insert(fact);
                Ok(None)
            }
        }
    }

    /// `None` when the step has no room left.
    fn fold_in_order(
        &mut self,
        rules: &Rules<'_>,
        rows: &RowsByKey,
        (place, input): (usize, &Input),
        lane: &Lane,
    ) -> Option<()> {
        for next in &lane.queue {
            let is_first = self.reaches[place].checkpoint.is_none();
            let checkpoint_item = usize::from(matches!(rules.scope, Scope::Streams) && is_first);
            let is_full = self.actions + checkpoint_item > MAX_ACTIONS
                || self.effect_bytes > MAX_TRANSACTION_BYTES;
            if is_full || self.taken.len() >= rules.limit {
                return None;
            }
            let result = match (lane.skip(next), next) {
                (Some(through), _) => {
                    self.counts.passed_over += 1;
                    Ok(through)
                }
                (None, Next::Gap(sequence, gap)) => Err(NotTaken::Failed(gap.reason(*sequence))),
                (None, Next::Event(event)) => self
                    .apply(rules, rows, event, lane.restores, checkpoint_item)
                    .map(|_| event.sequence()),
            };
            match result {
                Ok(checkpoint) => {
                    self.actions += checkpoint_item;
                    self.taken.push((place, next.sequence()));
                    let event = if let Next::Event(it) = next {
                        Some(&it.event)
                    } else {
                        None
                    };
                    self.move_checkpoint(rules, rows, (place, input), checkpoint, event);
                }
                Err(NotTaken::Full) => return None,
                Err(NotTaken::Failed(reason)) => {
                    self.reaches[place].failure = Some((next.sequence(), reason));
                    break;
                }
            }
        }
        Some(())
    }

    fn fold_newest(
        &mut self,
        rules: &Rules<'_>,
        rows: &RowsByKey,
        (place, input): (usize, &Input),
        candidates: &[Arc<SharedEvent>],
    ) -> Option<()> {
        if self.taken.len() >= rules.limit {
            return None;
        }
        let mut last = None;
        for event in candidates.iter().rev() {
            match self.apply(rules, rows, event, Restores::default(), 0) {
                Ok(accepted) => {
                    last = Some(event.sequence());
                    if accepted {
                        self.move_checkpoint(
                            rules,
                            rows,
                            (place, input),
                            event.sequence(),
                            Some(&event.event),
                        );
                        break;
                    }
                }
                Err(NotTaken::Full) => return None,
                Err(NotTaken::Failed(reason)) => {
                    self.reaches[place].failure = Some((event.sequence(), reason));
                    break;
                }
            }
        }
        self.taken.extend(last.map(|sequence| (place, sequence)));
        self.reaches[place].exhausted = self.reaches[place].failure.is_none();
        Some(())
    }

    fn move_checkpoint(
        &mut self,
        rules: &Rules<'_>,
        rows: &RowsByKey,
        (place, input): (usize, &Input),
        to: Sequence,
        event: Option<&Event>,
    ) {
        self.reaches[place].checkpoint = Some(to);
        if let Scope::Row(key) = rules.scope
            && let Some(draft) = self.draft(rows, key)
        {
            draft
                .row
                .set_checkpoint(rules.definition, input.source, input.stream(), to);
            if let Some(event) = event {
                draft
                    .row
                    .marks
                    .entry(input.stream().clone())
                    .or_default()
                    .advance(event);
            }
        }
    }

    fn draft(&mut self, rows: &RowsByKey, key: &str) -> Option<&mut Draft> {
        if !self.drafts.contains_key(key) {
            let draft = Draft::new(rows.get(key)?.clone());
            self.drafts.insert(key.to_owned(), draft);
            self.actions += 1;
        }
        self.drafts.get_mut(key)
    }

    /// Applies one event to all its rows in scope, or to none. True if a row accepted it.
    fn apply(
        &mut self,
        rules: &Rules<'_>,
        rows: &RowsByKey,
        event: &Arc<SharedEvent>,
        restores: Restores,
        extra: usize,
    ) -> Result<bool, NotTaken> {
        let reading = event.read(rules.definition);
        self.heed(rules.permit.map(|it| it.check_type(&event.event)))?;
        let keys: Vec<&str> = match (&*reading, rules.scope) {
            (Reading::Failed(reason), _) => return Err(NotTaken::Failed(reason.clone())),
            (Reading::PassedOver, _) => {
                self.counts.passed_over += 1;
                return Ok(false);
            }
            (Reading::Addressed { rows, .. }, Scope::Row(key)) => {
                Vec::from_iter(rows.contains_key(key).then_some(key))
            }
            (Reading::Addressed { rows, .. }, _) => rows.keys().map(String::as_str).collect(),
        };
        if keys.len() + extra > MAX_ACTIONS {
            return Err(too_many_writes(keys.len() + extra));
        }
        if keys.iter().any(|key| !rows.contains_key(*key)) {
            return Err(NotTaken::Full);
        }
        for key in keys.iter().filter(|key| !self.drafts.contains_key(**key)) {
            check_attributes(rules, &rows[*key]).map_err(NotTaken::Failed)?;
        }
        let mut new_drafts = Vec::new();
        for key in &keys {
            if !self.drafts.contains_key(*key) {
                self.draft(rows, key);
                new_drafts.push(*key);
            }
        }
        let mut evolved = 0;
        let changes = self
            .evolve_all(rules, &keys, event, extra, &mut evolved)
            .inspect_err(|_| {
                for key in &keys[..evolved] {
                    self.drafts
                        .get_mut(*key)
                        .into_iter()
                        .for_each(|draft| draft.undo(rules));
                }
                new_drafts
                    .iter()
                    .for_each(|key| drop(self.drafts.remove(*key)));
                self.actions -= new_drafts.len();
            })?;
        let mut accepted = false;
        for (key, change) in keys.into_iter().zip(changes) {
            accepted |= self.commit(rules, key, event, restores, change);
        }
        Ok(accepted)
    }

    /// What the event makes of each of these drafts, if it all fits the step. `evolved` counts the
    /// drafts that have been given to user code.
    fn evolve_all(
        &mut self,
        rules: &Rules<'_>,
        keys: &[&str],
        event: &SharedEvent,
        extra: usize,
        evolved: &mut usize,
    ) -> Result<Vec<Evolved>, NotTaken> {
        let time = event.event.time();
        let permit = rules
            .permit
            .filter(|_| rules.live_from.is_some_and(|from| time >= from));
        let goes_by_time =
            |from: Option<_>| from.is_some() || rules.permit.is_some_and(|it| it.goes_by_time());
        let time_fault = check_time(&event.event)
            .err()
            .filter(|_| rules.live_from.is_some_and(goes_by_time));
        if !keys.is_empty() {
            self.heed(permit.map(|it| it.check_quiet(time)))?;
            if time_fault.is_some() {
                self.heed(rules.permit.map(|it| it.check_quiet(Some(rules.now))))?;
            }
        }
        let (mut changes, mut actions, mut muted) = (Vec::new(), self.actions + extra, 0);
        for key in keys {
            let draft = self.drafts.get_mut(*key).ok_or(NotTaken::Full)?;
            *evolved += 1;
            let (verdict, mut effects) = draft.evolve(rules, event).map_err(NotTaken::Failed)?;
            let opens_outbox = draft.effects.is_empty();
            // A timer that is set in the past counts from the time of its event.
            if let Some(reason) = &time_fault
                && !(effects.is_empty() && rules.definition.timers.is_empty())
            {
                return Err(NotTaken::Failed(reason.clone()));
            }
            if !effects.is_empty() && self.heed(permit.map(|it| it.causes(time)))? != Some(true) {
                muted += effects.drain(..).count() as u64;
            }
            actions += effects.len() + usize::from(opens_outbox && !effects.is_empty());
            changes.push((verdict, effects));
        }
        match (actions > MAX_ACTIONS, self.taken.is_empty()) {
            (true, true) => Err(too_many_writes(actions)),
            (true, false) => Err(NotTaken::Full),
            (false, _) => {
                self.counts.effects_muted += muted;
                Ok(changes)
            }
        }
    }

    fn commit(
        &mut self,
        rules: &Rules<'_>,
        key: &str,
        event: &Arc<SharedEvent>,
        restores: Restores,
        (verdict, effects): Evolved,
    ) -> bool {
        let (Some(draft), cause) = (self.drafts.get_mut(key), &event.event) else {
            return false;
        };
        // One revision an event, so that the number does not depend on how events were batched.
        draft.row.revision = Some(draft.row.revision.unwrap_or(0).saturating_add(1));
        let value = match verdict {
            Verdict::Put(value) => Some(value),
            Verdict::Remove => None,
            Verdict::Reject(reason) => {
                draft.undo(rules);
                draft.outcome = draft.outcome.max(Some(RowOutcome::Rejected));
                self.rejections
                    .push((key.to_owned(), cause.id.clone(), reason));
                self.counts.rejected += 1;
                return false;
            }
        };
        draft.outcome = Some(RowOutcome::Applied);
        draft.accept(rules, value, event);
        let (stored, opens_outbox) = (
            effects.len(),
            draft.effects.is_empty() && !effects.is_empty(),
        );
        // From the key, since an envelope's own `id` is not checked against it.
        let event_id = format!("{}:{}", cause.entity_id, cause.sequence);
        for (ordinal, (destination, body)) in effects.into_iter().enumerate() {
            draft.row.outbox.last += 1;
            self.effect_bytes += body.len();
            draft.effects.push(Effect {
                id: effect_id(
                    &rules.definition.name,
                    key,
                    &(event_id.clone() + &restores.suffix(cause)),
                    ordinal,
                ),
                row: rules.definition.row_id(key),
                position: draft.row.outbox.last,
                event_id: event_id.clone(),
                traceparent: cause
                    .metadata
                    .trace
                    .as_ref()
                    .and_then(|trace| trace.get("traceparent"))
                    .cloned(),
                timer: None,
                carried: rules.destinations[&destination]
                    .is_given_surroundings()
                    .then(|| Metadata::caused_by(cause).to_json()),
                destination,
                body,
                stored: rules.now,
            });
        }
        self.actions += stored + usize::from(opens_outbox);
        self.counts.effects_stored += stored as u64;
        self.counts.folded += 1;
        true
    }

    /// The step's writes, each guarded by what was read, or why they cannot be stored. A row whose
    /// event was rejected is written too: only its guard shows that the row was current.
    pub(super) fn writes(
        &mut self,
        rules: &Rules<'_>,
        rows: &RowsByKey,
        inputs: &[Input],
    ) -> Result<Vec<Write>, String> {
        let mut writes = Vec::new();
        if let Scope::Streams = rules.scope {
            let consumer = rules.definition.consumer();
            let moved = inputs.iter().zip(&self.reaches);
            let moved = moved.filter_map(|(input, reach)| input.lane().zip(reach.checkpoint));
            writes.extend(moved.map(|(lane, sequence)| {
                let (marks, restores) = (lane.marks_at(sequence), lane.restores);
                Checkpoint {
                    sequence,
                    waiting: false,
                    marks,
                    restores,
                }
                .advance(&consumer, &lane.stream, lane.at)
            }));
        }
        for (read, draft) in self
            .drafts
            .iter_mut()
            .filter_map(|(key, draft)| Some((rows.get(key)?, draft)))
        {
            if rules
                .permit
                .is_some_and(|it| it.accepts(Risk::LostAttributes))
            {
                draft.row.audit = Audit::default();
            }
            self.counts += fire::settle(rules, read, &mut draft.row);
            writes.push(draft.row.replace(read, rules.definition, rules.now)?);
            if !draft.effects.is_empty() {
                let outbox = Outbox::new(
                    rules.definition.row_id(&read.key),
                    rules.outbox_table.map(str::to_owned),
                );
                let (added, head) =
                    outbox.add(&read.outbox, &draft.effects, rules.lease, rules.now);
                writes.extend(added);
                draft.row.outbox = head;
            }
        }
        if writes
            .iter()
            .map(|write| &write.key)
            .collect::<BTreeSet<_>>()
            .len()
            < writes.len()
        {
            return Err("the adopted keys give two rows the same item".to_owned());
        }
        limits::check_writes(&writes)
            .map_err(|reason| format!("the result cannot be stored: {reason}"))?;
        Ok(writes)
    }
}
