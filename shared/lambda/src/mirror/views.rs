//! The mirror's tables, and a view for each version.
//!
//! `foldstream_views` says whose each view is. Every build copies all the versions that it lists,
//! so a rollback to a build that lacks one leaves no hole in it.

use foldstream_log::sql::{Row, Session, Type, column, or_empty};
use foldstream_projection::{
    Consumer,
    mirror::{Image, View},
};

use super::{MirrorCopy, ROWS, failed};
use crate::{Error, ErrorKind};

type Sql<T> = Result<T, foldstream_log::Error>;

/// `item` is the partition key in the views table, and is bytes because it can hold U+0000.
const TABLES: &str = "
    CREATE TABLE foldstream_rows (
        item bytea PRIMARY KEY,
        projection text NOT NULL,
        version bigint NOT NULL,
        key text,
        revision bigint,
        data jsonb,
        fault text);
    CREATE INDEX foldstream_rows_key ON foldstream_rows (projection, version, key);
    CREATE INDEX foldstream_rows_fault ON foldstream_rows (projection, version) WHERE fault IS NOT NULL;
    UPDATE foldstream_views SET is_loaded = false";
const LIST: &str = "CREATE TABLE IF NOT EXISTS foldstream_views (
    name text PRIMARY KEY,
    projection text NOT NULL,
    version bigint NOT NULL,
    is_loaded boolean NOT NULL)";
const SELECT: &str =
    "SELECT name, projection, version, is_loaded, to_regclass(quote_ident(name)) IS NOT NULL
    FROM foldstream_views ORDER BY name";

/// A view that the database has, or that the application asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MirroredView {
    /// Its name and version.
    pub view: View,
    /// Whether this build asks for it.
    pub is_chosen: bool,
    /// Whether the database has it.
    pub exists: bool,
    /// False until `mirror --load` has copied the rows that are older than the view.
    pub is_loaded: bool,
}

/// Runs the statement that the server makes of `pattern`, so that it does the quoting.
async fn run_for(session: &Session<'_>, pattern: &str, view: &View) -> Sql<()> {
    let version = i64::from(view.version);
    let params = [
        (&pattern as _, Type::TEXT),
        (&view.name as _, Type::TEXT),
        (&view.projection as _, Type::TEXT),
        (&version as _, Type::INT8),
    ];
    let statement = session
        .row("SELECT format($1, $2, $3, $4)", &params)
        .await?;
    session.run(column(&statement, 0)?).await
}

#[allow(clippy::missing_errors_doc, reason = "not part of the stable API")]
impl MirrorCopy {
    /// Those that the database lists, and then the other ones that this build asks for.
    pub async fn views(&self) -> Result<Vec<MirroredView>, Error> {
        let listed = or_empty(self.database.query(SELECT, &[]).await);
        listed.and_then(|rows| self.views_in(&rows)).map_err(failed)
    }

    fn views_in(&self, rows: &[Row]) -> Sql<Vec<MirroredView>> {
        let mut views = Vec::new();
        for row in rows {
            let view = View {
                name: column(row, 0)?,
                projection: column(row, 1)?,
                version: column::<i64>(row, 2)?.try_into().unwrap_or_default(),
            };
            views.push(MirroredView {
                is_chosen: self.chosen.contains(&view),
                view,
                is_loaded: column(row, 3)?,
                exists: column(row, 4)?,
            });
        }
        for view in &self.chosen {
            if views.iter().all(|it| it.view != *view) {
                let view = view.clone();
                views.push(MirroredView {
                    view,
                    is_chosen: true,
                    exists: false,
                    is_loaded: false,
                });
            }
        }
        Ok(views)
    }

    /// Creates what is missing, and gives the views. One whose version `has_no_rows` needs no load.
    pub async fn prepare(
        &self,
        has_no_rows: impl Fn(&Consumer) -> bool,
    ) -> Result<Vec<MirroredView>, Error> {
        let is_missing = |it: &MirroredView| it.is_chosen && !it.exists;
        let views = self.views().await?;
        if !views.is_empty() && !views.iter().any(is_missing) {
            return Ok(views);
        }
        let session = self.database.begin(ROWS).await.map_err(failed)?;
        let views = self.create_tables(&session).await?;
        for MirroredView { view, .. } in views.iter().filter(|it| is_missing(it)) {
            if let Some(other) = views
                .iter()
                .find(|it| it.view.name == view.name && it.view != *view)
            {
                let (ours, theirs) = (view.consumer(), other.view.consumer());
                return Err(Error::configuration(format!(
                    "{ours} cannot be mirrored: the view {} is that of {theirs}. Choose another name with `mirror_as`, or run `mirror --drop {theirs}`",
                    view.name
                )));
            }
            let create = format!(
                "CREATE VIEW %1$I AS SELECT key, data FROM {ROWS}
                     WHERE projection = %2$L AND version = %3$s AND data IS NOT NULL;
                 INSERT INTO foldstream_views VALUES (%1$L, %2$L, %3$s, {}) ON CONFLICT DO NOTHING",
                has_no_rows(&view.consumer())
            );
            let doing = format!("creating the view of {}", view.consumer());
            let created = run_for(&session, &create, view).await;
            created.map_err(|cause| Error::caused(ErrorKind::Setup, &doing, cause))?;
        }
        session.end(Ok(())).await.map_err(failed)?;
        self.views().await
    }

