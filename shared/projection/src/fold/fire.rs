//! Firing a row's timers: the effect and the fact that it fired are stored under the row's guard.

use std::collections::{BTreeMap, BTreeSet};

use foldstream_log::{EntityId, Sequence};
use futures::{StreamExt, stream};
use jiff::Timestamp;

use super::step::check_attributes;
use super::work::Attempt;
use super::{Fold, Rules};
use crate::catalog::{Fact, Objection, TimerFate};
use crate::definition::{Definition, TimerKey};
use crate::format::row::Row;
use crate::format::timers::{self, Due, TIMERS};
use crate::mutex::lock;
use crate::pass::Scope;
use crate::reason::{Brief, shortened};
use crate::store::reads::READ_WEIGHT;
use crate::store::{Key, Write, limits};
use crate::{Counts, Effect, Error, Placement};

/// How some streams were caught up with the log.
pub(crate) struct CaughtUp {
    /// No later than their heads were read. A timer that was due by then has seen all that came before it.
    pub(crate) at: Timestamp,
    /// For each stream that was tried to the end, why it is not at its head, if it is not.
    pub(crate) streams: BTreeMap<EntityId, Result<(), String>>,
}

/// The streams that are known to feed a row, each with a sequence that the row has reached.
pub(crate) fn streams_of(definition: &Definition, row: &Row) -> BTreeMap<EntityId, Sequence> {
    match definition.placement == Placement::PerStream && definition.has_row_per_stream() {
        true => BTreeMap::from([(row.key.as_str().into(), Sequence::ZERO)]),
        false => row.checkpoints.clone(),
    }
}

fn due_timers(row: &Row, by: Timestamp) -> Vec<(TimerKey, Due)> {
    let due = row.timers.waiting().filter(|(_, due)| due.earliest <= by);
    let mut due: Vec<_> = due.map(|(key, due)| (key.clone(), due)).collect();
    due.sort_by_key(|((_, at), _)| *at);
    due
}

fn fate(
    rules: &Rules<'_>,
    row: &Row,
    key: &TimerKey,
    due: Due,
) -> Option<Result<TimerFate, Objection>> {
    let earliest = rules
        .live_from?
        .map_or(due.earliest, |it| it.max(due.earliest));
    if earliest > due.latest {
        return Some(Ok(TimerFate::Mute));
    }
    let (permit, name) = (rules.permit?, &key.0);
    let fate = permit.timer_fate(name, Due { earliest, ..due });
    // If this version has it sooner than the last, across the cut-over, each would leave it to the other.
    let counterparts = row.timers.counterparts(key, &row.earlier_timers);
    let mut fates = counterparts.map(|it| permit.timer_fate(name, it));
    match fate {
        Ok(TimerFate::Mute) => Some(
            fates
                .find(|it| matches!(it, Ok(TimerFate::Fire) | Err(Objection::Record(_))))
                .unwrap_or(fate),
        ),
        _ => Some(fate),
    }
}

/// Ends the timers of a row on its way to being written that are due and will never fire here. A
/// backfill sets many of those, and each would otherwise cost the sweep a write.
pub(super) fn settle(rules: &Rules<'_>, read: &Row, row: &mut Row) -> Counts {
    let mut counts = Counts::default();
    for (key, due) in due_timers(row, rules.now) {
        if let Some(Ok(TimerFate::Mute)) = fate(rules, row, &key, due) {
            row.timers.end(&key);
            counts.effects_muted += 1;
        } else if read.audit.stale.contains(TIMERS) || !read.timers.has(&key) {
            counts.timers_due += 1;
        }
    }
    counts
}

/// What comes of a row's due timers. Pure.
struct Firing {
    row: Row,
    effects: Vec<Effect>,
    fired: Vec<TimerKey>,
    muted: u64,
    /// Why one of them must go on waiting.
    held: Option<String>,
}

impl Firing {
    fn new(
        rules: &Rules<'_>,
        read: &Row,
        caught_up: &CaughtUp,
    ) -> (Result<Self, String>, BTreeSet<Fact>) {
        let mut facts = BTreeSet::new();
        let firing = check(rules, read, caught_up)
            .and_then(|()| Self::decide(rules, read, caught_up.at, &mut facts));
        (firing, facts)
    }

    fn decide(
        rules: &Rules<'_>,
        read: &Row,
        by: Timestamp,
        facts: &mut BTreeSet<Fact>,
    ) -> Result<Self, String> {
        let definition = rules.definition;
        let mut asked = definition.asked_by(read.value.clone()?.as_ref())?;
        let (row, (effects, fired, muted, held)) = (read.clone(), Default::default());
        let mut firing = Self {
            row,
            effects,
            fired,
            muted,
            held,
        };
        for (key, due) in due_timers(read, by) {
            match (
                fate(rules, read, &key, due),
                definition.timer(&key.0).zip(asked.remove(&key)),
            ) {
                (Some(Ok(TimerFate::Fire)), Some((timer, body))) => {
                    firing.fire(rules, key, &timer.destination, body);
                }
                (Some(Ok(TimerFate::Mute)), _) => {
                    firing.row.timers.end(&key);
                    firing.muted += 1;
                }
                (Some(Ok(TimerFate::Cancel)), _) => firing.row.timers.cancel(&key),
                (Some(Err(Objection::Record(fact))), _) => drop(facts.insert(fact)),
                (Some(Err(Objection::Park(reason))), _) => firing.held = Some(reason),
                (None | Some(Ok(TimerFate::Fire)), _) => {}
            }
        }
        Ok(firing)
    }

