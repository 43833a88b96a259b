//! Sending events again, from the log.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use foldstream_log::{EntityId, Event, EventLog, Segment, StreamInfo};
use foldstream_messaging::{EventFilter, Message, Outcome, Sink, deliver};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use super::job::SegmentWorker;
use super::{Job, Totals};
use crate::deadline::by;
use crate::definition::check_time;
use crate::follower::{Follower, Following};
use crate::format::keys;
use crate::pass::{Gap, Lane, Portion, Purpose, SharedEvent};
use crate::publish::message;
use crate::{Consumer, EffectWindow, Engine, Error, ErrorKind};

const HEADS_AT_ONCE: usize = 16;

/// Which events to send again, and where. Events that the application does not publish never go.
///
/// Each run gives its messages deduplication ids of its own, so a FIFO destination delivers them
/// even just after the originals. The envelopes are unchanged, so consumers can still deduplicate.
/// To one of the engine's own FIFO destinations, what a stream has not yet sent there goes first.
#[derive(Clone)]
#[must_use]
pub struct Republish {
    sink: Arc<dyn Sink>,
    source: String,
    filter: EventFilter,
    streams: BTreeSet<EntityId>,
    since: Option<Timestamp>,
    until: Option<Timestamp>,
}

impl From<Republish> for Job {
    fn from(republish: Republish) -> Self {
        Self::Republish(Box::new(republish))
    }
}

impl Republish {
    /// Every event, to `sink`, with the envelopes' `source`.
    pub fn new(sink: Arc<dyn Sink>, source: impl Into<String>) -> Self {
        Self {
            sink,
            source: source.into(),
            filter: EventFilter::default(),
            streams: BTreeSet::new(),
            since: None,
            until: None,
        }
    }

    /// Only events of these types.
    pub fn filter(self, filter: EventFilter) -> Self {
        Self { filter, ..self }
    }

    /// Only these streams, which saves the scan of the log. None at all means every stream.
    pub fn streams(self, streams: impl IntoIterator<Item = EntityId>) -> Self {
        Self {
            streams: streams.into_iter().collect(),
            ..self
        }
    }

    /// Only events at or after `since` and before `until`. One with no timestamp counts as the oldest.
    pub fn between(self, since: Option<Timestamp>, until: Option<Timestamp>) -> Self {
        Self {
            since,
            until,
            ..self
        }
    }

    /// What makes two runs the same job, so that one resumes the other.
    pub(super) fn identity(&self) -> Vec<String> {
        let time = |time: Option<Timestamp>| time.map(|time| time.to_string()).unwrap_or_default();
        let filter = self
            .filter
            .pattern()
            .unwrap_or_else(|_| format!("{:?}", self.filter));
        let fixed = [
            self.sink.profile().name().to_owned(),
            self.source.clone(),
            filter,
            time(self.since),
            time(self.until),
        ];
        fixed
            .into_iter()
            .chain(self.streams.iter().map(EntityId::to_string))
            .collect()
    }

    pub(super) fn is_ordered(&self) -> bool {
        self.sink.profile().is_fifo()
    }

    pub(super) fn concerns(&self, engine: &Engine, stream: &StreamInfo) -> bool {
        let filters = [&self.filter, engine.application().filter()];
        !self.streams.is_empty()
            || stream.may_hold(|name| filters.iter().all(|it| it.matches_entity_type(name)))
    }

