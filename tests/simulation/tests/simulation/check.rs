//! The promises, as checks on what is stored and what has arrived.

use std::collections::{BTreeMap, BTreeSet};

use foldstream_log::Event;
use foldstream_projection::store::{AttributeValue, Item, Key, KeyValue};
use serde_json::Value;

use crate::application::TRAILS;
use crate::history::{History, Refold, RowName, is_poison};
use crate::sinks::Record;
use crate::world::{World, gain};

const PROJECTIONS: [&str; 6] = [
    "open-orders",
    "order-balance",
    "parcel-position",
    "product-sales",
    TRAILS[0],
    TRAILS[1],
];

fn key_text(value: &KeyValue) -> &str {
    let KeyValue::Text(text) = value else {
        panic!("a key is not text")
    };
    text
}

pub fn partition(key: &Key) -> &str {
    key_text(&key.partition.1)
}

/// `row`, `outbox`, `effect`, `checkpoint`, `note` or `skips`.
pub fn kind(key: &Key) -> &str {
    key_text(&key.sort.as_ref().unwrap().1)
        .split('#')
        .next()
        .unwrap()
}

pub fn text<'a>(item: &'a Item, name: &str) -> &'a str {
    let AttributeValue::S(text) = &item[name] else {
        panic!("{name} is not text")
    };
    text
}

pub fn number(item: Option<&Item>, name: &str) -> Option<i64> {
    let AttributeValue::N(number) = item?.get(name)? else {
        return None;
    };
    number.parse().ok()
}

fn checkpoints(item: Option<&Item>) -> Option<&Item> {
    let AttributeValue::M(map) = item?.get("_checkpoints")? else {
        return None;
    };
    Some(map)
}

fn row_name(key: &Key, item: &Item) -> RowName {
    let name = PROJECTIONS
        .into_iter()
        .find(|name| partition(key).split('#').nth(1) == Some(name));
    (name.unwrap(), text(item, "_key").to_owned())
}

/// A row's own attributes; `None` for a tombstone, which must have none.
fn data(item: &Item) -> Option<Value> {
    let own = item
        .iter()
        .filter(|(name, _)| !name.starts_with('_') && !["pk", "sk"].contains(&name.as_str()));
    let own: Item = own
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    (!item.contains_key("_removed") || !own.is_empty())
        .then(|| serde_dynamo::from_item(own).unwrap())
}

/// Marks the rare writes, and credits the invocation with any that is more than bookkeeping.
fn observe(world: &World, key: &Key, before: Option<&Item>, after: Option<&Item>) {
    let says = |item: Option<&Item>, words| {
        item.is_some_and(|item| {
            item.contains_key("_reason") && text(item, "_reason").contains(words)
        })
    };
    world.mark_if(says(after, "within the lease"), "lease taken over");
    world.mark_if(says(after, "has a hole"), "hole parked");
    world.mark_if(says(after, "fallen behind"), "note for an outage");
    world.mark_if(kind(key) == "note" && after.is_none(), "note healed");
    world.mark_if(
        kind(key) == "outbox" && number(after, "_due") == Some(i64::MAX),
        "effect parked",
    );
    let mut names = before.into_iter().chain(after).flat_map(Item::keys);
    let differs =
        |name: &String| before.and_then(|it| it.get(name)) != after.and_then(|it| it.get(name));
    if names.any(|name| {
        !["_revision", "_claim", "_due", "_updated"].contains(&name.as_str()) && differs(name)
    }) {
        gain();
    }
}

/// What must hold after every single write.
pub fn write(
    world: &World,
    history: &History,
    key: &Key,
    before: Option<&Item>,
    after: Option<&Item>,
) {
    let place = || format!("{} {}", partition(key), kind(key));
    for name in ["_sequence", "_sent", "_last"] {
        world.demand(
            number(after, name) >= number(before, name),
            "fold once",
            || format!("{name} of {} fell", place()),
        );
    }
    observe(world, key, before, after);
    let (Some(item), Some(now)) = (after, checkpoints(after)) else {
        return;
    };
    for stream in checkpoints(before)
        .into_iter()
        .flat_map(Item::keys)
        .collect::<BTreeSet<_>>()
    {
        let fell = number(Some(now), stream) < number(checkpoints(before), stream);
        world.demand(!fell, "fold once", || {
            format!("the checkpoint of {stream} in {} fell", place())
        });
    }
    // A row that lists its checkpoints is always exactly the fold up to them.
    let folded =
        |event: &Event| Some(event.sequence.get()) <= number(Some(now), event.entity_id.as_str());
    let (expected, found) = (
        history.refold(folded).rows.remove(&row_name(key, item)),
        data(item),
    );
    let promise = if expected.is_none() {
        "stay removed"
    } else {
        "fold once"
    };
    world.demand(found == expected, promise, || {
        format!("{} is {found:?}, not {expected:?}", place())
    });
}

