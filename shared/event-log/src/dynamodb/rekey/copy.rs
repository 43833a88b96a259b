//! Claiming a stream's place in the target, and copying its rows until a flip goes through.

use std::collections::HashMap;
use std::time::Duration;

use aws_sdk_dynamodb::types::TransactWriteItem;

use super::rows::{Condition, PendingRows, is_same};
use super::{Conflict, Rekey, Rekeyed};
use crate::commit::action::HEAD_SK;
use crate::commit::once::{LAST_IDLE_SK, marker_partition};
use crate::dynamodb::probe::Health;
use crate::dynamodb::read::{Front, sort_key};
use crate::dynamodb::space::{Head, is_elsewhere};
use crate::dynamodb::wire::{self, Item, reader, ttl_of};
use crate::stream::item::COPIED_FROM;
use crate::{EntityId, Error, Metadata, Retry};

/// The rounds of catching up and flipping, before a stream counts as contended.
const ROUNDS: Retry =
    Retry::attempts(10).with_pauses(Duration::from_millis(5), Duration::from_millis(100));

/// The holes that a flip confirms. They are the newest, since only a new commit can be half seen.
const MAX_HOLES: usize = 8;

/// How far the copying of one stream has come.
#[derive(Default)]
pub(super) struct Progress {
    /// The lowest event that was read, if `last` is above zero.
    pub(super) first: i64,
    /// The highest event that was read.
    pub(super) last: i64,
    /// The command of that event.
    pub(super) last_command: Option<String>,
    /// The highest missing sequence of each hole below it.
    pub(super) holes: Vec<i64>,
    /// The head and the expiry of each marker that was read, by its sort key.
    pub(super) markers: HashMap<i64, (Option<i64>, Option<i64>)>,
    /// The note of the last command without events, as last read.
    pub(super) last_idle: Option<Item>,
    /// The record of the stream's erasure, as it was before any event was read.
    pub(super) erasure: Option<Item>,
    /// What has been read and not written. The last batch goes with the flip.
    pub(super) batch: PendingRows,
    pub(super) rows: u64,
}

/// What the target has of a stream that may be copied to it.
struct Target {
    is_claimed: bool,
    has_events: bool,
}

impl Rekey {
    pub(super) async fn copy_and_flip(&self, id: &EntityId) -> Result<Rekeyed, Error> {
        let (mut progress, mut target) = (Progress::default(), None);
        let mut backoff = ROUNDS.start();
        loop {
            let mut front = self.source.front(id, true).await?;
            if let Some(outcome) = self.settled(id, &front).await? {
                return Ok(outcome);
            }
            let erasure = self.source.erasure_item(id).await?;
            if erasure != progress.erasure {
                // What was read may have been redacted since.
                (progress, target) = (Progress::default(), None);
                progress.erasure = erasure;
            }
            if target.is_none() {
                if self.has_drifted(id, &front).await? {
                    return Ok(Rekeyed::Conflict(Conflict::HeadDrift));
                }
                match self.inspect(id, &front, progress.erasure.is_some()).await? {
                    Ok(found) if self.is_dry || found.is_claimed || self.claim(id).await? => {
                        target = Some(found);
                    }
                    Ok(_) => {}
                    Err(conflict) => {
                        // Another run may have flipped it since the source was read.
                        front = self.source.front(id, true).await?;
                        let settled = self.settled(id, &front).await?;
                        return Ok(settled.unwrap_or(Rekeyed::Conflict(conflict)));
                    }
                }
            }
            if let Some(Target { has_events, .. }) = target {
                let is_copied = self.copy_events(id, has_events, &mut progress).await?
                    && self.drop_compacted(id, &mut progress).await?
                    && self.copy_markers(id, &mut progress).await?;
                let rows = progress.rows + u64::from(front.snapshot.is_some());
                if !is_copied {
                    // The rest of a page went with the batch, and the claim may be gone.
                    (progress, target) = (Progress::default(), None);
                } else if self.is_dry || self.flip(id, front, &mut progress).await? {
                    return Ok(Rekeyed::Done { rows });
                }
            }
            if !backoff.wait().await {
                return Ok(Rekeyed::Conflict(Conflict::Contended));
            }
        }
    }

