//! The mirror, on a real PostgreSQL server.

mod views;

use std::collections::BTreeMap;
use std::time::Duration;

use aws_sdk_dynamodb::types::{StreamSpecification, StreamViewType};
use foldstream_lambda::{Mirror, MirrorCopy, prepare};
use foldstream_local::{Fault, StreamPoller, When};
use foldstream_log::Event;
use foldstream_projection::{Application, Feed};
use foldstream_shop::application;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{database::*, payloads::*, world::*};

/// By view and key.
type Rows = BTreeMap<(String, String), Value>;

struct Site {
    database: Database,
    world: World,
    stream: StreamPoller,
}

impl Site {
    async fn new() -> Self {
        let (database, mut world) = (Database::new().await, World::new().await);
        world.set("MIRROR_DATABASE_URL", &database.url);
        let stream = StreamSpecification::builder()
            .stream_enabled(true)
            .stream_view_type(StreamViewType::NewImage);
        let update = world.services.dynamodb().update_table().table_name("views");
        update
            .stream_specification(stream.build().unwrap())
            .send()
            .await
            .unwrap();
        let stream = StreamPoller::new(&world.services, "views").unwrap();
        Self {
            database,
            world,
            stream,
        }
    }

    /// Appends and folds each event alone, and gives the views table's new records.
    async fn fold(&mut self, events: &[Event]) -> Vec<Value> {
        let functions = [
            self.world.projector(Feed::Projector).await,
            self.world.projector(Feed::Subscriber).await,
        ];
        for event in events {
            self.world.store(std::slice::from_ref(event)).await;
            for function in &functions {
                assert_eq!(
                    failures(function.handle(&stream_batch([event]), deadline()).await),
                    NONE
                );
            }
        }
        self.stream.take_records().unwrap()
    }

    async fn mirror(&self, application: Application) -> Mirror {
        Mirror::new(application, &self.world.wiring())
            .await
            .unwrap()
    }

    async fn copy(&self) -> MirrorCopy {
        MirrorCopy::open(&application(), &self.world.wiring())
            .await
            .unwrap()
    }

    async fn deliver(&self, records: &[Value]) {
        let mirror = self.mirror(application()).await;
        assert_eq!(
            failures(mirror.handle(&batch(records.to_vec()), deadline()).await),
            NONE
        );
    }

    /// What the views should show, from the table's items and none of the mirror's code.
    async fn in_table(&self) -> Rows {
        let mut rows = Rows::new();
        for mut item in self.world.items_with("_revision").await {
            if item["sk"] == "row" && item.get("_removed").is_none() {
                let place = Vec::from_iter(item["pk"].as_str().unwrap().split('#'));
                let view = format!("{}_v{}", place[1].replace('-', "_"), place[2]);
                let key = item["_key"].as_str().unwrap().to_owned();
                item.as_object_mut()
                    .unwrap()
                    .retain(|name, _| !name.starts_with('_') && name != "pk" && name != "sk");
                rows.insert((view, key), item);
            }
        }
        rows
    }

    async fn view_names(&self) -> Vec<String> {
        self.database
            .run("SELECT viewname FROM pg_views WHERE schemaname = 'public' ORDER BY 1")
            .await
    }

    async fn in_sql(&self) -> Rows {
        let (client, mut rows) = (connect(&self.database.url).await, Rows::new());
        for view in self.view_names().await {
            for row in client
                .query(&format!("SELECT key, data::text FROM {view}"), &[])
                .await
                .unwrap()
            {
                let earlier = rows.insert(
                    (view.clone(), row.get(0)),
                    row.get::<_, &str>(1).parse().unwrap(),
                );
                assert_eq!(earlier, None);
            }
        }
        rows
    }

    async fn assert_equal(&self, rows: usize) {
        let expected = self.in_table().await;
        assert_eq!((self.in_sql().await, expected.len()), (expected, rows));
    }
}

