//! Gap fill: a stream's events in order, from the batch where they were delivered and from the log
//! where they were not. One history serves all rows and consumers of an invocation.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldstream_log::{EntityId, ErrorKind as LogErrorKind, Event, EventLog, Sequence, Upcasters};

use jiff::Timestamp;

use super::SharedEvent;
use crate::mutex::lock;
use crate::{Error, RetryPolicy};

/// How much that was read from the log is kept for other rows. Beyond it the oldest is dropped,
/// so that a long gap costs requests and not memory.
const MAX_KEPT_BYTES: usize = 8 << 20;
/// A query can see half a commit, so an event counts as missing only after this many looks.
const LOOKS: RetryPolicy =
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
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    streams: BTreeMap<EntityId, KnownStream>,
    /// What was read, oldest first, with its weight.
    pages: VecDeque<(EntityId, Vec<Sequence>, usize)>,
    bytes: usize,
    read: u64,
}

#[derive(Default)]
struct KnownStream {
    delivered: BTreeMap<Sequence, Arc<SharedEvent>>,
    read: BTreeMap<Sequence, Arc<SharedEvent>>,
    gaps: BTreeMap<Sequence, Gap>,
    /// Held while reading, so that rows which lack the same events wait for one read.
    gate: Arc<tokio::sync::Mutex<()>>,
}

type Fetched = Result<Vec<Arc<SharedEvent>>, Gap>;

impl<'a> History<'a> {
    pub(crate) fn new(log: &'a dyn EventLog, upcasters: Option<&'a Upcasters>) -> Self {
        Self {
            log,
            upcasters,
            kept: Mutex::default(),
        }
    }

    /// Takes in a delivered event. A repeat is answered with the first copy.
    pub(crate) fn deliver(&self, event: Event) -> Arc<SharedEvent> {
        let mut kept = lock(&self.kept);
        let delivered = &mut kept
            .streams
            .entry(event.entity_id.clone())
            .or_default()
            .delivered;
        Arc::clone(
            delivered
                .entry(event.sequence)
                .or_insert_with(|| SharedEvent::new(event, self.upcasters)),
        )
    }

    /// How many events were read from the log.
    pub(crate) fn events_read(&self) -> u64 {
        lock(&self.kept).read
    }

    /// The last sequence in `after + 1 ..= through` that was not delivered.
    pub(crate) fn last_undelivered(
        &self,
        stream: &EntityId,
        after: Sequence,
        through: Sequence,
    ) -> Option<Sequence> {
        let kept = lock(&self.kept);
        let mut last = through;
        for sequence in kept
            .streams
            .get(stream)
            .into_iter()
            .flat_map(|known| known.delivered.range(..=through).rev())
        {
            if *sequence.0 != last || last <= after {
                break;
            }
            last = last.previous();
        }
        (last > after).then_some(last)
    }

    /// From 1 to `most` consecutive events, starting right after `after`, which is below `through`.
    pub(crate) async fn fetch(
        &self,
        stream: &EntityId,
        after: Sequence,
        through: Sequence,
        most: usize,
    ) -> Result<Fetched, Error> {
        let gate = {
            let mut kept = lock(&self.kept);
            let known = kept.streams.entry(stream.clone()).or_default();
            if let Some(run) = known.at_hand(after, through, most) {
                return Ok(run);
            }
            Arc::clone(&known.gate)
        };
        let _reading = gate.lock().await;
        if let Some(run) = lock(&self.kept)
            .streams
            .get(stream)
            .and_then(|known| known.at_hand(after, through, most))
        {
            return Ok(run);
        }
        let last = self
            .last_undelivered(stream, after, through)
            .unwrap_or(through);
        let found = self.read(stream, after, last, most).await?;
        let mut kept = lock(&self.kept);
        let run = kept.keep(stream, after, found);
        Ok(run.map(|events| events.into_iter().take(most).collect()))
    }

    async fn read(
        &self,
        stream: &EntityId,
        after: Sequence,
        through: Sequence,
        most: usize,
    ) -> Result<Fetched, Error> {
        let mut looks = LOOKS.start();
        loop {
            let events = match self.log.read_page(stream, after, Some(through), most).await {
                Ok(page) => page.events,
                Err(error) if error.kind() == LogErrorKind::InvalidRecord => {
                    return Ok(Err(Gap::Broken(error.to_string())));
                }
                Err(error) => return Err(error.into()),
            };
            let resumes = events.first().map(|event| (event.sequence, event.time()));
            if resumes.is_some_and(|(first, _)| first == after.next()) {
                let consecutive = events.into_iter().zip(after.next().get()..=i64::MAX);
                let consecutive =
                    consecutive.take_while(|(event, expected)| event.sequence.get() == *expected);
                return Ok(Ok(consecutive
                    .map(|(event, _)| SharedEvent::new(event, self.upcasters))
                    .collect()));
            }
            if !looks.wait().await {
                return Ok(Err(Gap::Hole { resumes }));
            }
        }
    }
}

impl Kept {
    fn keep(&mut self, stream: &EntityId, after: Sequence, mut run: Fetched) -> Fetched {
        let known = self.streams.entry(stream.clone()).or_default();
        match &mut run {
            Err(gap) => {
                if let Gap::Hole { resumes } = gap {
                    let delivered = known
                        .delivered
                        .range(after.next()..)
                        .next()
                        .map(|(sequence, event)| (*sequence, event.event.time()));
                    *resumes = resumes.iter().copied().chain(delivered).min();
                }
                known.gaps.insert(after.next(), gap.clone());
            }
            Ok(events) => {
                // A read can span delivered events, which may have been decoded already.
                for event in events.iter_mut() {
                    if let Some(delivered) = known.delivered.get(&event.sequence()) {
                        *event = Arc::clone(delivered);
                    }
                }
                known.read.extend(
                    events
                        .iter()
                        .map(|event| (event.sequence(), Arc::clone(event))),
                );
                let bytes = events.iter().map(|event| event.weight()).sum();
                self.pages.push_back((
                    stream.clone(),
                    events.iter().map(|event| event.sequence()).collect(),
                    bytes,
                ));
                self.bytes += bytes;
                self.read += events.len() as u64;
            }
        }
        while self.bytes > MAX_KEPT_BYTES
            && let Some((stream, sequences, bytes)) = self.pages.pop_front()
        {
            self.bytes -= bytes;
            let known = self.streams.entry(stream).or_default();
            sequences
                .iter()
                .for_each(|sequence| drop(known.read.remove(sequence)));
        }
        run
    }
}

impl KnownStream {
    fn at_hand(&self, after: Sequence, through: Sequence, most: usize) -> Option<Fetched> {
        let event = |sequence| {
            self.delivered
                .get(&sequence)
                .or_else(|| self.read.get(&sequence))
                .cloned()
        };
        let run: Vec<_> = (after.next().get()..=through.get())
            .map(Sequence::new)
            .map_while(event)
            .take(most)
            .collect();
        if run.is_empty() {
            self.gaps.get(&after.next()).cloned().map(Err)
        } else {
            Some(Ok(run))
        }
    }
}