    /// A page of the named streams in place of the log's listing; `None` if none is named.
    pub(super) async fn named_streams(
        &self,
        log: &dyn EventLog,
        segment: Segment,
        cursor: Option<&str>,
        size: usize,
    ) -> Result<Option<(Vec<StreamInfo>, Option<String>)>, Error> {
        if self.streams.is_empty() {
            return Ok(None);
        }
        let after = cursor.map_or(Bound::Unbounded, |last| {
            Bound::Excluded(EntityId::from(last))
        });
        let is_ours = |stream: &&EntityId| {
            u32::from(keys::digest(&[stream.as_str()])[0]) % segment.total() == segment.index()
        };
        let named: Vec<_> = self
            .streams
            .range((after, Bound::Unbounded))
            .filter(is_ours)
            .take(size)
            .cloned()
            .collect();
        let cursor = named
            .last()
            .filter(|_| named.len() == size)
            .map(EntityId::to_string);
        let describe = |stream: EntityId| async move {
            log.head(&stream)
                .await
                .map(|head| StreamInfo::new(stream, "", head))
        };
        Ok(Some((
            stream::iter(named)
                .map(describe)
                .buffered(HEADS_AT_ONCE)
                .try_collect()
                .await?,
            cursor,
        )))
    }

    pub(super) async fn send_page(
        &self,
        engine: &Engine,
        lanes: &mut [Lane],
        worker: &mut SegmentWorker<'_>,
    ) -> Result<(), Error> {
        let window = EffectWindow::new(self.since, self.until);
        let is_selected = |event: &Event| {
            self.filter.matches(event) && engine.application().filter().matches(event)
        };
        let destination = self.sink.profile().name().to_owned();
        let (follower, consumer) = (Follower::new(engine), Consumer::Publisher { destination });
        let pass = follower.pass(consumer.clone());
        // Whatever survives in the log is sent, so neither skips nor holes matter here.
        lanes
            .iter_mut()
            .for_each(|lane| lane.skips = Some(Arc::default()));
        while !lanes.iter().all(Lane::is_over) {
            let portion = Portion {
                events: worker.next_round().await?,
                ..Portion::of(Purpose::Republish)
            };
            by(
                worker.stop,
                pass.gather(lanes.iter_mut().collect(), portion),
            )
            .await?;
            let mut events: Vec<_> = lanes.iter().flat_map(Lane::events).cloned().collect();
            let mut totals = Totals {
                events: events.len() as u64,
                ..Totals::default()
            };
            events.retain(|it| is_selected(&it.event));
            events.retain(|it| match check_time(&it.event) {
                Err(reason) if window != EffectWindow::ALL => {
                    refuse(&it.event.id, &reason, &mut totals);
                    false
                }
                _ => window.contains(it.event.time()),
            });
            match follower.follow(&consumer) {
                Ok(ordered) => {
                    let send = self.send_in_order(&ordered, lanes, &events, worker, &mut totals);
                    pass.history.hold(&events, send).await?
                }
                Err(_) => self.send(engine, &events, worker, &mut totals).await?,
            }
            for lane in lanes.iter_mut() {
                if let Some((sequence, Gap::Broken(reason))) = lane.gap() {
                    refuse(&format!("{}:{sequence}", lane.stream), reason, &mut totals);
                }
                lane.advance_past_queue();
            }
            worker.end_round(lanes, totals).await?;
        }
        Ok(())
    }

