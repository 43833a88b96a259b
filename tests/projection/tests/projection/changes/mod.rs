//! Deploys, rollbacks and restores. Each test ends with exact rows and effects.

mod builds;
mod kit;
mod restores;
mod shapes;
mod types;
mod upgrade;
mod versions;

use std::sync::Mutex;
use std::time::Duration;

use foldstream_projection::{
    Application, Consumer, Deploy, Engine, Job, Note, Notice, Start, Verification,
};
use futures::TryStreamExt;

use crate::world::{HOUR, World, ample};

/// An engine whose build `setup` has recorded.
pub async fn deployed(world: &World, application: Application) -> Engine {
    let engine = world.build(application);
    let plan = engine.deploy(Deploy::Forward).await.unwrap();
    assert_eq!(plan.refusals().next(), None);
    engine
}

/// Why `setup` refuses the build, which must leave the catalog as it was.
async fn refusal(world: &World, application: Application) -> String {
    let engine = world.build(application);
    let before = engine.versions().await.unwrap();
    let plan = engine.deploy(Deploy::Forward).await.unwrap();
    assert_eq!(engine.versions().await.unwrap(), before);
    plan.refusals().next().expect("it is refused").to_string()
}

async fn notes(engine: &Engine) -> Vec<Note> {
    engine.notes().try_collect().await.unwrap()
}

/// Sweeps when every note is due, and gives the notes that are left.
pub async fn sweep(world: &World, engine: &Engine) -> Vec<Note> {
    world.wait(HOUR);
    let report = engine.sweep(ample()).await;
    assert!(report.errors.is_empty(), "{:?}", report.errors);
    notes(engine).await
}

pub async fn backfill(engine: &Engine, version: &str) {
    let job = Job::Backfill(engine.application().find(version).unwrap());
    engine.start_job(&job, 1, Start::Resume).await.unwrap();
    let state = engine.run_segment(&job, 0, None, ample()).await.unwrap();
    assert_eq!((state.done, state.totals.failed), (true, 0));
}

pub async fn findings(engine: &Engine, consumer: &Consumer) -> Vec<String> {
    let (mut how, found) = (Verification::default(), Mutex::new(Vec::new()));
    how.grace = Duration::ZERO;
    let keep = |notice| {
        if let Notice::Found(finding) = notice {
            found.lock().unwrap().push(finding.detail);
        }
    };
    engine.verify(consumer, how, &keep).await.unwrap();
    found.into_inner().unwrap()
}

/// Each effect that was sent, as its event's id and the version that caused it.
fn causes(world: &World) -> Vec<String> {
    let sent = world.sent().into_iter();
    sent.map(|it| format!("{} v{}", it.event_id, it.row.version))
        .collect()
}
