//! Ordered publishing: a stream's next event goes out only after the one before it was accepted.
//!
//! Two invocations may send the same events. Each sends in order from a checkpoint that only
//! accepted events have moved, so first arrivals are in order without a lease, and the
//! destination's deduplication absorbs most of the rest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use foldstream_log::{Event, Sequence};
use foldstream_messaging::{Message, Outcome, Sink, deliver};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use crate::deadline::{by, wind_down};
use crate::definition::check_time;
use crate::engine::OrderedSink;
use crate::format::checkpoint::Checkpoint;
use crate::mutex::lock;
use crate::pass::{Gap, Lane, Next, Pass, Portion, Purpose, Scope, SharedEvent, Wanted};
use crate::reason::Brief;
use crate::store::limits::MAX_ACTIONS;
use crate::{Application, Error, ErrorKind, user_code};

/// Sets of 100 streams that are published at once.
const SETS_AT_ONCE: usize = 4;
/// A long backlog saves its checkpoints once a stream has moved this far, which bounds what a crash
/// sends again.
const EVENTS_PER_SAVE: usize = 100;
/// Shared out among the sets. Each write in flight holds a connection, and a function of 128 MB has
/// too little of a core to open 200 over TLS before they time out.
const SAVES_AT_ONCE: usize = 50;
/// The most events of a stream that are sent together. Meanwhile no stream waits for another.
const EVENTS_PER_SEND: usize = 10;
/// Gaps of one set that are read at once. Each read can bring 1 MB, into a function of 128 MB.
const READS_AT_ONCE: usize = 4;
/// After a destination has hung, it gets only a short time to answer for a while. Every delivery
/// would otherwise wait out the whole timeout, and the other destinations with it.
const TIMEOUT_AFTER_HANG: Duration = Duration::from_millis(500);
const HANG_REMEMBERED: Duration = Duration::from_secs(60);
/// Every commit before an event this old has landed.
const LANDED: Duration = Duration::from_secs(60);

/// A FIFO destination, in a pass.
pub(crate) struct Publishing<'a> {
    pass: &'a Pass<'a>,
    sink: Arc<dyn Sink>,
    ordered: &'a OrderedSink,
    /// The destination has not answered in time, so no further set waits for it.
    hangs: AtomicBool,
}

/// What a lane does with its next event.
enum Move {
    Send(Message),
    /// Go on to this checkpoint without sending.
    Pass(Sequence),
    /// Start at this event, if the log has lost those before it for good.
    Start(Oldest),
    Fail(String),
}

/// The event after a hole at the start of what a stream is to send.
#[derive(Clone, Copy)]
struct Oldest {
    sequence: Sequence,
    /// It is so old that no commit before it can still be under way.
    has_landed: bool,
}

impl Oldest {
    /// Whether the hole is there to stay, and not a commit that shows in part. A compaction leaves a
    /// snapshot that covers it. Of a type that is kept whole, it can only be one from long ago.
    fn follows_lasting_hole(self, is_kept_whole: bool, is_covered: bool) -> bool {
        match is_kept_whole {
            true => is_covered && self.has_landed,
            false => is_covered || self.has_landed,
        }
    }
}

impl<'a> Publishing<'a> {
    pub(crate) fn new(pass: &'a Pass<'a>, ordered: &'a OrderedSink) -> Self {
        let sink = pass.engine.unless_dry(&ordered.sink);
        Self {
            pass,
            sink,
            ordered,
            hangs: false.into(),
        }
    }

    /// Publishes each stream up to the last of its `events`, which stand together, ascending.
    pub(crate) async fn handle(&self, events: &[Arc<SharedEvent>], deadline: Instant) {
        let mut events = events.to_vec();
        events.retain(|it| self.pass.engine.application().filter().matches(&it.event));
        let streams = events.chunk_by(|a, b| a.stream() == b.stream());
        let mut lanes: Vec<_> = streams.map(Lane::for_delivered).collect();
        lanes
            .iter()
            .for_each(|lane| self.pass.open(&lane.stream, Scope::Streams));
        let saves = SAVES_AT_ONCE / lanes.len().div_ceil(MAX_ACTIONS).clamp(1, SETS_AT_ONCE);
        let sets = lanes
            .chunks_mut(MAX_ACTIONS)
            .map(|lanes| self.publish_set(lanes, usize::MAX, saves, deadline).boxed());
        stream::iter(Vec::from_iter(sets))
            .buffer_unordered(SETS_AT_ONCE)
            .count()
            .await;
    }