/// Twelve orders, of which every third has shipped and left a tombstone, with awkward keys and values.
fn orders() -> Vec<Event> {
    let long = "é".repeat(400);
    let names = [
        "'; DROP TABLE foldstream_rows; --",
        "a#b%c",
        "\"\\",
        "$1 %s",
        "{,}",
        "NULL",
        &long,
    ];
    let names = names
        .map(String::from)
        .into_iter()
        .chain((0..5).map(|it| format!("o-{it}")));
    let events = names.enumerate().flat_map(|(place, order)| {
        let mut events = vec![
            placed(&order),
            item(&order, 2, "tea"),
            item(&order, 3, "it's \u{1f375}"),
        ];
        events.extend(
            (place % 3 == 0).then(|| event(&order, 4, "order:shipped", json!({"carrier": "post"}))),
        );
        events
    });
    events.collect()
}
/// 8 open orders, 12 balances and 2 products.
const ORDER_ROWS: usize = 22;

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn it_equals_the_views_table_after_shuffled_repeated_and_interrupted_deliveries() {
    let mut site = Site::new().await;
    let records = site.fold(&orders()).await;
    let (mirrors, admin) = (
        join_all([0, 1, 2].map(|_| site.mirror(application()))).await,
        connect(&site.database.url).await,
    );
    let mut interrupted = 0;
    for seed in 0..6 {
        site.database
            .run("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
            .await;
        let mut random = fastrand::Rng::with_seed(seed);
        let mut due = Vec::from_iter(
            records
                .iter()
                .flat_map(|it| vec![it.clone(); random.usize(1..=3)]),
        );
        while !due.is_empty() {
            random.shuffle(&mut due);
            let trouble = random.u8(..8);
            if trouble == 0 {
                site.world.services.inject(
                    When::operation("BatchGetItem").always(),
                    Fault::Error("AccessDeniedException"),
                );
            }
            let deliveries = mirrors.iter().map(|mirror| {
                let part = due.split_off(due.len().saturating_sub(random.usize(1..=12)));
                let (time, dies_after) = match random.u8(..8) {
                    0 => (random.u64(..20), u64::MAX),
                    1 => (60_000, random.u64(..10)),
                    _ => (60_000, u64::MAX),
                };
                async move {
                    let payload = batch(part.clone());
                    let work =
                        mirror.handle(&payload, Instant::now() + Duration::from_millis(time));
                    match tokio::time::timeout(Duration::from_millis(dies_after), work).await {
                        Ok(Ok(response)) => {
                            let first = response.failures().next().map(String::from);
                            let is_done = |it: &Value| {
                                it["dynamodb"]["SequenceNumber"].as_str() != first.as_deref()
                            };
                            Vec::from_iter(part.into_iter().skip_while(is_done))
                        }
                        _ => part,
                    }
                }
            });
            let deliveries = join_all(Vec::from_iter(deliveries));
            let cut = async {
                let others = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()";
                if trouble == 1 {
                    tokio::time::sleep(Duration::from_millis(3)).await;
                    admin.batch_execute(others).await.unwrap();
                }
            };
            let handed_back = futures::join!(deliveries, cut).0.concat();
            interrupted += handed_back.len();
            due.extend(handed_back);
            site.world.services.heal();
        }
        site.assert_equal(ORDER_ROWS).await;
    }
    assert!(interrupted > 20, "{interrupted}");
    assert_eq!(site.world.services.accepted(DEAD_LETTERS), []);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_value_that_sql_cannot_hold_is_reported_and_holds_up_no_other_row() {
    let mut site = Site::new().await;
    let records = site
        .fold(&[scan("nul", 1, "York"), scan("checked", 1, "York")])
        .await;
    site.deliver(&records).await;
    site.database
        .run("ALTER TABLE foldstream_rows ADD CHECK (data->>'place' <> 'Atlantis')")
        .await;
    let records = site
        .fold(&[
            scan("nul", 2, "a\0b"),
            scan("checked", 2, "Atlantis"),
            scan("fine", 1, r"\u0000"),
        ])
        .await;
    site.deliver(&records).await;

    // Their older states are gone too.
    assert_eq!(
        site.database
            .run("SELECT key, data->>'place' FROM parcel_position_v1")
            .await,
        [r"fine|\u0000"]
    );
    let letters = format!("{:?}", site.world.services.accepted(DEAD_LETTERS));
    assert!(
        letters.contains("holds U+0000") && letters.contains("SQLSTATE 23514"),
        "{letters}"
    );
    let (copy, view) = (
        site.copy().await,
        &application().mirrored_views().unwrap()[2],
    );
    assert_eq!(copy.faults(view).await.unwrap().unwrap().0, 2);

    let records = site
        .fold(&[scan("nul", 3, "Leeds"), scan("checked", 3, "Hull")])
        .await;
    site.deliver(&records).await;
    site.assert_equal(3).await;
    assert_eq!(copy.faults(view).await.unwrap(), None);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_row_whose_revision_starts_again_replaces_its_older_self() {
    let mut site = Site::new().await;
    let old = site.fold(&[1, 2, 3].map(|it| scan("p", it, "York"))).await;
    site.deliver(&old).await;
    // As after a restore of the views table.
    let mut restored = old
        .into_iter()
        .find(|it| it["dynamodb"]["Keys"]["sk"]["S"] == "row")
        .unwrap();
    restored["dynamodb"]["NewImage"]["place"]["S"] = "Leeds".into();
    let item: serde_dynamo::Item =
        serde_json::from_value(restored["dynamodb"]["NewImage"].clone()).unwrap();
    let put = site
        .world
        .services
        .dynamodb()
        .put_item()
        .table_name("views");
    put.set_item(Some(item.into())).send().await.unwrap();
    site.deliver(&[restored]).await;
    assert_eq!(
        site.database
            .run("SELECT data->>'place' FROM parcel_position_v1")
            .await,
        ["Leeds"]
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_load_beside_live_traffic_mends_all_that_a_comparison_finds() {
    let mut site = Site::new().await;
    site.fold(&orders()).await;
    let (copy, views) = (site.copy().await, application().mirrored_views().unwrap());
    copy.prepare(|_| false).await.unwrap();

    // The load has read its page, and a row changes and is copied before it writes.
    let hold = site.world.services.hold_reply(When::operation("Scan"));
    let live = async {
        hold.reached(1).await;
        let records = site.fold(&[item("o-0", 4, "jam")]).await;
        site.deliver(&records).await;
        hold.release();
    };
    futures::join!(copy.load(&views, |_| ()), live).0.unwrap();
    site.assert_equal(ORDER_ROWS + 1).await;
    assert!(copy.views().await.unwrap().iter().all(|it| it.is_loaded));

    site.database.run(
        "DELETE FROM foldstream_rows WHERE key = 'o-0';
         UPDATE foldstream_rows SET revision = 1 WHERE key = 'o-1';
         UPDATE foldstream_rows SET data = '{}' WHERE key = 'o-3';
         UPDATE foldstream_rows SET revision = 99 WHERE key = 'o-4';
         INSERT INTO foldstream_rows VALUES ('row#open-orders#1#ghost', 'open-orders', 1, 'ghost', 1, '{}')",
    ).await;
    let findings = async || {
        let found = copy
            .compare(&views[0], Duration::ZERO, |_| ())
            .await
            .unwrap()
            .findings;
        let mut found = Vec::from_iter(
            found
                .into_iter()
                .map(|(row, kind, _)| format!("{row} {kind}")),
        );
        found.sort();
        found
    };
    assert_eq!(
        findings().await,
        [
            r#""ghost" extra"#,
            r#""o-0" missing"#,
            r#""o-1" behind"#,
            r#""o-3" differs"#,
            r#""o-4" differs"#
        ]
    );
    assert_eq!(copy.load(&views, |_| ()).await.unwrap().written, 9);
    assert_eq!(findings().await, NONE);
    site.assert_equal(ORDER_ROWS + 1).await;
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_record_of_another_table_is_dead_lettered() {
    let site = Site::new().await;
    site.deliver(&[insert(1, &placed("o"))]).await;
    assert_eq!(site.world.services.accepted(DEAD_LETTERS).len(), 1);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn a_constraint_that_refuses_even_a_rows_fault_holds_up_no_other() {
    for (constraint, faults) in [
        ("length(key) < 5", "1"),
        ("coalesce(length(key), 9) < 5", "0"),
    ] {
        let mut site = Site::new().await;
        site.deliver(&[]).await;
        site.database
            .run(&format!(
                "ALTER TABLE foldstream_rows ADD CHECK ({constraint})"
            ))
            .await;
        let records = site
            .fold(&[scan("too-long", 1, "York"), scan("fine", 1, "York")])
            .await;
        site.deliver(&records).await;
        assert_eq!(
            site.database
                .run("SELECT key FROM parcel_position_v1; SELECT count(fault) FROM foldstream_rows")
                .await,
            ["fine", faults]
        );
        assert_eq!(site.world.services.accepted(DEAD_LETTERS).len(), 1);
        let views = application().mirrored_views().unwrap();
        assert_eq!(
            site.copy()
                .await
                .load(&views, |_| ())
                .await
                .unwrap()
                .refused,
            1
        );
    }
}
