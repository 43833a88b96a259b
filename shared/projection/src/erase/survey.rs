//! Reading a stream to find what its erasure would change, and whether it may. Nothing here writes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldstream_log::{Erasure, Event, Read, Sequence};
use futures::TryStreamExt;
use jiff::Timestamp;

use crate::definition::Definition;
use crate::fold::{Draft, Fold, Taken};
use crate::follower::Follower;
use crate::format::row::{self, Row};
use crate::format::skips::Skips;
use crate::pass::{Reading, SharedEvent};
use crate::reason::Brief;
use crate::{Consumer, Engine, Error, ErrorKind, Placement};

#[derive(Default)]
pub(super) struct Survey {
    /// The stream's last event when it was read.
    pub(super) head: Sequence,
    /// The latest time among its events.
    pub(super) newest: Option<Timestamp>,
    /// Of its first event, or else of its snapshot.
    pub(super) entity_type: String,
    /// That, and those of all its other events.
    pub(super) entity_types: BTreeSet<String>,
    /// Whether it has every event from the first.
    pub(super) is_whole: bool,
    /// The events that still hold personal data.
    pub(super) to_rewrite: u64,
    pub(super) unknown: BTreeSet<String>,
    /// The versions that fold its events.
    pub(super) followers: Vec<Consumer>,
    /// Those that cannot read a personal event which they have not skipped. If they are past it, an
    /// earlier build has folded it into rows that this one cannot tell.
    pub(super) blind: Vec<Consumer>,
    /// For each version, the rows that the stream's personal data may have reached.
    pub(super) rows: BTreeMap<Consumer, BTreeSet<String>>,
    /// The rows with per-stream checkpoints that the redaction changes.
    pub(super) changed: Vec<(Consumer, String)>,
}

/// One version's fold of the stream alone, as it is stored and as it will be. Streams commute, so
/// this is an order that the version must be able to take.
struct Trial<'a> {
    definition: &'a Definition,
    skips: Arc<Skips>,
    rows: BTreeMap<String, [Draft; 2]>,
    reached: BTreeSet<String>,
    is_blind: bool,
}

