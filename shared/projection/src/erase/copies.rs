//! Where a stream's personal data lies beside its events: the snapshot, rows and effects.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::survey::refusal;
use super::{Errand, SnapshotChange};
use crate::catalog::{Acceptance, Reading};
use crate::fold::Fold;
use crate::follower::Follower;
use crate::format::catalog::Entry;
use crate::format::outbox::Head;
use crate::store::limits::MAX_DELETES;
use crate::{
    Consumer, Engine, Error, ErrorKind, Placement, RetryPolicy, Risk, RowId, VersionState,
};

/// Long enough for an effect that a function is sending just now.
const SENDING: RetryPolicy = RetryPolicy::new(8, Duration::from_millis(50), Duration::from_secs(1));

#[derive(Default)]
struct Cleaned {
    is_rebuilt: bool,
    skipped_effects: u64,
    kept: Option<String>,
    leftovers: Vec<String>,
}

fn unrebuildable(consumer: &Consumer, key: &str, why: &str) -> String {
    format!(
        "row {key:?} of {consumer} {why}, and its checkpoints are kept per stream; replace the version by a new one, and drop it"
    )
}

impl Engine {
    /// What will become of the snapshot, or why it can be neither replaced nor deleted.
    pub(super) async fn check_snapshot(&self, errand: &Errand) -> Result<SnapshotChange, Error> {
        let (erasure, survey) = (&errand.erased.erasure, &errand.survey);
        let (stream, entity_type) = (&erasure.entity_id, &survey.entity_type);
        if let Some(made) = self.clean_snapshot_of(stream, entity_type).await {
            return match made {
                Ok(None) => Ok(SnapshotChange::Absent),
                Ok(Some(it)) if it.size().fits() => Ok(SnapshotChange::Replaced),
                Ok(Some(_)) => self.check_deletion(errand).await,
                Err(error)
                    if error.is_retryable()
                        || error.kind() == foldstream_log::ErrorKind::Backend =>
                {
                    Err(error.into())
                }
                // No command can load such a stream from its events.
                Err(error) if error.kind() == foldstream_log::ErrorKind::Replay => {
                    self.check_deletion(errand).await
                }
                Err(error) => Err(refusal(erasure, error)),
            };
        }
        self.check_deletion(errand).await
    }

    async fn check_deletion(&self, errand: &Errand) -> Result<SnapshotChange, Error> {
        let (erasure, survey) = (&errand.erased.erasure, &errand.survey);
        if self
            .log()
            .read_snapshot(&erasure.entity_id)
            .await?
            .is_none()
        {
            return Ok(SnapshotChange::Absent);
        }
        let is_kept_whole = self
            .application()
            .history_dependent_types()
            .contains(&survey.entity_type)
            || self
                .log()
                .manifest()
                .await?
                .history_dependent
                .contains(&survey.entity_type);
        match survey.is_whole && is_kept_whole {
            true => Ok(SnapshotChange::Deleted),
            false => Err(refusal(
                erasure,
                "its snapshot cannot be deleted, since it may stand for compacted events, and no aggregate can make it again; list one with `.aggregate(..)`",
            )),
        }
    }

    pub(super) async fn clean_snapshot(&self, errand: &mut Errand) -> Result<(), Error> {
        let (stream, log) = (errand.erased.erasure.entity_id.clone(), self.log());
        let mut backoff = self.settings().conflicts.start();
        loop {
            let change = self.check_snapshot(errand).await?;
            let (counter, new) = match change {
                SnapshotChange::Absent => return Ok(()),
                SnapshotChange::Deleted => (
                    log.read_snapshot(&stream).await?.map_or(0, |it| it.counter),
                    None,
                ),
                SnapshotChange::Replaced => {
                    let made = self
                        .clean_snapshot_of(&stream, &errand.survey.entity_type)
                        .await;
                    let Some(new) = made.transpose()?.flatten() else {
                        return Ok(());
                    };
                    (new.counter - 1, Some(new))
                }
            };
            if log.replace_snapshot(&stream, counter, new.as_ref()).await? {
                errand.erased.snapshot = change;
                return Ok(());
            }
            backoff.lost("the snapshot").await?;
        }
    }

    fn reached_rows(&self, errand: &Errand) -> Result<Vec<(RowId, Placement)>, Error> {
        let mut rows = Vec::new();
        for (consumer, keys) in &errand.survey.rows {
            let definition = self.application().definition(consumer)?;
            rows.extend(
                keys.iter()
                    .map(|key| (definition.row_id(key), definition.placement)),
            );
        }
        Ok(rows)
    }