    fn fire(&mut self, rules: &Rules<'_>, key: TimerKey, destination: &str, body: String) {
        let (definition, row) = (rules.definition, &mut self.row);
        let cause = row.timers.end(&key);
        self.effects.push(Effect {
            id: timers::effect_id(&definition.name, &row.key, &key),
            row: definition.row_id(&row.key),
            position: row.outbox.last + self.effects.len() as i64 + 1,
            event_id: cause.unwrap_or_else(|| format!("timer:{}", key.0)),
            traceparent: None,
            timer: Some(key.0.clone()),
            carried: None,
            destination: destination.to_owned(),
            body,
            stored: rules.now,
        });
        self.fired.push(key);
    }
}

/// Says why no timer of this row can be judged now.
fn check(rules: &Rules<'_>, row: &Row, caught_up: &CaughtUp) -> Result<(), String> {
    if let Some(permit) = rules.permit {
        permit.obstacle().map_or(Ok(()), Err)?;
        // A stream that has yet to reach the row may cancel the timer, and only a backfill finds it.
        if !rules.definition.has_row_per_stream() && permit.lacks_events() {
            return Err(format!(
                "the row may lack events; run `backfill {}`",
                rules.definition.consumer()
            ));
        }
    }
    row.value.clone()?;
    check_attributes(rules, row)?;
    streams_of(rules.definition, row)
        .keys()
        .try_for_each(|stream| {
            let result = caught_up.streams.get(stream).cloned();
            let result = result.unwrap_or_else(|| Err("could not be caught up in time".to_owned()));
            result.map_err(|why| format!("its stream {:?} {why}", Brief(stream.as_str())))
        })
}

impl Fold<'_> {
    /// Fires what is due of these rows' timers. A row whose timers cannot fire is marked as held.
    pub(crate) async fn fire(
        &self,
        mut wanted: &[(String, Key)],
        caught_up: &CaughtUp,
    ) -> Result<(), Error> {
        while !wanted.is_empty() {
            let _lease = self.pass.budget.rows.reserve(READ_WEIGHT).await;
            let (rows, _) = self.read_rows(wanted, |_| Vec::new()).await?;
            wanted = &wanted[rows.len()..];
            let firings: Vec<_> = rows
                .into_values()
                .map(|row| self.fire_row(row, caught_up))
                .collect();
            stream::iter(firings)
                .buffer_unordered(self.pass.engine.settings().concurrency)
                .map(|result| self.pass.tally.check(result))
                .count()
                .await;
        }
        Ok(())
    }

    async fn fire_row(&self, mut read: Row, caught_up: &CaughtUp) -> Result<(), Error> {
        let engine = self.pass.engine;
        let mut backoff = engine.settings().conflicts.start();
        loop {
            let decide = |reading: &std::sync::Arc<_>| {
                let rules = Rules {
                    permit: self.permit(reading),
                    live_from: Some(engine.live_from),
                    ..self.rules(Scope::Streams)
                };
                Firing::new(&rules, &read, caught_up)
            };
            let mut firing = match engine.decide(decide).await?.0 {
                Ok(firing) => firing,
                Err(reason) => return self.hold(&read, reason).await,
            };
            if firing.row.timers == read.timers && !read.audit.stale.contains(TIMERS) {
                return match firing.held {
                    Some(reason) => self.hold(&read, reason).await,
                    None => Ok(()),
                };
            }
            let attempt = match self.writes(&mut firing, &read) {
                Ok(writes) => self.store(writes).await?,
                Err(reason) => Attempt::Unstorable(reason),
            };
            match attempt {
                Attempt::Stored => {
                    self.report_firing(&firing);
                    return Ok(());
                }
                Attempt::Unstorable(reason) => return self.hold(&read, reason).await,
                Attempt::Lost => backoff.lost("a row").await?,
            }
            let (mut rows, _) = self
                .read_rows(&[(read.key.clone(), read.location.clone())], |_| Vec::new())
                .await?;
            read = rows.remove(&read.key).unwrap_or(read);
        }
    }

    fn writes(&self, firing: &mut Firing, read: &Row) -> Result<Vec<Write>, String> {
        let (engine, now) = (self.pass.engine, self.pass.engine.now());
        let mut writes = vec![firing.row.replace(read, self.definition, now)?];
        if !firing.effects.is_empty() {
            let outbox = engine.outbox_of(self.definition.row_id(&read.key));
            writes.extend(outbox.add(&read.outbox, &firing.effects, None, now).0);
        }
        limits::check_writes(&writes).map(|()| writes)
    }

    async fn hold(&self, read: &Row, reason: String) -> Result<(), Error> {
        let reason = shortened(reason);
        if read.timers.held.as_ref() != Some(&reason) {
            tracing::warn!(row = %self.definition.row_id(&read.key), reason, "timer held");
            let hold = timers::hold(
                &self.pass.consumer,
                read.location.clone(),
                read.revision,
                &reason,
            );
            self.pass.engine.write(hold).await?;
        }
        Ok(())
    }

    fn report_firing(&self, firing: &Firing) {
        let (row, fired) = (
            self.definition.row_id(&firing.row.key),
            firing.fired.len() as u64,
        );
        for (timer, at) in &firing.fired {
            tracing::info!(%row, timer, %at, "timer fired");
        }
        self.pass.tally.count(|counts| {
            counts.timers_fired += fired;
            counts.effects_stored += fired;
            counts.effects_muted += firing.muted;
        });
        lock(&self.pass.undrained).extend((fired > 0).then_some(row.key));
    }
}