impl Trial<'_> {
    fn take(
        &mut self,
        fold: &Fold<'_>,
        [stored, redacted]: [&Arc<SharedEvent>; 2],
        is_personal: bool,
    ) -> Result<(), String> {
        let (old, new) = (stored.read(self.definition), redacted.read(self.definition));
        if self.skips.covering(stored.sequence()).is_some() {
            return Ok(());
        }
        if matches!(*old, Reading::Failed(_)) {
            self.is_blind |= is_personal;
            return Ok(());
        }
        if let Reading::Failed(reason) = &*new {
            return Err(format!("would fail: {reason}"));
        }
        if !old.rows().eq(new.rows()) {
            return Err("would give it other rows, and a row's key cannot be erased; look rows up by an index instead, in a new version".to_owned());
        }
        for (key, location) in old.rows() {
            if is_personal || self.definition.placement == Placement::InRow {
                self.reached.insert(key.clone());
            }
            let absent = || Draft::new(Row::absent(key.clone(), location.clone()));
            let [before, after] = self
                .rows
                .entry(key.clone())
                .or_insert_with(|| [absent(), absent()]);
            match (fold.evolve(before, stored), fold.evolve(after, redacted)) {
                (Ok(_), Err(reason)) => return Err(format!("would fail: {reason}")),
                (Ok(Taken::Accepted(_)), Ok(Taken::Rejected(reason))) => {
                    return Err(format!(
                        "would reject it for row {:?}: {reason}",
                        Brief(key)
                    ));
                }
                (Ok(Taken::Rejected(_)), Ok(Taken::Accepted(_))) => {
                    return Err(format!(
                        "would accept it for row {:?}, which has rejected it",
                        Brief(key)
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The keys of the rows that the redaction changes, or why one could not be stored.
    fn changed(&self) -> Result<Vec<String>, String> {
        let mut changed = Vec::new();
        for (key, [before, after]) in &self.rows {
            let timers = |it: &Draft| self.definition.asked_by(it.row.value.clone()?.as_ref());
            if let Ok(known) = timers(before)
                && let Some((name, _)) = timers(after)?.keys().find(|it| !known.contains_key(it))
            {
                return Err(format!(
                    "row {:?} would set the timer {name:?} anew; have it ask for none once the data is gone",
                    Brief(key)
                ));
            }
            if let Ok(data) = before.row.data(self.definition)
                && data != after.row.data(self.definition)?
            {
                changed.push(key.clone());
            }
        }
        Ok(changed)
    }
}

pub(super) fn refusal(erasure: &Erasure, why: impl std::fmt::Display) -> Error {
    let message = format!(
        "stream {:?} cannot be erased: {why}",
        Brief(erasure.entity_id.as_str())
    );
    Error::new(ErrorKind::Unerasable, message)
}

pub(super) fn refusal_at(erasure: &Erasure, event: &Event, why: impl std::fmt::Display) -> Error {
    refusal(
        erasure,
        format_args!(
            "event {} ({:?}): {why}",
            event.sequence,
            Brief(&event.event_type)
        ),
    )
}

impl Engine {
    pub(super) async fn survey(&self, erasure: &Erasure) -> Result<Survey, Error> {
        let (stream, application, follower) =
            (&erasure.entity_id, self.application(), Follower::new(self));
        let (snapshot, head) = self.log().read_snapshot_and_head(stream).await?;
        let mut survey = Survey {
            head,
            entity_type: snapshot.map(|it| it.entity_type).unwrap_or_default(),
            is_whole: true,
            ..Survey::default()
        };
        let definitions = application.projections.iter().map(|(_, it)| &**it);
        let passes: Vec<_> = definitions
            .map(|it| (it, follower.pass(it.consumer())))
            .collect();
        let (mut trials, mut evolve, mut last) = (BTreeMap::new(), None, Sequence::ZERO);
        let mut events = self.log().read(Read::new(stream).through(head));
        while let Some(event) = events.try_next().await? {
            if last == Sequence::ZERO {
                survey.entity_type.clone_from(&event.entity_type);
                evolve = application.aggregates.trial(&event.entity_type);
            }
            survey.entity_types.insert(event.entity_type.clone());
            survey.is_whole &= event.sequence == last.next();
            (last, survey.newest) = (event.sequence, survey.newest.max(event.time()));
            let refuse = |why: String| refusal_at(erasure, &event, why);
            let mut redacted = application.redacted(&event, erasure).map_err(refuse)?;
            survey.to_rewrite += u64::from(redacted.event.is_some());
            survey.unknown.append(&mut redacted.unknown);
            let share = |event| SharedEvent::new(event, Some(application.upcasters()));
            let old = share(event.clone());
            let new = redacted.event.map_or_else(|| Arc::clone(&old), share);
            if let Some(evolve) = evolve.as_mut().filter(|_| survey.is_whole) {
                evolve(&new.event).map_err(refuse)?;
            }
            for (definition, pass) in &passes {
                if definition.source_of(&event.entity_type).is_none() {
                    continue;
                }
                pass.read_skips(vec![stream]).await?;
                let trial = trials.entry(&pass.consumer).or_insert_with(|| Trial {
                    definition,
                    skips: pass.skips(stream),
                    rows: BTreeMap::new(),
                    reached: BTreeSet::new(),
                    is_blind: false,
                });
                let taken = trial.take(
                    &Fold::new(pass, definition),
                    [&old, &new],
                    redacted.is_personal,
                );
                taken.map_err(|why| {
                    refuse(format!("once it is redacted, {} {why}", pass.consumer))
                })?;
            }
        }
        survey.is_whole &= last == head;
        survey.entity_types.insert(survey.entity_type.clone());
        for (consumer, trial) in trials {
            let unstorable = |why| {
                refusal(
                    erasure,
                    format_args!("once it is redacted, {consumer} would fail: {why}"),
                )
            };
            let changed = trial.changed().map_err(unstorable)?;
            if trial.definition.placement == Placement::PerStream {
                survey
                    .changed
                    .extend(changed.into_iter().map(|key| (consumer.clone(), key)));
            }
            survey.followers.push(consumer.clone());
            survey
                .blind
                .extend(trial.is_blind.then(|| consumer.clone()));
            survey.rows.insert(consumer.clone(), trial.reached);
        }
        // Events that are missing or blanked address no row any more, but the row that has the
        // stream's id as its key shows by itself that it has had them.
        for (definition, pass) in &passes {
            let key = stream.as_str();
            if (!survey.is_whole || erasure.unreadable || head == Sequence::ZERO)
                && definition.placement == Placement::InRow
                && row::locate(definition, key).is_ok()
            {
                let stored = Fold::new(pass, definition).read_row(key).await?;
                if stored.checkpoints.contains_key(stream) {
                    let rows = survey.rows.entry(pass.consumer.clone()).or_default();
                    rows.insert(key.to_owned());
                }
            }
        }
        Ok(survey)
    }
}
