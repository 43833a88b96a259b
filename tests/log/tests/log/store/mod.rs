//! An empty store on each back end, and ways to damage it behind the log's back.

mod dynamo;
mod postgres;

use std::sync::Arc;

use aws_sdk_dynamodb::types::{AttributeValue, Put, TransactWriteItem};
use foldstream_log::{EventLog, Extra, MemoryLog};
use serde_json::json;

pub use self::dynamo::{Dynamo, TABLE, item_json};
pub use self::postgres::{Postgres, database_url};
use crate::sample::at;

/// Runs each `async fn(&Store)` named on DynamoDB and on PostgreSQL.
macro_rules! on_databases {
    ($($test:ident),* $(,)?) => {
        mod on_dynamodb {$(
            #[tokio::test]
            async fn $test() {
                super::$test(&crate::store::Store::Dynamo(crate::store::Dynamo::empty().await)).await;
            }
        )*}

        mod on_postgres {$(
            #[tokio::test]
            #[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
            async fn $test() {
                super::$test(&crate::store::Store::Postgres(crate::store::Postgres::empty().await)).await;
            }
        )*}
    };
}

/// Runs them in memory too.
macro_rules! on_every_back_end {
    ($($test:ident),* $(,)?) => {
        on_databases!($($test),*);

        mod in_memory {$(
            #[tokio::test]
            async fn $test() {
                super::$test(&crate::store::Store::Memory(foldstream_log::MemoryLog::new())).await;
            }
        )*}
    };
}

pub enum Store {
    Memory(MemoryLog),
    Dynamo(Dynamo),
    Postgres(Postgres),
}

impl Store {
    /// A writer that has cached nothing, and initializes the store on its first write.
    pub async fn open(&self) -> Arc<dyn EventLog> {
        match self {
            Self::Memory(log) => Arc::new(log.clone()),
            Self::Dynamo(dynamo) => Arc::new(dynamo.open().with_lazy_initialization()),
            Self::Postgres(postgres) => Arc::new(postgres.open().await),
        }
    }

    /// The same, for whom two hours have passed.
    pub async fn open_two_hours_later(&self) -> Arc<dyn EventLog> {
        let hours = jiff::SignedDuration::from_hours(2);
        match self {
            Self::Memory(log) => {
                log.set_time(log.stamp().timestamp.parse::<jiff::Timestamp>().unwrap() + hours)
            }
            Self::Dynamo(dynamo) => {
                return Arc::new(
                    dynamo
                        .open()
                        .with_clock(move || jiff::Timestamp::now() + hours),
                );
            }
            Self::Postgres(postgres) => {
                postgres.run("UPDATE $E__evt_fs_markers SET expires_at = expires_at - interval '2 hours'").await;
            }
        }
        self.open().await
    }

    /// An extra write that takes a name, if nobody has.
    pub async fn take_name(&self, name: &str) -> Extra {
        match self {
            Self::Memory(_) => Extra::memory(name, None, Some("taken")),
            Self::Dynamo(_) => {
                let put = (Put::builder().table_name(TABLE))
                    .item("pk", AttributeValue::S(format!("SYSTEM#APP#{name}")))
                    .item("sk", AttributeValue::N("1".into()))
                    .condition_expression("attribute_not_exists(pk)");
                Extra::dynamodb(
                    TransactWriteItem::builder()
                        .put(put.build().unwrap())
                        .build(),
                )
            }
            Self::Postgres(postgres) => {
                postgres
                    .run("CREATE TABLE IF NOT EXISTS $E_names (name text PRIMARY KEY)")
                    .await;
                let sql = format!("INSERT INTO {}_names VALUES ($1)", postgres.events);
                Extra::sql(sql, vec![Box::new(name.to_owned())])
            }
        }
    }

    pub async fn has_name(&self, name: &str) -> bool {
        match self {
            Self::Memory(log) => log.value(name).is_some(),
            Self::Dynamo(dynamo) => dynamo.get(&format!("SYSTEM#APP#{name}"), 1).await.is_some(),
            Self::Postgres(postgres) => {
                postgres
                    .value(&format!(
                        "SELECT EXISTS (SELECT FROM $E_names WHERE name = '{name}')"
                    ))
                    .await
            }
        }
    }

    pub async fn remove_event(&self, id: &str, sequence: i64) {
        match self {
            Self::Memory(log) => drop(log.remove_event(&id.into(), at(sequence))),
            Self::Dynamo(dynamo) => dynamo.delete(id, sequence).await,
            Self::Postgres(postgres) => {
                let row = format!("entity_id = '{id}' AND sequence = {sequence}");
                postgres.run(&format!("DELETE FROM $E WHERE {row}")).await;
            }
        }
    }

    pub async fn corrupt_event(&self, id: &str, sequence: i64) {
        match self {
            Self::Memory(log) => drop(log.corrupt_event(&id.into(), at(sequence))),
            Self::Dynamo(dynamo) => dynamo.put(id, sequence, json!({"metadata": "[]"})).await,
            Self::Postgres(postgres) => {
                let row = format!("entity_id = '{id}' AND sequence = {sequence}");
                postgres
                    .run(&format!("UPDATE $E SET metadata = '[]' WHERE {row}"))
                    .await;
            }
        }
    }

    pub async fn set_head(&self, id: &str, head: Option<i64>) {
        match (self, head) {
            (Self::Memory(_), _) => panic!("a head in memory cannot drift"),
            (Self::Dynamo(dynamo), None) => dynamo.delete(id, -1).await,
            (Self::Dynamo(dynamo), Some(head)) => dynamo.put(id, -1, json!({"head": head})).await,
            (Self::Postgres(postgres), _) => {
                let heads = "$E__evt_stream_heads";
                postgres
                    .run(&format!("DELETE FROM {heads} WHERE entity_id = '{id}'"))
                    .await;
                if let Some(head) = head {
                    let row = format!("('{id}', 'account', {head})");
                    postgres
                        .run(&format!("INSERT INTO {heads} VALUES {row}"))
                        .await;
                }
            }
        }
    }

    /// Replaces the manifest of an initialized store.
    pub async fn set_features(&self, version: i64, features: &str) {
        match self {
            Self::Memory(_) => panic!("only our own writers share a log in memory"),
            Self::Dynamo(dynamo) => dynamo.set_features(version, features).await,
            Self::Postgres(postgres) => {
                let values = format!("version = {version}, features = '{features}'");
                postgres
                    .run(&format!("UPDATE $E__evt_features SET {values}"))
                    .await;
            }
        }
    }

    /// Takes the rebuild lock with a lease that ran out long ago, or releases it.
    pub async fn set_rebuilding(&self, is_locked: bool) {
        match (self, is_locked) {
            (Self::Memory(_), _) => panic!("only our own writers share a log in memory"),
            (Self::Dynamo(dynamo), true) => {
                let lock = json!({"owner": "evt", "generation": 1, "leaseExpiresAt": 1});
                dynamo.put("SYSTEM#REBUILD", 0, lock).await;
            }
            (Self::Dynamo(dynamo), false) => dynamo.delete("SYSTEM#REBUILD", 0).await,
            (Self::Postgres(postgres), true) => {
                postgres
                    .run("INSERT INTO $E__evt_rebuild_lock VALUES (0, 'evt', 1, 'epoch')")
                    .await;
            }
            (Self::Postgres(postgres), false) => {
                postgres.run("TRUNCATE $E__evt_rebuild_lock").await
            }
        }
    }
}
