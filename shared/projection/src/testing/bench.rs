//! The real engine on in-memory stores, run to completion without the caller's help.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_log::{Event, MemoryLog};
use jiff::Timestamp;
use tokio::time::Instant;

use crate::format::row::{self, Row};
use crate::mutex::lock;
use crate::store::MemoryViews;
use crate::{Answer, Application, Destination, Effect, Engine, Feed, Report};

/// Nothing here waits for anything, so this only has to be far off.
pub(super) const TIME: Duration = Duration::from_secs(3_600);

pub(super) struct Run {
    /// Every row that the deliveries addressed.
    pub(super) rows: BTreeMap<String, Row>,
    /// The report on each batch, with the effects that it sent.
    pub(super) batches: Vec<(Report, Vec<Effect>)>,
}

/// Delivers `batches` to the one projection of `application`, over a log that holds `history`.
pub(super) fn run(application: &Application, history: &[Event], batches: Vec<Vec<Event>>) -> Run {
    block_on(async || deliver(application, history, batches, None).await)
}

/// Delivers `history`, and then sweeps at `time`, which counts as a second batch.
pub(super) fn run_until(application: &Application, history: &[Event], time: Timestamp) -> Run {
    block_on(async || deliver(application, history, vec![history.to_vec()], Some(time)).await)
}

/// On a thread of its own, since the caller may be inside a runtime already.
pub(super) fn block_on<T: Send>(work: impl AsyncFnOnce() -> T + Send) -> T {
    let work = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build();
        runtime.expect("a runtime can be started").block_on(work())
    };
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The application, with every effect going to `sent` at once.
pub(super) fn recording(
    mut application: Application,
    sent: &Arc<Mutex<Vec<Effect>>>,
) -> Application {
    for destination in application.destinations.values_mut() {
        let sent = Arc::clone(sent);
        *destination = Destination::handler(1, move |effect| {
            lock(&sent).push(effect);
            async { Answer::Done }
        });
    }
    application.settings.drain_time = TIME;
    application
}

async fn deliver(
    application: &Application,
    history: &[Event],
    batches: Vec<Vec<Event>>,
    sweep_at: Option<Timestamp>,
) -> Run {
    let sent = Arc::default();
    let application = recording(application.clone(), &sent);
    let definition = Arc::clone(&application.projections[0].1);
    let (log, views) = (MemoryLog::new(), Arc::new(MemoryViews::new()));
    history
        .iter()
        .for_each(|event| log.put_event(event.clone()));
    let builder = Engine::builder(application, Arc::new(log), views.clone());
    let builder = sweep_at
        .into_iter()
        .fold(builder, |it, time| it.clock(move || time));
    let engine = builder.build().unwrap_or_else(|error| panic!("{error}"));

    let mut done = Vec::new();
    let mut keep = |report: Report| {
        assert!(
            report.errors.is_empty(),
            "the engine could not finish: {}",
            report.errors[0]
        );
        done.push((report, std::mem::take(&mut *lock(&sent))));
    };
    for batch in batches {
        keep(
            engine
                .project(Feed::Projector, batch, Instant::now() + TIME)
                .await,
        );
    }
    if sweep_at.is_some() {
        keep(engine.sweep(Instant::now() + TIME).await);
    }
    let items = views.items();
    let read = |key: &String| {
        let location = row::locate(&definition, key).ok()?;
        Some((
            key.clone(),
            Row::decode(
                &definition,
                key.clone(),
                location.clone(),
                items.get(&location).cloned(),
            ),
        ))
    };
    let rows = done
        .iter()
        .flat_map(|(report, _)| report.rows.keys())
        .filter_map(|row| read(&row.key))
        .collect();
    Run {
        rows,
        batches: done,
    }
}
