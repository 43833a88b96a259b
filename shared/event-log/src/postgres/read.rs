//! Reading events, heads and the list of streams.

use std::sync::atomic::Ordering::Relaxed;

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::PostgresLog;
use super::session::{Params, column, or_empty};
use crate::manifest::not_migrated;
use crate::{EntityId, Error, Event, Metadata, Page, Segment, Sequence, StreamInfo, StreamPage};

/// A page ends with the event that takes it past this many bytes, as on DynamoDB.
const PAGE_BYTES: usize = 1024 * 1024;
/// Most payloads and metadata are shorter than this.
const SMALL_BYTES: usize = 2048;

/// Bounds the rows that the server measures for one page, and the streams in one page.
const MAX_PAGE_ROWS: usize = 1000;

pub(super) const EVENT_COLUMNS: &str =
    "sequence, event_id, event_type, version, entity_type, payload, metadata::text";
const ROW_BYTES: &str = "octet_length(payload) + octet_length(metadata)";

pub(super) fn decode(id: &EntityId, row: &Row) -> Result<Event, Error> {
    let sequence = Sequence::new(column(row, 0)?);
    let event = || {
        Ok(Event {
            id: column(row, 1)?,
            entity_id: id.clone(),
            sequence,
            event_type: column(row, 2)?,
            version: column(row, 3)?,
            entity_type: column(row, 4)?,
            payload: column(row, 5)?,
            metadata: Metadata::from_json(column(row, 6)?)?,
        })
    };
    event().map_err(|why: Error| Error::broken_event(id, sequence, why))
}

/// Of the payload and the metadata. A broken one is reported when it is decoded.
fn sizes(row: &Row) -> (usize, usize) {
    (
        row.try_get(5).map_or(0, <[u8]>::len),
        row.try_get(6).map_or(0, str::len),
    )
}

