//! What is held at once, counted in the bytes of the rows and decoded events that exist.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldstream_log::{DomainEvent, Event, Segment, Sequence};
use foldstream_projection::Placement::{InRow, PerStream};
use foldstream_projection::store::{AttributeValue, Key};
use foldstream_projection::{
    Change, EffectWindow, Job, Placement, Projection, Source, Start, Verification,
};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;

use super::metered::{invocation, world};
use crate::till::{Bug, PLACEMENTS, Takings, Till, rang, takings};
use crate::world::{HOUR, World, ample, deliver, event, key, undrained};

const MIB: usize = 1 << 20;

thread_local! {
    static HELD: Cell<usize> = const { Cell::new(0) };
    static PEAK: Cell<usize> = const { Cell::new(0) };
}

/// Strings that count what they take on the heap for as long as they exist.
#[derive(Serialize, Deserialize)]
#[serde(from = "Vec<String>")]
struct Words(Vec<String>);

impl Words {
    /// With a kilobyte for the event or the row around them.
    fn bytes(&self) -> usize {
        1_000
            + self
                .0
                .iter()
                .map(|word| 24 + word.len().max(32))
                .sum::<usize>()
    }
}

impl From<Vec<String>> for Words {
    fn from(words: Vec<String>) -> Self {
        let words = Self(words);
        HELD.set(HELD.get() + words.bytes());
        PEAK.set(PEAK.get().max(HELD.get()));
        words
    }
}

impl Clone for Words {
    fn clone(&self) -> Self {
        self.0.clone().into()
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        HELD.set(HELD.get() - self.bytes());
    }
}

#[derive(Serialize, Deserialize)]
enum Diary {
    #[serde(rename = "diary:written")]
    Written { rows: Vec<String>, words: Words },
}

impl DomainEvent for Diary {
    const ENTITY_TYPE: &'static str = "diary";
}

#[derive(Clone, Serialize, Deserialize)]
struct Page {
    total: i64,
    words: Words,
}

/// Counts events, keeps whatever words a row has, and fails until the bug is fixed.
fn pages(placement: Placement, bug: Option<Bug>) -> Projection<Page> {
    let rows = |Diary::Written { rows, .. }: &Diary, _: &Event| rows.clone();
    let source = Source::keyed(rows, move |_, page: Option<Page>, _, _| {
        if bug.as_ref().is_some_and(|bug| !bug.is_fixed()) {
            return Err("a bug".into());
        }
        let (total, words) = page.map_or_else(|| (0, Vec::new().into()), |it| (it.total, it.words));
        Ok(Change::put(Page {
            total: total + 1,
            words,
        }))
    });
    Projection::new("takings", 1)
        .placement(placement)
        .source(source)
}

fn written(stream: &str, sequence: i64, rows: &[&str], words: usize) -> Event {
    let payload = json!({"rows": rows, "words": vec!["w"; words]}).to_string();
    Event::new(
        stream,
        Sequence::new(sequence),
        "diary",
        "diary:written",
        payload,
    )
}

async fn total(world: &World, row: &str) -> i64 {
    world.stored_row(row).await["total"].as_i64().unwrap()
}

/// Rows of 380 KB of short strings, each of which takes 1.5 MiB decoded.
async fn large_rows(world: &World, placement: Placement, count: usize) -> Vec<String> {
    let rows: Vec<_> = (0..count).map(|n| format!("r{n}")).collect();
    for row in &rows {
        let mut item = json!({"_key": row, "_revision": 1, "total": 0, "words": vec!["thirteen-long"; 27_000]});
        if placement == InRow {
            item["_checkpoints"] = json!({});
        }
        world
            .store(key(&format!("row#takings#1#{row}"), "row"), item)
            .await;
    }
    rows
}

#[tokio::test(start_paused = true)]
async fn a_sweep_over_long_backlogs_holds_little_and_keeps_its_gains_when_it_is_killed() {
    let (world, metered) = world(0);
    let engine = world.engine(pages(InRow, Some(world.bug.clone())));
    for stream in (0..32).map(|n| format!("t{n}")) {
        let events = world.stock((1..=6_000).map(|n| written(&stream, n, &[&stream], 0)));
        deliver(&engine, &[events[0].clone(), events[5_999].clone()]).await;
    }
    world.bug.fix();
    PEAK.set(0);
    metered.events_read.store(0, Relaxed);
    let mut sweeps = 0;
    while metered.notes() > 0 {
        world.wait(HOUR);
        drop(timeout(Duration::from_secs(1), engine.sweep(invocation())).await);
        sweeps += 1;
        assert!(sweeps < 20, "it makes no headway");
    }
    let read = metered.events_read.load(Relaxed);
    assert!(
        sweeps > 3 && read < 192_000 + sweeps * 10_000,
        "{sweeps} sweeps read {read}"
    );
    assert!(PEAK.get() < 12 * MIB, "{}", PEAK.get());
    assert_eq!(total(&world, "t31").await, 6_000);
}