    /// The outcome for a stream that is not in the source.
    async fn settled(&self, id: &EntityId, front: &Front) -> Result<Option<Rekeyed>, Error> {
        let head = front.head.as_ref().map(|head| Head::of(id, head));
        Ok(match head.transpose()? {
            None | Some(Head::Arriving) => Some(Rekeyed::Absent),
            Some(Head::Moved) if self.leads_to_target(id).await? => Some(Rekeyed::AlreadyDone),
            Some(Head::Moved) => Some(Rekeyed::Conflict(Conflict::MovedElsewhere)),
            Some(Head::Open(_) | Head::Sealed(_)) => None,
        })
    }

    /// Whether events lie above the head for good, and not because a writer got in meanwhile.
    async fn has_drifted(&self, id: &EntityId, front: &Front) -> Result<bool, Error> {
        let Some(Ok(Head::Open(head))) = front.head.as_ref().map(|head| Head::of(id, head)) else {
            return Ok(false);
        };
        if self.source.event_rows(id, head.get()).await?.0.is_empty() {
            return Ok(false);
        }
        match self.source.probe(id, true).await {
            Err(error) if is_elsewhere(&error) => Ok(false),
            health => Ok(matches!(health?, Health::Drifted(_))),
        }
    }

    /// Makes sure, before anything is written, that copying would destroy nothing.
    async fn inspect(
        &self,
        id: &EntityId,
        source: &Front,
        is_erased: bool,
    ) -> Result<Result<Target, Conflict>, Error> {
        let front = self.target.front(id, true).await?;
        let is_claimed = match front
            .head
            .as_ref()
            .map(|head| Head::of(id, head))
            .transpose()?
        {
            None => false,
            Some(Head::Arriving) if self.target.pointer(id).await?.is_same(&self.source.space) => {
                true
            }
            Some(_) => return Ok(Err(Conflict::TargetTaken)),
        };
        if let Some(theirs) = &front.snapshot
            && !source
                .snapshot
                .as_ref()
                .is_some_and(|ours| is_same(ours, theirs))
        {
            return Ok(Err(Conflict::RowsDiffer));
        }
        let mut after = 0;
        loop {
            let (rows, more) = self.target.event_rows(id, after).await?;
            let originals = self.source.counterparts(id, &rows).await?;
            for row in &rows {
                after = sort_key(row)?;
                // The original of a copy can have been compacted or redacted since.
                let is_ours = is_claimed && row.contains_key(COPIED_FROM);
                let is_sound = |it| is_same(it, row) || (is_ours && is_erased);
                if !originals.get(&after).map_or(is_ours, is_sound) {
                    return Ok(Err(Conflict::RowsDiffer));
                }
            }
            if !more {
                return Ok(Ok(Target {
                    is_claimed,
                    has_events: after > 0,
                }));
            }
        }
    }

    pub(super) fn claimed_head(&self, id: &EntityId) -> Item {
        let mut head = self.target.key(id.as_str(), HEAD_SK);
        head.insert("head".into(), wire::number(Head::ARRIVING));
        head
    }

    /// Keeps the target's own writers from starting a second stream with this id among the copies,
    /// and sends them to the source until the flip.
    async fn claim(&self, id: &EntityId) -> Result<bool, Error> {
        let target = &self.target;
        let actions = vec![
            target.put_action(self.claimed_head(id), Some(Condition::as_read(None)))?,
            target.put_action(target.space.pointer(id, &self.source.space), None)?,
        ];
        Ok(target.race("claim a stream", actions).await?.is_none())
    }

