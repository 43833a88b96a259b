//! `--stack`, `--remote` and the terminal.

use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_projection::Job;
use serde_json::json;

use super::*;

const TABLES: [(&str, &str); 2] = [("EventsTableName", "events"), ("ViewsTableName", "views")];

#[tokio::test]
async fn the_stack_decides_and_leftover_variables_have_no_say() {
    for (live_from, leftover, effects) in [
        ("2999-01-01T00:00:00Z", "", 0),
        ("", "2999-01-01T00:00:00Z", 4),
    ] {
        let (stack, mut variables) = undelivered().await;
        let queue = variables["EFFECTS_QUEUE_URL"].clone();
        let mut outputs = [&TABLES[..], &[("EffectsQueueUrl", &queue)]].concat();
        outputs.extend((!live_from.is_empty()).then_some(("LiveFrom", live_from)));
        aws::cloudformation(&mut variables, &outputs);
        variables.insert("LIVE_FROM".into(), leftover.into());
        variables.insert("EVENTS_TABLE".into(), "another".into());
        cli(&variables, "backfill open-orders --stack shop").ok();
        assert_eq!(
            (stack.rows().await.unwrap().len(), stack.effects().len()),
            (3, effects)
        );
        assert_eq!(
            cli(&variables, "--stack shop read order-1")
                .json_lines()
                .len(),
            4
        );
    }
}

#[tokio::test]
async fn a_missing_or_foreign_stack_is_named() {
    let (_stack, mut variables) = undelivered().await;
    aws::cloudformation(&mut variables, &[]);
    cli(&variables, "status --stack shpo")
        .fails_with(r#""shpo": ValidationError: Stack does not exist"#);
    cli(&variables, "status --stack shop").fails_with("no output EventsTableName");
    cli(&variables, "demo --stack shop").fails_with("takes no --stack");
    cli(&variables, "backfill open-orders --remote").fails_with("BackfillStateMachineArn");
}

#[tokio::test]
async fn setup_and_append_answer_in_json() {
    let (_stack, variables) = undelivered().await;
    assert_eq!(
        cli(&variables, "setup --json").json_lines()[0]["initialized"],
        false
    );
    let appended = run(
        &variables,
        &["append", "-", "--json"],
        placed("a") + &added("a"),
    );
    assert_eq!(appended.json_lines(), [json!({"events": 2, "streams": 1})]);
}

/// The inputs of the executions that were started, and the status of the last.
type Machine = Arc<Mutex<(Vec<Value>, &'static str)>>;

fn state_machine(variables: &mut Variables) -> Machine {
    aws::cloudformation(
        variables,
        &[&TABLES[..], &[("BackfillStateMachineArn", "machine")]].concat(),
    );
    let machine = Machine::default();
    let shared = Arc::clone(&machine);
    aws::serve(variables, "SFN", move |operation, body| {
        let (inputs, status) = &mut *shared.lock().unwrap();
        if operation == "StartExecution" {
            inputs.push(
                body.parse::<Value>().unwrap()["input"]
                    .as_str()
                    .unwrap()
                    .parse()
                    .unwrap(),
            );
            *status = "RUNNING";
        }
        let mut execution = json!({"executionArn": "execution", "status": status, "input": inputs.last().map(Value::to_string)});
        if *status == "FAILED" {
            execution["cause"] = "out of memory".into();
        }
        let running = Vec::from_iter((*status == "RUNNING").then_some(&execution));
        let reply = if operation == "ListExecutions" {
            json!({"executions": running})
        } else {
            execution
        };
        (200, reply.to_string())
    });
    machine
}

#[tokio::test]
async fn a_remote_backfill_is_started_once_followed_and_resumed() {
    let (stack, mut variables) = undelivered().await;
    let (engine, machine) = (stack.engine(), state_machine(&mut variables));
    let job = Job::Backfill(engine.application().find("order-balance").unwrap());
    let work_on = async |segment| {
        let deadline = tokio::time::Instant::now() + Duration::from_secs(60);
        assert!(
            engine
                .run_segment(&job, segment, None, deadline)
                .await
                .unwrap()
                .done
        );
    };
    let follow = |note: &str| {
        let mut child = spawn(
            &variables,
            "backfill order-balance --stack shop --remote --segments 2 --rate 100 --json",
        );
        let first = first_note(&mut child);
        assert!(first.contains(note), "{first}");
        child
    };

    let (first, second) = (follow("Following execution"), follow("already running"));
    work_on(0).await;
    machine.lock().unwrap().1 = "FAILED";
    Ran::of(first).fails_with("FAILED: out of memory");
    assert_eq!(Ran::of(second).code, Some(1));

    let third = follow("resuming");
    while machine.lock().unwrap().0.len() < 2 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    work_on(1).await;
    machine.lock().unwrap().1 = "SUCCEEDED";
    assert_eq!(
        columns(&Ran::of(third).json_lines(), &["streams", "folded"]),
        ["5 10"]
    );
    let input = |segments: &[u32], rate: u32| json!({"projection": "order-balance@1", "segments": segments, "rate": rate});
    assert_eq!(
        machine.lock().unwrap().0,
        [input(&[0, 1], 50), input(&[1], 100)]
    );
}

#[tokio::test]
#[ignore = "needs util-linux's `script` for a terminal"]
async fn on_a_terminal_it_asks_and_shows_progress() {
    let (stack, variables) = undelivered().await;
    let answer = |answer: &str| {
        let mut child = Command::new("script")
            .args(["-qec", r#""$FOLDSTREAM" republish --to topic"#, "/dev/null"])
            .env_clear()
            .envs(std::env::var("PATH").map(|path| ("PATH", path)))
            .envs([
                ("FOLDSTREAM", env!("CARGO_BIN_EXE_foldstream")),
                ("TERM", "xterm"),
            ])
            .envs(crate::ISOLATION)
            .envs(&variables)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut keyboard = child.stdin.take().unwrap();
        std::io::Write::write_all(&mut keyboard, answer.as_bytes()).unwrap();
        Ran::of(child)
    };
    let refused = answer("\n");
    assert!(
        refused.out.contains("every event of the whole log") && refused.out.contains("[y/N]"),
        "{}",
        refused.out
    );
    assert_eq!((refused.code, stack.envelopes().len()), (Some(1), 0));
    assert!(answer("y\n").ok().contains("of 4 segments done"));
    assert_eq!(stack.envelopes().len(), 12);
}

#[tokio::test]
async fn a_stacks_key_prefix_is_heeded_and_its_streams_cannot_leave_its_filter() {
    let (_stack, mut variables) = undelivered().await;
    aws::cloudformation(
        &mut variables,
        &[&TABLES[..], &[("EventsKeyPrefix", "a")]].concat(),
    );
    assert_eq!(cli(&variables, "read order-1 --stack shop").ok(), "");
    cli(&variables, "rekey --to-prefix b --yes --stack shop")
        .fails_with("pass only its own key prefix");
}