    /// Gives the views as they are under the schema's lock.
    async fn create_tables(&self, session: &Session<'_>) -> Result<Vec<MirroredView>, Error> {
        let sql =
            format!("SELECT current_setting('server_encoding'), to_regclass('{ROWS}') IS NULL");
        let looked = async {
            session.lock_schema().await?;
            let row = session.row(&sql, &[]).await?;
            Sql::Ok((column::<String>(&row, 0)?, column::<bool>(&row, 1)?))
        };
        let (encoding, lacks_rows) = looked.await.map_err(failed)?;
        if encoding != "UTF8" {
            let message =
                format!("the mirror's database has the encoding {encoding}, and needs UTF8");
            return Err(Error::configuration(message));
        }
        let created = async {
            session.run(LIST).await?;
            if lacks_rows {
                session.run(TABLES).await?;
            }
            self.views_in(&session.query(SELECT, &[]).await?)
        };
        created.await.map_err(failed)
    }

    /// How many rows of this version are left out of its view for a fault, and one of those faults.
    pub async fn faults(&self, view: &View) -> Result<Option<(u64, String)>, Error> {
        let sql = format!(
            "SELECT count(*), min(fault) FROM {ROWS}
             WHERE projection = $1 AND version = $2 AND fault IS NOT NULL HAVING count(*) > 0"
        );
        let rows = self.about(&sql, view).await?;
        let read = |row| Sql::Ok((column::<i64>(row, 0)?.unsigned_abs(), column(row, 1)?));
        rows.first().map(read).transpose().map_err(failed)
    }

    pub(crate) async fn set_loaded(&self, view: &View, is_loaded: bool) -> Result<(), Error> {
        let sql = format!(
            "UPDATE foldstream_views SET is_loaded = {is_loaded} WHERE projection = $1 AND version = $2"
        );
        self.about(&sql, view).await.map(drop)
    }

    /// Runs a statement whose parameters are the view's projection and version.
    async fn about(&self, sql: &str, view: &View) -> Result<Vec<Row>, Error> {
        let version = i64::from(view.version);
        let params = [
            (&view.projection as _, Type::TEXT),
            (&version as _, Type::INT8),
        ];
        or_empty(self.database.query(sql, &params).await).map_err(failed)
    }

    /// Drops each view that this build does not ask for, once `images` have removed its last row.
    pub(super) async fn drop_emptied(
        &self,
        views: &[MirroredView],
        images: &[Image],
    ) -> Result<(), Error> {
        let has_rows = format!(
            "SELECT FROM {ROWS} WHERE projection = $1 AND version = $2 AND revision IS NOT NULL LIMIT 1"
        );
        for MirroredView { view, .. } in views.iter().filter(|it| !it.is_chosen) {
            let is_removal = |it: &Image| it.revision.is_none() && view.shows(&it.place);
            if images.iter().any(is_removal)
                && self.about(&has_rows, view).await?.is_empty()
                && let Err(cause) = self.drop_view(view).await
            {
                // Most likely a view of the user's depends on it. It is empty, and `doctor` names it.
                tracing::warn!(view = view.name, %cause, "could not drop a view");
            }
        }
        Ok(())
    }

    /// Drops a view, with its version's rows unless another view shows them too.
    pub async fn drop_view(&self, view: &View) -> Result<(), Error> {
        let others = "SELECT FROM foldstream_views WHERE projection = %2$L AND version = %3$s AND name <> %1$L";
        let rows = format!(
            "DELETE FROM {ROWS} WHERE projection = %2$L AND version = %3$s AND NOT EXISTS ({others})"
        );
        // Deleting it from the list waits for those who are writing its rows.
        let statements = format!(
            "DROP VIEW IF EXISTS %1$I; DELETE FROM foldstream_views WHERE name = %1$L; {rows}"
        );
        let dropped = async {
            let session = self.database.begin(ROWS).await?;
            let dropped = run_for(&session, &statements, view).await;
            session.end(dropped).await
        };
        dropped.await.map_err(failed)
    }
}
