//! Rewriting a stream's rows for an erasure, and the records of erasures, in a table that is made
//! when it is first needed.

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::read::{EVENT_COLUMNS, decode};
use super::session::{Params, column, or_empty};
use super::{PostgresLog, check_id};
use crate::stream::erasure::{check_rewrite, check_snapshot, may_replace};
use crate::{EntityId, Erasure, Error, Event, Snapshot};

fn record_in(row: &Row) -> Result<Erasure, Error> {
    Erasure::from_json(column(row, 0)?)
}

impl PostgresLog {
    pub(super) async fn put_redacted(&self, old: &Event, new: &Event) -> Result<bool, Error> {
        check_rewrite(old, new)?;
        let (id, events) = (&old.entity_id, &self.tables.events);
        check_id(id)?;
        let row = "entity_id = $1 AND sequence = $2";
        let select = format!("SELECT {EVENT_COLUMNS} FROM {events} WHERE {row} FOR UPDATE");
        let update = format!(
            "UPDATE {events} SET version = $3, payload = $4, metadata = coalesce($5::jsonb, metadata) WHERE {row}"
        );
        let metadata = (new.metadata != old.metadata).then(|| new.metadata.to_json());
        let params: Params<'_> = &[
            (&id.as_str(), Type::TEXT),
            (&old.sequence.get(), Type::INT8),
            (&new.version, Type::INT8),
            (&new.payload, Type::BYTEA),
            (&metadata, Type::TEXT),
        ];
        let session = self.begin().await?;
        let written = async {
            self.writable_manifest(&session).await?;
            let rows = session.query(&select, &params[..2]).await?;
            let stored = rows.first().map(|row| decode(id, row)).transpose()?;
            match stored.as_ref() == Some(old) {
                true => session.query(&update, params).await.map(|_| true),
                false => Ok(false),
            }
        };
        let written = written.await;
        session.end(written).await
    }

    pub(super) async fn swap_snapshot(
        &self,
        id: &EntityId,
        counter: i64,
        new: Option<&Snapshot>,
    ) -> Result<bool, Error> {
        check_id(id)?;
        let write = check_snapshot(id, new, self.stored_head(id).await?)?;
        let delete = format!("DELETE FROM {} WHERE entity_id = $1", self.tables.snapshots);
        let params: Params<'_> = &[(&id.as_str(), Type::TEXT)];
        let session = self.begin().await?;
        let written = async {
            session.lock_entities(vec![id.as_str()]).await?;
            self.writable_manifest(&session).await?;
            let stored = self.header(&session, id).await?;
            match &write {
                _ if !may_replace(stored.as_ref(), counter, new) => Ok(false),
                Some(write) => self.upsert(&session, write).await,
                None => session.query(&delete, params).await.map(|_| true),
            }
        };
        let written = written.await;
        session.end(written).await
    }

    pub(super) async fn put_erasure(&self, erasure: &Erasure) -> Result<(), Error> {
        let (id, table) = (&erasure.entity_id, &self.tables.erasures);
        id.validate()?;
        check_id(id)?;
        let create =
            format!("CREATE TABLE {table} (entity_id text PRIMARY KEY, erasure text NOT NULL)");
        self.create_if_missing(&[table], &create).await?;
        let upsert = format!(
            "INSERT INTO {table} VALUES ($1, $2) ON CONFLICT (entity_id) DO UPDATE SET erasure = $2"
        );
        let params: Params<'_> = &[(&id.as_str(), Type::TEXT), (&erasure.to_json(), Type::TEXT)];
        self.query(&upsert, params).await.map(drop)
    }

    pub(super) async fn find_erasure(&self, id: &EntityId) -> Result<Option<Erasure>, Error> {
        check_id(id)?;
        let sql = format!(
            "SELECT erasure FROM {} WHERE entity_id = $1",
            self.tables.erasures
        );
        let rows = or_empty(self.query(&sql, &[(&id.as_str(), Type::TEXT)]).await)?;
        rows.first().map(record_in).transpose()
    }

    pub(super) async fn list_erasures(&self) -> Result<Vec<Erasure>, Error> {
        let sql = format!("SELECT erasure FROM {}", self.tables.erasures);
        let rows = or_empty(self.query(&sql, &[]).await)?;
        rows.iter().map(record_in).collect()
    }
}
