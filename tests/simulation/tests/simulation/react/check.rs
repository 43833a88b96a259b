//! What must hold of each firing as it is stored, and of the log at the end.

use std::collections::BTreeMap;
use std::sync::Mutex;

use foldstream_log::Event;
use foldstream_projection::store::{Item, Key};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::time::Instant;

use super::bills::{BillEvent, JournalEvent};
use crate::check::{kind, text};
use crate::world::{LEDGER, World};

/// The most by which an engine's clock is off.
pub const SKEW: SignedDuration = SignedDuration::from_secs(2);

/// What became of the time that one `Set` event gave.
pub struct Deadline {
    pub bill: &'static str,
    /// When the log got the event that ended it.
    pub cancelled: Option<Instant>,
    /// Each firing's timer and version.
    pub firings: Vec<(String, String)>,
    /// One of them was by a version that did not know when it had been set.
    pub was_guessed: bool,
}

pub type Deadlines = Mutex<BTreeMap<Timestamp, Deadline>>;

fn demand(world: &World, holds: bool, fault: impl FnOnce() -> String) {
    world.demand(holds, "react once", fault);
}

/// Sees each write of the views table.
pub fn write(world: &World, deadlines: &Deadlines, key: &Key, after: Option<&Item>) {
    let Some(item) = after else { return };
    for (words, mark) in [
        ("is parked", "held for a parked stream"),
        ("lacks the timer", "held for a build"),
        ("may lack", "held for a backfill"),
    ] {
        world.mark_if(
            item.contains_key("_timersHeld") && text(item, "_timersHeld").contains(words),
            mark,
        );
    }
    if !kind(key).starts_with("effect") || !item.contains_key("_timer") {
        return;
    }
    let body: Value = text(item, "_body").parse().unwrap();
    let at = body
        .get("Rang")
        .unwrap_or(&body["due"])
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    let (name, version) = (
        text(item, "_timer").to_owned(),
        text(item, "pk").split('#').nth(2).unwrap().to_owned(),
    );
    let mut deadlines = deadlines.lock().unwrap();
    let deadline = deadlines.get_mut(&at).unwrap();

    demand(world, world.now() + SKEW >= at, || {
        format!("{name} fired before {at}")
    });
    let sweep_began = LEDGER.with(|it| it.began);
    demand(
        world,
        deadline.cancelled.is_none_or(|it| it >= sweep_began),
        || format!("{name} at {at} was cancelled before the sweep that fired it"),
    );
    world.mark_if(deadline.cancelled.is_some(), "cancellation raced a firing");
    world.mark_if(version != "1", "fired after a cut-over");
    // A version that gets a timer by a backfill cannot know which event set it, and fires in doubt.
    let may_repeat = text(item, "_event").starts_with("timer:");
    for (_, earlier) in deadline.firings.iter().filter(|(it, _)| *it == name) {
        let is_excused = *earlier != version && (may_repeat || deadline.was_guessed);
        demand(world, is_excused, || {
            format!("{name} at {at} fired twice, in versions {earlier} and {version}")
        });
    }
    deadline.was_guessed |= may_repeat;
    deadline.firings.push((name, version));
}

/// No reaction is there twice, and if `is_over`, none that is owed is missing.
pub fn log(world: &World, deadlines: &Deadlines, events: &[Event], is_over: bool) {
    let bills: Vec<_> = events
        .iter()
        .filter_map(|it| it.decode::<BillEvent>().unwrap())
        .collect();
    let journal: Vec<_> = events
        .iter()
        .filter_map(|it| it.decode::<JournalEvent>().unwrap())
        .collect();
    let mut seen = Vec::new();
    for event in events.iter().filter(|it| it.metadata.command_id.is_some()) {
        let reaction = (&event.event_type, String::from_utf8_lossy(&event.payload));
        demand(world, !seen.contains(&reaction), || {
            format!("{reaction:?} is in the log twice")
        });
        seen.push(reaction);
    }
    if !is_over {
        return;
    }
    for event in &bills {
        if let &BillEvent::Paid(token) = event {
            let is_there = journal.contains(&JournalEvent::Thanked(token));
            demand(world, is_there, || {
                format!("payment {token} had no reaction")
            });
        }
    }
    for (&at, deadline) in deadlines.lock().unwrap().iter() {
        let has_fired = |timer| deadline.firings.iter().any(|(name, _)| name == timer);
        let (rang, is_reminded) = (
            journal.contains(&JournalEvent::Rang(at)),
            bills.contains(&BillEvent::Reminded(at)),
        );
        let is_owed = deadline.cancelled.is_none() && at < world.now();
        demand(
            world,
            rang == has_fired("ring") && (has_fired("remind") || !is_reminded),
            || {
                format!(
                    "the log disagrees with the firings at {at}: {:?}",
                    deadline.firings
                )
            },
        );
        demand(world, !is_owed || (rang && is_reminded), || {
            format!(
                "the timers of {} at {at} were lost: {:?}",
                deadline.bill, deadline.firings
            )
        });
        world.mark_if(has_fired("remind") && !is_reminded, "command rejected");
    }
}