    /// Takes in the events that have not been read yet. False if a batch lost a race.
    async fn copy_events(
        &self,
        id: &EntityId,
        resumes: bool,
        progress: &mut Progress,
    ) -> Result<bool, Error> {
        loop {
            let (rows, more) = self.source.event_rows(id, progress.last).await?;
            let copied = self
                .target
                .counterparts(id, if resumes { &rows } else { &[] })
                .await?;
            if let Some(last) = rows.last() {
                let metadata = reader(last).text("metadata").ok().flatten();
                progress.last_command =
                    metadata.and_then(|it| Metadata::from_json(it).ok()?.command_id);
            }
            for row in rows {
                let sk = sort_key(&row)?;
                if sk - 1 > progress.last {
                    progress.holes.insert(0, sk - 1);
                    progress.holes.truncate(MAX_HOLES);
                }
                if progress.last == 0 {
                    progress.first = sk;
                }
                progress.last = sk;
                if !copied.get(&sk).is_some_and(|copy| is_same(copy, &row)) {
                    let mut copy = self.target.adopt(id.as_str(), row);
                    copy.insert(COPIED_FROM.into(), wire::text(self.source.table()));
                    if !self.add(id, copy, progress).await? {
                        return Ok(false);
                    }
                }
            }
            if !more {
                return Ok(true);
            }
        }
    }

    /// Takes back the copies of events that the source has lost since, so that the move does not
    /// undo a compaction. False if it lost a race.
    async fn drop_compacted(&self, id: &EntityId, progress: &mut Progress) -> Result<bool, Error> {
        let lost = match progress.last {
            0 => 1..i64::MAX,
            _ => 1..progress.first,
        };
        if self.is_dry || lost.is_empty() {
            return Ok(true);
        }
        progress.batch.rows.retain(|sk, _| !lost.contains(sk));
        loop {
            let (mut rows, _) = self.target.event_rows(id, 0).await?;
            rows.retain(|row| sort_key(row).is_ok_and(|sk| lost.contains(&sk)));
            // Another run may have copied events that are newer than this one's reading.
            let alive = self.source.counterparts(id, &rows).await?;
            rows.retain(|row| sort_key(row).is_ok_and(|sk| !alive.contains_key(&sk)));
            if rows.is_empty() {
                return Ok(true);
            }
            let deletes = rows.iter().map(|row| self.target.delete_action(row));
            if !self
                .while_claimed(id, deletes.collect::<Result<_, _>>()?)
                .await?
            {
                return Ok(false);
            }
        }
    }

    /// Takes in the markers that are new. They are in no useful order, so all are read each time.
    async fn copy_markers(&self, id: &EntityId, progress: &mut Progress) -> Result<bool, Error> {
        let (partition, mut start) = (marker_partition(id), None);
        progress.last_idle = None;
        loop {
            let (rows, next) = self.source.marker_rows(id, start).await?;
            for row in rows {
                let sk = sort_key(&row)?;
                let version = (
                    reader(&row).integer("sequence").ok().flatten(),
                    ttl_of(&row),
                );
                if sk == LAST_IDLE_SK {
                    progress.last_idle = Some(row);
                } else if progress.markers.insert(sk, version) != Some(version)
                    && !self
                        .add(id, self.target.adopt(&partition, row), progress)
                        .await?
                {
                    return Ok(false);
                }
            }
            if next.is_none() {
                return Ok(true);
            }
            start = next;
        }
    }

    /// Adds a row to the batch, and writes that if it is full. False if it lost a race.
    async fn add(&self, id: &EntityId, row: Item, progress: &mut Progress) -> Result<bool, Error> {
        progress.rows += 1;
        if self.is_dry {
            return Ok(true);
        }
        progress.batch.add(row)?;
        if !progress.batch.is_full() {
            return Ok(true);
        }
        let puts = self.puts(&std::mem::take(&mut progress.batch))?;
        self.while_claimed(id, puts).await
    }

    /// A slow second run must change nothing once the stream is live in the target.
    async fn while_claimed(
        &self,
        id: &EntityId,
        writes: Vec<TransactWriteItem>,
    ) -> Result<bool, Error> {
        let claim = Condition::as_read(Some(&self.claimed_head(id)));
        let mut actions = vec![
            self.target
                .check_action(self.target.key(id.as_str(), HEAD_SK), claim)?,
        ];
        actions.extend(writes);
        Ok(self.target.race("copy a stream", actions).await?.is_none())
    }

    pub(super) fn puts(&self, batch: &PendingRows) -> Result<Vec<TransactWriteItem>, Error> {
        let rows = batch.rows.values();
        rows.map(|row| self.target.put_action(row.clone(), None))
            .collect()
    }
}
