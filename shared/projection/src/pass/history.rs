//! Gap fill: a stream's events in order, from the batch where they were delivered and from the log
//! where they were not. One history serves all rows and consumers of an invocation.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_log::{EntityId, ErrorKind as LogErrorKind, Event, EventLog, Sequence, Upcasters};

use jiff::Timestamp;

use super::SharedEvent;
use crate::format::marks::Mark;
use crate::mutex::lock;
use crate::{Error, RetryPolicy};

/// A query can see half a commit, so an event counts as missing only after this many looks.
pub(super) const LOOKS: RetryPolicy =
    RetryPolicy::new(4, Duration::from_millis(50), Duration::from_millis(200));

/// Why an event cannot be had.
#[derive(Clone, Debug)]
pub(crate) enum Gap {
    /// The log lacks it. `resumes` is the next event that can be had, with its time, if any was seen.
    Hole {
        resumes: Option<(Sequence, Option<Timestamp>)>,
    },
    /// Its item does not decode.
    Broken(String),
}

impl Gap {
    /// The last sequence of the gap that starts at `first`, in a read that goes to `through`.
    pub(crate) fn last(&self, first: Sequence, through: Sequence) -> Sequence {
        match self {
            Self::Hole { resumes } => {
                resumes.map_or(through, |(next, _)| next.previous().min(through))
            }
            Self::Broken(_) => first,
        }
    }

    pub(crate) fn reason(&self, sequence: Sequence) -> String {
        match self {
            Self::Hole { .. } => format!(
                "the log has a hole: event {sequence} is missing; was the stream compacted, or did it expire?"
            ),
            Self::Broken(reason) => reason.clone(),
        }
    }
}

pub(crate) struct History<'a> {
    log: &'a dyn EventLog,
    upcasters: Option<&'a Upcasters>,
    /// How much that was read is kept for other rows. Beyond it the oldest is dropped, so that a
    /// long gap costs requests and not memory.
    max_bytes: usize,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    streams: BTreeMap<EntityId, KnownStream>,
    /// What was read, oldest first.
    read: VecDeque<Arc<SharedEvent>>,
    bytes: usize,
    events_read: u64,
}

#[derive(Default)]
struct KnownStream {
    /// What was delivered, or is [held](History::hold) as if it were.
    delivered: BTreeMap<Sequence, Arc<SharedEvent>>,
    read: BTreeMap<Sequence, Arc<SharedEvent>>,
    gaps: BTreeMap<Sequence, Gap>,
    /// Held while reading, so that rows which lack the same events wait for one read.
    gate: Arc<tokio::sync::Mutex<()>>,
}

type Fetched = Result<Vec<Arc<SharedEvent>>, Gap>;

/// What to fetch: consecutive events, starting right after `after`, which is below `through`.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub(crate) stream: &'a EntityId,
    pub(crate) after: Sequence,
    pub(crate) through: Sequence,
    pub(crate) events: usize,
    /// The event that reaches this weight is the last.
    pub(crate) bytes: usize,
}

impl Wanted<'_> {
    fn take(self, events: impl Iterator<Item = Arc<SharedEvent>>) -> Vec<Arc<SharedEvent>> {
        let mut bytes = 0;
        let mut has_room = |event: &Arc<SharedEvent>| {
            bytes += event.weight();
            bytes - event.weight() < self.bytes
        };
        events.take(self.events).take_while(&mut has_room).collect()
    }
}

impl<'a> History<'a> {
    pub(crate) fn new(
        log: &'a dyn EventLog,
        upcasters: Option<&'a Upcasters>,
        max_bytes: usize,
    ) -> Self {
        Self {
            log,
            upcasters,
            max_bytes,
            kept: Mutex::default(),
        }
    }

    /// Takes in a delivered event. A repeat is answered with the first copy. But of two events with
    /// one sequence, a restore has lost the older, and the newer stands for both.
    pub(crate) fn deliver(&self, event: Event) -> Arc<SharedEvent> {
        let mut kept = lock(&self.kept);
        let place = kept
            .stream(&event.entity_id)
            .delivered
            .entry(event.sequence);
        match place {
            Entry::Occupied(known)
                if !Mark::of(&known.get().event).is_older_than(&Mark::of(&event)) =>
            {
                Arc::clone(known.get())
            }
            Entry::Occupied(mut known) => {
                known.insert(SharedEvent::new(event, self.upcasters));
                Arc::clone(known.get())
            }
            Entry::Vacant(place) => {
                Arc::clone(place.insert(SharedEvent::new(event, self.upcasters)))
            }
        }
    }

    /// Keeps a round's events at hand while `work` runs, since the round has their memory anyway.
    pub(crate) async fn hold<T>(
        &self,
        events: &[Arc<SharedEvent>],
        work: impl Future<Output = T>,
    ) -> T {
        for event in events {
            let mut kept = lock(&self.kept);
            kept.stream(event.stream())
                .delivered
                .insert(event.sequence(), Arc::clone(event));
        }
        let result = work.await;
        let mut kept = lock(&self.kept);
        events
            .iter()
            .for_each(|event| kept.forget(event, |known| &mut known.delivered));
        result
    }

    /// Lets go of all that was read from the log.
    pub(crate) fn forget_read(&self) {
        let mut kept = lock(&self.kept);
        for event in std::mem::take(&mut kept.read) {
            kept.forget(&event, |known| &mut known.read);
        }
        kept.bytes = 0;
    }

