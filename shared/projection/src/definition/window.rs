//! Which events may cause effects.

use foldstream_log::Event;
use jiff::Timestamp;

/// Says why the event cannot be held against a window, if it has a timestamp that cannot be read.
/// To count it as the oldest, like one that has none, would pass a live event over in silence.
pub(crate) fn check_time(event: &Event) -> Result<(), String> {
    match event.metadata.timestamp.is_empty() || event.time().is_some() {
        true => Ok(()),
        false => Err("its `metadata.timestamp` is not an RFC 3339 time with an offset, so it cannot be held against LIVE_FROM or a window; correct it in the log, or skip the event".to_owned()),
    }
}

/// The events that may cause a projection's effects, by their timestamp. Events outside it are
/// folded in silence, whichever way they reach the row. An event with no timestamp counts as the oldest.
///
/// To replace version 1 by version 2, give one [`until`](Self::until) and the other
/// [`since`](Self::since) the same time, after the deploy will have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EffectWindow {
    since: Option<Timestamp>,
    until: Option<Timestamp>,
}

impl EffectWindow {
    /// Every event.
    pub const ALL: Self = Self {
        since: None,
        until: None,
    };

    /// Events at or after `time`.
    pub const fn since(time: Timestamp) -> Self {
        Self {
            since: Some(time),
            until: None,
        }
    }

    /// Events before `time`.
    pub const fn until(time: Timestamp) -> Self {
        Self {
            since: None,
            until: Some(time),
        }
    }

    /// Events at or after `since` and before `until`.
    pub const fn between(since: Timestamp, until: Timestamp) -> Self {
        Self {
            since: Some(since),
            until: Some(until),
        }
    }

    pub(crate) const fn new(since: Option<Timestamp>, until: Option<Timestamp>) -> Self {
        Self { since, until }
    }

    /// Whether an event of this time lies in it.
    pub fn covers(&self, time: Timestamp) -> bool {
        self.contains(Some(time))
    }

    pub(crate) fn start(&self) -> Option<Timestamp> {
        self.since
    }

    pub(crate) fn end(&self) -> Option<Timestamp> {
        self.until
    }

    // `None` sorts below every time, which is right for both an open start and a missing timestamp.
    pub(crate) fn contains(&self, time: Option<Timestamp>) -> bool {
        time >= self.since && self.until.is_none_or(|until| time < Some(until))
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let start = self.since.max(other.since);
        self.contains(start) && other.contains(start)
    }
}

impl std::fmt::Display for EffectWindow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.since, self.until) {
            (None, None) => f.write_str("all events"),
            (Some(since), None) => write!(f, "events since {since}"),
            (None, Some(until)) => write!(f, "events before {until}"),
            (Some(since), Some(until)) => write!(f, "events from {since} until {until}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_over_gives_every_event_to_exactly_one_version() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let (old, new) = (EffectWindow::until(at(10)), EffectWindow::since(at(10)));
        let owners =
            [None, Some(at(9)), Some(at(10))].map(|time| (old.contains(time), new.contains(time)));
        assert_eq!(owners, [(true, false), (true, false), (false, true)]);
        assert!(!old.overlaps(&new));
        assert!(old.overlaps(&EffectWindow::since(at(9))));
        assert!(old.overlaps(&EffectWindow::ALL));
        assert!(!EffectWindow::between(at(1), at(10)).overlaps(&new));
    }
}
