//! Which stack a database's relay or mirror belongs to.
//!
//! Two stacks on one queue would each publish a part of its events. Two on one mirror would overwrite
//! each other's rows.
#![allow(clippy::missing_errors_doc, reason = "not part of the stable API")]

use tokio_postgres::types::Type;

use super::database::Database;
use super::session::column;
use crate::Error;

/// What a stack does in a database.
#[derive(Clone, Copy, Debug)]
pub enum Duty {
    /// It empties the relay's queue.
    Relay,
    /// It writes the mirror's rows.
    Mirror,
}

impl Duty {
    /// Each has its own, since the two may be different users.
    fn owner_table(self) -> &'static str {
        match self {
            Self::Relay => "foldstream_relay_owner",
            Self::Mirror => "foldstream_mirror_owner",
        }
    }
}

impl Database {
    /// Gives the duty to `stack`. It fails if another has it.
    pub async fn assign(&self, duty: Duty, stack: &str) -> Result<(), Error> {
        let table = duty.owner_table();
        let session = self.begin(table).await?;
        let owner = async {
            session.lock_schema().await?;
            session
                .run(&format!(
                    "CREATE TABLE IF NOT EXISTS {table} (stack text NOT NULL)"
                ))
                .await?;
            let insert = format!("INSERT INTO {table} SELECT $1 WHERE NOT EXISTS (TABLE {table})");
            session.query(&insert, &[(&stack, Type::TEXT)]).await?;
            column::<String>(&session.row(&format!("TABLE {table}"), &[]).await?, 0)
        };
        let owner = owner.await;
        match session.end(owner).await? {
            owner if owner == stack => Ok(()),
            owner => Err(Error::argument(format!(
                "it is in use by {owner:?}, and two stacks cannot share it. If that one is gone for good, run DROP TABLE {table}"
            ))),
        }
    }

    /// Whether the duty was set up by hand, so that some program may do it that has left no name.
    pub async fn is_anonymous(&self, duty: Duty) -> Result<bool, Error> {
        let sign = match duty {
            Duty::Relay => "evt_events__evt_fs_relay",
            Duty::Mirror => "foldstream_views",
        };
        let sql = format!(
            "SELECT WHERE to_regclass('{sign}') IS NOT NULL AND to_regclass('{}') IS NULL",
            duty.owner_table()
        );
        Ok(!self.query(&sql, &[]).await?.is_empty())
    }
}
