//! Delivered events that lead to no row: those that do not decode, and those of a type or an entity
//! type that this build does not fold.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Fold;
use crate::catalog::{self, Fact, Objection};
use crate::pass::{Reading, Scope, SharedEvent};
use crate::store::limits::MAX_ACTIONS;
use crate::{Error, Placement};

impl Fold<'_> {
    /// Whether it is known by now that the event can be passed over.
    pub(super) fn may_pass_over(
        &self,
        reading: Option<&catalog::Reading>,
        event: &SharedEvent,
    ) -> bool {
        reading
            .and_then(|it| self.permit(it))
            .is_some_and(|it| it.check_type(&event.event).is_ok())
    }

    /// For each event, why it fails, if it does.
    fn objections(
        &self,
        reading: &catalog::Reading,
        events: &[Arc<SharedEvent>],
    ) -> (Vec<Option<String>>, BTreeSet<Fact>) {
        let mut facts = BTreeSet::new();
        let objection = |event: &Arc<SharedEvent>| {
            if let Reading::Failed(reason) = &*event.read(self.definition) {
                return Some(reason.clone());
            }
            match self.permit(reading)?.check_type(&event.event).err()? {
                Objection::Park(reason) => Some(reason),
                Objection::Record(fact) => {
                    facts.insert(fact);
                    None
                }
            }
        };
        (events.iter().map(objection).collect(), facts)
    }

    /// Passes over what may be, and fails each stream at the first of the others that is not skipped.
    /// Each stream's events stand together, and have their work open as [`Scope::Unread`].
    pub(super) async fn settle_unread(&self, events: &[Arc<SharedEvent>]) -> Result<(), Error> {
        if events.is_empty() {
            return Ok(());
        }
        let (reasons, _) = self
            .pass
            .engine
            .decide(|reading| self.objections(reading, events))
            .await?;
        let judged: Vec<_> = events.iter().zip(reasons).collect();
        let streams = judged.chunk_by(|a, b| a.0.stream() == b.0.stream());
        let (failing, sound): (Vec<_>, Vec<_>) =
            streams.partition(|it| it.iter().any(|(_, reason)| reason.is_some()));
        sound
            .iter()
            .for_each(|it| self.pass.close(it[0].0.stream(), Scope::Unread));
        for streams in failing.chunks(MAX_ACTIONS) {
            self.pass
                .read_skips(streams.iter().map(|it| it[0].0.stream()).collect())
                .await?;
            for events in streams {
                let stream = events[0].0.stream();
                let failed = Vec::from_iter(
                    events
                        .iter()
                        .filter_map(|(event, reason)| Some((event.sequence(), reason.as_ref()?))),
                );
                if self.definition.placement == Placement::InRow {
                    self.is_rewound(stream, None, &Vec::from_iter(failed.iter().map(|it| it.0)))
                        .await?;
                }
                let skips = self.pass.skips(stream);
                if let Some((sequence, reason)) =
                    failed.iter().find(|it| skips.covering(it.0).is_none())
                {
                    self.pass.fail(stream, *sequence, (*reason).clone());
                }
                self.pass.close(stream, Scope::Unread);
            }
            self.pass.park_failures().await;
        }
        Ok(())
    }
}
