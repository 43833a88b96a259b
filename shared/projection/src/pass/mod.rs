//! One consumer's share of a follower's work: what is still open, what failed, and what may be
//! acknowledged. The [follower](crate::follower) defines these words.

mod event;
mod gather;
mod history;
mod lane;
mod parking;
mod rewound;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use foldstream_log::{EntityId, Sequence};

pub(crate) use self::event::{Reading, SharedEvent};
pub(crate) use self::gather::{Portion, Purpose};
pub(crate) use self::history::{Gap, History, Wanted};
pub(crate) use self::lane::{Lane, Next};
pub(crate) use self::rewound::{Evidence, REWOUND_REASON};
use crate::budget::Budget;
use crate::catalog::Rider;
use crate::format::skips::Skips;
use crate::mutex::lock;
use crate::outbox::Dispatch;
use crate::reason::shortened;
use crate::report::Tally;
use crate::store::reads::ReadSize;
use crate::{Consumer, Engine, Failure};

/// Who keeps a stream's checkpoint, and so what a piece of work is for.
#[derive(Clone, Copy)]
pub(crate) enum Scope<'a> {
    /// The row with this key.
    Row(&'a str),
    /// An item for each stream, which stands for all its rows, or for a FIFO destination.
    Streams,
    /// Nobody: the events lead to no row.
    Unread,
}

pub(crate) struct Pass<'a> {
    pub(crate) engine: &'a Engine,
    pub(crate) consumer: Consumer,
    pub(crate) history: Arc<History<'a>>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) rows_per_read: ReadSize,
    /// It folds and stores, so it needs the catalog.
    pub(crate) is_folding: bool,
    pub(crate) tally: Tally,
    pub(crate) dispatch: Dispatch,
    /// The keys of the rows that have effects to send, and no claim of this pass's.
    pub(crate) undrained: Mutex<BTreeSet<String>>,
    streams: Mutex<BTreeMap<EntityId, StreamState>>,
    /// Held while parking, so that no stream is parked twice.
    parking: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct StreamState {
    /// Work is opened before it starts and closed once its result is stored, so whatever interrupts
    /// it leaves the stream unacknowledged.
    open: BTreeSet<OpenWork>,
    /// The lowest failure.
    failure: Option<Failure>,
    /// How far a note must reach. `None` if the stream is not to be parked.
    park_through: Option<Sequence>,
    parking: Parking,
    /// `None` until they are read.
    skips: Option<Arc<Skips>>,
    /// Whether it was parked before this pass; `None` until that is read.
    has_note: Option<bool>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Parking {
    #[default]
    NotStored,
    /// The failure is an outage, and the note is not stored yet.
    Deferred,
    /// The note is new and for an outage, which may be over by the next delivery: hand it back once.
    HandedBack,
    Stored,
}

/// A [`Scope`] that owns its key.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum OpenWork {
    Row(String),
    Streams,
    Unread,
}

impl Scope<'_> {
    fn work(self) -> OpenWork {
        match self {
            Self::Row(key) => OpenWork::Row(key.to_owned()),
            Self::Streams => OpenWork::Streams,
            Self::Unread => OpenWork::Unread,
        }
    }
}

impl<'a> Pass<'a> {
    pub(crate) fn new(
        engine: &'a Engine,
        consumer: Consumer,
        history: Arc<History<'a>>,
        budget: Arc<Budget>,
    ) -> Self {
        let (rows_per_read, tally, undrained, streams, parking) = Default::default();
        Self {
            engine,
            consumer,
            history,
            budget,
            dispatch: Dispatch::default(),
            parking,
            is_folding: false,
            rows_per_read,
            tally,
            undrained,
            streams,
        }
    }

    /// The catalog's place in the next batch read, if this pass needs it and it is due.
    pub(crate) fn rider(&self) -> Option<Rider<'a>> {
        self.is_folding.then(|| self.engine.rider())?
    }

    fn with<T>(&self, stream: &EntityId, look: impl FnOnce(&mut StreamState) -> T) -> T {
        look(lock(&self.streams).entry(stream.clone()).or_default())
    }

    pub(crate) fn open(&self, stream: &EntityId, scope: Scope<'_>) {
        self.with(stream, |state| state.open.insert(scope.work()));
    }

    pub(crate) fn close(&self, stream: &EntityId, scope: Scope<'_>) {
        self.with(stream, |state| state.open.remove(&scope.work()));
    }

    pub(crate) fn is_open(&self, stream: &EntityId) -> bool {
        self.with(stream, |state| !state.open.is_empty())
    }

    pub(crate) fn is_open_for(&self, stream: &EntityId, row: &str) -> bool {
        let rows = [Scope::Streams, Scope::Unread, Scope::Row(row)].map(Scope::work);
        self.with(stream, |state| {
            rows.iter().any(|row| state.open.contains(row))
        })
    }

    /// Whether the stream's events are all handled, or a stored note says why not.
    pub(crate) fn may_acknowledge(&self, stream: &EntityId) -> bool {
        self.with(stream, |state| {
            state.parking == Parking::Stored || (state.open.is_empty() && state.failure.is_none())
        })
    }

    pub(crate) fn is_parked(&self, stream: &EntityId) -> bool {
        self.with(stream, |state| state.parking == Parking::Stored)
    }

    pub(crate) fn failure(&self, stream: &EntityId) -> Option<Failure> {
        self.with(stream, |state| state.failure.clone())
    }

    /// Records an event that no retry of this code can get past.
    pub(crate) fn fail(&self, stream: &EntityId, sequence: Sequence, reason: String) {
        self.with(stream, |state| {
            if state
                .failure
                .as_ref()
                .is_none_or(|known| sequence < known.sequence)
            {
                state.failure = Some(Failure {
                    consumer: self.consumer.clone(),
                    stream: stream.clone(),
                    sequence,
                    reason: shortened(reason),
                });
            }
        });
    }

    /// Ends the lane at an event that it cannot get past, unless the skips, which must have been
    /// [read](Self::read_skips) by now, show that an operator has given it up. The lane then goes on.
    pub(crate) fn fail_unless_skipped(&self, lane: &mut Lane, sequence: Sequence, reason: String) {
        let skips = self.skips(&lane.stream);
        let knew_them = lane.skips.replace(Arc::clone(&skips)).is_some();
        if knew_them || skips.covering(sequence).is_none() {
            self.fail(&lane.stream, sequence, reason);
            lane.end();
        }
    }

    /// The stream's skips, which must have been [read](Self::read_skips).
    pub(crate) fn skips(&self, stream: &EntityId) -> Arc<Skips> {
        self.with(stream, |state| state.skips.clone().unwrap_or_default())
    }
}
