//! Taking entries from the queue, and settling them.

use std::time::Duration;

use futures::future::join;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::RelayQueue;
use crate::postgres::read::{EVENT_COLUMNS, decode};
use crate::postgres::schema::Tables;
use crate::postgres::session::{Session, column};
use crate::{EntityId, Error, Event, Sequence};

/// As many as a stream's batch has.
const MAX_ENTRIES: usize = 1_000;
/// A claim ends with the event that takes it past this.
const MAX_CLAIM_BYTES: usize = 4 << 20;
/// An event with more payload and metadata is not read. No destination takes half as much, and it could exhaust the memory.
const MAX_EVENT_BYTES: usize = 2 << 20;

/// A queue is mostly empty when it is analysed, so the planner would sort a whole backlog for each
/// claim. A relay that freezes keeps its entries from the others until the timeout.
const SETTINGS: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL jit = off; SET LOCAL idle_in_transaction_session_timeout = '30s'";

/// One entry of the queue.
#[derive(Debug)]
pub struct Entry {
    /// The event's stream.
    pub entity_id: EntityId,
    /// Its place there.
    pub sequence: Sequence,
    /// The event, or why it cannot be read.
    pub event: Result<Event, Error>,
}

/// Entries that no other relay can take. If it is dropped, or its process dies, they are free again.
pub struct Claim<'a> {
    session: Session<'a>,
    queue: &'a str,
    /// Each entry's `ctid`, which cannot change while it is locked.
    places: Vec<String>,
}

fn select(tables: &Tables) -> String {
    let Tables { events, relay, .. } = tables;
    let own = "entity_id = taken.entity_id AND sequence = taken.sequence";
    format!(
        "WITH taken AS MATERIALIZED (
             SELECT ctid::text AS place, * FROM {relay} WHERE due_at <= statement_timestamp()
             ORDER BY due_at LIMIT {MAX_ENTRIES} FOR UPDATE SKIP LOCKED
         ), measured AS (
             SELECT taken.place, taken.entity_id, taken.sequence AS wanted, found.*, bytes,
                    sum(least(coalesce(bytes, 0), {MAX_EVENT_BYTES}))
                        OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
             FROM taken LEFT JOIN LATERAL (
                 SELECT {EVENT_COLUMNS}, 1 AS rank FROM {relay}_kept WHERE {own} AND queued_at = taken.queued_at
                 UNION ALL SELECT {EVENT_COLUMNS}, 2 FROM {events} WHERE {own}
                 ORDER BY rank LIMIT 1
             ) AS found ON true,
             LATERAL (SELECT octet_length(payload) + octet_length(metadata) AS bytes) AS size
         )
         SELECT sequence, event_id, event_type, version, entity_type,
                CASE WHEN bytes <= {MAX_EVENT_BYTES} THEN payload END,
                CASE WHEN bytes <= {MAX_EVENT_BYTES} THEN metadata END,
                place, entity_id, wanted, bytes
         FROM measured WHERE coalesce(before, 0) < {MAX_CLAIM_BYTES}"
    )
}

fn entry(row: &Row) -> Result<Entry, Error> {
    let entity_id = EntityId::from(column::<&str>(row, 8)?);
    let sequence = Sequence::new(column(row, 9)?);
    let broken = |why: String| Err(Error::broken_event(&entity_id, sequence, why));
    let event = match column::<Option<i32>>(row, 10)? {
        None => broken("it is no longer in the log".into()),
        Some(bytes) if bytes.unsigned_abs() as usize > MAX_EVENT_BYTES => {
            broken(format!("it has {bytes} bytes, which no destination takes"))
        }
        Some(_) => decode(&entity_id, row),
    };
    Ok(Entry {
        entity_id,
        sequence,
        event,
    })
}

impl RelayQueue {
    /// Takes the entries that have been due longest, other than those that another relay has.
    pub async fn claim(&self) -> Result<Option<(Claim<'_>, Vec<Entry>)>, Error> {
        let (session, select) = (self.0.begin().await?, select(&self.0.tables));
        let (set, rows) = join(session.run(SETTINGS), session.query(&select, &[])).await;
        let rows = set.and(rows)?;
        if rows.is_empty() {
            return session.end(Ok(None)).await;
        }
        let places = rows.iter().map(|row| column(row, 7));
        let claim = Claim {
            session,
            queue: &self.0.tables.relay,
            places: places.collect::<Result<_, _>>()?,
        };
        let entries = rows.iter().map(entry).collect::<Result<_, _>>()?;
        Ok(Some((claim, entries)))
    }

    /// Deletes the copies of deleted events whose entries are gone.
    pub async fn tidy(&self) -> Result<(), Error> {
        let relay = &self.0.tables.relay;
        let sql = format!(
            "DELETE FROM {relay}_kept AS kept WHERE NOT EXISTS (SELECT FROM {relay}
                 WHERE entity_id = kept.entity_id AND sequence = kept.sequence AND queued_at = kept.queued_at)"
        );
        self.0.query(&sql, &[]).await.map(drop)
    }
}

impl Claim<'_> {
    /// Deletes the entries that are done, by their place in the claim. The others go to the back of
    /// the queue for a `pause`, so that they hold up none.
    pub async fn settle(
        self,
        is_done: impl Fn(usize) -> bool,
        pause: Duration,
    ) -> Result<(), Error> {
        let (mut done, mut left) = (Vec::new(), Vec::new());
        for (index, place) in self.places.iter().enumerate() {
            (if is_done(index) { &mut done } else { &mut left }).push(place);
        }
        let (queue, millis) = (self.queue, pause.as_millis());
        let sql = format!(
            "WITH done AS (DELETE FROM {queue} WHERE ctid = ANY($1::tid[]))
             UPDATE {queue} SET due_at = clock_timestamp() + interval '{millis} ms' WHERE ctid = ANY($2::tid[])"
        );
        let params = [
            (&done as _, Type::TEXT_ARRAY),
            (&left as _, Type::TEXT_ARRAY),
        ];
        let settled = self.session.query(&sql, &params).await.map(drop);
        self.session.end(settled).await
    }
}
