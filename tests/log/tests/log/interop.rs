//! One store, shared with evt's own Rust crate, which is used only through its public API.

use foldstream_log::rekey::Rekey;
use foldstream_log::{DynamoLog, EventLog, KeySpace, ManifestChange, Once, Read, Repository};
use futures::future::join_all;
use photon_evt::EventSequence;
use photon_evt::dynamodb::DynamoRepository;
use photon_evt::postgres::PostgresRepository;
use serde::{Deserialize, Serialize};

use crate::sample::*;
use crate::store::{Dynamo, Postgres, Store, TABLE, database_url};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deposited {
    cents: i64,
}

photon_evt::domain_events! {
    #[derive(Clone, Debug, PartialEq)]
    pub enum TheirEvent {
        Deposited(Deposited) => ("account:deposited", 1),
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct TheirAccount {
    cents: i64,
}

impl photon_evt::Aggregate for TheirAccount {
    type Command = i64;
    type Event = TheirEvent;
    type Error = std::convert::Infallible;
    type Services = ();

    const TYPE: &'static str = ACCOUNT;

    async fn handle(&self, cents: i64, (): &()) -> Result<Vec<TheirEvent>, Self::Error> {
        Ok(vec![Deposited { cents }.into()])
    }

    fn apply(&mut self, TheirEvent::Deposited(deposited): TheirEvent) {
        self.cents += deposited.cents;
    }
}

type Evt<R> = photon_evt::Store<TheirAccount, R>;

fn evt_on_postgres(postgres: &Postgres) -> PostgresRepository {
    let manager =
        deadpool_postgres::Manager::new(database_url().parse().unwrap(), tokio_postgres::NoTls);
    let pool = deadpool_postgres::Pool::builder(manager)
        .max_size(8)
        .build()
        .unwrap();
    PostgresRepository::new(pool)
        .with_tables(&postgres.events, &postgres.snapshots)
        .unwrap()
}

/// Which side sets the store up.
#[derive(Clone, Copy, PartialEq)]
enum Founder {
    Us,
    Evt,
}

async fn share(store: &Store, founder: Founder) {
    let log = store.open().await;
    if founder == Founder::Us {
        assert!(log.initialize().await.unwrap());
    }
    match store {
        Store::Dynamo(dynamo) => {
            let evt = DynamoRepository::new(dynamo.services.dynamodb(), TABLE);
            assert_eq!(evt.initialize().await.unwrap(), founder == Founder::Evt);
            work_together(log, Evt::new(evt, ())).await;
        }
        Store::Postgres(postgres) => {
            let evt = evt_on_postgres(postgres);
            if founder == Founder::Evt {
                evt.ensure_schema().await.unwrap();
            }
            assert_eq!(evt.initialize().await.unwrap(), founder == Founder::Evt);
            work_together(log, Evt::new(evt, ())).await;
        }
        Store::Memory(_) => panic!("only our own writers share a log in memory"),
    }
}

on_databases!(evt_works_in_our_store, we_work_in_evts_store);

async fn evt_works_in_our_store(store: &Store) {
    share(store, Founder::Us).await;
}

async fn we_work_in_evts_store(store: &Store) {
    share(store, Founder::Evt).await;
}

async fn work_together<R: photon_evt::Repository>(log: std::sync::Arc<dyn EventLog>, evt: Evt<R>) {
    let accounts = Repository::<Account>::new(log.clone()).with_retry(PERSISTENT);
    append_in_turn(&*log, &accounts, &evt).await;
    race(&*log, &accounts, &evt).await;
    load_each_others_compacted_streams(&*log, &accounts, &evt).await;
    meet_the_life_cycle(&*log, &accounts, &evt).await;
    read_an_erased_stream(&*log, &evt).await;
    honour_each_others_manifest(&*log, &evt).await;
}

/// evt goes on from rewritten events, without the snapshot that it made.
async fn read_an_erased_stream<R: photon_evt::Repository>(log: &dyn EventLog, evt: &Evt<R>) {
    let id = "erased".into();
    for _ in 0..6 {
        evt_deposits(evt, "erased", 10).await;
    }
    let record = foldstream_log::Erasure::new("erased", jiff::Timestamp::now(), at(6));
    log.record_erasure(&record).await.unwrap();
    for old in log.read_all(Read::new("erased")).await.unwrap() {
        let mut new = old.clone();
        new.payload = deposit(1).payload;
        assert!(log.rewrite_event(&old, &new).await.unwrap());
    }
    assert!(log.replace_snapshot(&id, 1, None).await.unwrap());
    for _ in 0..5 {
        evt_deposits(evt, "erased", 100).await;
    }
    assert_eq!(evt.load("erased").await.unwrap().aggregate().cents, 506);
    assert_same(log, evt, "erased").await;
}

async fn assert_evt_fails<R: photon_evt::Repository>(evt: &Evt<R>, id: &str) {
    let result = evt
        .execute(id, 1, photon_evt::Metadata::new("eu-west-2"))
        .await;
    assert!(result.is_err_and(|error| !error.is_retryable()), "{id}");
}

/// evt passes over markers, cannot write past a seal, and takes no packed state for an empty one.
async fn meet_the_life_cycle<R: photon_evt::Repository>(
    log: &dyn EventLog,
    accounts: &Repository<Account>,
    evt: &Evt<R>,
) {
    log.append(append("sealed", 1).once(Once::new("c1")))
        .await
        .unwrap();
    evt_deposits(evt, "sealed", 10).await;
    log.append(append("sealed", 100).seal()).await.unwrap();
    assert_evt_fails(evt, "sealed").await;
    assert_eq!(evt.load("sealed").await.unwrap().aggregate().cents, 111);
    assert_same(log, evt, "sealed").await;

    let mut loaded = accounts.load("sealed").await.unwrap();
    loaded.state.notes = "x".repeat(1000);
    accounts
        .clone()
        .with_packing_above(0)
        .save_snapshot(&mut loaded)
        .await
        .unwrap();
    assert!(evt.load("sealed").await.is_err());
}

#[tokio::test]
async fn evt_cannot_fork_a_stream_that_has_moved() {
    let (dynamo, log) = Dynamo::initialized().await;
    let evt_on = |table| Evt::new(DynamoRepository::new(dynamo.services.dynamodb(), table), ());
    let (old, new, id) = (evt_on(TABLE), evt_on("events-2"), "a".into());
    DynamoLog::new(dynamo.services.dynamodb(), "events-2")
        .create_table()
        .await
        .unwrap();
    for _ in 0..6 {
        evt_deposits(&old, "a", 1).await;
    }
    let rekey = Rekey::new(&log, KeySpace::new("events-2")).unwrap();
    rekey.move_stream(&id).await.unwrap();
    assert_evt_fails(&old, "a").await;
    assert_eq!(old.load("a").await.unwrap().aggregate().cents, 6);
    rekey.delete_source(&id).await.unwrap();
    assert_evt_fails(&old, "a").await;
    assert_eq!(old.load("a").await.unwrap().aggregate().cents, 0);

    evt_deposits(&new, "a", 10).await;
    assert_eq!(new.load("a").await.unwrap().aggregate().cents, 16);
    assert_same(&log, &new, "a").await;
}

async fn evt_deposits<R: photon_evt::Repository>(evt: &Evt<R>, id: &str, cents: i64) {
    let metadata = photon_evt::Metadata::new("eu-west-2")
        .with_command_id(format!("<{}>", ulid::Ulid::generate()))
        .with_origin("till", "é")
        .with_trace([("traceparent", "00-1")])
        .with_extension("k", "\u{2028}");
    while let Err(error) = evt.execute(id, cents, metadata.clone()).await {
        assert!(error.is_retryable(), "{error}");
    }
}

/// Both sides read the same events, down to the last byte of their JSON.
async fn assert_same<R: photon_evt::Repository>(log: &dyn EventLog, evt: &Evt<R>, id: &str) {
    let theirs = evt.repository().events(&id.into()).await.unwrap();
    let theirs: Vec<_> = theirs
        .iter()
        .map(|e| String::from_utf8(e.to_json().unwrap()).unwrap())
        .collect();
    let ours = log.read_all(Read::new(id)).await.unwrap();
    assert_eq!(
        ours.iter().map(|event| event.to_json()).collect::<Vec<_>>(),
        theirs
    );
}

async fn append_in_turn<R: photon_evt::Repository>(
    log: &dyn EventLog,
    accounts: &Repository<Account>,
    evt: &Evt<R>,
) {
    // The snapshot at 5 is evt's and the one at 10 ours, so the chain of counters changes hands.
    let id = "in turn: <é>";
    for _ in 0..8 {
        evt_deposits(evt, id, 1).await;
        accounts
            .execute(id, &Command::Deposit(vec![100]))
            .await
            .unwrap();
    }
    assert_eq!(stored(log, id).await, (1..=16).collect::<Vec<_>>());
    assert_same(log, evt, id).await;
    assert_eq!(evt.load(id).await.unwrap().aggregate().cents, 808);
    assert_eq!(accounts.load(id).await.unwrap().state.cents, 808);

    let ours = log.read_snapshot(&id.into()).await.unwrap().unwrap();
    let theirs = evt
        .repository()
        .snapshot(&id.into())
        .await
        .unwrap()
        .unwrap();
    assert_eq!(
        (ours.counter, ours.to_json().into_bytes()),
        (3, theirs.to_json().unwrap())
    );
}

async fn race<R: photon_evt::Repository>(
    log: &dyn EventLog,
    accounts: &Repository<Account>,
    evt: &Evt<R>,
) {
    // Each deposit is its own bit, so the sum shows a lost or repeated one.
    let theirs = join_all((0..6).map(|bit| evt_deposits(evt, "race", 1 << bit)));
    let ours = join_all((6..12).map(async |bit| {
        accounts
            .execute("race", &Command::Deposit(vec![1 << bit]))
            .await
            .unwrap();
    }));
    tokio::join!(theirs, ours);

    assert_eq!(stored(log, "race").await, (1..=12).collect::<Vec<_>>());
    assert_same(log, evt, "race").await;
    assert_eq!(accounts.load("race").await.unwrap().state.cents, 0xfff);
    assert_eq!(evt.load("race").await.unwrap().aggregate().cents, 0xfff);
}

async fn load_each_others_compacted_streams<R: photon_evt::Repository>(
    log: &dyn EventLog,
    accounts: &Repository<Account>,
    evt: &Evt<R>,
) {
    accounts
        .execute("ours", &Command::Deposit(vec![1; 7]))
        .await
        .unwrap();
    assert_eq!(log.compact(&"ours".into(), at(7)).await.unwrap(), 7);
    evt_deposits(evt, "ours", 1).await;
    let loaded = evt.load("ours").await.unwrap();
    assert_eq!(
        (loaded.aggregate().cents, loaded.sequence()),
        (8, EventSequence(8))
    );

    for _ in 0..6 {
        evt_deposits(evt, "theirs", 1).await;
    }
    assert_eq!(
        evt.repository()
            .compact_below(&"theirs".into(), EventSequence(5))
            .await
            .unwrap(),
        5
    );
    let done = accounts
        .execute("theirs", &Command::Deposit(vec![1]))
        .await
        .unwrap();
    assert_eq!(
        (done.state.cents, stored(log, "theirs").await),
        (7, vec![6, 7])
    );
}

async fn honour_each_others_manifest<R: photon_evt::Repository>(log: &dyn EventLog, evt: &Evt<R>) {
    let (evt, declare) = (
        evt.repository(),
        ManifestChange::AddHistoryDependent(vec![ACCOUNT.into()]),
    );
    log.change_manifest(&declare).await.unwrap();
    evt.declare_history_dependent(&["parcel".into()])
        .await
        .unwrap();

    let both = [ACCOUNT, "parcel"].map(String::from).into();
    assert_eq!(log.manifest().await.unwrap().history_dependent, both);
    let error = evt
        .compact_below(&"race".into(), EventSequence(5))
        .await
        .unwrap_err();
    assert!(
        matches!(error, photon_evt::Error::HistoryDependentProjection { .. }),
        "{error}"
    );
}

/// evt's command outcomes and views are no part of the log, and it creates those tables itself.
#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn our_tables_are_defined_as_evts_are() {
    let postgres = Postgres::empty().await;
    let describe = async || -> Vec<String> {
        let definitions = "SELECT array_agg(line ORDER BY line) FROM (
                SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type,
                                 is_nullable, column_default)
                FROM information_schema.columns WHERE starts_with(table_name, '$E')
                UNION ALL SELECT indexdef FROM pg_indexes WHERE starts_with(tablename, '$E')
                UNION ALL SELECT conrelid::regclass || pg_get_constraintdef(oid)
                FROM pg_constraint WHERE starts_with(conname, '$E')
            ) AS lines (line) WHERE line !~ '__evt_(command_outcomes|views)'";
        postgres.value(definitions).await
    };
    postgres.open().await.initialize().await.unwrap();
    let ours = describe().await;
    postgres
        .run(
            "DROP TABLE $E, $E_snapshots, $E__evt_stream_heads, $E__evt_features,
                        $E__evt_rebuild_lock, $E__evt_rebuild_generation",
        )
        .await;
    evt_on_postgres(&postgres).ensure_schema().await.unwrap();
    assert_eq!(ours, describe().await);
}
