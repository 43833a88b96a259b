//! Given, when, then for projections.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::marker::PhantomData;

use foldstream_log::Event;
use jiff::Timestamp;
use serde::Serialize;

use super::{Events, bench};
use crate::definition::{Definition, typed};
use crate::format::row::Row;
use crate::{Application, Destination, Effect, Projection, Report, RowOutcome};

/// A projection, and the events that it has had.
#[derive(Clone)]
#[must_use]
pub struct Scenario<R> {
    pub(super) application: Application,
    pub(super) history: Vec<Event>,
    row: PhantomData<fn() -> R>,
}

impl<R: 'static> Scenario<R> {
    /// The projection on its own, with no events yet.
    pub fn new(projection: Projection<R>) -> Self {
        let mut application = Application::new();
        let Definition {
            effects, timers, ..
        } = &projection.definition;
        let usual = effects.iter().map(|(destination, _)| destination);
        for destination in usual.chain(timers.iter().map(|it| &it.destination)) {
            application = application.destination(destination, Destination::queue(""));
        }
        Self {
            application: application.projector(projection),
            history: Vec::new(),
            row: PhantomData,
        }
    }

    /// Uses the upcasters and the destinations' names of `application`. Nothing is sent to them.
    pub fn within(mut self, application: &Application) -> Self {
        self.application.upcasters = application.upcasters.clone();
        self.application
            .destinations
            .extend(application.destinations.clone());
        self
    }

    /// Adds events that have happened.
    pub fn given(mut self, events: Events) -> Self {
        events.append_to(&mut self.history);
        self
    }

    /// Folds the given events, and then these.
    ///
    /// # Panics
    ///
    /// If the projection is not valid, or a given event fails.
    #[track_caller]
    pub fn when(&self, events: Events) -> Folded<R> {
        let mut history = self.history.clone();
        events.append_to(&mut history);
        let (given, new) = history.split_at(self.history.len());
        let batches = vec![given.to_vec(), new.to_vec()];
        Folded::after_given(bench::run(&self.application, &history, batches))
    }

    /// Folds the given events, moves the clock to `time`, and fires the timers that are then due.
    ///
    /// # Panics
    ///
    /// If the projection is not valid, or a given event fails.
    #[track_caller]
    pub fn when_time_is(&self, time: Timestamp) -> Folded<R> {
        Folded::after_given(bench::run_until(&self.application, &self.history, time))
    }
}

impl<R> Folded<R> {
    #[track_caller]
    fn after_given(run: bench::Run) -> Self {
        let [(before, _), (report, effects)] =
            <[_; 2]>::try_from(run.batches).expect("a report for each batch");
        assert!(
            before.parked.is_empty(),
            "a given event failed: {:?}",
            before.parked
        );
        Self {
            rows: run.rows,
            report,
            effects,
            row: PhantomData,
        }
    }
}

/// What the events of [`Scenario::when`], or the timers of [`Scenario::when_time_is`], did. Its methods panic, as assertions do, if they did
/// otherwise; all but [`then_fails`](Self::then_fails) also panic if an event failed.
#[must_use = "an outcome asserts nothing until it is asked to"]
pub struct Folded<R> {
    rows: BTreeMap<String, Row>,
    report: Report,
    effects: Vec<Effect>,
    row: PhantomData<fn() -> R>,
}

impl<R: Debug + PartialEq + 'static> Folded<R> {
    /// The row with this key is now `expected`.
    #[track_caller]
    pub fn then_row(&self, key: &str, expected: &R) -> &Self {
        assert_eq!(
            self.row(key),
            Some(expected),
            "row {key:?} is the left, not the right"
        );
        self
    }

    /// There is no row with this key, or it is removed.
    #[track_caller]
    pub fn then_no_row(&self, key: &str) -> &Self {
        assert_eq!(self.row(key), None, "row {key:?} exists");
        self
    }

    /// They caused exactly these effects, compared as JSON, by row key and then in order.
    #[track_caller]
    pub fn then_effects<T: Serialize>(&self, expected: &[T]) -> &Self {
        self.nothing_failed();
        let mut effects: Vec<_> = self.effects.iter().collect();
        effects.sort_by_key(|effect| (&effect.row, effect.position));
        let caused: Vec<_> = effects
            .iter()
            .map(|effect| effect.decode::<serde_json::Value>().ok())
            .collect();
        let expected: Vec<_> = expected
            .iter()
            .map(|effect| serde_json::to_value(effect).ok())
            .collect();
        assert_eq!(caused, expected, "the effects are the left, not the right");
        self
    }

    /// They caused no effect.
    #[track_caller]
    pub fn then_no_effects(&self) -> &Self {
        self.then_effects::<()>(&[])
    }

    /// The row with this key rejected them all.
    #[track_caller]
    pub fn then_rejected(&self, key: &str) -> &Self {
        self.nothing_failed();
        let outcome = self
            .report
            .rows
            .iter()
            .find(|(row, _)| row.key == key)
            .map(|(_, outcome)| *outcome);
        assert_eq!(
            outcome,
            Some(RowOutcome::Rejected),
            "row {key:?} did not reject the events"
        );
        self
    }

    /// One failed and would park its stream, for a reason that contains `text`.
    #[track_caller]
    pub fn then_fails(&self, text: &str) -> &Self {
        let parked = &self.report.parked;
        assert!(
            parked.iter().any(|failure| failure.reason.contains(text)),
            "no failure says {text:?}: {parked:?}"
        );
        self
    }

    #[track_caller]
    fn nothing_failed(&self) {
        assert!(
            self.report.parked.is_empty(),
            "an event failed: {:?}",
            self.report.parked
        );
    }

    #[track_caller]
    fn row(&self, key: &str) -> Option<&R> {
        self.nothing_failed();
        match &self.rows.get(key)?.value {
            Ok(value) => value.as_ref().map(typed),
            Err(reason) => panic!("{reason}"),
        }
    }
}
