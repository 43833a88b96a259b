//! Backfill, as the state machine calls it, and republish, as the command does.

use std::sync::Arc;

use foldstream_lambda::Backfill;
use foldstream_messaging::Sink;
use foldstream_projection::{Consumer, Engine, Job, Republish, Start};
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::timeout_at;

use crate::sinks::SOURCE;
use crate::workers::{invoke, some_time};
use crate::world::{World, gain};

/// Starts a backfill or finds the unfinished one, and calls each segment once. True if all are done.
/// As on Lambda, calls that run at once have an instance each.
pub async fn backfill(world: &World, instances: &[Backfill; 2], consumer: &Consumer) -> bool {
    let call = async |mut request: Value| {
        let function = &instances[usize::from(request["segment"] == 1)];
        request["projection"] = consumer.to_string().into();
        let handler = async |deadline| {
            let answer = function.handle(&request.to_string(), deadline).await.ok();
            // Finding a run, or finding a segment done, stores nothing.
            if answer
                .as_ref()
                .is_some_and(|answer| answer["done"] != false)
            {
                gain();
            }
            answer
        };
        invoke(world, "a backfill", some_time(world), handler)
            .await
            .flatten()
    };
    let Some(started) = call(json!({"segments": [0, 1]})).await else {
        return false;
    };
    let segments = started["segments"].as_array().unwrap();
    world.mark_if(segments.len() == 1, "backfill resumed");
    let answers = join_all(
        segments
            .iter()
            .map(|segment| call(json!({"segment": segment}))),
    )
    .await;
    answers
        .into_iter()
        .all(|answer| answer.is_some_and(|answer| answer["done"] == true))
}

/// The same for a republish of everything to `sink`.
pub async fn republish(world: &World, engine: &Engine, sink: Arc<dyn Sink>) -> bool {
    let job = Job::from(Republish::new(sink, SOURCE));
    let handler = async |deadline| {
        let started = timeout_at(deadline, engine.start_job(&job, 1, Start::Resume)).await;
        started.ok()?.ok()?;
        let state = engine.run_segment(&job, 0, None, deadline).await.ok()?;
        state.done.then(gain)
    };
    invoke(world, "a republish", some_time(world), handler)
        .await
        .flatten()
        .is_some()
}