    /// Publishes the next events of up to 100 streams, and moves `goals` to the stored checkpoints.
    pub(crate) async fn round(&self, goals: &mut [Lane], deadline: Instant) {
        let goals: Vec<_> = goals.iter_mut().filter(|goal| !goal.is_over()).collect();
        // Whatever a goal says, a stream goes on from its checkpoint, or there would be a hole.
        let lane = |goal: &&mut Lane| {
            let mut lane = Lane::new(goal.stream.clone(), Sequence::ZERO, goal.target);
            lane.delivered = vec![goal.at.next()];
            lane
        };
        let mut lanes: Vec<_> = goals.iter().map(lane).collect();
        lanes
            .iter()
            .for_each(|lane| self.pass.open(&lane.stream, Scope::Streams));
        let stored = self
            .publish_set(&mut lanes, 1, SAVES_AT_ONCE, deadline)
            .await;
        goals
            .into_iter()
            .zip(stored)
            .filter(|(_, stored)| stored.restores.rewound.is_none())
            .for_each(|(goal, stored)| goal.advance(stored.sequence));
    }

    /// Sends and saves, that many `times` or until the lanes are over. Gives their stored checkpoints.
    async fn publish_set(
        &self,
        lanes: &mut [Lane],
        times: usize,
        saves: usize,
        deadline: Instant,
    ) -> Vec<Checkpoint> {
        let (pass, stop) = (self.pass, wind_down(deadline));
        if self.hangs.load(Ordering::Relaxed) {
            return Vec::new();
        }
        let read = by(stop, async {
            let stored = pass.read_checkpoints(lanes.iter_mut().collect()).await?;
            pass.end_rewound(lanes.iter_mut().collect())
                .await
                .map(|()| stored)
        })
        .await;
        let Some(mut stored) = pass.tally.check(read) else {
            return Vec::new();
        };
        for _ in 0..times {
            let sends = async {
                for _ in 0..EVENTS_PER_SAVE / self.run_length() {
                    if lanes.iter().all(Lane::is_over) {
                        break;
                    }
                    self.send_next(lanes, &mut stored, stop).await?;
                }
                Ok(())
            };
            if pass.tally.check(by(stop, sends).await).is_none() {
                lanes
                    .iter_mut()
                    .filter(|lane| !lane.is_over())
                    .for_each(Lane::stall);
            }
            pass.tally
                .check(by(deadline, self.save(lanes, &mut stored, saves).map(Ok)).await);
            if lanes.iter().all(Lane::is_over) {
                break;
            }
        }
        for (lane, stored) in lanes.iter().zip(&stored) {
            if !lane.is_stalled() && stored.sequence >= lane.at {
                pass.close(&lane.stream, Scope::Streams);
            }
        }
        pass.tally
            .check(by(deadline, pass.park_failures().map(Ok)).await);
        stored
    }

    /// How many events of a stream may be handed over together. [`deliver`] keeps the order of a
    /// group, and that is the stream's order only if each stream is one group.
    fn run_length(&self) -> usize {
        match self.sink.profile().is_fifo() && self.pass.engine.application().group.is_none() {
            true => EVENTS_PER_SEND,
            false => 1,
        }
    }

