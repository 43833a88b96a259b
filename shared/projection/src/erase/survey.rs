//! Reading a stream to find what its erasure would change, and whether it may. Nothing here writes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldstream_log::{Erasure, Event, Read, Sequence};
use futures::TryStreamExt;

use crate::definition::Definition;
use crate::fold::{Draft, Fold, Taken};
use crate::follower::Follower;
use crate::format::row::Row;
use crate::format::skips::Skips;
use crate::pass::{Reading, SharedEvent};
use crate::reason::Brief;
use crate::{Consumer, Engine, Error, ErrorKind, Placement};

#[derive(Default)]
pub(super) struct Survey {
    /// The stream's last event when it was read.
    pub(super) head: Sequence,
    /// Of its first event, or else of its snapshot.
    pub(super) entity_type: String,
    /// Whether it has every event from the first.
    pub(super) is_whole: bool,
    /// The events that still hold personal data.
    pub(super) to_rewrite: u64,
    pub(super) unknown: BTreeSet<String>,
    /// For each version that folds the stream, the rows that its personal data may have reached.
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
}

impl Trial<'_> {
    fn take(
        &mut self,
        fold: &Fold<'_>,
        [stored, redacted]: [&Arc<SharedEvent>; 2],
        is_personal: bool,
    ) -> Result<(), String> {
        let (old, new) = (stored.read(self.definition), redacted.read(self.definition));
        if self.skips.covering(stored.sequence()).is_some() || matches!(*old, Reading::Failed(_)) {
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
                _ => {}
            }
        }
        Ok(())
    }

    /// The keys of the rows that the redaction changes, or why one could not be stored.
    fn changed(&self) -> Result<Vec<String>, String> {
        let mut changed = Vec::new();
        for (key, [before, after]) in &self.rows {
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
            survey.is_whole &= event.sequence == last.next();
            last = event.sequence;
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
            survey.rows.insert(consumer.clone(), trial.reached);
        }
        Ok(survey)
    }
}
