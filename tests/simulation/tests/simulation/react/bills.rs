//! The application: bills with two timers and two processes, and how a user changes it.

use std::time::Duration;

use foldstream_log::{Aggregate, DomainEvent, Event};
use foldstream_projection::{
    Application, Change, Destination, EffectWindow, Placement, Projection, RetryPolicy, Settings,
    Source, Timer,
};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::world::one_in;

pub const BILLS: [&str; 3] = ["b0", "b1", "b2"];
/// The stream that the unconditional reactions go to.
pub const JOURNAL: &str = "journal";

/// No two `Set` events have the same time, so a time names a timer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BillEvent {
    Set(Timestamp),
    Paid(u32),
    Reminded(Timestamp),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JournalEvent {
    Rang(Timestamp),
    Thanked(u32),
}

impl DomainEvent for BillEvent {
    const ENTITY_TYPE: &'static str = "bill";
}

impl DomainEvent for JournalEvent {
    const ENTITY_TYPE: &'static str = "journal";
}

/// It would take the same reminder any number of times.
#[derive(Default, Serialize, Deserialize)]
struct Bill {
    due: Option<Timestamp>,
}

impl Aggregate for Bill {
    type Event = BillEvent;
    type Command = Timestamp;
    type Rejection = &'static str;

    fn decide(&self, due: &Timestamp) -> Result<Vec<BillEvent>, &'static str> {
        match self.due == Some(*due) {
            true => Ok(vec![BillEvent::Reminded(*due)]),
            false => Err("it is not due then"),
        }
    }

    fn evolve(&mut self, event: &BillEvent) {
        match event {
            BillEvent::Set(due) => self.due = Some(*due),
            BillEvent::Paid(_) => self.due = None,
            BillEvent::Reminded(_) => {}
        }
    }
}

/// It goes on asking for a timer that has fired.
#[derive(Clone, Serialize, Deserialize)]
struct Row {
    bill: String,
    due: Timestamp,
}

fn evolve(row: Option<Row>, event: &BillEvent, cause: &Event) -> Change<Row> {
    match (event, row) {
        (&BillEvent::Set(due), _) => Change::put(Row {
            bill: cause.entity_id.to_string(),
            due,
        }),
        (&BillEvent::Paid(token), _) => Change::remove().effect(&JournalEvent::Thanked(token)),
        (BillEvent::Reminded(_), Some(row)) => Change::put(row),
        (BillEvent::Reminded(_), None) => Change::reject("it is paid"),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    InRow,
    /// In the row, and the engine cannot tell that a row has only one stream.
    Keyed,
    PerStream,
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub version: u32,
    pub layout: Layout,
    /// How many of the two it has.
    pub timers: u8,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

/// A build's versions, the oldest first.
pub type Build = Vec<Spec>;

impl Spec {
    pub fn new(version: u32, timers: u8, since: Option<Timestamp>) -> Self {
        let layout = fastrand::choice([Layout::InRow, Layout::Keyed, Layout::PerStream]).unwrap();
        Self {
            version,
            layout,
            timers,
            since,
            until: None,
        }
    }

    fn projection(&self) -> Projection<Row> {
        let source = match self.layout {
            Layout::Keyed => Source::keyed(
                |_: &BillEvent, cause: &Event| [cause.entity_id.to_string()],
                |_, row, event, cause| Ok(evolve(row, event, cause)),
            ),
            _ => Source::new(|row, event, cause| Ok(evolve(row, event, cause))),
        };
        let window = match (self.since, self.until) {
            (None, None) => EffectWindow::ALL,
            (Some(since), None) => EffectWindow::since(since),
            (None, Some(until)) => EffectWindow::until(until),
            (Some(since), Some(until)) => EffectWindow::between(since, until),
        };
        let mut projection = Projection::new("bills", self.version)
            .source(source)
            .effects("journal", window);
        if self.layout == Layout::PerStream {
            projection = projection.placement(Placement::PerStream);
        }
        if self.timers >= 1 {
            let ring = |row: &Row| [Timer::new(row.due, &JournalEvent::Rang(row.due))];
            projection = projection.timer("ring", "journal", ring);
        }
        if self.timers >= 2 {
            projection =
                projection.timer("remind", "remind", |row: &Row| [Timer::new(row.due, row)]);
        }
        projection
    }
}

pub fn application(build: &Build, drains: bool) -> Application {
    let mut settings = Settings::default();
    settings.notes = RetryPolicy::new(u32::MAX, Duration::from_secs(1), Duration::from_secs(30));
    settings.effects = settings.notes;
    if !drains {
        settings.drain_time = Duration::ZERO;
    }
    let application = Application::new()
        .with_settings(settings)
        .destination(
            "journal",
            Destination::events(|event: JournalEvent| (JOURNAL.into(), [event])),
        )
        .destination(
            "remind",
            Destination::command::<Bill, _>(|row: Row| (row.bill, row.due)),
        );
    build
        .iter()
        .fold(application, |it, spec| it.projector(spec.projection()))
}

/// One ordinary change, right or wrong. `unused` is a version that no build has had.
pub fn change(build: &Build, unused: u32, now: Timestamp) -> Build {
    let mut build = build.clone();
    let (any, last) = (fastrand::usize(..build.len()), build.len() - 1);
    let cut_over = Timestamp::from_second(now.as_second()).unwrap()
        + SignedDuration::from_secs(fastrand::i64(-30..=300));
    match fastrand::u8(..8) {
        0 => build[any].timers = fastrand::u8(..=2),
        1 => build.iter_mut().for_each(|it| it.timers = 2),
        2 | 3 if last > 0 => drop(build.remove(0)),
        _ if Some(cut_over) > build[last].since => {
            build[last].until = Some(cut_over);
            let timers = if one_in(6) {
                fastrand::u8(..=2)
            } else {
                build[last].timers
            };
            build.push(Spec::new(unused, timers, Some(cut_over)));
        }
        _ => {}
    }
    build
}
