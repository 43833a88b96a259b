//! A log that has gone back.

use std::sync::Arc;

use foldstream_log::{Event, MemoryLog};
use foldstream_messaging::SqsSink;
use foldstream_projection::Placement::{InRow, PerStream};

use super::builds::*;
use super::*;
use crate::till::PLACEMENTS;
use crate::world::deliver;

/// Replaces the log by one that has only these events. Engines must be built anew.
fn restore(world: &mut World, events: &[Event]) {
    world.memory_log = MemoryLog::new();
    world.log = Arc::new(world.memory_log.clone());
    events
        .iter()
        .for_each(|event| world.memory_log.put_event(event.clone()));
    world.wait(HOUR);
}

async fn four_deposits(world: &World) -> Vec<Event> {
    world
        .append("a", &[1, 2, 4, 8].map(|cents| Early::Deposited { cents }))
        .await
}

async fn rewind(engine: &Engine) -> Vec<(i64, i64, bool)> {
    let rewound = engine.rewind(&[], ample()).await.unwrap();
    rewound
        .iter()
        .map(|it| (it.kept.get(), it.lost.get(), it.leaves_rows_wrong))
        .collect()
}

#[tokio::test]
async fn a_row_notices_a_restore_before_it_forgets_the_lost_event() {
    let mut world = World::memory();
    let lost = world.deposit(1).await;
    deliver(&world.engine(folding(deposits(), InRow)), &lost).await;
    restore(&mut world, &[]);
    let engine = world.engine(folding(deposits(), InRow));
    // The delivery that would show the restore is held up for hours.
    world.deposit(100).await;
    for _ in 0..5 {
        world.wait(HOUR);
        deliver(&engine, &world.deposit(100).await).await;
    }
    assert!(notes(&engine).await[0].reason.contains("has gone back"));
    assert_eq!(rewind(&engine).await, [(0, 1, false)]);
    assert_eq!(world.balance(1).await["cents"], 600);
    let ids = std::collections::BTreeSet::from_iter(world.sent().into_iter().map(|it| it.id));
    assert_eq!(ids.len(), 7);
}

#[tokio::test]
async fn a_rewind_indexes_a_row_that_no_event_of_the_log_leads_to() {
    let mut world = World::memory();
    let (kept, lost) = (world.deposit(1).await, Early::Deposited { cents: 2 });
    let lost = world.happen("b", lost).await;
    let plain = || folding(deposits(), PerStream);
    deliver(&world.engine(plain()), &[kept.clone(), lost].concat()).await;
    restore(&mut world, &kept);
    let indexed = plain().index("all", foldstream_projection::Slot::First, |row| {
        Some(foldstream_projection::IndexKey::new(
            "all",
            row.cents.to_string(),
        ))
    });
    let engine = deployed(&world, world.with([indexed])).await;
    backfill(&engine, "balances@1").await;
    let stray = || world.stored(crate::world::key("row#balances#1#b", "row"));
    assert!(stray().await["_index1sk"].is_null());
    engine.rewind(&["b".into()], ample()).await.unwrap();
    assert_eq!(stray().await["_index1sk"], "#2");
}

#[tokio::test]
async fn new_events_under_old_sequences_park_and_go_on_after_a_rewind() {
    // The log is shorter than the checkpoint, as long, or longer, when the first is delivered.
    for (placement, added) in PLACEMENTS
        .into_iter()
        .flat_map(|it| [(it, 1), (it, 2), (it, 3)])
    {
        let mut world = World::memory();
        let events = four_deposits(&world).await;
        deliver(&world.engine(folding(deposits(), placement)), &events).await;
        restore(&mut world, &events[..2]);
        let (engine, mut new) = (world.engine(folding(deposits(), placement)), Vec::new());
        for _ in 0..added {
            new.extend(world.deposit(100).await);
        }
        assert!(
            deliver(&engine, &new[..1]).await.parked[0]
                .reason
                .contains("the log has gone back")
        );
        deliver(&engine, &new[1..]).await;
        assert_eq!(sweep(&world, &engine).await.len(), 1);
        assert_eq!(world.sent().len(), 4);

        assert_eq!(rewind(&engine).await, [(2, 4, placement == PerStream)]);
        assert_eq!(
            (sweep(&world, &engine).await, rewind(&engine).await),
            (vec![], vec![])
        );
        deliver(&engine, &new).await;
        let lost = if placement == PerStream { 12 } else { 0 };
        assert_eq!(world.balance(1).await["cents"], 3 + lost + 100 * added);
        let ids = std::collections::BTreeSet::from_iter(world.sent().into_iter().map(|it| it.id));
        assert_eq!([world.sent().len(), ids.len()], [4 + added; 2]);
    }
}

