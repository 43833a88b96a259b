//! The markers of idempotent commands, in a table that is made when it is first needed.

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::PostgresLog;
use super::session::{Params, Session, column, or_empty};
use crate::commit::once::{self, Marker};
use crate::{EntityId, Error, Sequence};

fn head_in(rows: &[Row]) -> Result<Option<Sequence>, Error> {
    let head = rows.first().map(|row| column(row, 0)).transpose()?;
    Ok(head.map(Sequence::new))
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

    fn select_marker(&self) -> String {
        format!(
            "SELECT sequence FROM {} WHERE entity_id = $1 AND command_id = $2
             AND (expires_at IS NULL OR expires_at > now())",
            self.tables.markers
        )
    }

    pub(super) async fn marker(
        &self,
        id: &EntityId,
        command_id: &str,
    ) -> Result<Option<Sequence>, Error> {
        let params: Params<'_> = &[(&id.as_str(), Type::TEXT), (&command_id, Type::TEXT)];
        head_in(&or_empty(self.query(&self.select_marker(), params).await)?)
    }

    /// Leaves a marker in a locked stream, or reports the one that is there. Nothing else would
    /// remove the stream's expired markers, so they go now.
    pub(super) async fn put_marker(
        &self,
        session: &Session<'_>,
        marker: &Marker<'_>,
    ) -> Result<(), Error> {
        let (id, command_id) = (marker.id.as_str(), marker.once.command_id.as_str());
        let (head, life) = (marker.head.get(), marker.once.life.map(|d| d.as_secs_f64()));
        let params: Params<'_> = &[
            (&id, Type::TEXT),
            (&command_id, Type::TEXT),
            (&head, Type::INT8),
            (&life, Type::FLOAT8),
        ];
        if let Some(head) = head_in(&session.query(&self.select_marker(), &params[..2]).await?)? {
            return Err(once::duplicate(marker.id, command_id, head));
        }
        let table = &self.tables.markers;
        let sql = format!(
            "WITH expired AS (
                 DELETE FROM {table} WHERE entity_id = $1 AND expires_at <= now() AND command_id <> $2)
             INSERT INTO {table} (entity_id, command_id, sequence, expires_at)
             VALUES ($1, $2, $3, now() + make_interval(secs => $4))
             ON CONFLICT (entity_id, command_id) DO UPDATE
             SET sequence = excluded.sequence, expires_at = excluded.expires_at"
        );
        session.query(&sql, params).await.map(drop)
    }
}
