//! The manifest row, initialization, and the checks that open every write.

use futures::future::join;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::PostgresLog;
use super::schema::Tables;
use super::session::{Lock, Params, Session, column, or_empty};
use crate::manifest::not_migrated;
use crate::{Error, Manifest, ManifestChange};

fn decode(rows: &[Row]) -> Result<Manifest, Error> {
    let Some(row) = rows.first() else {
        return Ok(Manifest::default());
    };
    let texts = [column(row, 1)?, column(row, 2)?, column(row, 3)?];
    Manifest::from_texts(column(row, 0)?, texts).map_err(Manifest::malformed)
}

impl PostgresLog {
    fn select_manifest(&self) -> String {
        let features = &self.tables.features;
        format!(
            "SELECT version, features, history_dependent, retention FROM {features} WHERE id = 0"
        )
    }

    pub(super) async fn read_manifest(&self) -> Result<Manifest, Error> {
        decode(&or_empty(self.query(&self.select_manifest(), &[]).await)?)
    }

    async fn locked_manifest(&self, session: &Session<'_>, lock: Lock) -> Result<Manifest, Error> {
        let select = self.select_manifest();
        let (locked, rows) = join(session.lock(lock), session.query(&select, &[])).await;
        locked?;
        // A missing table aborts the transaction, but it also leads to a refusal.
        decode(&or_empty(rows)?)
    }

    /// The manifest, which allows writing and cannot change until the transaction ends.
    pub(super) async fn writable_manifest(&self, session: &Session<'_>) -> Result<Manifest, Error> {
        let manifest = self.locked_manifest(session, Lock::ReadManifest).await?;
        manifest.check_writable(not_migrated)?;
        Ok(manifest)
    }

    pub(super) async fn check_no_rebuild(&self, session: &Session<'_>) -> Result<(), Error> {
        let Tables {
            rebuild_lock,
            rebuild_generation,
            ..
        } = &*self.tables;
        let exists = format!("SELECT to_regclass('{rebuild_lock}') IS NOT NULL");
        let rebuilding = format!(
            "SELECT EXISTS (SELECT FROM {rebuild_lock} WHERE id = 0)
                 OR EXISTS (SELECT FROM {rebuild_generation} WHERE id = 0 AND value % 2 <> 0)"
        );
        let (locked, exists) =
            join(session.lock(Lock::CheckRebuild), holds(session, &exists)).await;
        locked?;
        if exists? && holds(session, &rebuilding).await? {
            return Err(Error::rebuilding());
        }
        Ok(())
    }

    /// Initializes the store before this log's first write: once, however many are waiting.
    pub(super) async fn ensure_ready(&self) -> Result<(), Error> {
        self.ready
            .get_or_try_init(|| self.declare())
            .await
            .map(drop)
    }

    pub(super) async fn declare(&self) -> Result<bool, Error> {
        let manifest = self.read_manifest().await?;
        manifest.check_supported()?;
        if manifest.is_initialized() {
            return Ok(false);
        }
        self.create_tables().await?;
        let session = self.begin().await?;
        let declared = async {
            let manifest = self.locked_manifest(&session, Lock::ChangeManifest).await?;
            manifest.check_supported()?;
            let Some(next) = manifest.declared() else {
                return Ok(false);
            };
            if holds(&session, &self.select_has_streams()).await? {
                return Err(not_migrated());
            }
            self.store_manifest(&session, &next).await.map(|()| true)
        };
        let declared = declared.await;
        session.end(declared).await
    }

    pub(super) fn select_has_streams(&self) -> String {
        let Tables {
            events, snapshots, ..
        } = &*self.tables;
        format!("SELECT EXISTS (SELECT FROM {events}) OR EXISTS (SELECT FROM {snapshots})")
    }

    pub(super) async fn apply_change(&self, change: &ManifestChange) -> Result<Manifest, Error> {
        self.create_tables().await?;
        let session = self.begin().await?;
        let changed = async {
            let manifest = self.locked_manifest(&session, Lock::ChangeManifest).await?;
            let Some(next) = manifest.changed(change)? else {
                return Ok(manifest);
            };
            self.store_manifest(&session, &next).await.map(|()| next)
        };
        let changed = changed.await;
        session.end(changed).await
    }

    async fn store_manifest(
        &self,
        session: &Session<'_>,
        manifest: &Manifest,
    ) -> Result<(), Error> {
        let sql = format!(
            "INSERT INTO {} (id, version, features, history_dependent, retention)
             VALUES (0, $1, $2, $3, $4)
             ON CONFLICT (id) DO UPDATE
             SET version = $1, features = $2, history_dependent = $3, retention = $4",
            self.tables.features
        );
        let [features, history, retention] = manifest.to_texts()?;
        let params: Params<'_> = &[
            (&manifest.version, Type::INT8),
            (&features, Type::TEXT),
            (&history, Type::TEXT),
            (&retention, Type::TEXT),
        ];
        session.query(&sql, params).await.map(drop)
    }

    async fn create_tables(&self) -> Result<(), Error> {
        let tables = &*self.tables;
        let names = [
            &tables.events,
            &tables.snapshots,
            &tables.heads,
            &tables.features,
        ];
        self.create_if_missing(&names, &tables.definitions()).await
    }

    /// Runs `definitions` unless all these tables exist. It looks first, because even
    /// `IF NOT EXISTS` needs the right to create tables.
    pub(super) async fn create_if_missing(
        &self,
        names: &[&String],
        definitions: &str,
    ) -> Result<(), Error> {
        let missing = "SELECT FROM unnest($1) AS name WHERE to_regclass(name) IS NULL";
        let params: Params<'_> = &[(&names, Type::TEXT_ARRAY)];
        if self.query(missing, params).await?.is_empty() {
            return Ok(());
        }
        let session = self.begin().await?;
        let created = async {
            session.lock(Lock::Schema).await?;
            // `CREATE INDEX` locks its table, so skip it if another process has just done all this.
            if session.query(missing, params).await?.is_empty() {
                return Ok(());
            }
            session.run(definitions).await
        };
        let created = created.await;
        session.end(created).await
    }
}

async fn holds(session: &Session<'_>, condition: &str) -> Result<bool, Error> {
    column(&session.row(condition, &[]).await?, 0)
}
