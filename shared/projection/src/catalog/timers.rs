//! What the catalog has to say about timers. Pure.

use jiff::Timestamp;

use super::build::{Acceptance, Build, Declared};
use super::permit::{Objection, Permit};
use super::record::INDEX;
use crate::EffectWindow;
use crate::format::catalog::{Entry, TimerUse};
use crate::format::timers::Due;

/// The start of a timer's key in [`Entry::unfilled`].
const TIMER: &str = "timer ";

/// What a version does with a timer that is due.
pub(crate) enum TimerFate {
    Fire,
    /// Its time is another version's, or nobody's.
    Mute,
    /// The application has given such timers up.
    Cancel,
}

impl Entry {
    pub(super) fn deployed_timers(&self) -> impl Iterator<Item = &String> {
        let deployed = self
            .timers
            .iter()
            .filter(|(_, it)| **it == TimerUse::Deployed);
        deployed.map(|(name, _)| name)
    }

    /// Rows that a build without a timer has written do not ask for it, so its return needs a backfill.
    pub(super) fn redeclare_timers(&mut self, build: &Build, declared: &Declared, now: Timestamp) {
        for name in &declared.timers {
            if self.timers.insert(name.clone(), TimerUse::Deployed) != Some(TimerUse::Deployed) {
                self.unfilled.insert(format!("{TIMER}{name}"), now);
            }
        }
        for (name, state) in self
            .timers
            .iter_mut()
            .filter(|(it, _)| !declared.timers.contains(*it))
        {
            self.unfilled.remove(&format!("{TIMER}{name}"));
            if build.accepts_losing(&declared.consumer, name) {
                *state = TimerUse::Cancelled;
            } else if *state == TimerUse::Deployed {
                *state = TimerUse::Absent;
            }
        }
    }

    /// Whether rows may be missing, or lack events, until a backfill.
    pub(super) fn lacks_events(&self) -> bool {
        self.fillable()
            .any(|(what, _)| !what.starts_with(INDEX) && !what.starts_with(TIMER))
    }

    /// Whether some row may not know yet that it asks for this timer.
    pub(super) fn may_lack_timer(&self, name: &str) -> bool {
        match self.timers.get(name) {
            None | Some(TimerUse::Cancelled) => false,
            Some(TimerUse::Absent) => true,
            Some(TimerUse::Deployed) => {
                self.lacks_events() || self.unfilled.contains_key(&format!("{TIMER}{name}"))
            }
        }
    }

    /// Whether an event of this time can set a timer that is this version's to fire.
    pub(super) fn may_owe_timer(&self, time: Option<Timestamp>) -> bool {
        let mut timers = self.timers.values();
        timers.any(|it| *it != TimerUse::Cancelled)
            && !self.holds.is_empty()
            && self.holds.end().is_none_or(|end| time < Some(end))
    }
}

impl Permit<'_> {
    pub(crate) fn lacks_events(&self) -> bool {
        self.entry.is_some_and(Entry::lacks_events)
    }

    pub(crate) fn timer_fate(&self, name: &str, due: Due) -> Result<TimerFate, Objection> {
        // In doubt it is this version's. A repeat has the same id, and a loss would have no trace.
        let windows = self.entry.iter().flat_map(|it| it.holds.windows());
        let mut starts = windows.filter_map(EffectWindow::start);
        let own = starts.find(|it| (due.earliest..=due.latest).contains(it));
        let due = own.unwrap_or(due.earliest);
        let (consumer, is_declared) =
            (&self.declared.consumer, self.declared.timers.contains(name));
        let is_cancelled =
            self.entry.and_then(|it| it.timers.get(name)) == Some(&TimerUse::Cancelled);
        if !is_declared && (is_cancelled || self.build.accepts_losing(consumer, name)) {
            return Ok(TimerFate::Cancel);
        }
        if self.causes(Some(due))? {
            return is_declared.then_some(TimerFate::Fire).ok_or_else(|| {
                Objection::Park(format!(
                    "this build lacks the timer {name:?}; deploy one that has it, or add `{}`",
                    Acceptance(consumer, format_args!("LostTimers({name:?})"))
                ))
            });
        }
        // Leaving it to a version that does not know of it would lose it.
        let mut versions = self.reading.lineage.named(&self.declared.name);
        let is_unready = |it: &&Entry| {
            it.holds.contains(Some(due)) && !self.is_waived(it) && it.may_lack_timer(name)
        };
        match versions.find(is_unready).map(Entry::consumer) {
            Some(holder) => Err(Objection::Park(format!(
                "the timer {name:?} is for {holder} to fire, whose rows may lack it; with a build that has both, run `backfill {holder}`"
            ))),
            None => Ok(TimerFate::Mute),
        }
    }
}
