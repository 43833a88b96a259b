//! Noticing that the log has gone back, so that its new events are not taken for redeliveries.

use foldstream_log::{EntityId, ErrorKind as LogErrorKind, Sequence};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use super::history::LOOKS;
use super::{Lane, Pass};
use crate::format::checkpoint::Checkpoint;
use crate::format::marks::{Mark, PAUSE_SECONDS, Restores};
use crate::store::Key;
use crate::{Consumer, Engine, Error};

pub(crate) const REWOUND_REASON: &str = "the log has gone back: it no longer has events that were handled, as after a restore; run `rewind` to go on with it as it is";

/// What a row or a checkpoint item says of the events of one stream that it has had.
pub(crate) struct Evidence<'a> {
    pub(crate) stream: &'a EntityId,
    pub(crate) checkpoint: Sequence,
    pub(crate) marks: Vec<&'a Mark>,
    /// For a checkpoint without marks: no event that it has accepted is newer.
    pub(crate) changed: Option<Timestamp>,
}

impl<'a> Evidence<'a> {
    pub(crate) fn of_lane(lane: &'a Lane) -> Self {
        Self {
            stream: &lane.stream,
            checkpoint: lane.at,
            marks: lane.marks.list.iter().collect(),
            changed: None,
        }
    }

    fn is_unmarked(&self) -> bool {
        self.marks
            .iter()
            .all(|mark| mark.sequence < self.checkpoint)
    }

    /// Whether only the log can tell that `delivered` is a redelivery.
    fn is_in_doubt(&self, delivered: &Mark) -> bool {
        let is_newer = self
            .changed
            .is_none_or(|it| it.as_second() <= delivered.time);
        let is_unmarked = self.is_unmarked() && delivered.sequence <= self.checkpoint && is_newer;
        is_unmarked || self.marks.iter().any(|mark| mark.contradicts(delivered))
    }
}

impl Engine {
    /// The mark of the event that the log has at this place. `None` for a hole or a broken item.
    pub(crate) async fn mark_at(
        &self,
        stream: &EntityId,
        sequence: Sequence,
    ) -> Result<Option<Mark>, Error> {
        let mut looks = LOOKS.start();
        loop {
            let page = match self
                .log()
                .read_page(stream, sequence.previous(), Some(sequence), 1)
                .await
            {
                Err(error) if error.kind() == LogErrorKind::InvalidRecord => return Ok(None),
                page => page?,
            };
            if !page.events.is_empty()
                || self.log().head(stream).await? < sequence
                || !looks.wait().await
            {
                return Ok(page.events.first().map(Mark::of));
            }
        }
    }

    /// Whether the log no longer has the marked event. One that was compacted counts as there.
    pub(crate) async fn has_lost(&self, stream: &EntityId, mark: &Mark) -> Result<bool, Error> {
        match self.mark_at(stream, mark.sequence).await? {
            Some(found) => Ok(!mark.is(&found)),
            None => Ok(self.log().head(stream).await? < mark.sequence),
        }
    }
}