    /// Sends the `selected` events of the round in `lanes` to one of the engine's own FIFO
    /// destinations. Its publisher sends those that it has not yet sent, and all before them, so that
    /// no hole opens. But it passes over what lies before `LIVE_FROM`, which must arrive first.
    async fn send_in_order(
        &self,
        ordered: &Following<'_>,
        lanes: &[Lane],
        selected: &[Arc<SharedEvent>],
        worker: &SegmentWorker<'_>,
        totals: &mut Totals,
    ) -> Result<(), Error> {
        let (pass, engine) = (&ordered.pass, ordered.pass.engine);
        let streams: Vec<_> = selected.chunk_by(|a, b| a.stream() == b.stream()).collect();
        let mut wanted: Vec<_> = streams.iter().copied().map(Lane::for_delivered).collect();
        wanted
            .iter()
            .for_each(|lane| pass.park_on_failure(&lane.stream, lane.target));
        let checkpoints = by(
            worker.stop,
            pass.read_checkpoints(wanted.iter_mut().collect()),
        )
        .await?;
        let is_history = |it: &&Arc<SharedEvent>| it.event.time() < engine.live_from;
        let (mut first, mut last) = (Vec::new(), Vec::new());
        for (events, checkpoint) in streams.into_iter().zip(checkpoints) {
            let lane = lanes
                .iter()
                .filter(|lane| lane.stream == *events[0].stream());
            let unsent = lane
                .flat_map(Lane::events)
                .filter(|it| it.sequence() > checkpoint.sequence);
            let history = unsent
                .take_while(is_history)
                .last()
                .filter(|_| checkpoint.waiting);
            let through = history.map_or(checkpoint.sequence, |it| it.sequence());
            let ours: Vec<_> = events
                .iter()
                .filter(|it| it.sequence() <= through)
                .collect();
            let list = if ours.iter().any(is_history) {
                &mut first
            } else {
                &mut last
            };
            list.extend(ours.into_iter().cloned());
        }
        // An earlier round may have held the stream's first live event, which must not be overtaken.
        publish(ordered, &first, worker).await?;
        first.retain(|it| {
            pass.failure(it.stream())
                .is_none_or(|failure| it.sequence() < failure.sequence)
        });
        self.send(engine, &first, worker, totals).await?;
        publish(ordered, selected, worker).await?;
        self.send(engine, &last, worker, totals).await?;
        let counts = pass.tally.take().counts;
        totals.published += counts.published;
        totals.failed += counts.parked;
        Ok(())
    }

    async fn send(
        &self,
        engine: &Engine,
        events: &[Arc<SharedEvent>],
        worker: &SegmentWorker<'_>,
        totals: &mut Totals,
    ) -> Result<(), Error> {
        let mut waiting: Vec<(&Event, Message)> = Vec::new();
        for event in events.iter().map(|it| &it.event) {
            match message(engine.application(), event, &self.source, &*self.sink) {
                Ok(message) => waiting.push((
                    event,
                    message.deduplication_id(format!("{}:{}", worker.state.run, event.id)),
                )),
                Err(reason) => refuse(&event.id, &reason, totals),
            }
        }
        // On FIFO a refused event hands back the rest of its group, which is then sent without it.
        while !waiting.is_empty() {
            let (events, messages): (Vec<_>, Vec<_>) =
                std::mem::take(&mut waiting).into_iter().unzip();
            let outcomes = deliver(&*engine.unless_dry(&self.sink), &messages, worker.stop).await;
            let (failed, mut outage) = (totals.failed, None);
            for ((event, message), outcome) in events.into_iter().zip(messages).zip(outcomes) {
                match outcome {
                    Outcome::Sent => totals.published += 1,
                    Outcome::Never(reason) => refuse(&event.id, &reason, totals),
                    Outcome::Retry(reason) => {
                        outage.get_or_insert(reason);
                        waiting.push((event, message));
                    }
                }
            }
            if let Some(reason) = outage.filter(|_| totals.failed == failed) {
                if tokio::time::Instant::now() >= worker.stop {
                    return Err(Error::out_of_time());
                }
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format!("sending to {}: {reason}", self.sink.profile().name()),
                ));
            }
        }
        Ok(())
    }
}

fn refuse(event: &str, reason: &str, totals: &mut Totals) {
    tracing::warn!(event, reason, "event not republished");
    totals.failed += 1;
}

/// Has the ordered publisher get through `events`, or park their streams.
async fn publish(
    ordered: &Following<'_>,
    events: &[Arc<SharedEvent>],
    worker: &SegmentWorker<'_>,
) -> Result<(), Error> {
    ordered.handle(events, worker.stop).await;
    ordered.park(worker.deadline).await;
    match events
        .iter()
        .all(|it| ordered.pass.may_acknowledge(it.stream()))
    {
        true => Ok(()),
        false => Err(ordered.pass.tally.first_error()),
    }
}
