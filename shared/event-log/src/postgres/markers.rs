//! The markers of idempotent commands, in a table that is made when it is first needed.

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::session::{Params, Session, column, or_empty};
use super::{PostgresLog, check_id, check_text};
use crate::commit::once::{Marker, StoredMarker, check_command_id};
use crate::{EntityId, Error, Sequence};

fn marker_in(rows: &[Row]) -> Result<Option<StoredMarker>, Error> {
    let read = |row| {
        Ok(StoredMarker {
            head: Sequence::new(column(row, 0)?),
            fingerprint: column(row, 1)?,
        })
    };
    rows.first().map(read).transpose()
}

impl PostgresLog {
    pub(super) async fn ensure_markers(&self) -> Result<(), Error> {
        let create = async || {
            let definitions = self.tables.marker_definitions();
            self.create_if_missing(&[&self.tables.markers], &definitions)
                .await
        };
        self.has_markers.get_or_try_init(create).await.copied()
    }

    /// Adds the column to a table that lacks it. Only the table's owner may, so it is looked for first.
    pub(super) async fn ensure_fingerprints(&self) -> Result<(), Error> {
        let table = &self.tables.markers;
        let add = async || {
            let find = "SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = 'fingerprint'";
            if self.query(find, &[(table, Type::TEXT)]).await?.is_empty() {
                let alter =
                    format!("ALTER TABLE {table} ADD COLUMN IF NOT EXISTS fingerprint text");
                self.query(&alter, &[]).await?;
            }
            Ok(())
        };
        self.has_fingerprints.get_or_try_init(add).await.copied()
    }

    /// It goes through JSON, because the table may have no column for fingerprints.
    fn select_marker(&self) -> String {
        format!(
            "SELECT sequence, to_jsonb(marker) ->> 'fingerprint' FROM {} AS marker
             WHERE entity_id = $1 AND command_id = $2 AND (expires_at IS NULL OR expires_at > now())",
            self.tables.markers
        )
    }

    pub(super) async fn marker(
        &self,
        id: &EntityId,
        command_id: &str,
    ) -> Result<Option<StoredMarker>, Error> {
        check_id(id)?;
        check_command_id(id, command_id)?;
        check_text("the command id", command_id)?;
        let params: Params<'_> = &[(&id.as_str(), Type::TEXT), (&command_id, Type::TEXT)];
        marker_in(&or_empty(self.query(&self.select_marker(), params).await)?)
    }

    /// Leaves a marker in a locked stream, or reports the one that is there. Nothing else would
    /// remove the stream's expired markers, so they go now.
    pub(super) async fn put_marker(
        &self,
        session: &Session<'_>,
        marker: &Marker<'_>,
    ) -> Result<(), Error> {
        let (id, once, table) = (marker.id.as_str(), marker.once, &self.tables.markers);
        let (head, life) = (marker.head.get(), once.life.map(|d| d.as_secs_f64()));
        let params: Params<'_> = &[
            (&id, Type::TEXT),
            (&once.command_id, Type::TEXT),
            (&head, Type::INT8),
            (&life, Type::FLOAT8),
            (&once.fingerprint, Type::TEXT),
        ];
        let select = format!(
            "WITH expired AS (DELETE FROM {table} WHERE entity_id = $1 AND expires_at <= now()) {}",
            self.select_marker()
        );
        let found = marker_in(&session.query(&select, &params[..2]).await?)?;
        once.check(marker.id, found)?;
        let (column, value, params) = match once.fingerprint {
            Some(_) => (", fingerprint", ", $5", params),
            None => ("", "", &params[..4]),
        };
        let insert = format!(
            "INSERT INTO {table} (entity_id, command_id, sequence, expires_at{column})
             VALUES ($1, $2, $3, now() + make_interval(secs => $4){value})"
        );
        session.query(&insert, params).await.map(drop)
    }
}
