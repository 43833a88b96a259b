//! Snapshots, and the compaction that they allow.

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::schema::SEALED_HEAD;
use super::session::{Params, Session, column, or_empty};
use super::{PostgresLog, check_id, check_text};
use crate::commit::writes::SnapshotWrite;
use crate::stream::snapshot::check_covered;
use crate::{EntityId, Error, Sequence, Snapshot};

const HEADER_COLUMNS: &str = "entity_type, sequence, event_sequence";

/// The snapshot in a row of [`HEADER_COLUMNS`] and a payload.
fn decode(id: &EntityId, row: &Row) -> Result<Snapshot, Error> {
    let (entity_type, payload): (&str, &[u8]) = (column(row, 0)?, column(row, 3)?);
    let (counter, covered) = (column(row, 1)?, Sequence::new(column(row, 2)?));
    Ok(Snapshot::new(id, entity_type, counter, covered, payload))
}

impl PostgresLog {
    pub(super) async fn snapshot(&self, id: &EntityId) -> Result<Option<Snapshot>, Error> {
        let table = &self.tables.snapshots;
        let sql = format!("SELECT {HEADER_COLUMNS}, payload FROM {table} WHERE entity_id = $1");
        let rows = or_empty(self.query(&sql, &[(&id.as_str(), Type::TEXT)]).await)?;
        rows.first().map(|row| decode(id, row)).transpose()
    }

    pub(super) async fn snapshot_and_head(
        &self,
        id: &EntityId,
    ) -> Result<(Option<Snapshot>, Sequence), Error> {
        let (snapshots, heads) = (&self.tables.snapshots, &self.tables.heads);
        let sql = format!(
            "SELECT {HEADER_COLUMNS}, payload,
                 coalesce((SELECT {} FROM {heads} AS heads WHERE entity_id = $1), 0)
             FROM (SELECT) AS one_row LEFT JOIN {snapshots} AS stored ON stored.entity_id = $1",
            self.tables.last_sequence()
        );
        let rows = or_empty(self.query(&sql, &[(&id.as_str(), Type::TEXT)]).await)?;
        let Some(row) = rows.first() else {
            // A table is missing. A log from before heads existed may still have snapshots.
            return Ok((self.snapshot(id).await?, Sequence::ZERO));
        };
        let snapshot = column::<Option<&str>>(row, 0)?.map(|_| decode(id, row));
        Ok((snapshot.transpose()?, Sequence::new(column(row, 4)?)))
    }

    /// The stored snapshot with an empty payload, which is not fetched.
    pub(super) async fn header(
        &self,
        session: &Session<'_>,
        id: &EntityId,
    ) -> Result<Option<Snapshot>, Error> {
        let table = &self.tables.snapshots;
        let sql = format!("SELECT {HEADER_COLUMNS}, ''::bytea FROM {table} WHERE entity_id = $1");
        let rows = session.query(&sql, &[(&id.as_str(), Type::TEXT)]).await?;
        rows.first().map(|row| decode(id, row)).transpose()
    }

    /// Stores a commit's snapshot, which must be the next in the stream's chain of counters.
    pub(super) async fn put_next_snapshot(
        &self,
        session: &Session<'_>,
        snapshot: &SnapshotWrite<'_>,
    ) -> Result<(), Error> {
        let stored = self.header(session, snapshot.id).await?;
        if stored.map_or(0, |stored| stored.counter) != snapshot.counter - 1 {
            return Err(Error::conflict(snapshot.id));
        }
        self.upsert(session, snapshot).await.map(drop)
    }

    pub(super) async fn put_snapshot(&self, snapshot: &Snapshot) -> Result<bool, Error> {
        let snapshot = SnapshotWrite::new(snapshot)?;
        let (id, new) = (snapshot.id, snapshot.event_sequence);
        check_id(id)?;
        check_text("the entity type", snapshot.entity_type).map_err(|error| error.in_stream(id))?;
        self.ensure_ready().await?;
        let session = self.begin().await?;
        let written = async {
            session.lock_entities(vec![id.as_str()]).await?;
            self.writable_manifest(&session).await?;
            let (stored, derived) = self.heads(&session, id).await?;
            let stored = stored.map(|head| {
                if head.get() == SEALED_HEAD {
                    derived
                } else {
                    head
                }
            });
            if new > stored.unwrap_or_default() {
                return Err(Error::drift(id, stored, derived.max(new)));
            }
            self.upsert(&session, &snapshot).await
        };
        let written = written.await;
        session.end(written).await
    }

    /// False if the stored snapshot includes more events.
    pub(super) async fn upsert(
        &self,
        session: &Session<'_>,
        new: &SnapshotWrite<'_>,
    ) -> Result<bool, Error> {
        let sql = format!(
            "INSERT INTO {} AS stored (entity_id, {HEADER_COLUMNS}, payload)
             VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (entity_id) DO UPDATE
             SET entity_type = $2, sequence = $3, event_sequence = $4, payload = $5, updated_at = now()
             WHERE stored.event_sequence <= $4
             RETURNING true",
            self.tables.snapshots
        );
        let params: Params<'_> = &[
            (&new.id.as_str(), Type::TEXT),
            (&new.entity_type, Type::TEXT),
            (&new.counter, Type::INT8),
            (&new.event_sequence.get(), Type::INT8),
            (&new.payload.as_bytes(), Type::BYTEA),
        ];
        Ok(!session.query(&sql, params).await?.is_empty())
    }

    pub(super) async fn delete_through(
        &self,
        id: &EntityId,
        through: Sequence,
    ) -> Result<u64, Error> {
        let events = &self.tables.events;
        let sql = format!(
            "WITH {events}__evt_gone AS (
                 DELETE FROM {events} WHERE entity_id = $1 AND sequence <= $2 RETURNING true)
             SELECT count(*) FROM {events}__evt_gone"
        );
        let session = self.begin().await?;
        let deleted = async {
            let manifest = self.writable_manifest(&session).await?;
            let stored = self.header(&session, id).await?;
            check_covered(id, stored.as_ref(), through)?;
            if let Some(stored) = stored {
                manifest.check_compactable(id, &stored.entity_type)?;
            }
            let params: Params<'_> = &[(&id.as_str(), Type::TEXT), (&through.get(), Type::INT8)];
            column(&session.row(&sql, params).await?, 0).map(i64::unsigned_abs)
        };
        let deleted = deleted.await;
        session.end(deleted).await
    }
}
