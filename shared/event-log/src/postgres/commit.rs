//! A commit, and what its failure means.

use std::collections::HashMap;

use futures::future::{join_all, join3};
use tokio_postgres::types::{ToSql, Type};

use super::extra;
use super::schema::{SEALED_HEAD, Tables};
use super::session::{Params, Session, column};
use super::{PostgresLog, check_id, check_text};
use crate::commit::extra::Statement;
use crate::commit::plan::{self, Plan};
use crate::commit::writes::StreamWrite;
use crate::stream::seal;
use crate::{
    Details, EntityId, Error, ErrorKind, Event, MAX_ENTITY_ID_BYTES, Metadata, Receipt, Sequence,
    Transaction,
};

/// The entity type is indexed, and an index entry holds a little more than this.
const MAX_ENTITY_TYPE_BYTES: usize = MAX_ENTITY_ID_BYTES;

fn check_metadata(metadata: &Metadata) -> Result<(), Error> {
    let Metadata {
        command_id,
        address,
        principal_id,
        causation_id,
        ..
    } = metadata;
    let optional = [command_id, address, principal_id, causation_id]
        .into_iter()
        .flatten();
    let origin = metadata
        .origin
        .iter()
        .flat_map(|origin| [&origin.source, &origin.endpoint]);
    let maps = metadata.trace.iter().flatten().chain(&metadata.extensions);
    [&metadata.region, &metadata.timestamp, &metadata.commit_id]
        .into_iter()
        .chain(optional)
        .chain(origin)
        .chain(maps.flat_map(|(key, value)| [key, value]))
        .try_for_each(|text| check_text("a text in the metadata", text))
}

fn check_stream(stream: &StreamWrite<'_>) -> Result<(), Error> {
    check_text("the entity type", stream.entity_type)?;
    let (bytes, limit) = (stream.entity_type.len(), MAX_ENTITY_TYPE_BYTES);
    if bytes > limit {
        let message = format!("an entity type takes up to {limit} bytes, and this one has {bytes}");
        return Err(Error::argument(message).with_details(Details::Length { bytes, limit }));
    }
    stream.events.iter().try_for_each(|(event, _)| {
        check_text("an event type", &event.event_type)?;
        check_metadata(&event.metadata)
    })
}

/// One array parameter: a field of each item.
fn each<'a, T, U>(items: &'a [T], field: impl Fn(&'a T) -> U) -> Vec<U> {
    items.iter().map(field).collect()
}

impl PostgresLog {
    pub(super) async fn commit_transaction(
        &self,
        transaction: &Transaction,
    ) -> Result<Receipt, Error> {
        let plan = Plan::within_budget(transaction)?;
        if plan.is_empty() {
            return Ok(plan.receipt());
        }
        plan.ids().try_for_each(check_id)?;
        for stream in &plan.streams {
            check_stream(stream).map_err(|error| error.in_stream(stream.id))?;
        }
        for marker in &plan.markers {
            check_text("the command id", &marker.once.command_id)?;
        }
        let extras = extra::statements(plan.extras)?;
        self.ensure_ready().await?;
        if !plan.markers.is_empty() {
            self.ensure_markers().await?;
        }
        if plan.markers.iter().any(|it| it.once.fingerprint.is_some()) {
            self.ensure_fingerprints().await?;
        }
        let session = self.begin().await?;
        let written = self.write(&session, &plan, &extras).await;
        match session.try_end(written).await {
            Ok(ended) => ended?,
            // Only events can be recognized afterwards.
            Err(lost) if plan.streams.is_empty() && plan.writes() => return Err(lost),
            Err(lost) => match self.settle(transaction, &plan).await {
                Ok(true) => {}
                Ok(false) => {
                    let message = "the connection was lost, and the commit was not stored";
                    return Err(Error::new(ErrorKind::Transient, message));
                }
                Err(_) => return Err(lost),
            },
        }
        Ok(plan.receipt())
    }

    /// Whether a commit that lost its connection was stored. The answer is final, because the old
    /// transaction holds the streams' locks until it has ended one way or the other.
    async fn settle(&self, transaction: &Transaction, plan: &Plan<'_>) -> Result<bool, Error> {
        let session = self.begin().await?;
        let locked = session
            .lock_entities(plan.ids().map(EntityId::as_str).collect())
            .await;
        session.end(locked).await?;
        Ok(!plan.streams.is_empty() && transaction.is_in(self).await?)
    }