impl PostgresLog {
    pub(super) async fn page(
        &self,
        id: &EntityId,
        first: Sequence,
        last: Sequence,
        limit: usize,
    ) -> Result<Page, Error> {
        let limit = limit.min(MAX_PAGE_ROWS);
        let params: Params<'_> = &[
            (&id.as_str(), Type::TEXT),
            (&first.get(), Type::INT8),
            (&last.get(), Type::INT8),
        ];
        let mut rows = None;
        if !self.has_large_events.load(Relaxed) {
            rows = self.small_rows(params, limit + 1).await?;
        }
        let rows = match rows {
            Some(rows) => rows,
            None => self.measured_rows(params, limit + 1).await?,
        };
        let (mut bytes, mut count, mut has_large) = (0, 0, false);
        while count < limit.min(rows.len()) && bytes < PAGE_BYTES {
            let (payload, metadata) = sizes(&rows[count]);
            (bytes, count) = (bytes + payload + metadata, count + 1);
            has_large |= payload.max(metadata) >= SMALL_BYTES;
        }
        self.has_large_events
            .store(has_large || bytes >= PAGE_BYTES, Relaxed);
        let more = match rows[..count].last() {
            Some(row) if column::<i64>(row, 0)? < last.get() => {
                count < rows.len() || bytes >= PAGE_BYTES
            }
            _ => false,
        };
        Page::collect(rows[..count].iter().map(|row| decode(id, row)), more)
    }

    /// Cutting each value short bounds the reply too, and costs the server far less than adding up
    /// sizes. `None` if that has cut one.
    async fn small_rows(
        &self,
        params: Params<'_>,
        limit: usize,
    ) -> Result<Option<Vec<Row>>, Error> {
        let sql = format!(
            "SELECT sequence, event_id, event_type, version, entity_type,
                    substr(payload, 1, {SMALL_BYTES}), metadata::text::varchar({SMALL_BYTES})
             FROM {} WHERE entity_id = $1 AND sequence BETWEEN $2 AND $3 ORDER BY sequence LIMIT {limit}",
            self.tables.events,
        );
        let rows = or_empty(self.query(&sql, params).await)?;
        let is_whole = rows
            .iter()
            .map(sizes)
            .all(|(payload, metadata)| payload.max(metadata) < SMALL_BYTES);
        Ok(is_whole.then_some(rows))
    }

    async fn measured_rows(&self, params: Params<'_>, limit: usize) -> Result<Vec<Row>, Error> {
        // The innermost query turns the metadata into text once, which is most of the server's work.
        let sql = format!(
            "SELECT * FROM (
                 SELECT *, sum({ROW_BYTES}) OVER (ORDER BY sequence ROWS UNBOUNDED PRECEDING) AS bytes
                 FROM (
                     SELECT {EVENT_COLUMNS} FROM {} WHERE entity_id = $1 AND sequence BETWEEN $2 AND $3
                     ORDER BY sequence LIMIT {limit}
                 ) AS events
             ) AS page
             WHERE bytes - ({ROW_BYTES}) < {PAGE_BYTES} ORDER BY sequence",
            self.tables.events,
        );
        or_empty(self.query(&sql, params).await)
    }

    pub(super) async fn latest(&self, id: &EntityId, count: usize) -> Result<Vec<Event>, Error> {
        let sql = format!(
            "SELECT {EVENT_COLUMNS} FROM {} WHERE entity_id = $1 ORDER BY sequence DESC LIMIT {}",
            self.tables.events,
            i64::try_from(count).unwrap_or(i64::MAX),
        );
        let rows = or_empty(self.query(&sql, &[(&id.as_str(), Type::TEXT)]).await)?;
        rows.iter().rev().map(|row| decode(id, row)).collect()
    }

    pub(super) async fn stored_head(&self, id: &EntityId) -> Result<Sequence, Error> {
        let sql = format!(
            "SELECT {} FROM {} AS heads WHERE entity_id = $1",
            self.tables.last_sequence(),
            self.tables.heads
        );
        let rows = or_empty(self.query(&sql, &[(&id.as_str(), Type::TEXT)]).await)?;
        rows.first()
            .map_or(Ok(0), |row| column(row, 0))
            .map(Sequence::new)
    }

    pub(super) async fn list(
        &self,
        segment: Segment,
        after: &str,
        limit: usize,
    ) -> Result<StreamPage, Error> {
        let limit = limit.min(MAX_PAGE_ROWS);
        let sql = format!(
            "SELECT entity_id, entity_type, {} FROM {} AS heads
             WHERE entity_id > $1 AND abs(hashtext(entity_id)::bigint) % {} = {}
             ORDER BY entity_id LIMIT {}",
            self.tables.last_sequence(),
            self.tables.heads,
            segment.total(),
            segment.index(),
            limit + 1,
        );
        let rows = self.query(&sql, &[(&after, Type::TEXT)]).await?;
        if rows.is_empty() && after.is_empty() {
            self.check_has_heads().await?;
        }
        let describe = |row| {
            let (id, entity_type): (&str, &str) = (column(row, 0)?, column(row, 1)?);
            Ok(StreamInfo::new(
                id,
                entity_type,
                Sequence::new(column(row, 2)?),
            ))
        };
        Ok(StreamPage::first(
            rows.iter().map(describe).collect::<Result<_, Error>>()?,
            limit,
        ))
    }

    pub(super) async fn add_types(&self, mut page: StreamPage) -> Result<StreamPage, Error> {
        let sql = format!(
            "SELECT ARRAY(SELECT DISTINCT entity_type FROM {} WHERE entity_id = listed.id)
             FROM unnest($1) WITH ORDINALITY AS listed (id, place) ORDER BY place",
            self.tables.events
        );
        let ids = Vec::from_iter(page.streams.iter().map(|it| it.entity_id.as_str()));
        let rows = self.query(&sql, &[(&ids, Type::TEXT_ARRAY)]).await?;
        let streams = page.streams.into_iter().zip(&rows);
        page.streams = streams
            .map(|(info, row)| Ok(info.with_types(column::<Vec<&str>>(row, 0)?)))
            .collect::<Result<_, Error>>()?;
        Ok(page)
    }

    /// A log from before heads existed must not pass for an empty one.
    async fn check_has_heads(&self) -> Result<(), Error> {
        let rows = self.query(&self.select_has_streams(), &[]).await?;
        let has_streams = rows.first().map_or(Ok(false), |row| column(row, 0))?;
        if has_streams && !self.read_manifest().await?.is_initialized() {
            return Err(not_migrated());
        }
        Ok(())
    }
}
