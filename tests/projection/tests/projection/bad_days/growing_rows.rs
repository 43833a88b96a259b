//! What a row that grows with every event costs, in copies of it and in calls of user code.

use std::cell::Cell;

use foldstream_projection::{Change, Placement, Projection, Rows, Source, Verification};
use serde::{Deserialize, Serialize};

use crate::till::{FAILS, PLACEMENTS, Till, rang, takings};
use crate::world::{World, deliver, event};

thread_local! {
    static COPIES: Cell<usize> = const { Cell::new(0) };
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default, Serialize, Deserialize)]
struct Receipts {
    amounts: Vec<i64>,
}

impl Clone for Receipts {
    fn clone(&self) -> Self {
        COPIES.set(COPIES.get() + 1);
        let amounts = self.amounts.clone();
        Self { amounts }
    }
}

/// It changes the row before it looks at the amount, so a rejection or a failure must undo that.
/// Only the row `z` fails.
fn receipts(placement: Placement) -> Projection<Receipts> {
    let rows = |event: &Till, _: &_| match event {
        Till::Rang { rows, .. } => rows.clone(),
        Till::Closed { .. } => Vec::new(),
    };
    let source = Source::keyed(rows, |key, row: Option<Receipts>, event, _| {
        CALLS.set(CALLS.get() + 1);
        let (mut row, &Till::Rang { amount, .. }) = (row.unwrap_or_default(), event) else {
            unreachable!()
        };
        row.amounts.push(amount);
        match amount {
            FAILS if key == "z" => Err("jammed".into()),
            ..0 => Ok(Change::reject("no refunds")),
            _ => Ok(Change::put(row)),
        }
    });
    Projection::new("takings", 1)
        .placement(placement)
        .source(source)
}

async fn amounts(world: &World, placement: Placement, key: &str) -> Vec<i64> {
    let rows = Rows::new(receipts(placement), world.views.clone());
    rows.get(key).await.unwrap().unwrap().row.amounts
}

#[tokio::test]
async fn fifty_thousand_events_copy_their_row_once_for_each_thousand() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let events: Vec<_> = (1..=50_000).map(|n| event("t", n, &rang("r", 1))).collect();
        events
            .iter()
            .for_each(|it| world.memory_log.put_event(it.clone()));
        let engine = world.engine(receipts(placement));
        COPIES.set(0);
        CALLS.set(0);
        deliver(&engine, &events).await;
        assert_eq!((COPIES.take(), CALLS.take()), (49, 50_000));

        let verified = engine
            .verify(&takings(), Verification::default(), &|_| {})
            .await;
        assert_eq!(verified.unwrap().findings, 0);
        assert!(COPIES.take() <= 60 && CALLS.take() == 50_000);
        assert_eq!(amounts(&world, placement, "r").await.len(), 50_000);
    }
}

#[tokio::test]
async fn a_rejection_undoes_what_user_code_did_and_folds_no_event_more_than_twice() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let history: Vec<_> = (1..=600).map(|n| if n % 7 < 2 { -n } else { n }).collect();
        let events: Vec<_> = (1..)
            .zip(&history)
            .map(|(n, amount)| event("t", n, &rang("r", *amount)))
            .collect();
        CALLS.set(0);
        deliver(&world.engine(receipts(placement)), &events).await;
        assert!(CALLS.get() <= 2 * history.len());
        let accepted: Vec<_> = history.into_iter().filter(|amount| *amount > 0).collect();
        assert_eq!(amounts(&world, placement, "r").await, accepted);
    }
}

#[tokio::test]
async fn an_event_that_fails_in_its_last_row_changes_none_of_the_others() {
    let world = World::memory();
    let to = |rows: &[&str], amount| Till::Rang {
        rows: rows.iter().map(|row| row.to_string()).collect(),
        amount,
        effects: 0,
    };
    let history = [
        to(&["a", "z"], 1),
        to(&["a", "z"], 2),
        to(&["a", "new", "z"], FAILS),
    ];
    let events = world.append("t", &history).await;
    deliver(&world.engine(receipts(Placement::PerStream)), &events).await;
    for row in ["a", "z"] {
        assert_eq!(amounts(&world, Placement::PerStream, row).await, [1, 2]);
    }
    assert!(world.stored_row("new").await.is_null());
}
