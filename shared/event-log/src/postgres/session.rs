//! Transactions and advisory locks.
#![allow(clippy::missing_errors_doc, reason = "not part of the stable API")]

use deadpool_postgres::Object;
use tokio_postgres::Row;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::{FromSql, ToSql, Type};

use super::PostgresLog;
use crate::{Error, ErrorKind};

/// READ COMMITTED, so that a read after waiting for a lock sees what the last holder wrote. The
/// limits end the transaction of a client that has gone silent, such as a frozen function, and do
/// so before those who wait for its locks give up.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '15s';
    SET LOCAL lock_timeout = '20s'";

/// Statements are sent unnamed with their types: one round trip, and safe behind a pooler.
pub type Params<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];

/// The advisory locks of the whole store, in the order in which they are taken, after entity locks.
#[derive(Clone, Copy)]
pub(super) enum Lock {
    ReadManifest,
    ChangeManifest,
    CheckRebuild,
    Schema,
}

const ENTITY_LOCKS: i32 = 1_702_261_760;
const CONTROL_LOCKS: i32 = 1_702_261_761;
const SCHEMA_LOCKS: i32 = 1_702_261_762;

/// A row's value, or an error that names its column.
pub fn column<'a, T: FromSql<'a>>(row: &'a Row, index: usize) -> Result<T, Error> {
    row.try_get(index).map_err(|error| {
        let name = row.columns().get(index).map_or("?", |column| column.name());
        Error::record(format!("column `{name}` is null or has the wrong type")).caused_by(error)
    })
}

fn is_connection_lost(error: &tokio_postgres::Error) -> bool {
    match error.as_db_error() {
        Some(db) => matches!(
            db.parsed_severity(),
            Some(Severity::Fatal | Severity::Panic)
        ),
        None => {
            let source = std::error::Error::source(error);
            error.is_closed() || source.is_some_and(|source| source.is::<std::io::Error>())
        }
    }
}

pub(super) fn failure(error: tokio_postgres::Error) -> Error {
    const PASSING: [SqlState; 3] = [
        SqlState::T_R_SERIALIZATION_FAILURE,
        SqlState::T_R_DEADLOCK_DETECTED,
        SqlState::LOCK_NOT_AVAILABLE,
    ];
    let is_passing =
        is_connection_lost(&error) || error.code().is_some_and(|c| PASSING.contains(c));
    let kind = if is_passing {
        ErrorKind::Transient
    } else {
        ErrorKind::Backend
    };
    let Some(db) = error.as_db_error() else {
        let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}"));
        let message = format!("PostgreSQL: {error}{}", cause.unwrap_or_default());
        return Error::new(kind, message).caused_by(error);
    };
    let said = db.message().replace(char::is_control, " ");
    if *db.code() == SqlState::UNDEFINED_TABLE {
        let message = format!(
            "PostgreSQL: {said}; run your application's `setup` command, or call `initialize`"
        );
        return Error::new(ErrorKind::StoreNotInitialized, message);
    }
    let wrapped = Error::new(kind, format!("PostgreSQL: {said} ({})", db.code().code()));
    // The detail of a violated constraint quotes the row, and so a payload.
    if db.detail().is_some() {
        wrapped
    } else {
        wrapped.caused_by(error)
    }
}

/// A store that has no tables yet reads as an empty one.
pub fn or_empty<T: Default>(result: Result<T, Error>) -> Result<T, Error> {
    match result {
        Err(error) if error.kind() == ErrorKind::StoreNotInitialized => Ok(T::default()),
        other => other,
    }
}

impl PostgresLog {
    pub(super) async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>, Error> {
        self.database.query(sql, params).await
    }

    pub(super) async fn begin(&self) -> Result<Session<'_>, Error> {
        self.database.begin(&self.tables.events).await
    }
}

/// An open transaction.
///
/// A statement is sent when its future is first polled, and the server runs them in that order. So
/// futures that are joined share a round trip, and take their locks in the order in which they stand.
/// Look at their results in that order too, since a failure fails all that follow.
pub struct Session<'a> {
    /// The table whose advisory locks it takes.
    table: &'a str,
    /// Taken when the transaction has ended cleanly.
    connection: Option<Object>,
}

impl<'a> Session<'a> {
    pub(super) async fn begin(connection: Object, table: &'a str) -> Result<Self, Error> {
        let connection = Some(connection);
        let session = Self { table, connection };
        session.run(BEGIN).await?;
        Ok(session)
    }

    fn client(&self) -> Result<&Object, Error> {
        self.connection
            .as_ref()
            .ok_or_else(|| Error::backend("the transaction has ended"))
    }

    /// Runs statements that take no parameters.
    pub async fn run(&self, statements: &str) -> Result<(), Error> {
        self.client()?
            .batch_execute(statements)
            .await
            .map_err(failure)
    }

