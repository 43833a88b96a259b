//! Catching one stream up from the log, and rebuilding one row.

use foldstream_log::{EntityId, Sequence};
use tokio::time::Instant;

use super::{Follower, Following};
use crate::deadline::{by, wind_down};
use crate::fold::Fold;
use crate::pass::Lane;
use crate::{Consumer, Counts, Engine, Error, ErrorKind, Failure, RowId};

/// The part of a stream to catch up over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    after: Sequence,
    through: Option<Sequence>,
}

impl Span {
    /// From the start to the head.
    pub const ALL: Self = Self {
        after: Sequence::ZERO,
        through: None,
    };

    /// Ends at this sequence instead of the head.
    #[must_use]
    pub fn through(self, sequence: Sequence) -> Self {
        Self {
            through: Some(sequence),
            ..self
        }
    }

    /// Goes on from where an earlier call [stopped](Progress::reached).
    #[must_use]
    pub fn after(self, sequence: Sequence) -> Self {
        Self {
            after: sequence.max(Sequence::ZERO),
            ..self
        }
    }
}

/// How far catching up got. With neither a failure nor an error, it got to the end.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Progress {
    /// The span's events through this one are done.
    pub reached: Sequence,
    /// The event that the stream is now parked at.
    pub failure: Option<Failure>,
    /// The outage or deadline that stopped it: call again, after `reached`. Or
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) for an unknown consumer or a span beyond the head.
    pub error: Option<Error>,
    /// What happened.
    pub counts: Counts,
}

impl Progress {
    /// The counts, if it got to the end.
    ///
    /// # Errors
    ///
    /// The error that stopped it, or [`Unfoldable`](ErrorKind::Unfoldable) if the stream was parked.
    pub fn complete(self) -> Result<Counts, Error> {
        let parked = |it: Failure| {
            let (consumer, stream) = (it.consumer, it.stream.as_str());
            let message = format!(
                "{consumer} is parked at event {} of {stream:?}: {}",
                it.sequence, it.reason
            );
            Error::new(ErrorKind::Unfoldable, message)
        };
        self.error
            .or(self.failure.map(parked))
            .map_or(Ok(self.counts), Err)
    }
}

impl Engine {
    /// Has a consumer handle a stream's events from the log, exactly as if they were delivered. It
    /// is safe beside live traffic, and harmless where there is nothing to do.
    pub async fn catch_up(
        &self,
        consumer: &Consumer,
        stream: &EntityId,
        span: Span,
        deadline: Instant,
    ) -> Progress {
        let follower = Follower::new(self);
        let mut lanes = [Lane::new(stream.clone(), span.after, span.after)];
        let (result, mut counts) = match follower.follow(consumer) {
            Ok(following) => {
                let result = following.catch_up(&mut lanes, span.through, deadline).await;
                (result, following.pass.tally.take().counts)
            }
            Err(error) => (Err(error), Counts::default()),
        };
        counts.gap_filled = follower.events_read();
        let (failure, error) = (result.clone().unwrap_or(None), result.err());
        let reached = match &failure {
            Some(failure) => failure.sequence.previous(),
            None => lanes[0].at.min(lanes[0].target),
        };
        Progress {
            reached,
            failure,
            error,
            counts,
        }
    }

    /// Folds one row afresh from the log, up to its checkpoints, and replaces it, all or nothing.
    /// It sends no effect, and starts again if a live write comes between. False if there is no such row.
    ///
    /// # Errors
    ///
    /// If the projection keeps its checkpoints per stream, an event cannot be folded, or a store
    /// cannot be used. The row is then as it was.
    pub async fn rebuild(&self, row: &RowId, deadline: Instant) -> Result<bool, Error> {
        let definition = self.application().definition(&row.consumer())?;
        let pass = Follower::new(self).pass(row.consumer());
        by(deadline, Fold::new(&pass, definition).rebuild(&row.key)).await
    }
}

impl Following<'_> {
    /// Takes a lane to `through`, or else to the head. Gives the failure that it is parked at.
    async fn catch_up(
        &self,
        lanes: &mut [Lane; 1],
        through: Option<Sequence>,
        deadline: Instant,
    ) -> Result<Option<Failure>, Error> {
        let (pass, stream, stop) = (&self.pass, lanes[0].stream.clone(), wind_down(deadline));
        let head = || {
            by(deadline, async {
                Ok(pass.engine.log().head(&stream).await?)
            })
        };
        let through = match through {
            Some(through) => through,
            None => head().await?,
        };
        lanes[0].target = through;
        self.start(lanes, stop).await?;
        while !lanes[0].is_over() {
            self.round(lanes, usize::MAX, stop).await;
        }
        if let Some(failure) = pass.failure(&stream).filter(|_| !lanes[0].is_stalled()) {
            // A span can end beyond the stream, and a note for events that do not exist would never heal.
            let head = head().await?;
            if failure.sequence > head {
                let message = format!(
                    "stream {:?} ends at event {head}, before {through}",
                    stream.as_str()
                );
                return Err(Error::invalid(message));
            }
            pass.park_on_failure(&stream, through.min(head));
            self.park(deadline).await;
        }
        match !lanes[0].is_stalled() && pass.may_acknowledge(&stream) {
            true => Ok(pass.failure(&stream)),
            false => Err(pass.tally.first_error()),
        }
    }
}
