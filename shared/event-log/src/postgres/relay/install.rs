//! The queue's tables and triggers.

use super::RelayQueue;
use crate::Error;
use crate::postgres::schema::Tables;
use crate::postgres::session::{Session, column};

/// The space of advisory locks after the three that evt has.
const NOTIFY_LOCKS: i32 = 1_702_261_763;

/// What became of a request to remove the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    /// There was none.
    Absent,
    /// It is gone, with this many entries.
    Removed(u64),
    /// Nothing was changed, because this many entries wait.
    Refused(u64),
}

/// The functions run as their owner, so that writers need no right to the queue, and with a fixed
/// search path, so that no writer's own tables can stand in for it.
///
/// A commit that notifies holds a lock of the whole server until it is on disk, and writers would
/// queue up behind each other. So of the transactions that overlap, only the first notifies.
///
/// The queue holds keys only. An event that is deleted before its turn, as by a compaction, is
/// kept beside it.
fn definitions(tables: &Tables, schema: &str) -> String {
    let Tables { events, relay, .. } = tables;
    let function = format!(
        "RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = {schema}, pg_temp"
    );
    format!(
        "CREATE TABLE IF NOT EXISTS {schema}.{relay} (
             entity_id text NOT NULL,
             sequence bigint NOT NULL,
             queued_at timestamptz NOT NULL DEFAULT clock_timestamp(),
             due_at timestamptz NOT NULL DEFAULT clock_timestamp());
         CREATE INDEX IF NOT EXISTS {relay}_due ON {relay} (due_at);
         CREATE INDEX IF NOT EXISTS {relay}_key ON {relay} (entity_id, sequence);
         ALTER TABLE {relay} REPLICA IDENTITY FULL;
         CREATE TABLE IF NOT EXISTS {schema}.{relay}_kept (
             entity_id text,
             sequence bigint,
             queued_at timestamptz,
             event_id text,
             event_type text,
             version bigint,
             entity_type text,
             payload bytea,
             metadata jsonb,
             PRIMARY KEY (entity_id, sequence, queued_at));
         CREATE OR REPLACE FUNCTION {schema}.{relay}_add() {function} AS $$ BEGIN
             INSERT INTO {relay} (entity_id, sequence) VALUES (NEW.entity_id, NEW.sequence);
             IF pg_try_advisory_xact_lock({NOTIFY_LOCKS}, TG_RELID::integer) THEN
                 NOTIFY {relay};
             END IF;
             RETURN NULL;
         END $$;
         CREATE OR REPLACE FUNCTION {schema}.{relay}_keep() {function} AS $$ BEGIN
             INSERT INTO {relay}_kept
             SELECT entity_id, sequence, queued_at, event_id, event_type, version, entity_type, payload, metadata
             FROM deleted JOIN {relay} USING (entity_id, sequence) ON CONFLICT DO NOTHING;
             RETURN NULL;
         END $$;
         REVOKE ALL ON FUNCTION {relay}_add(), {relay}_keep() FROM PUBLIC;
         CREATE TRIGGER {relay}_add AFTER INSERT ON {events}
             FOR EACH ROW EXECUTE FUNCTION {relay}_add();
         CREATE TRIGGER {relay}_keep AFTER DELETE ON {events} REFERENCING OLD TABLE AS deleted
             FOR EACH STATEMENT EXECUTE FUNCTION {relay}_keep();
         ALTER TABLE {events} ENABLE ALWAYS TRIGGER {relay}_add, ENABLE ALWAYS TRIGGER {relay}_keep"
    )
}

impl RelayQueue {
    /// Whether both triggers are there and on, or `None` if there is no queue.
    pub(super) async fn is_fed(&self) -> Result<Option<bool>, Error> {
        let rows = self.0.query(&self.select_is_fed(), &[]).await?;
        rows.first().map(|row| column(row, 0)).transpose()
    }

    fn select_is_fed(&self) -> String {
        let Tables { events, relay, .. } = &*self.0.tables;
        format!(
            "SELECT (SELECT count(*) = 2 FROM pg_trigger
                     WHERE tgrelid = to_regclass('{events}') AND tgenabled IN ('O', 'A')
                       AND tgname IN ('{relay}_add', '{relay}_keep'))
             WHERE to_regclass('{relay}') IS NOT NULL AND to_regclass('{relay}_kept') IS NOT NULL"
        )
    }

    /// Makes what is missing, and says whether anything was. It waits for the commits under way, so
    /// every event that is committed after it is queued. If all is there, it takes no lock.
    pub async fn install(&self) -> Result<bool, Error> {
        if self.is_fed().await? == Some(true) {
            return Ok(false);
        }
        let tables = &*self.0.tables;
        let session = self.0.begin().await?;
        let installed = async {
            session.lock_schema().await?;
            // The server quotes the name as need be.
            let sql = format!(
                "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = '{}'::regclass",
                tables.events
            );
            let schema: String = column(&session.row(&sql, &[]).await?, 0)?;
            self.drop_triggers(&session).await?;
            session.run(&definitions(tables, &schema)).await
        };
        let installed = installed.await;
        session.end(installed).await.map(|()| true)
    }

    /// Removes all that [`install`](Self::install) made, unless entries wait that may not be `discard`ed.
    pub async fn remove(&self, discard: bool) -> Result<Removal, Error> {
        // Most refusals need not hold up the writers.
        if let Some(backlog) = self.backlog().await?
            && backlog.depth > 0
            && !discard
        {
            return Ok(Removal::Refused(backlog.depth));
        }
        let relay = &self.0.tables.relay;
        let session = self.0.begin().await?;
        session.lock_schema().await?;
        if !self.drop_triggers(&session).await? {
            return session.end(Ok(Removal::Absent)).await;
        }
        let count = format!("SELECT count(*) FROM {relay}");
        let waiting = column::<i64>(&session.row(&count, &[]).await?, 0)?.unsigned_abs();
        if waiting > 0 && !discard {
            session.run("ROLLBACK").await?;
            return Ok(Removal::Refused(waiting));
        }
        let tables = format!("DROP TABLE IF EXISTS {relay}, {relay}_kept");
        let dropped = session.run(&tables).await;
        session
            .end(dropped)
            .await
            .map(|()| Removal::Removed(waiting))
    }

    /// Keeps writers and relays out until the transaction ends, and says whether there is a queue.
    async fn drop_triggers(&self, session: &Session<'_>) -> Result<bool, Error> {
        let Tables { events, relay, .. } = &*self.0.tables;
        let exists = format!("SELECT to_regclass('{relay}') IS NOT NULL");
        let exists = column(&session.row(&exists, &[]).await?, 0)?;
        if exists {
            // A relay reads the log on another connection while it has a claim. So readers are
            // shut out, by the drop, only once the claims have ended.
            let lock = format!("LOCK {events} IN SHARE ROW EXCLUSIVE MODE; LOCK {relay}");
            session.run(&lock).await?;
        }
        let drop = format!("DROP FUNCTION IF EXISTS {relay}_add(), {relay}_keep() CASCADE");
        session.run(&drop).await.map(|()| exists)
    }
}