#[tokio::test]
async fn a_checkpoint_beyond_the_head_is_found_before_any_new_event() {
    let mut world = World::memory();
    let events = [
        four_deposits(&world).await,
        world.happen("b", Early::Deposited { cents: 1 }).await,
    ]
    .concat();
    deliver(&world.engine(folding(deposits(), InRow)), &events).await;
    restore(&mut world, &events[..2]);
    let engine = world.engine(folding(deposits(), InRow));
    let rewound = async || {
        Vec::from_iter(
            engine
                .rewound(&[], 100)
                .await
                .unwrap()
                .iter()
                .map(|it| it.stream.to_string()),
        )
    };
    assert_eq!(rewound().await, ["a", "b"]);
    engine.rewind(&["a".into()], ample()).await.unwrap();
    assert_eq!(rewound().await, ["b"]);
    assert_eq!(world.balance(1).await["cents"], 3);

    // The id of a stream that is gone is used again.
    let again = world.happen("b", Early::Deposited { cents: 7 }).await;
    assert_eq!(deliver(&engine, &again).await.parked.len(), 1);
    assert_eq!(rewind(&engine).await, [(0, 1, false)]);
    assert_eq!(world.sent().last().unwrap().decode::<i64>().unwrap(), 7);
}

#[tokio::test]
async fn a_fifo_destination_gets_the_new_events_although_it_has_had_their_ids() {
    let mut world = World::memory();
    let url = world.services.create_queue("events.fifo", &[]).unwrap();
    let publisher = |world: &World| {
        let sink = Arc::new(SqsSink::new(world.services.sqs(), &url));
        world
            .builder(world.application())
            .ordered(sink, "bank")
            .build()
            .unwrap()
    };
    let events = four_deposits(&world).await;
    assert!(
        publisher(&world)
            .publish(events.clone(), ample())
            .await
            .unfinished
            .is_empty()
    );
    restore(&mut world, &events[..2]);
    let (engine, new) = (publisher(&world), world.deposit(100).await);
    assert!(
        engine.publish(new.clone(), ample()).await.parked[0]
            .reason
            .contains("gone back")
    );
    assert_eq!(rewind(&engine).await, [(2, 4, false)]);
    let arrived = world.services.accepted("events.fifo");
    assert_eq!(
        (arrived.len(), &arrived[4].body),
        (5, &new[0].to_envelope("bank"))
    );
    assert_eq!(notes(&engine).await, []);
}

#[tokio::test]
async fn a_restored_views_table_is_caught_up_by_a_backfill_with_the_same_effect_ids() {
    let mut world = World::memory();
    let backup = Arc::new(foldstream_projection::store::MemoryViews::new());
    let events = four_deposits(&world).await;
    deliver(&world.engine(folding(deposits(), InRow)), &events).await;
    world.views = backup;
    let engine = world.engine(folding(deposits(), InRow));
    deliver(&engine, &events[..2]).await;
    backfill(&engine, "balances").await;
    let ids = Vec::from_iter(world.sent().into_iter().map(|it| it.id));
    assert_eq!(
        (&ids[..4], &world.balance(1).await["cents"]),
        (&ids[4..], &15.into())
    );
}

#[tokio::test]
async fn a_log_that_has_none_of_the_streams_is_not_taken_for_a_restored_one() {
    let mut world = World::memory();
    deliver(
        &world.engine(folding(deposits(), InRow)),
        &four_deposits(&world).await,
    )
    .await;
    restore(&mut world, &[]);
    let engine = world.engine(folding(deposits(), InRow));
    assert!(engine.rewound(&[], 100).await.unwrap()[0].is_foreign);
    assert_eq!(
        (rewind(&engine).await, &world.balance(1).await["cents"]),
        (vec![], &15.into())
    );
    assert_eq!(
        engine.rewind(&["a".into()], ample()).await.unwrap().len(),
        1
    );
}
