//! What a row stores of its timers: those that wait, those that are over, and its place in the sweep index.

use std::collections::BTreeMap;

use foldstream_log::Event;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::sweep::{DUE, SHARD};
use super::{Fields, keys, number, set, text, unchanged};
use crate::definition::{Asked, Definition, TimerKey};
use crate::store::{Action, AttributeValue, Condition, Item, Key, Query, Range, Write};
use crate::{Consumer, Error};

pub(crate) const TIMERS: &str = "_timers";
const HELD: &str = "_timersHeld";
/// As for the outboxes: an index partition takes 1,000 writes a second.
const SHARDS: u8 = 16;
/// How many timers that are over a row remembers once it no longer asks for them, so that asking
/// again does not fire them again. Each is in every write of the row.
const MAX_REMEMBERED: usize = 8;

/// The id of a timer's effect. It has one part more than that of an event's, so the two cannot meet.
pub(crate) fn effect_id(projection: &str, row: &str, (name, at): &TimerKey) -> String {
    keys::hex(&keys::digest(&[projection, row, "timer", name, &at.to_string()])[..16])
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Timers {
    states: BTreeMap<TimerKey, TimerState>,
    /// Why the last sweep could not fire them. Any other write of the row clears it.
    pub(crate) held: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct TimerState {
    /// It has fired, or was left to another version.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    over: bool,
    /// It is over, and the row is not known to ask for it any more.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unasked: bool,
    /// The id of the event after which the row asked for it, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    /// That event's time, if it is after the timer's.
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<Timestamp>,
    /// If the event is not known, the latest time that it can have, if that is after the timer's.
    #[serde(skip_serializing_if = "Option::is_none")]
    latest: Option<Timestamp>,
}

impl TimerState {
    fn due(&self, (_, at): &TimerKey) -> Due {
        let earliest = self.since.unwrap_or(*at);
        Due {
            earliest,
            latest: self.latest.unwrap_or(earliest),
        }
    }
}

/// When a timer is due. One that an event sets in the past is due at that event's time: the version
/// whose window covers the earlier one may be long gone.
#[derive(Clone, Copy)]
pub(crate) struct Due {
    pub(crate) earliest: Timestamp,
    /// Later only if the event that set it is not known.
    pub(crate) latest: Timestamp,
}

/// What has made a row ask for its new timers.
#[derive(Clone, Copy)]
pub(crate) enum Asker<'a> {
    Event(&'a Event),
    /// The build has a timer that the row's last writer lacked. With the time of the row's newest event.
    Build(Option<Timestamp>),
}

#[derive(Serialize, Deserialize)]
struct StoredTimer {
    name: String,
    at: Timestamp,
    #[serde(flatten)]
    state: TimerState,
}

impl Timers {
    pub(crate) fn decode(fields: Fields<'_>) -> Result<Self, Error> {
        let list = fields.0.get(TIMERS).cloned();
        let list: Option<Vec<StoredTimer>> = list
            .map(serde_dynamo::from_attribute_value)
            .transpose()
            .map_err(|_| fields.invalid(TIMERS, "a list of timers"))?;
        let states = list
            .into_iter()
            .flatten()
            .map(|it| ((it.name, it.at), it.state));
        Ok(Self {
            states: states.collect(),
            held: Self::held_in(fields.0),
        })
    }

    pub(crate) fn held_in(item: &Item) -> Option<String> {
        Fields(item).text(HELD).ok()?.map(str::to_owned)
    }

    pub(super) fn encode(
        &self,
        definition: &Definition,
        row: &str,
        item: &mut Item,
    ) -> Result<(), String> {
        if self.states.is_empty() {
            return Ok(());
        }
        let states = self.states.clone().into_iter();
        let list: Vec<_> = states
            .map(|((name, at), state)| StoredTimer { name, at, state })
            .collect();
        let list: AttributeValue =
            serde_dynamo::to_attribute_value(list).map_err(|it| it.to_string())?;
        item.insert(TIMERS.to_owned(), list);
        if let Some(due) = self.waiting().map(|(_, due)| due.earliest).min() {
            let shard = TimerShard::Waiting(keys::digest(&[row])[0] % SHARDS);
            item.insert(SHARD.to_owned(), text(shard.name(&definition.consumer())));
            item.insert(DUE.to_owned(), number(due.as_millisecond().max(0)));
        }
        Ok(())
    }

    pub(crate) fn waiting(&self) -> impl Iterator<Item = (&TimerKey, Due)> {
        let waiting = self.states.iter().filter(|(_, state)| !state.over);
        waiting.map(|(key, state)| (key, state.due(key)))
    }

    pub(crate) fn has(&self, key: &TimerKey) -> bool {
        self.states.contains_key(key)
    }

    /// Takes note of what the row asks for. Timers that only another build has stay.
    pub(crate) fn follow(&mut self, definition: &Definition, asked: &Asked, asker: Asker<'_>) {
        if let Asker::Build(_) = asker {
            self.carry_over_moved(definition, asked);
        }
        for key in asked.keys() {
            let if_later = |time: Option<Timestamp>| time.filter(|it| *it > key.1);
            self.states
                .entry(key.clone())
                .or_insert_with(|| match asker {
                    Asker::Event(event) => TimerState {
                        cause: Some(event.position().to_string()),
                        since: if_later(event.time()),
                        ..TimerState::default()
                    },
                    Asker::Build(changed) => TimerState {
                        latest: if_later(changed),
                        ..TimerState::default()
                    },
                });
        }
        let is_unasked =
            |key: &TimerKey| definition.timer(&key.0).is_some() && !asked.contains_key(key);
        self.states
            .retain(|key, state| state.over || !is_unasked(key));
        for (key, state) in self.states.iter_mut().filter(|(_, state)| state.over) {
            if definition.timer(&key.0).is_some() || matches!(asker, Asker::Event(_)) {
                state.unasked = !asked.contains_key(key);
            }
        }
        let mut forgettable: Vec<_> = self
            .states
            .keys()
            .filter(|it| is_unasked(it))
            .cloned()
            .collect();
        forgettable.sort_by_key(|(_, at)| std::cmp::Reverse(*at));
        for key in forgettable.iter().skip(MAX_REMEMBERED) {
            self.states.remove(key);
        }
    }

    /// Where only the code has changed, a new time stands for the one that it replaces. Otherwise
    /// changing "after a week" to "after five days" would send all the old reminders again.
    fn carry_over_moved(&mut self, definition: &Definition, asked: &Asked) {
        for name in definition.timers.iter().map(|it| &it.name) {
            let is_gone = |(key, state): &(&TimerKey, &TimerState)| {
                key.0 == *name && !state.unasked && !asked.contains_key(key)
            };
            let gone = self
                .states
                .iter()
                .filter(is_gone)
                .map(|(_, state)| state.clone());
            let new = asked
                .keys()
                .filter(|key| key.0 == *name && !self.has(key))
                .cloned();
            let moved: Vec<_> = new.zip(gone).filter(|(_, state)| state.over).collect();
            self.states.extend(moved);
        }
    }

    /// For a removed row, which no build asks anything for.
    pub(super) fn cancel_all(&mut self) {
        self.states.retain(|_, state| state.over);
    }

    pub(crate) fn cancel(&mut self, key: &TimerKey) {
        self.states.remove(key);
    }

    /// Records that a timer is over, and gives the id of the event that set it.
    pub(crate) fn end(&mut self, key: &TimerKey) -> Option<String> {
        let over = TimerState {
            over: true,
            ..TimerState::default()
        };
        self.states.insert(key.clone(), over)?.cause
    }

    /// When `earlier`, which are another version's, has the timer that the same event set here at `key`,
    /// if the two versions give it different times.
    pub(crate) fn counterparts<'a>(
        &'a self,
        key: &'a TimerKey,
        earlier: &'a Self,
    ) -> impl Iterator<Item = Due> {
        let cause = self.states.get(key).and_then(|it| it.cause.as_ref());
        let is_counterpart = move |(other, state): &(&TimerKey, &TimerState)| {
            let is_same_cause = cause.zip(state.cause.as_ref()).is_none_or(|(a, b)| a == b);
            other.0 == key.0
                && is_same_cause
                && !state.unasked
                && !self.has(other)
                && !earlier.has(key)
        };
        earlier
            .states
            .iter()
            .filter(is_counterpart)
            .map(|(key, state)| state.due(key))
    }

    /// For a row that was folded again from the same events: leaves the timers that are due by `now`,
    /// and have the name of one that `stored` has fired, to be [followed](Self::follow) as moved ones.
    pub(crate) fn forget_moved(&mut self, stored: &Self, now: Timestamp) {
        let has_fired = |name: &str| {
            stored
                .states
                .iter()
                .any(|(key, it)| key.0 == name && it.over && !it.unasked)
        };
        self.states
            .retain(|(name, at), _| *at > now || !has_fired(name));
    }

    /// What was `stored` holds, since the log does not say what has fired.
    pub(crate) fn take_over(&mut self, stored: &Self) {
        self.states.extend(stored.states.clone());
    }
}

/// A part of the sweep index. Each version has its own, so that none waits for another.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TimerShard {
    Waiting(u8),
    /// Rows whose timers are due and cannot fire. They are looked at after all the others.
    Held,
}

