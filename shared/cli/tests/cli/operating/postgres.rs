//! The relay and the mirror.

use foldstream_local::Hosting;
use foldstream_shop::application;
use tokio_postgres::Client;

use super::*;
use crate::{new_database, sample};

async fn text_of(client: &Client, sql: &str) -> String {
    client.query_one(sql, &[]).await.unwrap().get(0)
}

async fn on_postgres() -> (Stack, Variables, Client) {
    let (url, client) = new_database().await;
    let stack = Stack::start_on(
        application(),
        &Hosting::default().database(&url).mirror(&url),
    )
    .await
    .unwrap();
    let variables = stack.variables();
    (stack, variables, client)
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn the_relay_is_installed_and_removed_on_request_and_never_with_a_silent_loss() {
    let variables = Variables::from([("EVENTS_DATABASE_URL".into(), new_database().await.0)]);
    assert!(!cli(&variables, "setup").ok().contains("relay"));
    assert!(
        cli(&variables, "setup --relay")
            .ok()
            .contains("Installed the relay's queue")
    );
    assert!(
        cli(&variables, "setup --relay")
            .ok()
            .contains("already installed")
    );
    append(&variables, [placed("o")]);
    cli(&variables, "setup --remove-relay").fails_with("holds 1 unpublished event");
    assert!(
        cli(&variables, "setup --remove-relay --force")
            .ok()
            .contains("1 event unpublished")
    );
    assert!(
        cli(&variables, "setup --remove-relay")
            .ok()
            .contains("has no relay queue")
    );
}

#[tokio::test]
async fn without_their_databases_the_commands_say_what_to_set() {
    let variables = Stack::start(application()).await.unwrap().variables();
    cli(&variables, "setup --relay").fails_with("the relay is for a log in PostgreSQL");
    cli(&variables, "mirror --load").fails_with("MIRROR_DATABASE_URL is not set");
    let invoke = |function, file| run(&Variables::new(), &["invoke", function, &sample(file)], "");
    invoke("relay", "relay/schedule.json").fails_with("give --database");
    invoke("mirror", "mirror/row-changed.json").fails_with("give --mirror-database");
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn status_and_doctor_show_the_queues_depth_and_age() {
    let (mut stack, variables, client) = on_postgres().await;
    append(&variables, [placed("o"), added("o")]);
    let older = "UPDATE evt_events__evt_fs_relay SET queued_at = now() - interval '1 hour'";
    client.batch_execute(older).await.unwrap();
    let relay = status_of(&variables, "relay");
    assert_eq!(
        columns(std::slice::from_ref(&relay), &["state", "depth"]),
        ["stuck 2"]
    );
    assert!(relay["ageSeconds"].as_u64() >= Some(3_600));
    cli(&variables, "status --check").fails_with("stuck: relay");
    let doctor = cli(&variables, "doctor");
    assert!(
        doctor
            .out
            .contains("2 events in its queue, the oldest for 1h"),
        "{}",
        doctor.out
    );
    doctor.fails_with("found 1 problem");

    stack.run_until_quiet().await.unwrap();
    cli(&variables, "status --check").ok();
    assert!(cli(&variables, "doctor").ok().contains("views stream"));
    let mut variables = variables;
    variables.insert(
        "MIRROR_DATABASE_URL".into(),
        format!("{}_gone", variables["MIRROR_DATABASE_URL"]),
    );
    cli(&variables, "status --check").fails_with("the mirror, which could not be checked");
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn the_mirror_is_verified_loaded_and_reached_by_a_rebuild_and_an_erasure() {
    let (mut stack, variables, client) = on_postgres().await;
    let customer = event(
        "c",
        "customer:registered",
        r#"{"name":"Lovelace","email":"l@example.com"}"#,
    );
    append(&variables, [placed("o"), added("o"), customer]);
    stack.run_until_quiet().await.unwrap();
    let total = "SELECT data->>'totalCents' FROM open_orders_v1";
    assert_eq!(text_of(&client, total).await, "10");
    cli(&variables, "verify open-orders --mirror").ok();

    client
        .batch_execute("DELETE FROM foldstream_rows; UPDATE foldstream_views SET is_loaded = false")
        .await
        .unwrap();
    let found = failing_json(cli(
        &variables,
        "verify open-orders --mirror --grace 0 --json",
    ));
    assert_eq!(columns(&found, &["kind"]), ["missing", "summary"]);
    assert_eq!(
        status_of(&variables, "mirror open_orders_v1")["state"],
        "behind"
    );
    assert_eq!(
        cli(&variables, "mirror --load open-orders").ok(),
        "Loaded 1 view: 1 row read, 1 written.\n"
    );
    assert_eq!(
        cli(&variables, "mirror --load").ok(),
        "Loaded 6 views: 4 rows read, 3 written.\n"
    );
    assert_eq!(
        columns(&cli(&variables, "mirror --json").json_lines(), &["state"]),
        ["ok"; 6]
    );

    set(&stack, row("row#open-orders#1#o"), "totalCents", number(99)).await;
    stack.run_until_quiet().await.unwrap();
    assert_eq!(text_of(&client, total).await, "99");
    cli(&variables, "rebuild open-orders o --yes").ok();
    let everything = "SELECT string_agg(it::text, '') FROM foldstream_rows AS it";
    assert!(text_of(&client, everything).await.contains("Lovelace"));
    assert!(
        cli(&variables, "erase c --yes")
            .ok()
            .contains("the mirror: once it has the rebuilt rows")
    );
    stack.run_until_quiet().await.unwrap();
    assert_eq!(text_of(&client, total).await, "10");
    assert!(!text_of(&client, everything).await.contains("Lovelace"));
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn only_a_view_that_the_application_does_not_mirror_is_dropped() {
    let (_stack, variables, client) = on_postgres().await;
    let old = "CREATE VIEW old_v1 AS SELECT 1; CREATE VIEW old_v2 AS SELECT 1;
        INSERT INTO foldstream_views VALUES ('old_v1', 'old', 1, true), ('old_v2', 'old', 2, true)";
    client.batch_execute(old).await.unwrap();
    let left = "SELECT count(*)::text FROM pg_views WHERE viewname LIKE 'old%'";
    cli(&variables, "mirror --drop open-orders@1 --yes")
        .fails_with("take that out and deploy first");
    cli(&variables, "mirror --drop old@3 --yes").fails_with("has no view of old@3");
    cli(&variables, "mirror --drop old@1").fails_with("Add --yes");
    cli(&variables, "mirror --drop old@1 --dry-run").ok();
    assert_eq!(text_of(&client, left).await, "2");
    cli(&variables, "mirror --drop old@1 --yes").ok();
    cli(&variables, "drop old@2 --yes").ok();
    assert_eq!(text_of(&client, left).await, "0");
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn their_sample_events_run_but_not_on_a_database_that_a_deployed_stack_may_use() {
    let (url, client) = new_database().await;
    let invoke = |function, file, flag, url| {
        let arguments = [
            "invoke",
            function,
            &sample(file),
            flag,
            url,
            "--log",
            &sample("shop-day.jsonl"),
            "--json",
        ];
        run(&Variables::new(), &arguments, "")
    };
    let lines = invoke("relay", "relay/schedule.json", "--database", &url).json_lines();
    let envelopes = lines.iter().filter(|it| it["kind"] == "envelope").count();
    assert_eq!(
        text_of(&client, "SELECT count(*)::text FROM evt_events").await,
        envelopes.to_string()
    );
    assert!(envelopes > 0 && lines[0]["response"]["finished"] == envelopes);
    invoke(
        "mirror",
        "mirror/row-changed.json",
        "--mirror-database",
        &url,
    )
    .ok();
    assert_eq!(
        text_of(&client, "SELECT key FROM open_orders_v1").await,
        "order-1"
    );

    let deployed = new_database().await.0;
    cli(
        &Variables::from([("EVENTS_DATABASE_URL".into(), deployed.clone())]),
        "setup --relay",
    )
    .ok();
    invoke("relay", "relay/schedule.json", "--database", &deployed)
        .fails_with("may be a deployed stack's");
    client
        .batch_execute("UPDATE foldstream_mirror_owner SET stack = 'production'")
        .await
        .unwrap();
    invoke(
        "mirror",
        "mirror/row-changed.json",
        "--mirror-database",
        &url,
    )
    .fails_with(r#"in use by "production""#);
}