fn rows(items: &BTreeMap<Key, Item>) -> BTreeMap<RowName, Value> {
    let rows = items.iter().filter(|(key, _)| kind(key) == "row");
    rows.filter_map(|(key, item)| Some((row_name(key, item), data(item)?)))
        .collect()
}

/// With the faults gone and the poison still there, every stream that has none is done.
pub fn only_poisoned_streams_wait(
    world: &World,
    history: &History,
    items: &BTreeMap<Key, Item>,
    record: &Record,
) {
    let poisoned: BTreeSet<_> = history
        .events()
        .filter(|event| is_poison(event))
        .map(|event| event.entity_id.as_str())
        .collect();
    for (key, note) in items.iter().filter(|(key, _)| kind(key) == "note") {
        world.demand(poisoned.contains(text(note, "_stream")), "no wedge", || {
            format!(
                "{} is still parked: {}",
                partition(key),
                text(note, "_reason")
            )
        });
    }
    let (expected, found) = (history.refold(|_| true).rows, rows(items));
    for stream in history.streams().difference(&poisoned) {
        let trail = |rows: &BTreeMap<RowName, Value>, name| {
            rows.get(&(name, "all".to_owned()))
                .and_then(|row| row["seen"].get(stream))
                .cloned()
        };
        for name in TRAILS {
            world.demand(
                trail(&found, name) == trail(&expected, name),
                "no wedge",
                || format!("{name} lacks events of {stream}"),
            );
        }
        let arrived = record.ordered.get(*stream).copied().unwrap_or(0);
        world.demand(
            arrived == history.published(stream).len(),
            "no wedge",
            || format!("only {arrived} events of {stream} are published"),
        );
    }
}

/// Once all has healed, everything is done and nothing is left over.
pub fn all_is_done(world: &World, history: &History, items: &BTreeMap<Key, Item>, record: &Record) {
    let Refold {
        rows: expected,
        effects,
    } = history.refold(|_| true);
    let found = rows(items);
    for name in expected.keys().chain(found.keys()) {
        world.demand(found.get(name) == expected.get(name), "no loss", || {
            format!(
                "{name:?} is {:?}, not {:?}",
                found.get(name),
                expected.get(name)
            )
        });
    }
    for (key, item) in items {
        world.demand(
            kind(key) != "effect" && !item.contains_key("_due"),
            "bounded",
            || format!("{} {} is left over", partition(key), kind(key)),
        );
    }
    for (((projection, key), stream), expected) in &effects {
        let arrived = record
            .effects
            .get(&format!("{projection}#{key}"))
            .into_iter()
            .flatten();
        let own = arrived.filter(|effect| effect.event_id.rsplit_once(':').unwrap().0 == stream);
        let own: Vec<_> = own
            .map(|effect| (effect.event_id.clone(), effect.body.clone()))
            .collect();
        world.demand(own == *expected, "effects", || {
            format!("{projection} {key} got {own:?}, not {expected:?}")
        });
    }
    let ids: Vec<_> = record
        .effects
        .values()
        .flatten()
        .map(|effect| &effect.id)
        .collect();
    let (count, distinct) = (
        effects.values().map(Vec::len).sum::<usize>(),
        ids.iter().collect::<BTreeSet<_>>().len(),
    );
    world.demand(ids.len() == count && distinct == count, "effects", || {
        format!("{} arrived with {distinct} ids, not {count}", ids.len())
    });
    for stream in history.streams() {
        let arrived = record.ordered.get(stream).copied().unwrap_or(0);
        world.demand(
            arrived == history.published(stream).len(),
            "no loss",
            || format!("only {arrived} events of {stream} reached the FIFO topic"),
        );
    }
    for event in history.events() {
        world.demand(record.unordered.contains(&event.id), "no loss", || {
            format!(
                "{} reached neither the topic nor the dead letters",
                event.id
            )
        });
    }
}