    async fn write(
        &self,
        session: &Session<'_>,
        plan: &Plan<'_>,
        extras: &[&Statement],
    ) -> Result<(), Error> {
        let (locked, manifest, rebuild) = join3(
            session.lock_entities(plan.ids().map(EntityId::as_str).collect()),
            self.writable_manifest(session),
            self.check_no_rebuild(session),
        )
        .await;
        locked?;
        manifest?.check_fences(&plan.fences)?;
        rebuild?;
        for marker in &plan.markers {
            self.put_marker(session, marker).await?;
        }

        let mut failures = Vec::new();
        for stream in self.move_heads(session, &plan.streams).await? {
            failures.push(match self.probe(session, stream.id).await? {
                Ok(head) => stream.refusal(head),
                Err(refusal) => refusal,
            });
        }
        let heads = self.fenced_heads(session, plan).await?;
        for fence in &plan.fences {
            if heads.get(&fence.entity_id).copied().unwrap_or_default() != fence.head {
                let drift = self.probe(session, &fence.entity_id).await?.err();
                let drift = drift.filter(|error| error.kind() == ErrorKind::StreamHeadDrift);
                failures.push(drift.unwrap_or_else(|| fence.conflict()));
            }
        }
        if let Some(error) = plan::worst(failures) {
            return Err(error);
        }

        self.insert_events(session, &plan.streams).await?;
        for snapshot in plan
            .streams
            .iter()
            .filter_map(|stream| stream.snapshot.as_ref())
        {
            self.put_next_snapshot(session, snapshot).await?;
        }
        extra::run(session, extras).await
    }

