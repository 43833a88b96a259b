//! `setup`, `append` and `read`.

use foldstream_local::{Fault, Stack, When};
use foldstream_shop::application;

use crate::{Ran, Variables, event, run, sample, start};

fn scans(id: &str, count: usize) -> String {
    (1..=count)
        .map(|n| event(id, "parcel:scanned", &format!(r#"{{"place":"{n}"}}"#)))
        .collect()
}

/// Checks that the stream holds `scans(id, count)`, each once and in order.
fn assert_scans(variables: &Variables, id: &str, count: usize) {
    let lines = run(variables, &["read", id], "").json_lines();
    let places: Vec<_> = lines
        .iter()
        .map(|line| line["payload"]["place"].clone())
        .collect();
    assert_eq!(
        places,
        (1..=count).map(|n| n.to_string()).collect::<Vec<_>>()
    );
}

fn history_keeps_its_metadata(variables: &Variables) {
    let with = |metadata: &str| {
        event(
            "old",
            "note:made",
            &format!(r#"{{}},"metadata":{metadata}"#),
        )
    };
    let file = with(
        r#"{"timestamp":"2019-05-06T09:08:09.5+02:00","principalId":"u-1","causationId":"x:1"}"#,
    ) + &with(r#"{"timestamp":""}"#)
        + &with(r#"{"extensions":{"foldstream.sealed":"true"}}"#);
    run(variables, &["append", "-"], file.clone() + &with("null"))
        .fails_with("line 4: the event on line 3 has sealed");
    run(variables, &["append", "-"], file).ok();
    let read = |id| run(variables, &["read", id, "--metadata"], "");
    let [first, second, third] =
        [0, 1, 2].map(|at| read("old").json_lines()[at]["metadata"].clone());
    assert_eq!(
        [
            &first["timestamp"],
            &first["principalId"],
            &first["causationId"]
        ],
        ["2019-05-06T07:08:09Z", "u-1", "x:1"]
    );
    assert!(second["timestamp"] == "" && third["timestamp"] != "" && third["commitId"] != "");

    let copy = read("old").ok().replace(r#""old""#, r#""older""#);
    run(variables, &["append", "-"], &copy).ok();
    assert_eq!(read("older").ok(), copy);
    run(
        variables,
        &["append", "-"],
        event("older", "note:made", "{}"),
    )
    .fails_with("sealed");
}

/// What must hold on either back end, starting from an empty log.
fn set_up_append_and_read(variables: &Variables) {
    assert!(
        run(variables, &["setup"], "")
            .ok()
            .contains("order, parcel, payment")
    );
    assert!(run(variables, &["setup"], "").ok().contains("already"));
    let day = run(variables, &["append", &sample("shop-day.jsonl")], "").ok();
    assert_eq!(day, "Appended 12 events to 6 streams.\n");

    let payload = r#"{"z":1.10,"big":12345678901234567890123456789012345678,"s":"é\u0000"}"#;
    run(
        variables,
        &["append", "-"],
        event("order-3", "order:noted", payload),
    )
    .ok();
    let printed = run(variables, &["read", "order-3"], "").ok();
    let third = format!(
        r#"{{"entityId":"order-3","sequence":3,"entityType":"order","type":"order:noted","payload":{payload}}}"#
    );
    assert_eq!(printed.lines().nth(2), Some(&*third));

    // What `read` prints can be appended elsewhere, but not a second time.
    let copy = printed.replace("order-3", "copy");
    run(variables, &["append", "-"], &copy).ok();
    run(variables, &["append", "-"], &copy)
        .fails_with("line 1: `sequence` is 1, but this would be event 4");
    assert_eq!(run(variables, &["read", "copy"], "").ok(), copy);

    history_keeps_its_metadata(variables);

    let clash = scans("new", 150) + &scans("order-1", 1);
    run(variables, &["append", "-"], clash)
        .fails_with(r#"line 151: "order-1" has the entity type "parcel" here"#);
    run(variables, &["append", "-"], scans("new", 150) + "{").fails_with("line 151");
    assert_scans(variables, "new", 0);
    run(variables, &["append", "-"], scans("new", 150)).ok();
    assert_scans(variables, "new", 150);
}

#[tokio::test]
async fn the_log_commands_work_on_dynamodb() {
    let stack = Stack::before_setup(application()).await.unwrap();
    run(&stack.variables(), &["append", "-"], scans("p", 1)).fails_with("setup");
    set_up_append_and_read(&stack.variables());
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn the_log_commands_and_backfill_work_on_postgres() {
    let (url, _) = crate::new_database().await;

    // No AWS setting is needed until rows are written.
    let mut variables = Variables::from([("EVENTS_DATABASE_URL".into(), url)]);
    set_up_append_and_read(&variables);
    let stack = Stack::start(application()).await.unwrap();
    variables.extend(stack.variables());
    run(&variables, &["backfill", "parcel-position"], "").ok();
    let rows = stack
        .rows()
        .await
        .unwrap()
        .into_iter()
        .filter_map(|row| row.json);
    let expected = [
        r#"{"parcelId":"new","place":"150"}"#,
        r#"{"parcelId":"parcel-1","place":"York"}"#,
    ];
    assert_eq!(rows.collect::<Vec<_>>(), expected);

    let registered = event(
        "c",
        "customer:registered",
        r#"{"name":"Ada","email":"ada@example.com"}"#,
    );
    run(&variables, &["append", "-"], registered).ok();
    assert!(
        run(&variables, &["erase", "c", "--yes"], "")
            .ok()
            .contains("VACUUM")
    );
    for arguments in [&["read", "c"][..], &["get", "customers", "c"]] {
        assert!(
            run(&variables, arguments, "")
                .ok()
                .contains(r#""email":"","name":"""#)
        );
    }
    assert_eq!(
        run(&variables, &["erase", "--list", "--json"], "").json_lines()[0]["finished"],
        true
    );
}

#[tokio::test]
async fn large_events_and_many_streams_are_split_into_transactions_that_fit() {
    let stack = Stack::start(application()).await.unwrap();
    let large = event(
        "large",
        "blob:stored",
        &format!("\"{}\"", "x".repeat(370_000)),
    );
    let file = large.repeat(11)
        + &(0..60)
            .map(|n| scans(&format!("p{n}"), 1))
            .collect::<String>();
    stack.services().reset_counts();
    assert_eq!(
        run(&stack.variables(), &["append", "-"], file).ok(),
        "Appended 71 events to 61 streams.\n"
    );
    assert_eq!(stack.services().counts().operation("TransactWriteItems"), 3);
}

#[tokio::test]
async fn a_failed_append_says_how_to_carry_on_without_repeats() {
    let stack = Stack::start(application()).await.unwrap();
    let (variables, file) = (stack.variables(), scans("p", 200));
    let transactions = || When::operation("TransactWriteItems");
    stack
        .services()
        .inject(transactions().times(3), Fault::LoseReply);
    stack.services().inject(
        transactions().always(),
        Fault::Error("AccessDeniedException"),
    );
    let failed = run(&variables, &["append", "-"], &file);
    stack.services().heal();
    stack
        .services()
        .inject(transactions().times(2), Fault::Conflict);
    let resumed = carry_on(&variables, &failed, &file);
    assert_eq!(resumed, "Appended 103 events to 1 stream.\n");
    assert_scans(&variables, "p", 200);
}

#[tokio::test]
async fn a_transaction_in_doubt_that_did_not_go_in_is_written_on_resuming() {
    let stack = Stack::start(application()).await.unwrap();
    let (variables, file) = (stack.variables(), scans("p", 200));
    let later = When::operation("TransactWriteItems").after(1).always();
    stack.services().inject(later, Fault::Unavailable);
    let failed = run(&variables, &["append", "-"], &file);
    assert!(
        failed.err.contains("--skip 97 --doubt 98:"),
        "{}",
        failed.err
    );
    stack.services().heal();
    carry_on(&variables, &failed, &file);
    assert_scans(&variables, "p", 200);
}

/// Appends again, with the arguments that end the failed run's message.
fn carry_on(variables: &Variables, failed: &Ran, file: &str) -> String {
    let advice = &failed.err[failed.err.find("--skip").expect(&failed.err)..];
    let arguments = ["append", "-"].into_iter().chain(advice.split_whitespace());
    run(variables, &arguments.collect::<Vec<_>>(), file).ok()
}

#[cfg(unix)]
#[tokio::test]
async fn an_interrupted_append_finishes_its_transaction_and_says_what_it_wrote() {
    let stack = Stack::start(application()).await.unwrap();
    let hold = stack.services().hold(When::operation("TransactWriteItems"));
    let child = start(&stack.variables(), &["append", "-"], scans("p", 200));
    hold.reached(1).await;
    let signal = format!("kill -INT {}", child.id());
    assert!(
        std::process::Command::new("sh")
            .args(["-c", &signal])
            .status()
            .unwrap()
            .success()
    );
    hold.release();
    Ran::of(child).fails_with("carry on from line 98 with --skip 97");
    assert_scans(&stack.variables(), "p", 97);
}

#[tokio::test]
async fn an_append_that_is_overtaken_goes_after_the_other_writer() {
    let stack = Stack::start(application()).await.unwrap();
    let hold = stack.services().hold(When::operation("TransactWriteItems"));
    let second = event("p", "parcel:scanned", r#"{"place":"2"}"#);
    let child = start(&stack.variables(), &["append", "-"], second);
    hold.reached(1).await;
    run(&stack.variables(), &["append", "-"], scans("p", 1)).ok();
    hold.release();
    Ran::of(child).ok();
    assert_scans(&stack.variables(), "p", 2);
}

#[tokio::test]
async fn a_closed_pipe_ends_the_command_quietly() {
    let stack = Stack::start(application()).await.unwrap();
    run(&stack.variables(), &["append", "-"], scans("p", 1)).ok();
    let ran = crate::run_unread(&stack, &["read", "p"]);
    assert_eq!((ran.code, &*ran.err), (Some(0), ""));
}

#[tokio::test]
async fn a_missing_or_wrong_setting_is_named() {
    let stack = Stack::start(application()).await.unwrap();
    let with = |changes: &[(&str, &str)], arguments: &[&str]| {
        let mut variables = stack.variables();
        for (name, value) in changes {
            match *value {
                "" => variables.remove(*name),
                value => variables.insert((*name).into(), value.into()),
            };
        }
        run(&variables, arguments, "")
    };
    with(&[("EVENTS_TABLE", "")], &["read", "p"]).fails_with("EVENTS_TABLE is not set");
    with(&[("EVENTS_TABLE", "misspelt")], &["read", "p"]).fails_with("misspelt");
    with(&[("EVENTS_DATABASE_URL", "mysql://x")], &["setup"]).fails_with("EVENTS_DATABASE_URL");
    with(
        &[("AWS_REGION", ""), ("AWS_DEFAULT_REGION", "")],
        &["setup"],
    )
    .fails_with("AWS_REGION");
    with(&[("VIEWS_TABLE", "")], &["backfill", "open-orders"]).fails_with("VIEWS_TABLE is not set");
    with(&[], &["backfill", "orders"]).fails_with("open-orders@1");
}
