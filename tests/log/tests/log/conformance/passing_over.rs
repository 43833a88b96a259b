//! Aggregates that go on without an event that they cannot read.

use foldstream_log::ErrorKind::{Replay, SequenceGap};
use foldstream_log::{Aggregate, Append, NewEvent, Position, Repository, Upcasters};
use serde::{Deserialize, Serialize};

use crate::sample::*;
use crate::store::Store;

on_databases!(
    only_the_named_events_are_passed_over_and_only_if_they_fail,
    a_hole_is_not_passed_over
);

/// Passes over what it cannot read among a stream's first six events.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Forgiving(Account);

impl Aggregate for Forgiving {
    type Event = AccountEvent;
    type Command = Command;
    type Rejection = &'static str;

    fn decide(&self, command: &Command) -> Result<Vec<AccountEvent>, &'static str> {
        self.0.decide(command)
    }

    fn evolve(&mut self, event: &AccountEvent) {
        self.0.evolve(event);
    }

    fn passes_over(position: &Position, _: Option<&str>) -> bool {
        position.sequence <= at(6)
    }
}

async fn only_the_named_events_are_passed_over_and_only_if_they_fail(store: &Store) {
    let log = store.open().await;
    let undecodable = NewEvent::new("account:deposited", "{}");
    let (unknown, old) = (
        NewEvent::new("account:painted", "{}"),
        NewEvent::new("account:noted", "{}"),
    );
    let events = [
        deposit(1),
        undecodable.clone(),
        unknown,
        old,
        deposit(100),
        deposit(2),
    ];
    log.append(Append::new("a", ACCOUNT).events(events))
        .await
        .unwrap();
    store.corrupt_event("a", 5).await;
    let failing = Upcasters::new().with_bytes(ACCOUNT, "account:noted", 1, |_| Err("no".into()));
    let accounts = Repository::<Forgiving>::new(log.clone()).with_upcasters(failing);

    refused(
        Repository::<Account>::new(log.clone()).load("a").await,
        Replay,
    );
    let loaded = accounts.load("a").await.unwrap();
    assert_eq!(
        (loaded.state.0.cents, loaded.head, loaded.passed_over),
        (3, at(6), 4)
    );
    let executed = accounts
        .execute("a", &Command::Deposit(vec![4]))
        .await
        .unwrap();
    assert_eq!(
        (executed.state.0.cents, executed.position.sequence),
        (7, at(7))
    );

    log.append(Append::new("a", ACCOUNT).event(undecodable))
        .await
        .unwrap();
    refused(accounts.load("a").await, Replay);
}

async fn a_hole_is_not_passed_over(store: &Store) {
    let log = store.open().await;
    log.commit(&write("a", 1..=4)).await.unwrap();
    store.remove_event("a", 2).await;
    store.corrupt_event("a", 3).await;
    refused(
        Repository::<Forgiving>::new(log).load("a").await,
        SequenceGap,
    );
}