    /// Returns the streams whose head was not where the commit expects it.
    async fn move_heads<'a>(
        &self,
        session: &Session<'_>,
        streams: &'a [StreamWrite<'a>],
    ) -> Result<Vec<&'a StreamWrite<'a>>, Error> {
        let moves = streams.iter().map(|stream| self.move_head(session, stream));
        let mut unmoved = Vec::new();
        for (stream, moved) in streams.iter().zip(join_all(moves).await) {
            if !moved? {
                unmoved.push(stream);
            }
        }
        Ok(unmoved)
    }

    /// A plain statement for each stream, since the server plans every statement anew.
    async fn move_head(
        &self,
        session: &Session<'_>,
        stream: &StreamWrite<'_>,
    ) -> Result<bool, Error> {
        let (heads, id, previous) = (
            &self.tables.heads,
            stream.id.as_str(),
            stream.first.previous().get(),
        );
        let head = if stream.seals {
            SEALED_HEAD
        } else {
            stream.last.get()
        };
        let (sql, third): (_, (&(dyn ToSql + Sync), _)) = match previous {
            0 => (
                format!(
                    "INSERT INTO {heads} (entity_id, head, entity_type) VALUES ($1, $2, $3)
                     ON CONFLICT DO NOTHING RETURNING head"
                ),
                (&stream.entity_type, Type::TEXT),
            ),
            _ => (
                format!(
                    "UPDATE {heads} SET head = $2 WHERE entity_id = $1 AND head = $3 RETURNING head"
                ),
                (&previous, Type::INT8),
            ),
        };
        let params: Params<'_> = &[(&id, Type::TEXT), (&head, Type::INT8), third];
        Ok(!session.query(&sql, params).await?.is_empty())
    }

    async fn fenced_heads(
        &self,
        session: &Session<'_>,
        plan: &Plan<'_>,
    ) -> Result<HashMap<EntityId, Sequence>, Error> {
        if plan.fences.is_empty() {
            return Ok(HashMap::new());
        }
        let sql = format!(
            "SELECT entity_id, {} FROM {} AS heads WHERE entity_id = ANY($1)",
            self.tables.last_sequence(),
            self.tables.heads
        );
        let ids = each(&plan.fences, |fence| fence.entity_id.as_str());
        let rows = session.query(&sql, &[(&ids, Type::TEXT_ARRAY)]).await?;
        let entry = |row| {
            Ok((
                column::<&str>(row, 0)?.into(),
                Sequence::new(column(row, 1)?),
            ))
        };
        rows.iter().map(entry).collect()
    }

    /// The stored and the derived head of a locked stream.
    pub(super) async fn heads(
        &self,
        session: &Session<'_>,
        id: &EntityId,
    ) -> Result<(Option<Sequence>, Sequence), Error> {
        let (heads, derived) = (&self.tables.heads, self.tables.derived_head("$1"));
        let sql = format!("SELECT (SELECT head FROM {heads} WHERE entity_id = $1), {derived}");
        let row = session.row(&sql, &[(&id.as_str(), Type::TEXT)]).await?;
        Ok((
            column::<Option<i64>>(&row, 0)?.map(Sequence::new),
            Sequence::new(column(&row, 1)?),
        ))
    }

    /// The head of a healthy stream, or its seal or drift. The lock keeps other commits out meanwhile.
    async fn probe(
        &self,
        session: &Session<'_>,
        id: &EntityId,
    ) -> Result<Result<Sequence, Error>, Error> {
        let (stored, derived) = self.heads(session, id).await?;
        let is_healthy = stored.unwrap_or_default() == derived;
        Ok(if is_healthy {
            Ok(derived)
        } else if stored == Some(Sequence::new(SEALED_HEAD)) {
            Err(seal::sealed(id, derived))
        } else {
            Err(Error::drift(id, stored, derived))
        })
    }

    /// Inserts all events in one statement, and fails if a stream already had one of them.
    async fn insert_events(
        &self,
        session: &Session<'_>,
        streams: &[StreamWrite<'_>],
    ) -> Result<(), Error> {
        let sql = format!(
            "INSERT INTO {} (entity_id, sequence, event_id, event_type, version,
                             entity_type, payload, metadata)
             SELECT * FROM unnest($1, $2, $3, $4, $5, $6, $7, $8::jsonb[])
             ON CONFLICT (entity_id, sequence) DO NOTHING RETURNING entity_id, sequence",
            self.tables.events
        );
        let events = streams.iter().flat_map(|stream| &stream.events);
        let events: Vec<&Event> = events.map(|(event, _)| *event).collect();
        let params: Params<'_> = &[
            (
                &each(&events, |event| event.entity_id.as_str()),
                Type::TEXT_ARRAY,
            ),
            (
                &each(&events, |event| event.sequence.get()),
                Type::INT8_ARRAY,
            ),
            (&each(&events, |event| &event.id), Type::TEXT_ARRAY),
            (&each(&events, |event| &event.event_type), Type::TEXT_ARRAY),
            (&each(&events, |event| event.version), Type::INT8_ARRAY),
            (&each(&events, |event| &event.entity_type), Type::TEXT_ARRAY),
            (&each(&events, |event| &event.payload), Type::BYTEA_ARRAY),
            (
                &each(&events, |event| event.metadata.to_json()),
                Type::TEXT_ARRAY,
            ),
        ];
        let inserted = session.query(&sql, params).await?;
        for stream in streams {
            let is_its = |row: &&_| column::<&str>(row, 0).is_ok_and(|id| id == stream.id.as_str());
            let own = inserted.iter().filter(is_its).map(|row| column(row, 1));
            let own = own.collect::<Result<Vec<i64>, _>>()?;
            if own.len() < stream.events.len() {
                return Err(self.stray_events(session, stream, &own).await?);
            }
        }
        Ok(())
    }

    /// The drift of a stream that had events above its head, as it was before `own` were inserted.
    async fn stray_events(
        &self,
        session: &Session<'_>,
        stream: &StreamWrite<'_>,
        own: &[i64],
    ) -> Result<Error, Error> {
        let Tables {
            events, snapshots, ..
        } = &*self.tables;
        let sql = format!(
            "SELECT greatest(
                 (SELECT max(sequence) FROM {events} WHERE entity_id = $1 AND sequence <> ALL($2)),
                 (SELECT event_sequence FROM {snapshots} WHERE entity_id = $1))"
        );
        let params: Params<'_> = &[(&stream.id.as_str(), Type::TEXT), (&own, Type::INT8_ARRAY)];
        let derived = Sequence::new(column(&session.row(&sql, params).await?, 0)?);
        let stored = Some(stream.first.previous()).filter(|head| *head > Sequence::ZERO);
        Ok(Error::drift(stream.id, stored, derived))
    }
}