    /// The events after the lane's next one that are simply to be sent in their turn.
    fn successors<'l>(&self, lane: &'l Lane) -> impl Iterator<Item = &'l Event> {
        let filter = self.pass.engine.application().filter();
        let queued = lane
            .events()
            .take(self.run_length())
            .skip(1)
            .map(|it| &it.event);
        queued.take_while(|event| !lane.is_skipped(event.sequence) && filter.matches(event))
    }

    /// Sends a run of each lane's events. Of `checkpoints`, only `waiting` is kept current.
    async fn send_next(
        &self,
        lanes: &mut [Lane],
        checkpoints: &mut [Checkpoint],
        stop: Instant,
    ) -> Result<(), Error> {
        let portion = Portion {
            reads: READS_AT_ONCE,
            ..Portion::of(Purpose::Gap)
        };
        self.pass
            .tally
            .check(self.pass.gather(lanes.iter_mut().collect(), portion).await);
        let (mut sending, mut messages) = (Vec::new(), Vec::new());
        let (mut starts, mut failures) = (Vec::new(), Vec::new());
        for (place, (lane, checkpoint)) in lanes.iter_mut().zip(checkpoints).enumerate() {
            while let Some(next) = lane.queue.front() {
                let sequence = next.sequence();
                match self.decide(lane, &mut checkpoint.waiting, next) {
                    Move::Pass(through) => {
                        lane.pass(through);
                        continue;
                    }
                    Move::Start(oldest) => starts.push((place, oldest)),
                    Move::Fail(reason) => failures.push((place, sequence, reason)),
                    Move::Send(message) => {
                        sending.push((place, sequence));
                        messages.push(message);
                        for event in self.successors(lane) {
                            sending.push((place, event.sequence));
                            let message = Message::for_event(
                                event,
                                &self.ordered.source,
                                self.sink.profile(),
                            );
                            messages.push(distinct(message, event, lane));
                        }
                    }
                }
                break;
            }
        }
        self.start_all(lanes, starts, &mut failures).await?;
        let (mut stopped, mut blocked) = (None, BTreeSet::new());
        let (outcomes, is_slow) = self.deliver(&messages, stop).await;
        for (((place, sequence), message), outcome) in
            sending.into_iter().zip(&messages).zip(outcomes)
        {
            // What follows a lane's first failure was not sent. Nor were other streams' events
            // behind a refusal in their group, which get their turn with the next call.
            let group = message.get_group();
            if stopped == Some(place) || group.is_some_and(|group| blocked.contains(group)) {
                continue;
            }
            stopped = (outcome != Outcome::Sent).then_some(place);
            match outcome {
                Outcome::Sent => {
                    lanes[place].pass(sequence);
                    self.pass.tally.count(|counts| counts.published += 1);
                }
                Outcome::Never(reason) => {
                    blocked.extend(group);
                    let event = format!("{}:{sequence}", lanes[place].stream);
                    let event = Brief(&event);
                    failures.push((
                        place,
                        sequence,
                        format!("event {event:?} cannot be published: {reason}"),
                    ));
                }
                Outcome::Retry(_) if is_slow => {}
                Outcome::Retry(reason) => {
                    let message = format!("publishing to {}: {reason}", self.pass.consumer);
                    self.pass
                        .tally
                        .with(|report| report.error(Error::new(ErrorKind::Unavailable, message)));
                    lanes[place].stall();
                }
            }
        }
        self.pass
            .read_skips(
                failures
                    .iter()
                    .map(|(place, ..)| &lanes[*place].stream)
                    .collect(),
            )
            .await?;
        for (place, sequence, reason) in failures {
            self.pass
                .fail_unless_skipped(&mut lanes[place], sequence, reason);
        }
        Ok(())
    }

    /// Sends the messages. Also says whether some were only cut off since the destination is slow,
    /// and may go on: it took others in that time.
    async fn deliver(&self, messages: &[Message], stop: Instant) -> (Vec<Outcome>, bool) {
        let (timeout, hung_at) = (
            self.pass.engine.settings().send_timeout,
            &self.ordered.hung_at,
        );
        let has_hung = lock(hung_at).is_some_and(|at| at.elapsed() < HANG_REMEMBERED);
        let timeout = if has_hung {
            timeout.min(TIMEOUT_AFTER_HANG)
        } else {
            timeout
        };
        let limit = stop.min(Instant::now() + timeout);
        let outcomes = deliver(&*self.sink, messages, limit).await;
        let timed_out = !messages.is_empty() && limit < stop && Instant::now() >= limit;
        let took_some = outcomes.contains(&Outcome::Sent);
        if took_some {
            *lock(hung_at) = None;
        } else if timed_out {
            self.hangs.store(true, Ordering::Relaxed);
            if !has_hung {
                *lock(hung_at) = Some(Instant::now());
            }
        }
        (outcomes, timed_out && took_some)
    }

    /// Takes each of these lanes over the hole before its oldest event, or fails it there.
    async fn start_all(
        &self,
        lanes: &mut [Lane],
        starts: Vec<(usize, Oldest)>,
        failures: &mut Vec<(usize, Sequence, String)>,
    ) -> Result<(), Error> {
        let checks = starts
            .iter()
            .map(|(place, oldest)| self.start_fault(&lanes[*place], *oldest));
        let faults: Vec<_> = stream::iter(Vec::from_iter(checks))
            .buffered(READS_AT_ONCE)
            .try_collect()
            .await?;
        for ((place, oldest), fault) in starts.into_iter().zip(faults) {
            match fault {
                None => lanes[place].advance(oldest.sequence.previous()),
                Some(reason) => failures.push((place, lanes[place].at.next(), reason)),
            }
        }
        Ok(())
    }

    /// Why the lane may not start at `oldest`. A log that never had that event is the wrong log, and
    /// its hole proves nothing.
    async fn start_fault(&self, lane: &Lane, oldest: Oldest) -> Result<Option<String>, Error> {
        let (engine, Oldest { sequence, .. }) = (self.pass.engine, oldest);
        let (snapshot, head) = engine.log().read_snapshot_and_head(&lane.stream).await?;
        if head < sequence {
            return Ok(Some(format!(
                "event {sequence} was delivered, but the log has the stream only through {head}; \
                 are the events table and the key prefix right?"
            )));
        }
        let wanted = Wanted {
            stream: &lane.stream,
            after: sequence.previous(),
            through: sequence,
            events: 1,
            bytes: 1,
        };
        let events = self.pass.history.fetch(wanted).await?.unwrap_or_default();
        let mut kept_whole = engine.log().manifest().await?.history_dependent;
        kept_whole.extend(engine.application().history_dependent_types());
        let is_kept_whole = events
            .iter()
            .any(|it| kept_whole.contains(&it.event.entity_type));
        let is_covered = snapshot.is_some_and(|it| it.event_sequence >= sequence.previous());
        let lasts = oldest.follows_lasting_hole(is_kept_whole, is_covered);
        if lasts && !is_covered {
            let (stream, start) = (lane.stream.as_str(), sequence.get());
            tracing::warn!(
                stream,
                start,
                "publishing starts after a hole that no snapshot covers"
            );
        }
        Ok((!lasts).then(|| Gap::Hole { resumes: None }.reason(lane.at.next())))
    }

    async fn save(&self, lanes: &[Lane], stored: &mut [Checkpoint], at_once: usize) {
        let pass = self.pass;
        let moved = lanes
            .iter()
            .zip(stored)
            .filter(|(lane, stored)| lane.at > stored.sequence);
        let save = async |(lane, stored): (&Lane, &mut Checkpoint)| {
            let raised = Checkpoint {
                sequence: lane.at,
                marks: lane.marks.clone(),
                ..stored.clone()
            };
            // A refusal means that another invocation has got at least as far.
            let written = pass
                .engine
                .write(raised.raise(&pass.consumer, &lane.stream))
                .await;
            if pass.tally.check(written).is_some() {
                *stored = raised;
            }
        };
        let saves: Vec<_> = moved.map(|it| save(it).boxed()).collect();
        stream::iter(saves).buffer_unordered(at_once).count().await;
    }

    fn decide(&self, lane: &Lane, waiting: &mut bool, next: &Next) -> Move {
        let pass = self.pass;
        if let Next::Event(shared) = next {
            *waiting &= shared.event.time() < pass.engine.live_from;
        }
        if let Some(through) = lane.skip(next) {
            return Move::Pass(through);
        }
        let has_landed = |time| time < pass.engine.now().checked_sub(LANDED).ok();
        let event = match next {
            Next::Event(shared) => &shared.event,
            // The stream starts at its oldest surviving live event. Past its very beginning, a hole
            // before a recent event could be a live one that has not landed yet.
            Next::Gap(
                _,
                Gap::Hole {
                    resumes: Some((oldest, time)),
                },
            ) if lane.at == Sequence::ZERO || (*waiting && has_landed(*time)) => {
                return Move::Start(Oldest {
                    sequence: *oldest,
                    // Without a time, only the history before it says that it is old.
                    has_landed: has_landed(*time) && (time.is_some() || lane.at > Sequence::ZERO),
                });
            }
            Next::Gap(sequence, gap) => return Move::Fail(gap.reason(*sequence)),
        };
        let application = pass.engine.application();
        if !application.filter().matches(event) {
            return Move::Pass(event.sequence);
        }
        if *waiting {
            return check_time(event).map_or_else(Move::Fail, |()| Move::Pass(event.sequence));
        }
        message(application, event, &self.ordered.source, &*self.sink)
            .map_or_else(Move::Fail, |message| {
                Move::Send(distinct(message, event, lane))
            })
    }
}

/// Keeps the destination from dropping an event as a repeat of one that had its id before a restore.
fn distinct(message: Message, event: &Event, lane: &Lane) -> Message {
    match lane.restores.suffix(event) {
        suffix if suffix.is_empty() => message,
        suffix => message.deduplication_id(format!("{}{suffix}", event.id)),
    }
}

/// The event's message for `sink`, in the group that the application chooses.
pub(crate) fn message(
    application: &Application,
    event: &Event,
    source: &str,
    sink: &dyn Sink,
) -> Result<Message, String> {
    let message = Message::for_event(event, source, sink.profile());
    match &application.group {
        None => Ok(message),
        Some(group) => user_code::run("choosing the group", || Ok(message.group(group(event)))),
    }
}
