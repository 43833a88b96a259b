//! Trying an application's redaction.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldstream_log::{EntityId, Event, EventLog, MemoryLog, Read, attributes};
use serde_json::json;
use tokio::time::Instant;

use super::{Events, bench};
use crate::store::MemoryViews;
use crate::{Application, BoxError, Engine, Erase, Feed};

/// Why a redaction does not erase a text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct NotErased(String);

/// Folds `events` with the whole application, erases every stream that has a redaction, and checks
/// that `text` is then in no event, snapshot or row. Effects go nowhere, and processes do not run.
///
/// # Errors
///
/// Says where the text is, or why the erasure fails. Also if no event has the text, since the check
/// would then prove nothing.
pub fn check_erasure(
    application: &Application,
    events: Events,
    text: &str,
) -> Result<(), NotErased> {
    let mut history = Vec::new();
    events.append_to(&mut history);
    let application = bench::recording(application.clone(), &Arc::default());
    bench::block_on(async || {
        erase_and_search(application, history, text)
            .await
            .map_err(|it| NotErased(it.to_string()))
    })
}

async fn erase_and_search(
    application: Application,
    history: Vec<Event>,
    text: &str,
) -> Result<(), BoxError> {
    let (log, views) = (MemoryLog::new(), Arc::new(MemoryViews::new()));
    history
        .iter()
        .for_each(|event| log.put_event(event.clone()));
    let engine = Engine::builder(application, Arc::new(log.clone()), views.clone()).build()?;
    let deadline = Instant::now() + bench::TIME;
    for feed in [Feed::Projector, Feed::Subscriber] {
        let report = engine.project(feed, history.clone(), deadline).await;
        if let Some(failure) = report.parked.first() {
            return Err(format!("an event fails before the erasure: {failure:?}").into());
        }
    }
    let streams = BTreeSet::from_iter(history.iter().map(|it| (&it.entity_id, &*it.entity_type)));
    for (stream, entity_type) in &streams {
        if let Some(snapshot) = engine
            .clean_snapshot_of(stream, entity_type)
            .await
            .transpose()?
            .flatten()
        {
            log.write_snapshot(&snapshot).await?;
        }
    }
    let ids = Vec::from_iter(streams.iter().map(|(stream, _)| *stream));
    if text.is_empty() || places(&log, &views, &ids, text).await?.is_empty() {
        return Err(format!("nothing holds {text:?} even before the erasure").into());
    }
    let redacted = streams
        .iter()
        .filter(|(_, entity_type)| engine.application().redacts(entity_type));
    let requests = Vec::from_iter(redacted.map(|(stream, _)| Erase::new(*stream)));
    for erased in engine.erase(&requests, deadline).await? {
        drop(erased.complete()?);
    }
    match &places(&log, &views, &ids, text).await?[..] {
        [] => Ok(()),
        left => Err(format!(
            "after the erasure, {text:?} is still in {}",
            left.join(", ")
        )
        .into()),
    }
}

async fn places(
    log: &MemoryLog,
    views: &MemoryViews,
    streams: &[&EntityId],
    text: &str,
) -> Result<Vec<String>, BoxError> {
    // Writers escape different characters, so all JSON is first written in one way.
    let quoted = json!(text).to_string();
    let holds = |json: &[u8]| {
        let value = serde_json::from_slice::<serde_json::Value>(json);
        let json = value.unwrap_or_else(|_| json!(String::from_utf8_lossy(json)));
        json.to_string().contains(&quoted[1..quoted.len() - 1])
    };
    let mut places = Vec::new();
    for stream in streams {
        for event in log.read_all(Read::new(*stream)).await? {
            if holds(&event.payload) || holds(event.id.as_bytes()) {
                places.push(format!("event {}", event.id));
            }
        }
        if let Some(snapshot) = log.read_snapshot(stream).await?
            && holds(&snapshot.state()?)
        {
            places.push(format!("the snapshot of {stream}"));
        }
    }
    for (key, item) in views.items() {
        if holds(attributes::to_json(&item).as_bytes()) {
            places.push(format!("item {}", attributes::to_json(&key.to_item())));
        }
    }
    Ok(places)
}
