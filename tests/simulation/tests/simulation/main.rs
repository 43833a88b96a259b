//! The functions that ship, on in-memory stores, in virtual time, under faults chosen by a seed.
//!
//! Each run appends a history while concurrent workers get it late, twice and out of order, crash,
//! and meet stores that throttle, lose replies and show half a transaction. Then the faults stop,
//! and every promise is checked against a plain refold. A second kind of run, in [`change`], does
//! the same while the application changes, and a third, in [`react`], with timers and processes.
//!
//! `FOLDSTREAM_SEEDS=N` runs seeds 0 to N - 1,
//! or from `FOLDSTREAM_FIRST_SEED` on, and `FOLDSTREAM_SEED=N` replays one.

mod application;
mod change;
mod check;
mod history;
mod jobs;
mod log;
mod payload;
mod react;
mod run;
mod sinks;
mod views;
mod workers;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use world::{Marks, Sabotage};

type Scenario = fn(u64, Option<Sabotage>) -> Result<Marks, String>;

const DEFAULT_SEEDS: u64 = 200;

/// Rare branches that any run of the default length must reach, or it has proved little.
const MARKS: &[&str] = &[
    "archive republished",
    "backfill resumed",
    "crash",
    "dead letter",
    "deduplicated",
    "effect behind a half-visible one",
    "effect parked",
    "effect repeated",
    "flood cut short",
    "gap filled",
    "half-visible commit read",
    "half-visible transaction read",
    "hole parked",
    "lagging index read",
    "lease taken over",
    "lost race",
    "note changed under a retry",
    "note for an outage",
    "note healed",
    "out of time",
    "progress demanded",
    "repeated after the window",
    "republished",
    "reply lost",
    "request landed late",
    "row explained",
    "row rebuilt",
    "shared group",
    "skipped",
    "write refused by its own retry",
];

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a number"))
    })
}

/// Runs the seeds on every core, and gives the marks or the lowest seed that breaks a promise.
fn search(
    run: Scenario,
    seeds: Range<u64>,
    sabotage: Option<Sabotage>,
) -> Result<Marks, (u64, String)> {
    let (next, end) = (AtomicU64::new(seeds.start), AtomicU64::new(seeds.end));
    let (marks, broken) = (Mutex::new(Marks::new()), Mutex::new(BTreeMap::new()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed))
            .filter(|seed| *seed < end.load(Ordering::Relaxed))
        {
            match run(seed, sabotage) {
                Ok(reached) => reached.into_iter().for_each(|(mark, count)| {
                    *marks.lock().unwrap().entry(mark).or_default() += count
                }),
                Err(violation) => {
                    end.fetch_min(seed, Ordering::Relaxed);
                    broken.lock().unwrap().insert(seed, violation);
                }
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    broken
        .into_inner()
        .unwrap()
        .pop_first()
        .map_or(Ok(marks.into_inner().unwrap()), Err)
}

#[test]
fn every_promise_holds_under_every_fault() {
    holds(run::run, MARKS);
}

#[test]
fn every_change_is_safe_under_every_fault() {
    holds(change::run, change::MARKS);
}

#[test]
fn every_reaction_happens_once_under_every_fault() {
    holds(react::run, react::MARKS);
}

fn holds(run: Scenario, wanted: &[&str]) {
    let seeds = variable("FOLDSTREAM_SEED").map_or(
        variable("FOLDSTREAM_FIRST_SEED").unwrap_or(0)
            ..variable("FOLDSTREAM_SEEDS").unwrap_or(DEFAULT_SEEDS),
        |seed| seed..seed + 1,
    );
    let count = seeds.end - seeds.start;
    let marks = search(run, seeds, None).unwrap_or_else(|(seed, violation)| {
        panic!("{violation}\nReplay it with FOLDSTREAM_SEED={seed}")
    });
    println!("{count} seeds kept every promise, and reached {marks:#?}");
    let missed: Vec<_> = wanted
        .iter()
        .filter(|mark| !marks.contains_key(*mark))
        .collect();
    assert!(
        count < DEFAULT_SEEDS || missed.is_empty(),
        "never reached: {missed:?}"
    );
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..5 {
        assert_eq!(run::run(seed, None), run::run(seed, None));
        assert_eq!(change::run(seed, None), change::run(seed, None));
        assert_eq!(react::run(seed, None), react::run(seed, None));
    }
}

fn is_caught(sabotage: Sabotage) {
    let (seed, violation) =
        search(run::run, 0..2_000, Some(sabotage)).expect_err("the simulator did not notice");
    println!("{sabotage:?} fails at seed {seed}: {violation}");
}

#[test]
fn it_fails_without_the_revision_guard() {
    is_caught(Sabotage::RowGuard);
}

#[test]
fn it_fails_without_the_guard_on_a_streams_checkpoint() {
    is_caught(Sabotage::CheckpointGuard);
}

#[test]
fn it_fails_without_the_revision_of_a_note() {
    is_caught(Sabotage::NoteGuard);
}

#[test]
fn it_fails_if_a_batch_is_read_one_key_after_another() {
    let (seed, violation) = search(run::run, 0..2_000, Some(Sabotage::SerialReads))
        .expect_err("the simulator did not notice");
    assert!(
        violation.starts_with("`progress`"),
        "seed {seed}: {violation}"
    );
}

#[test]
fn it_fails_without_any_one_rule_for_changes() {
    for rule in change::Rule::ALL {
        // The search ends at the first seed that fails, and some rules matter to very few.
        let found = search(change::run, 0..20_000, Some(Sabotage::Without(rule)));
        let (seed, violation) = found
            .err()
            .unwrap_or_else(|| panic!("the simulator did not miss {rule:?}"));
        println!("Without {rule:?} it fails at seed {seed}: {violation}");
    }
}

#[test]
fn it_fails_without_any_one_guard_of_a_reaction() {
    for (sabotage, fault) in [
        (Sabotage::Markers, "is in the log twice"),
        (Sabotage::StaleHeads, "was cancelled before the sweep"),
        (Sabotage::RowGuard, "fired twice"),
    ] {
        let is_caught = |seed| react::run(seed, Some(sabotage)).is_err_and(|it| it.contains(fault));
        assert!(
            (0..2_000).any(is_caught),
            "the simulator did not miss {sabotage:?}"
        );
    }
}