#[tokio::test(start_paused = true)]
async fn a_hundred_large_rows_take_turns() {
    for placement in PLACEMENTS {
        let (world, _) = world(0);
        let rows = large_rows(&world, placement, 100).await;
        let events = world.stock(rows.iter().map(|row| written(row, 1, &[row], 0)));
        let engine = world.engine(pages(placement, None));
        PEAK.set(0);
        assert_eq!(deliver(&engine, &events).await.counts.folded, 100);
        assert!(PEAK.take() < 40 * MIB);
        assert_eq!(total(&world, "r99").await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn rows_that_grow_while_they_catch_up_are_not_all_kept() {
    let (world, _) = world(0);
    let source = Source::new(|page: Option<Page>, _: &Diary, _| {
        let total = page.map_or(0, |page| page.total) + 1;
        // From nothing to 1.5 MiB decoded, with the first of several steps.
        let words = vec!["w".to_owned(); if total % 1_000 == 0 { 28_000 } else { 0 }].into();
        Ok(Change::put(Page { total, words }))
    });
    let mut newest = Vec::new();
    for stream in (0..32).map(|n| format!("t{n}")) {
        newest.extend(
            world
                .stock((1..=3_000).map(|n| written(&stream, n, &[], 0)))
                .pop(),
        );
    }
    PEAK.set(0);
    deliver(
        &world.engine(Projection::new("takings", 1).source(source)),
        &newest,
    )
    .await;
    assert!(PEAK.get() < 48 * MIB, "{}", PEAK.get());
    assert_eq!(total(&world, "t31").await, 3_000);
}

#[tokio::test(start_paused = true)]
async fn checking_large_rows_holds_few_of_them() {
    let (world, _) = world(0);
    let rows = large_rows(&world, InRow, 40).await;
    world.stock(rows.iter().map(|row| written(row, 1, &[row], 0)));
    let engine = world.engine(pages(InRow, None));
    let streams = world
        .log
        .list_streams(Segment::ALL, None, 100)
        .await
        .unwrap()
        .streams;
    PEAK.set(0);
    assert_eq!(engine.lag(&takings(), &streams).await.unwrap().len(), 40);
    assert!(PEAK.take() < 20 * MIB);
}

#[tokio::test(start_paused = true)]
async fn an_event_whose_rows_do_not_fit_the_memory_is_parked_with_the_remedy() {
    let (world, _) = world(0);
    let rows = large_rows(&world, PerStream, 20).await;
    let rows: Vec<_> = rows.iter().map(String::as_str).collect();
    let (events, wide) = (
        world.stock([written("t", 1, &rows[..8], 0)]),
        world.stock([written("wide", 1, &rows, 0)]),
    );
    let engine = |bytes| {
        let application = world.application().projector(pages(PerStream, None));
        world.builder(application).memory(bytes).build().unwrap()
    };
    let failure = deliver(&engine(128 * MIB), &wide).await.parked.remove(0);
    assert!(failure.reason.contains("more memory"), "{failure:?}");
    assert_eq!(deliver(&engine(128 * MIB), &events).await.counts.folded, 8);
    let failure = deliver(&engine(512 * MIB), &wide).await.parked.remove(0);
    assert!(
        failure.reason.contains("a transaction holds"),
        "{failure:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn large_events_in_many_gaps_take_turns_in_a_delivery_a_backfill_and_a_verify() {
    for placement in PLACEMENTS {
        // Each has 120 KB as text, and takes 1.6 MiB decoded.
        let (world, _) = world(0);
        let mut newest = Vec::new();
        for stream in (0..40).map(|n| format!("t{n}")) {
            world.stock((1..=3).map(|n| written(&stream, n, &[&stream], 30_000)));
            newest.extend(world.stock([written(&stream, 4, &[&stream], 0)]));
        }
        let (engine, job) = (
            world.engine(pages(placement, None)),
            Job::Backfill(takings()),
        );
        PEAK.set(0);
        let dry = engine.dry_run();
        dry.start_job(&job, 1, Start::Afresh).await.unwrap();
        assert_eq!(
            dry.run_segment(&job, 0, None, ample())
                .await
                .unwrap()
                .totals
                .folded,
            160
        );
        assert_eq!(deliver(&engine, &newest).await.counts.folded, 160);
        let verified = engine
            .verify(&takings(), Verification::default(), &|_| {})
            .await;
        assert_eq!(verified.unwrap().findings, 0);
        assert!(PEAK.get() < 64 * MIB, "{}", PEAK.get());
    }
}

#[tokio::test]
async fn a_reply_that_is_too_long_is_turned_down_by_either_store() {
    for world in [World::memory(), World::dynamo().await] {
        let keys: Vec<Key> = (0..10).map(|n| key(&format!("p{n}"), "s")).collect();
        for key in &keys {
            world
                .store(key.clone(), json!({"text": "x".repeat(10_000)}))
                .await;
        }
        world.services.reset_counts();
        assert_eq!(world.views.get_within(&keys, 90_000).await.unwrap(), None);
        assert!(world.services.counts().total() <= 1, "it was asked again");
        let items = world
            .views
            .get_within(&keys, 110_000)
            .await
            .unwrap()
            .unwrap();
        assert_eq!(
            items[9].as_ref().unwrap()["pk"],
            AttributeValue::S("p9".into())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn listing_outboxes_reads_only_a_few_large_effects_ahead() {
    let (world, metered) = world(0);
    let source = Source::new(|_, _: &Till, _| {
        Ok(Change::put(Takings::default()).effect(&"x".repeat(380_000)))
    });
    let projection = Projection::new("takings", 1)
        .source(source)
        .effects("out", EffectWindow::ALL);
    let engine = world.build(
        world
            .application()
            .with_settings(undrained())
            .projector(projection),
    );
    let events: Vec<_> = (0..100)
        .map(|n| event(&format!("t{n}"), 1, &rang("r", 1)))
        .collect();
    deliver(&engine, &events).await;
    metered.largest_reply.store(0, Relaxed);
    assert_eq!(
        engine
            .outboxes()
            .filter(|it| std::future::ready(it.as_ref().unwrap().next.is_some()))
            .count()
            .await,
        100
    );
    assert_eq!(
        engine.drain_all(invocation()).await.counts.effects_sent,
        100
    );
    assert!(metered.largest_reply.load(Relaxed) <= 4 * MIB);
}