impl Pass<'_> {
    /// Checks the `delivered` sequences against `evidence`, and the log if they do not fit it. If the
    /// log has gone back, now or earlier, the stream is flagged at `key` and fails, and this gives true.
    /// The `fading` marks are checked against the log in any case, since this is their last chance.
    pub(crate) async fn fail_if_rewound(
        &self,
        evidence: Evidence<'_>,
        delivered: &[Sequence],
        fading: &[Mark],
        (key, restores): (Key, Restores),
    ) -> Result<bool, Error> {
        let stream = evidence.stream;
        let last = evidence
            .marks
            .iter()
            .map(|it| it.sequence)
            .fold(evidence.checkpoint, Ord::max);
        let old = delivered.iter().take_while(|it| **it <= last);
        let old = old.filter_map(|it| self.history.delivered(stream, *it));
        let doubts: Vec<_> = old
            .map(|it| Mark::of(&it.event))
            .filter(|it| evidence.is_in_doubt(it))
            .collect();
        let mut found = None;
        if let Some(first) = doubts.first()
            && self.has_gone_back(&evidence, &doubts).await?
        {
            found = Some(first.sequence);
        }
        if found.is_none() && !delivered.is_empty() && self.has_missed_a_restore(&evidence).await? {
            found = Some(evidence.checkpoint);
        }
        for mark in fading {
            if found.is_none() && restores.rewound.is_none() {
                let there = self.engine.mark_at(stream, mark.sequence).await?;
                found = there.filter(|it| !mark.is(it)).map(|it| it.sequence);
            }
        }
        if let Some(at) = found.filter(|at| restores.rewound.is_none_or(|known| *at < known)) {
            self.engine
                .write(restores.flag(key, stream.as_str(), at))
                .await?;
        }
        let failed = found.or(restores.rewound.and(delivered.first().copied()));
        failed.inspect(|at| self.fail(stream, *at, REWOUND_REASON.to_owned()));
        Ok(failed.is_some())
    }

    /// A version that was not fed for a while has not had the deliveries that would show a restore.
    async fn has_missed_a_restore(&self, evidence: &Evidence<'_>) -> Result<bool, Error> {
        let mark = evidence
            .marks
            .iter()
            .find(|it| it.sequence == evidence.checkpoint);
        let (Some(mark), Consumer::Projection { .. }) = (mark, &self.consumer) else {
            return Ok(false);
        };
        match self.engine.reading().await?.unfed_until(&self.consumer) {
            Some(time) if mark.time <= time.as_second() => {
                self.engine.has_lost(evidence.stream, mark).await
            }
            _ => Ok(false),
        }
    }

    async fn has_gone_back(&self, evidence: &Evidence<'_>, doubts: &[Mark]) -> Result<bool, Error> {
        let (engine, stream) = (self.engine, evidence.stream);
        for mark in evidence
            .marks
            .iter()
            .filter(|mark| doubts.iter().any(|it| mark.contradicts(it)))
        {
            let is_lost = match engine.mark_at(stream, mark.sequence).await? {
                Some(found) => !mark.is(&found),
                // A hole proves nothing, but no two clocks differ by this much.
                None => {
                    doubts.iter().any(|it| {
                        mark.contradicts(it) && it.time.saturating_sub(mark.time) >= PAUSE_SECONDS
                    }) || engine.log().head(stream).await? < mark.sequence
                }
            };
            if is_lost {
                return Ok(true);
            }
        }
        if !evidence.is_unmarked() {
            return Ok(false);
        }
        // A log that lacks the delivered event too is another log, and says nothing of this stream.
        let head = engine.log().head(stream).await?;
        Ok((doubts[0].sequence..evidence.checkpoint).contains(&head))
    }

    /// Ends those of the lanes, which are at their checkpoint items, whose streams have gone back.
    pub(crate) async fn end_rewound(&self, lanes: Vec<&mut Lane>) -> Result<(), Error> {
        let check = async |lane: &mut Lane| {
            let place = (Checkpoint::key(&self.consumer, &lane.stream), lane.restores);
            if self
                .fail_if_rewound(Evidence::of_lane(lane), &lane.delivered, &[], place)
                .await?
            {
                lane.end();
            }
            Ok(())
        };
        let checks: Vec<_> = lanes.into_iter().map(check).collect();
        stream::iter(checks)
            .buffer_unordered(self.engine.settings().concurrency)
            .try_collect()
            .await
    }

    /// Moves lanes that have no deliveries to their checkpoint items, unless the log lacks the events
    /// that those stand for. Such a lane fails where it is.
    pub(crate) async fn skip_to_checkpoints(&self, lanes: &mut [Lane]) -> Result<(), Error> {
        let mut moved = lanes.to_vec();
        self.read_checkpoints(moved.iter_mut().collect()).await?;
        let check = async |(lane, moved): (&mut Lane, Lane)| {
            let (engine, stream) = (self.engine, &moved.stream);
            let mut is_rewound = moved.restores.rewound.is_some();
            if !is_rewound && moved.at > lane.at {
                let (marks, mut at) = (&moved.marks.list, moved.at);
                is_rewound = marks.is_empty()
                    && moved.at > moved.target
                    && engine.log().head(stream).await? < moved.at;
                for mark in marks {
                    if !is_rewound && engine.has_lost(stream, mark).await? {
                        (is_rewound, at) = (true, mark.sequence);
                    }
                }
                if is_rewound {
                    engine
                        .write(moved.restores.flag(
                            Checkpoint::key(&self.consumer, stream),
                            stream.as_str(),
                            at,
                        ))
                        .await?;
                }
            }
            if is_rewound {
                self.fail(stream, lane.at.next(), REWOUND_REASON.to_owned());
                lane.end();
            } else {
                *lane = moved;
            }
            Ok(())
        };
        let checks: Vec<_> = lanes.iter_mut().zip(moved).map(check).collect();
        stream::iter(checks)
            .buffer_unordered(self.engine.settings().concurrency)
            .try_collect()
            .await
    }
}
