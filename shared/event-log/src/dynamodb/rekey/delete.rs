//! Deleting the rows that a moved stream has left behind.

use super::rows::{ROWS_PER_BATCH, is_same};
use super::{Conflict, Rekey, Rekeyed};
use crate::dynamodb::DynamoLog;
use crate::dynamodb::read::sort_key;
use crate::dynamodb::wire::{Item, reader, ttl_of};
use crate::{EntityId, Error};

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Compare,
    Delete,
}

/// The last event that a snapshot item includes.
fn covered(snapshot: &Item) -> i64 {
    let sequence = reader(snapshot).integer("eventSeq");
    sequence.ok().flatten().unwrap_or(0)
}

impl Rekey {
    /// Compares everything before it deletes anything, so that a conflict leaves the stream whole.
    pub(super) async fn delete(&self, id: &EntityId) -> Result<Rekeyed, Error> {
        // A later rekey may have moved it on.
        let home = self.target.locate(id).await?;
        let mut result = self.pass(id, &home, Pass::Compare).await?;
        if !self.is_dry && matches!(result, Ok(1..)) {
            result = self.pass(id, &home, Pass::Delete).await?;
        }
        Ok(match result {
            Ok(0) => Rekeyed::AlreadyDone,
            Ok(rows) => Rekeyed::Done { rows },
            Err(conflict) => Rekeyed::Conflict(conflict),
        })
    }

    /// Events go oldest first. The last one is marked as moved, so a reader that finds any event
    /// here also finds the mark.
    async fn pass(
        &self,
        id: &EntityId,
        home: &DynamoLog,
        pass: Pass,
    ) -> Result<Result<u64, Conflict>, Error> {
        let now = (self.source.clock)().as_second();
        let is_expired = |row: &Item| ttl_of(row).is_some_and(|ttl| ttl <= now);
        let (mut count, mut after) = (0, 0);
        loop {
            let (rows, more) = self.source.event_rows(id, after).await?;
            let copies = home.counterparts(id, &rows).await?;
            // The highest event without a copy. Only compaction excuses one that has not expired.
            let mut uncopied = 0;
            for row in &rows {
                after = sort_key(row)?;
                match copies.get(&after) {
                    Some(copy) if !is_same(row, copy) && !self.is_erased(id, home).await? => {
                        return Ok(Err(Conflict::RowsDiffer));
                    }
                    None if !is_expired(row) => uncopied = after,
                    _ => {}
                }
            }
            if uncopied > 0
                && uncopied
                    > home
                        .front(id, true)
                        .await?
                        .snapshot
                        .as_ref()
                        .map_or(0, covered)
            {
                return Ok(Err(Conflict::RowsDiffer));
            }
            if !self.remove(&rows, pass).await? {
                return Ok(Err(Conflict::Contended));
            }
            count += rows.len() as u64;
            if !more {
                break;
            }
        }
        let mut rows = Vec::from_iter(self.source.front(id, true).await?.snapshot);
        if let Some(old) = rows.first().filter(|old| !is_expired(old)) {
            let new = home.front(id, true).await?.snapshot;
            let is_behind = new.is_none_or(|new| covered(&new) < covered(old));
            if is_behind && !self.is_erased(id, home).await? {
                return Ok(Err(Conflict::RowsDiffer));
            }
        }
        let mut start = None;
        loop {
            let (markers, next) = self.source.marker_rows(id, start).await?;
            rows.extend(markers);
            if !self.remove(&rows, pass).await? {
                return Ok(Err(Conflict::Contended));
            }
            count += rows.drain(..).count() as u64;
            if next.is_none() {
                return Ok(Ok(count));
            }
            start = next;
        }
    }

    /// An erasure rewrites only the copies, and then the old rows are the very ones that must go.
    async fn is_erased(&self, id: &EntityId, home: &DynamoLog) -> Result<bool, Error> {
        for log in [home, &self.target, &self.source] {
            if log.erasure_item(id).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// False if a row is no longer as read. The rows come from one query, so their bytes fit.
    async fn remove(&self, rows: &[Item], pass: Pass) -> Result<bool, Error> {
        for batch in rows.chunks(ROWS_PER_BATCH).filter(|_| pass == Pass::Delete) {
            let actions = batch.iter().map(|row| self.source.delete_action(row));
            let actions = actions.collect::<Result<_, _>>()?;
            if self
                .source
                .race("delete moved rows", actions)
                .await?
                .is_some()
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
