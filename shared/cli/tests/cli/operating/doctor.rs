use foldstream_local::{Fault, When};
use foldstream_log::ManifestChange;
use serde_json::json;

use super::*;

fn mappings(variables: &mut Variables, number: usize) {
    let mapping =
        json!({"FunctionArn": "arn:aws:lambda:us-east-1:0:function:reader", "State": "Enabled"});
    let reply = json!({"EventSourceMappings": vec![mapping; number]}).to_string();
    aws::serve(variables, "LAMBDA", move |_, _| (200, reply.clone()));
}

fn other_than_ok(lines: &[Value]) -> Vec<String> {
    let mut verdicts = columns(lines, &["verdict", "check"]);
    verdicts.retain(|verdict| !verdict.starts_with("ok "));
    verdicts
}

#[tokio::test]
async fn a_sound_stack_passes_and_what_cannot_be_seen_is_unchecked() {
    let (stack, mut variables) = delivered().await;
    stack.services().reset_counts();
    assert_eq!(
        other_than_ok(&cli(&variables, "doctor --json").json_lines()),
        ["unchecked stream readers"]
    );
    assert_eq!(writes(&stack), 0);

    mappings(&mut variables, 2);
    stack.services().inject(
        When::operation("GetTopicAttributes").always(),
        Fault::Error("AuthorizationError"),
    );
    let verdicts = other_than_ok(&cli(&variables, "doctor --json").json_lines());
    assert_eq!(
        verdicts,
        [
            "unchecked EVENTS_TOPIC_ARN",
            "unchecked EVENTS_FIFO_TOPIC_ARN"
        ]
    );
    stack
        .services()
        .inject(When::any().always(), Fault::Error("AccessDeniedException"));
    cli(&variables, "doctor").fails_with("nothing could be checked");
}

#[tokio::test]
async fn each_fault_of_a_log_and_its_destinations_is_found() {
    let (stack, mut variables) = undelivered().await;
    mappings(&mut variables, 3);
    set(&stack, ("events", "order-1", number(-1)), "head", number(2)).await;
    set(&stack, ("events", "order-2", number(-1)), "head", number(9)).await;
    delete(&stack, ("events", "parcel-1", number(1))).await;
    let payments = || vec!["payment".to_owned()];
    for change in [
        ManifestChange::RemoveHistoryDependent(payments()),
        ManifestChange::AddRetention(payments()),
    ] {
        stack.log().change_manifest(&change).await.unwrap();
    }
    variables.get_mut("EVENTS_TOPIC_ARN").unwrap().push('x');
    variables
        .get_mut("DEAD_LETTER_QUEUE_URL")
        .unwrap()
        .push('x');
    variables.insert("EVENTS_BUS_NAME".into(), "misspelt".into());

    let lines = failing_json(cli(&variables, "doctor --all --json"));
    let expected = [
        "problem stream readers",
        "problem retention",
        "warning manifest",
        "problem heads",
        "problem compaction",
        "problem EVENTS_TOPIC_ARN",
        "problem EVENTS_BUS_NAME",
        "problem DEAD_LETTER_QUEUE_URL",
    ];
    assert_eq!(other_than_ok(&lines), expected);
    let details = columns(&lines, &["detail"]).join("\n");
    for drift in [
        r#""order-1" has event 3, above its head 2"#,
        r#""order-2" has the head 9"#,
    ] {
        assert!(details.contains(drift), "{details}");
    }
}

#[tokio::test]
async fn tables_of_the_wrong_shape_are_found() {
    let (_stack, mut variables) = undelivered().await;
    variables.insert("EVENTS_TABLE".into(), "views".into());
    variables.insert("VIEWS_TABLE".into(), "events".into());
    let details = columns(
        &failing_json(cli(&variables, "doctor --json")),
        &["verdict", "detail"],
    )
    .join("\n");
    for fault in [
        "problem views has the keys pk (S), sk (S), and needs pk (S), sk (N)",
        "problem the events table has none",
        "problem it lacks the index sweep",
    ] {
        assert!(details.contains(fault), "{details}");
    }
}

#[tokio::test]
async fn signs_of_evt_are_a_problem_on_an_exclusive_log() {
    let (stack, mut variables) = delivered().await;
    let verdict = |variables: &Variables| {
        let lines = cli(variables, "doctor --json").out;
        let line = lines
            .lines()
            .map(|it| it.parse::<Value>().unwrap())
            .find(|it| it["check"] == "exclusive");
        line.map(|it| it["verdict"].clone())
    };
    assert_eq!(verdict(&variables), None);
    variables.insert("EVENTS_EXCLUSIVE".into(), "true".into());
    assert_eq!(verdict(&variables), Some("ok".into()));
    for (pk, sk) in [
        ("SYSTEM#REBUILD", 0),
        ("SYSTEM#REBUILD#GENERATION", 0),
        ("command-outcome#c", 1),
    ] {
        let put = stack.services().dynamodb().put_item().table_name("events");
        put.item("pk", text(pk))
            .item("sk", number(sk))
            .send()
            .await
            .unwrap();
        assert_eq!(verdict(&variables), Some("problem".into()), "{pk}");
        delete(&stack, ("events", pk, number(sk))).await;
    }
    variables.insert("EVENTS_EXCLUSIVE".into(), "yes".into());
    cli(&variables, "doctor").fails_with("EVENTS_EXCLUSIVE must be true or false");
}