impl TimerShard {
    pub(crate) fn waiting() -> impl Iterator<Item = Self> {
        (0..SHARDS).map(Self::Waiting)
    }

    fn name(self, version: &Consumer) -> String {
        match self {
            Self::Waiting(number) => format!("timers#{version}#{number}"),
            Self::Held => format!("timers#{version}#held"),
        }
    }

    /// The rows whose first timer is due from `first` through `last`, in Unix milliseconds.
    pub(crate) fn query(self, version: &Consumer, first: i64, last: i64) -> Query {
        Query {
            index: Some(super::sweep::INDEX.into()),
            range: Range::Between(first.into(), last.max(first).into()),
            ..Query::new(SHARD, self.name(version), DUE)
        }
    }
}

/// Moves a row to the held ones. Its revision stays, so that this makes no fold lose a race.
pub(crate) fn hold(
    version: &Consumer,
    location: Key,
    revision: Option<i64>,
    reason: &str,
) -> Write {
    let edits = vec![
        set(SHARD, text(TimerShard::Held.name(version))),
        set(HELD, text(reason)),
    ];
    Write::new(location, Action::Update(edits)).only_if(Condition::All(vec![
        unchanged(super::row::REVISION, revision.map(number)),
        Condition::AtMost(DUE.into(), i64::MAX),
    ]))
}
