//! What runs: the shop, and two projections whose rows show every event that they were given.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldstream_log::Event;
use foldstream_projection::{
    Application, Change, Destination, EffectWindow, Placement, Projection, RetryPolicy, Settings,
    Source,
};
use foldstream_shop::OrderEvent;
use serde::{Deserialize, Serialize};

use crate::history::History;
use crate::sinks::Arrivals;
use crate::world::{World, one_in};

/// Prices at which the trails have a bug, until the fix is deployed.
pub const FAILS: i64 = 13;
pub const PANICS: i64 = 17;
pub const TRAILS: [&str; 2] = ["trail-in-row", "trail-per-stream"];

/// The sequences folded, by stream. An event that is lost, repeated or out of turn shows in it.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Trail {
    seen: BTreeMap<String, Vec<i64>>,
}

/// Each item goes to two rows, its product's and one for all, with an effect for each unit.
fn trail(name: &str, placement: Placement, world: Arc<World>) -> Projection<Trail> {
    let rows = |event: &OrderEvent, _: &Event| match event {
        OrderEvent::ItemAdded { sku, .. } => vec![sku.clone(), "all".to_owned()],
        _ => Vec::new(),
    };
    let source = Source::keyed(rows, move |key, row: Option<Trail>, event, cause| {
        let OrderEvent::ItemAdded {
            quantity,
            unit_cents,
            ..
        } = event
        else {
            return Err("not an item".into());
        };
        // The bug is in one of the event's two rows, so that the other can get ahead.
        match *unit_cents {
            FAILS if key != "all" && !world.is_fixed() => return Err("a bug".into()),
            // Unwinds as a panic does, without the hook that would print it.
            PANICS if key == "all" && !world.is_fixed() => {
                std::panic::resume_unwind(Box::new("a bug"))
            }
            _ => {}
        }
        let mut trail = row.unwrap_or_default();
        trail
            .seen
            .entry(cause.entity_id.to_string())
            .or_default()
            .push(cause.sequence.get());
        Ok((0..*quantity).fold(Change::put(trail), |change, unit| change.effect(&unit)))
    });
    Projection::new(name, 1)
        .placement(placement)
        .source(source)
        .effects("webhook", EffectWindow::ALL)
}

/// Gives a maker of the application. Each process has its own, and so its own cap on the webhook.
pub fn application(
    world: &Arc<World>,
    history: &History,
    arrivals: &Arc<Arrivals>,
) -> impl Fn() -> Application + use<> {
    let (arrivals, cap) = (Arc::clone(arrivals), fastrand::usize(1..=4));
    let mut settings = Settings::default();
    settings.concurrency = fastrand::usize(1..=8);
    settings.effects = RetryPolicy::new(
        fastrand::u32(2..=6),
        Duration::from_millis(100),
        Duration::from_secs(4),
    );
    settings.notes = RetryPolicy::new(u32::MAX, Duration::from_millis(50), Duration::from_secs(1));
    if one_in(4) {
        settings.drain_time = Duration::ZERO;
    }
    let mut shop = foldstream_shop::application();
    if history.groups_by_type {
        shop = shop.group_by(|event| event.entity_type.clone());
    }
    let shop = shop
        .projector(trail(TRAILS[0], Placement::InRow, Arc::clone(world)))
        .subscriber(trail(TRAILS[1], Placement::PerStream, Arc::clone(world)))
        .with_settings(settings);
    move || {
        let arrivals = Arc::clone(&arrivals);
        let webhook = Destination::handler(cap, move |effect| Arc::clone(&arrivals).handle(effect));
        shop.clone().destination("webhook", webhook)
    }
}