    /// The delivered event at this place.
    pub(crate) fn delivered(
        &self,
        stream: &EntityId,
        sequence: Sequence,
    ) -> Option<Arc<SharedEvent>> {
        lock(&self.kept)
            .streams
            .get(stream)?
            .delivered
            .get(&sequence)
            .cloned()
    }

    /// How many events were read from the log.
    pub(crate) fn events_read(&self) -> u64 {
        lock(&self.kept).events_read
    }

    /// The last sequence in `after + 1 ..= through` that was not delivered.
    pub(crate) fn last_undelivered(
        &self,
        stream: &EntityId,
        after: Sequence,
        through: Sequence,
    ) -> Option<Sequence> {
        let (kept, mut last) = (lock(&self.kept), through);
        let known = kept.streams.get(stream).into_iter();
        for (sequence, _) in known.flat_map(|known| known.delivered.range(..=through).rev()) {
            if *sequence != last || last <= after {
                break;
            }
            last = last.previous();
        }
        (last > after).then_some(last)
    }

    /// At least one of the wanted events, or the gap where the first should be.
    pub(crate) async fn fetch(&self, wanted: Wanted<'_>) -> Result<Fetched, Error> {
        let gate = Arc::clone(&lock(&self.kept).stream(wanted.stream).gate);
        let at_hand = || lock(&self.kept).stream(wanted.stream).at_hand(wanted);
        if let Some(fetched) = at_hand() {
            return Ok(fetched);
        }
        let _reading = gate.lock().await;
        if let Some(fetched) = at_hand() {
            return Ok(fetched);
        }
        let last = self.last_undelivered(wanted.stream, wanted.after, wanted.through);
        let through = last.unwrap_or(wanted.through);
        let fetched = self.read(Wanted { through, ..wanted }).await?;
        Ok(lock(&self.kept).keep(wanted, fetched, self.max_bytes))
    }

    async fn read(&self, wanted: Wanted<'_>) -> Result<Fetched, Error> {
        let Wanted {
            stream,
            after,
            through,
            events: mut limit,
            ..
        } = wanted;
        let mut looks = LOOKS.start();
        loop {
            let events = match self
                .log
                .read_page(stream, after, Some(through), limit)
                .await
            {
                Ok(page) => page.events,
                Err(error) if error.kind() == LogErrorKind::InvalidRecord => {
                    return Ok(Err(Gap::Broken(error.to_string())));
                }
                Err(error) => return Err(error.into()),
            };
            let resumes = events.first().map(|event| (event.sequence, event.time()));
            if resumes.is_some_and(|(first, _)| first == after.next()) {
                if let Err(error) = events[0].check_types() {
                    return Ok(Err(Gap::Broken(error.to_string())));
                }
                let events = events.into_iter().take_while(|it| it.check_types().is_ok());
                let numbered = events.zip(after.next().get()..=i64::MAX);
                let consecutive =
                    numbered.take_while(|(event, expected)| event.sequence.get() == *expected);
                return Ok(Ok(wanted.take(
                    consecutive.map(|(event, _)| SharedEvent::new(event, self.upcasters)),
                )));
            }
            // One event shows whether the hole has closed.
            limit = 1;
            drop(events);
            if !looks.wait().await {
                return Ok(Err(Gap::Hole { resumes }));
            }
        }
    }
}

impl Kept {
    fn stream(&mut self, stream: &EntityId) -> &mut KnownStream {
        self.streams.entry(stream.clone()).or_default()
    }

    fn keep(&mut self, wanted: Wanted<'_>, mut fetched: Fetched, max_bytes: usize) -> Fetched {
        let (known, first) = (
            self.streams.entry(wanted.stream.clone()).or_default(),
            wanted.after.next(),
        );
        match &mut fetched {
            Err(gap) => {
                if let Gap::Hole { resumes } = gap {
                    let next = known.delivered.range(first..).next();
                    let next = next.map(|(sequence, it)| (*sequence, it.event.time()));
                    *resumes = resumes.iter().copied().chain(next).min();
                }
                known.gaps.insert(first, gap.clone());
            }
            Ok(events) => {
                self.events_read += events.len() as u64;
                for event in events {
                    // A read can span delivered events, which may have been decoded already.
                    if let Some(delivered) = known.delivered.get(&event.sequence()) {
                        *event = Arc::clone(delivered);
                    }
                    known.read.insert(event.sequence(), Arc::clone(event));
                    self.bytes += event.weight();
                    self.read.push_back(Arc::clone(event));
                }
            }
        }
        while self.bytes > max_bytes
            && let Some(oldest) = self.read.pop_front()
        {
            self.bytes -= oldest.weight();
            self.forget(&oldest, |known| &mut known.read);
        }
        fetched
    }

    fn forget(
        &mut self,
        event: &SharedEvent,
        among: fn(&mut KnownStream) -> &mut BTreeMap<Sequence, Arc<SharedEvent>>,
    ) {
        let known = self.stream(event.stream());
        among(known).remove(&event.sequence());
        if known.delivered.is_empty() && known.read.is_empty() && known.gaps.is_empty() {
            self.streams.remove(event.stream());
        }
    }
}

impl KnownStream {
    fn at_hand(&self, wanted: Wanted<'_>) -> Option<Fetched> {
        let event = |sequence| {
            self.delivered
                .get(&sequence)
                .or(self.read.get(&sequence))
                .cloned()
        };
        let sequences = (wanted.after.next().get()..=wanted.through.get()).map(Sequence::new);
        let events = wanted.take(sequences.map_while(event));
        match events.is_empty() {
            true => self.gaps.get(&wanted.after.next()).cloned().map(Err),
            false => Some(Ok(events)),
        }
    }
}