    /// Runs one statement.
    pub async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>, Error> {
        self.client()?
            .query_typed(sql, params)
            .await
            .map_err(failure)
    }

    /// Runs one statement. If the server refuses its values, the inner error is the SQLSTATE alone,
    /// since the message would quote them.
    pub async fn try_values(
        &self,
        sql: &str,
        params: Params<'_>,
    ) -> Result<Result<Vec<Row>, String>, Error> {
        /// Bad data, a constraint, a limit such as an index entry's size, and a trigger's exception.
        const ABOUT_VALUES: [&str; 4] = ["22", "23", "54", "P0"];
        let error = match self.client()?.query_typed(sql, params).await {
            Ok(rows) => return Ok(Ok(rows)),
            Err(error) => error,
        };
        match error.code().map(SqlState::code) {
            Some(code) if ABOUT_VALUES.iter().any(|it| code.starts_with(it)) => {
                Ok(Err(code.into()))
            }
            _ => Err(failure(error)),
        }
    }

    /// Runs a statement of the caller's. False if it touches no row, or violates a constraint.
    pub(super) async fn takes_effect(
        &self,
        sql: &str,
        params: &[&(dyn ToSql + Sync)],
    ) -> Result<bool, Error> {
        const CONSTRAINT_VIOLATED: &str = "23";
        let error = match self.client()?.execute(sql, params).await {
            Ok(rows) => return Ok(rows > 0),
            Err(error) => error,
        };
        match error.code() {
            Some(code) if code.code().starts_with(CONSTRAINT_VIOLATED) => Ok(false),
            // A missing table is the caller's here, and no set-up of the log would make it.
            Some(&SqlState::UNDEFINED_TABLE) => {
                Err(Error::argument("PostgreSQL: a table does not exist").caused_by(error))
            }
            _ => Err(failure(error)),
        }
    }

    /// Runs a query that always yields one row.
    pub async fn row(&self, sql: &str, params: Params<'_>) -> Result<Row, Error> {
        self.query(sql, params)
            .await?
            .pop()
            .ok_or_else(|| Error::backend("a query gave no row"))
    }

    /// Locks streams in byte order, which every writer follows, so that none can deadlock.
    pub(super) async fn lock_entities(&self, mut ids: Vec<&str>) -> Result<(), Error> {
        ids.sort_unstable();
        let sql = "SELECT pg_advisory_xact_lock($1, hashtext(id)) FROM unnest($2) AS id";
        self.query(
            sql,
            &[(&ENTITY_LOCKS, Type::INT4), (&ids, Type::TEXT_ARRAY)],
        )
        .await
        .map(drop)
    }

    /// Keeps others from creating or dropping the same tables meanwhile.
    pub async fn lock_schema(&self) -> Result<(), Error> {
        self.lock(Lock::Schema).await
    }

    pub(super) async fn lock(&self, lock: Lock) -> Result<(), Error> {
        let (mode, space, suffix) = match lock {
            Lock::ReadManifest => ("_shared", CONTROL_LOCKS, ":features"),
            Lock::ChangeManifest => ("", CONTROL_LOCKS, ":features"),
            Lock::CheckRebuild => ("_shared", CONTROL_LOCKS, ":rebuild"),
            Lock::Schema => ("", SCHEMA_LOCKS, ""),
        };
        let table = self.table;
        self.run(&format!(
            "SELECT pg_advisory_xact_lock{mode}({space}, hashtext('{table}{suffix}'))"
        ))
        .await
    }

    /// Commits if `result` is a success, and rolls back if not.
    pub async fn end<T>(self, result: Result<T, Error>) -> Result<T, Error> {
        self.try_end(result).await?
    }

    /// Like [`end`](Self::end), but with the loss of the connection during `COMMIT`, which leaves
    /// the outcome open, as the outer error.
    pub(super) async fn try_end<T>(
        mut self,
        result: Result<T, Error>,
    ) -> Result<Result<T, Error>, Error> {
        let statement = if result.is_ok() { "COMMIT" } else { "ROLLBACK" };
        match self.client()?.batch_execute(statement).await {
            Ok(()) => {
                self.connection = None;
                Ok(result)
            }
            Err(_) if result.is_err() => Ok(result),
            Err(error) if error.code().is_some() && !is_connection_lost(&error) => {
                Ok(Err(failure(error)))
            }
            Err(error) => Err(failure(error).unsettled()),
        }
    }
}

impl Drop for Session<'_> {
    /// Closes the connection of a transaction that was abandoned, which rolls it back. A queued
    /// `ROLLBACK` would make the pool's next user wait behind whatever statement is still running.
    fn drop(&mut self) {
        drop(self.connection.take().map(Object::take));
    }
}