    pub(super) async fn clean_rows(
        &self,
        errand: &mut Errand,
        deadline: Instant,
    ) -> Result<(), Error> {
        let rows = self.reached_rows(errand)?.into_iter();
        let work =
            Vec::from_iter(rows.map(|(row, placement)| self.clean_row(row, placement, deadline)));
        let cleaned: Vec<_> = stream::iter(work)
            .buffered(self.settings().concurrency)
            .try_collect()
            .await?;
        let erased = &mut errand.erased;
        (erased.rows, erased.kept, erased.leftovers) = Default::default();
        for row in cleaned {
            erased.rows += u64::from(row.is_rebuilt);
            erased.skipped_effects += row.skipped_effects;
            erased.kept.extend(row.kept);
            erased.leftovers.extend(row.leftovers);
        }
        Ok(())
    }

    async fn clean_row(
        &self,
        row: RowId,
        placement: Placement,
        deadline: Instant,
    ) -> Result<Cleaned, Error> {
        let mut cleaned = Cleaned::default();
        if placement == Placement::InRow {
            match self.rebuild(&row, deadline).await {
                Ok(is_rebuilt) => cleaned.is_rebuilt = is_rebuilt,
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::Unavailable | ErrorKind::Contended | ErrorKind::OutOfTime
                    ) =>
                {
                    return Err(error);
                }
                Err(error) => cleaned
                    .leftovers
                    .push(format!("{row} cannot be rebuilt: {error}")),
            }
        }
        self.name_foreign_attributes(&row, &mut cleaned).await?;
        if !self.send_stored_effects(&row, deadline).await? {
            let advice = "has effects that are not sent yet; wait for them, or retry or skip them with `parked`";
            cleaned.leftovers.push(format!("{row} {advice}"));
        }
        cleaned.skipped_effects = self.delete_skipped_effects(&row).await?;
        Ok(cleaned)
    }

    /// A rebuild keeps the attributes that this build does not write.
    async fn name_foreign_attributes(
        &self,
        row: &RowId,
        cleaned: &mut Cleaned,
    ) -> Result<(), Error> {
        let definition = self.application().definition(&row.consumer())?;
        let pass = Follower::new(self).pass(row.consumer());
        let stored = Fold::new(&pass, definition).read_row(&row.key).await?;
        let names = BTreeSet::from_iter(stored.audit.kept.keys());
        match definition.adoption {
            _ if names.is_empty() => {}
            Some(_) => cleaned.kept = Some(format!("the attributes {names:?} of {row}")),
            None => cleaned.leftovers.push(format!(
                "{row} keeps the attributes {names:?} of an earlier build; add `{}` to erase them",
                Acceptance(row.consumer(), Risk::LostAttributes)
            )),
        }
        Ok(())
    }

    /// Whether all the effects that the row has caused so far are gone from its outbox. Later ones
    /// come from the rebuilt row.
    async fn send_stored_effects(&self, row: &RowId, deadline: Instant) -> Result<bool, Error> {
        let key = self.outbox_of(row.clone()).head_key();
        let read = async || Head::decode(self.get_one(key.clone()).await?.as_ref());
        let (mut head, mut looks) = (read().await?, SENDING.start());
        let last = head.last;
        while head.retired < last {
            // What keeps an effect from being sent shows in its outbox.
            let _ = self.drain(row, deadline).await;
            head = read().await?;
            if head.retired < last && (head.is_parked() || !looks.wait().await) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn delete_skipped_effects(&self, row: &RowId) -> Result<u64, Error> {
        let outbox = self.outbox_of(row.clone());
        let (mut query, mut count) = (outbox.skipped(), 0);
        query.limit = MAX_DELETES;
        loop {
            let page = self.query(&query).await?;
            let keys = page
                .items
                .iter()
                .filter_map(|item| outbox.head_key().of_sibling(item));
            let keys = Vec::from_iter(keys);
            if !keys.is_empty() {
                self.delete(&keys).await?;
            }
            count += keys.len() as u64;
            query.cursor = page.cursor;
            if query.cursor.is_none() {
                return Ok(count);
            }
        }
    }

    /// A row with per-stream checkpoints cannot be rebuilt. It is clean if the redacted log gives it.
    pub(super) async fn compare_shared_rows(&self, errands: &mut [Errand]) -> Result<(), Error> {
        let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
        for errand in &*errands {
            let rows = self.reached_rows(errand)?.into_iter();
            for (row, _) in rows.filter(|(_, placement)| *placement == Placement::PerStream) {
                wanted.entry(row.consumer()).or_default().insert(row.key);
            }
        }
        for (consumer, keys) in wanted {
            let (differing, busy) = self.compare_some_rows(&consumer, keys).await?;
            for Errand { survey, erased, .. } in &mut *errands {
                for key in survey.rows.get(&consumer).into_iter().flatten() {
                    if differing.contains(key) {
                        erased.leftovers.push(unrebuildable(
                            &consumer,
                            key,
                            "is not what the redacted events give",
                        ));
                    } else if busy.contains(key) {
                        erased.leftovers.push(format!("row {key:?} of {consumer} changed too often to be compared with the redacted events"));
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) async fn foresee_copies(&self, errand: &mut Errand) -> Result<(), Error> {
        for (row, placement) in self.reached_rows(errand)? {
            errand.erased.rows += u64::from(placement == Placement::InRow);
            if self.pending(&row).await?.is_some_and(|it| it.is_parked()) {
                errand.erased.leftovers.push(format!(
                    "{row} has parked effects; retry or skip them with `parked`"
                ));
            }
        }
        for (consumer, key) in &errand.survey.changed {
            errand.erased.leftovers.push(unrebuildable(
                consumer,
                key,
                "holds what the redaction takes out",
            ));
        }
        self.name_other_holders(errand).await
    }

    /// Versions that this build lacks, and tables that the stream has left.
    pub(super) async fn name_other_holders(&self, errand: &mut Errand) -> Result<(), Error> {
        let Errand { survey, erased, .. } = errand;
        let Reading {
            lineage, others, ..
        } = self.look_at_catalog().await?;
        let has_source = |it: &Entry| {
            it.sources
                .keys()
                .any(|name| survey.entity_types.contains(name))
        };
        let may_hold = |it: &&Entry| {
            let is_unknown = it.layout.is_none() && !self.runs(&it.consumer());
            let may_fold = is_unknown || has_source(it);
            may_fold
                && (it.state != VersionState::Dropped || it.is_emptying)
                && !survey.rows.contains_key(&it.consumer())
        };
        let own = lineage
            .versions
            .iter()
            .filter(may_hold)
            .map(Entry::consumer);
        let adopted = lineage
            .versions
            .iter()
            .filter(|it| it.state == VersionState::Dropped && has_source(it));
        erased.kept.extend(adopted.map(|it| {
            format!(
                "the rows that {} has left in its adopted table",
                it.consumer()
            )
        }));
        for version in &survey.blind {
            let definition = self.application().definition(version)?;
            let rows =
                format!("rows of {version} that an earlier build folded an unreadable event into");
            if definition.placement == Placement::PerStream {
                let advice = "replace the version by a new one, and drop it";
                erased
                    .leftovers
                    .push(format!("there may be {rows}; {advice}"));
            } else if !definition.has_row_per_stream() {
                erased.kept.push(format!("any {rows}"));
            }
        }
        let found = others.found.iter().map(|it| it.consumer());
        for version in own.chain(found.filter(|it| !self.runs(it))) {
            let why = match self.runs(&version) {
                true => {
                    "may have rows of it that this build cannot find; replace the version by a new one, and drop it"
                }
                false => "may have rows of it, and this build lacks that version; drop it",
            };
            erased.leftovers.push(format!("{version} {why}"));
        }
        let foreign = others
            .applications
            .iter()
            .flat_map(|it| &it.versions)
            .filter(may_hold);
        erased.kept.extend(foreign.map(|it| {
            format!(
                "the rows of {}, which is another application's",
                it.consumer()
            )
        }));
        erased.kept.extend(survey.unknown.iter().cloned());
        if !survey.is_whole && (survey.entity_type.is_empty() || !survey.rows.is_empty()) {
            erased.kept.push(
                "any row under another key that only its missing events addressed; `rebuild` those"
                    .to_owned(),
            );
        }
        for place in self.log().former_places(&erased.erasure.entity_id).await? {
            erased.leftovers.push(format!("a rekey has left its old items in {place}; delete them with `rekey --delete-source`"));
        }
        Ok(())
    }
}
