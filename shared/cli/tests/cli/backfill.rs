use foldstream_local::{Fault, Function, Stack, When};
use foldstream_shop::application;

use crate::{Variables, event, run, sample};

pub const PROJECTIONS: [&str; 4] = [
    "open-orders",
    "order-balance",
    "parcel-position",
    "product-sales",
];

/// A stack whose log holds the day's events, none of which has been delivered.
pub async fn undelivered() -> (Stack, Variables) {
    let stack = Stack::start(application()).await.unwrap();
    let variables = stack.variables();
    run(&variables, &["append", &sample("shop-day.jsonl")], "").ok();
    (stack, variables)
}

#[tokio::test]
async fn backfill_reaches_what_delivery_does_and_sends_no_effect_twice() {
    let (mut live, _) = undelivered().await;
    live.run_until_quiet().await.unwrap();
    let (stack, variables) = undelivered().await;
    for _ in 0..2 {
        for projection in PROJECTIONS {
            run(&variables, &["backfill", projection], "").ok();
        }
        assert_eq!(stack.rows().await.unwrap(), live.rows().await.unwrap());
        assert_eq!(stack.effects().len(), 4);
        // Past the window in which the queue would hide a repeat.
        stack
            .services()
            .advance(std::time::Duration::from_secs(600));
    }
}

#[tokio::test]
async fn history_before_live_from_is_folded_quietly() {
    let (stack, mut variables) = undelivered().await;
    variables.insert("LIVE_FROM".into(), "2999-01-01T00:00:00Z".into());
    let summary = run(&variables, &["backfill", "open-orders"], "").ok();
    assert!(
        summary.contains("3 streams: 8 folded") && summary.contains("4 muted"),
        "{summary}"
    );
    assert_eq!(
        (stack.rows().await.unwrap().len(), stack.effects().len()),
        (3, 0)
    );
}

#[tokio::test]
async fn without_the_queues_variable_effects_wait_for_the_sweep() {
    let (stack, mut variables) = undelivered().await;
    variables.remove("EFFECTS_QUEUE_URL");
    let summary = run(&variables, &["backfill", "open-orders"], "").ok();
    assert!(summary.contains("4 effects caused"), "{summary}");
    assert_eq!(stack.effects().len(), 0);
    stack.invoke(Function::Outbox, "{}").await.unwrap();
    assert_eq!(stack.effects().len(), 4);
}

#[tokio::test]
async fn a_bad_stream_is_parked_and_reported_and_the_rest_are_done() {
    let (stack, variables) = undelivered().await;
    run(
        &variables,
        &["append", "-", "--allow-undecodable"],
        event("bad", "order:placed", "{}"),
    )
    .ok();
    run(&variables, &["backfill", "open-orders"], "").fails_with("parked at bad:1");
    assert_eq!(
        (stack.parked().await.unwrap().len(), stack.effects().len()),
        (1, 4)
    );
}

#[tokio::test]
async fn an_outage_is_an_error_and_not_a_finished_backfill() {
    let (stack, variables) = undelivered().await;
    stack.services().inject(
        When::any().on("views").always(),
        Fault::Error("AccessDeniedException"),
    );
    run(&variables, &["backfill", "order-balance"], "").fails_with("safe to run again");
}
