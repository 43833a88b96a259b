//! The follower: the one way in which events reach a consumer.
//!
//! | Word | Meaning |
//! | --- | --- |
//! | consumer | A version of a projection, or a FIFO destination. It keeps a checkpoint for each stream. |
//! | follower | What one invocation shares among its consumers: the history and the memory [budget](crate::budget). |
//! | history | The events at hand: those that were delivered, and those lately read from the log. |
//! | pass | One consumer's work in a follower. It knows what is still *open* and what has failed. |
//! | lane | One stream's way from a checkpoint to a target, with the next events queued. |
//! | round | Some events of some lanes, read from the log and handled as if they were delivered. |
//! | step | As many events as one write can store, folded in memory. |
//! | note | The stored record that a stream is *parked*: acknowledged, but not handled. |
//!
//! An event's way to its row:
//!
//! 1. A caller says which streams to take how far. [`delivery`] has the events. [`catch_up`],
//!    [`retry`] and the jobs have only lanes, and get the events a [round](Following::round) at a time.
//! 2. [`Fold`] decodes the event, asks which rows it addresses, and opens a lane for each.
//! 3. The rows are read, which moves each lane to its checkpoint. A lane that is past the event is
//!    done. One that lacks earlier events [gathers](Pass::gather) them from the history.
//! 4. A step folds the queued events, as far as the [catalog](crate::catalog) permits, and is written, guarded by what was read.
//!    Its lanes are closed.
//! 5. If the event failed, the pass [parks](Pass::park_failures) its stream.
//! 6. The event is acknowledged once its stream has nothing open, and a note for any failure.

mod catch_up;
mod delivery;
mod retry;
mod skip;
mod timers;

use std::sync::Arc;

use futures::FutureExt;
use tokio::time::{Instant, timeout_at};

pub use self::catch_up::{Progress, Span};
pub(crate) use self::retry::{Retried, Retry};
use crate::budget::Budget;
use crate::deadline::{by, wind_down};
use crate::definition::Definition;
use crate::engine::OrderedSink;
use crate::fold::Fold;
use crate::mutex::lock;
use crate::outbox::Drainer;
use crate::pass::{History, Lane, Pass, Portion, Purpose, SharedEvent};
use crate::publish::Publishing;
use crate::{Consumer, Engine, Error, ErrorKind, Placement};

pub(crate) struct Follower<'a> {
    pub(crate) engine: &'a Engine,
    /// For projections.
    upcast: Arc<History<'a>>,
    /// For destinations, which get events as they were stored.
    as_stored: Arc<History<'a>>,
    budget: Arc<Budget>,
}

/// A pass, with the code that handles its consumer's events.
pub(crate) struct Following<'a> {
    pub(crate) pass: Pass<'a>,
    role: Role<'a>,
    refills: bool,
}

#[derive(Clone, Copy)]
enum Role<'a> {
    Fold(&'a Definition),
    Publish(&'a OrderedSink),
}

impl<'a> Follower<'a> {
    pub(crate) fn new(engine: &'a Engine) -> Self {
        Self::within(engine, engine.memory)
    }

    pub(crate) fn within(engine: &'a Engine, bytes: usize) -> Self {
        let budget = Arc::new(Budget::new(bytes));
        let history =
            |upcasters| Arc::new(History::new(&**engine.log(), upcasters, budget.history));
        Self {
            engine,
            upcast: history(Some(engine.application().upcasters())),
            as_stored: history(None),
            budget,
        }
    }

    /// A pass that only reads, so the engine need not run the consumer.
    pub(crate) fn pass(&self, consumer: Consumer) -> Pass<'a> {
        let history = match consumer {
            Consumer::Projection { .. } => &self.upcast,
            Consumer::Publisher { .. } => &self.as_stored,
        };
        Pass::new(
            self.engine,
            consumer,
            Arc::clone(history),
            Arc::clone(&self.budget),
        )
    }

    pub(crate) fn follow(&self, consumer: &Consumer) -> Result<Following<'a>, Error> {
        let role = match (self.engine.ordered_sink(consumer), consumer) {
            (Some(sink), _) => Role::Publish(sink),
            (None, Consumer::Publisher { destination }) => {
                let message =
                    format!("{destination:?} is not one of the configured FIFO destinations");
                return Err(Error::invalid(message));
            }
            (None, _) => Role::Fold(self.engine.application().definition(consumer)?),
        };
        let mut pass = self.pass(consumer.clone());
        pass.is_folding = matches!(role, Role::Fold(_));
        Ok(Following {
            pass,
            role,

            refills: false,
        })
    }

    /// How many events were read from the log.
    pub(crate) fn events_read(&self) -> u64 {
        self.upcast.events_read() + self.as_stored.events_read()
    }
}

impl Following<'_> {
    /// Handles `events`, and whatever their streams lack before them. They are distinct, and each
    /// stream's stand together, ascending. What an outage or the deadline stops stays open.
    pub(crate) async fn handle(&self, events: &[Arc<SharedEvent>], deadline: Instant) {
        let pass = &self.pass;
        match self.role {
            Role::Fold(definition) => self.fold(definition, events, deadline).await,
            Role::Publish(sink) => Publishing::new(pass, sink).handle(events, deadline).await,
        }
    }

    /// Effects that the steps claim are sent beside the fold, and the others as soon as it ends.
    async fn fold(&self, definition: &Definition, events: &[Arc<SharedEvent>], deadline: Instant) {
        let (pass, stop) = (&self.pass, wind_down(deadline));
        let claims = pass.dispatch.open(stop);
        let fold = async {
            Fold::new(pass, definition).handle(events, deadline).await;
            pass.dispatch.close();
            self.drain(deadline).boxed().await;
        };
        let send = timeout_at(
            deadline,
            self.drainer()
                .drain_claimed(&pass.dispatch, claims, stop)
                .boxed(),
        );
        let ((), left) = futures::join!(fold, send);
        lock(&pass.undrained).extend(left.into_iter().flatten().map(|row| row.key));
    }

    fn drainer(&self) -> Drainer<'_> {
        let pass = &self.pass;
        Drainer::new(pass.engine, &pass.tally, pass.budget.effects.clone())
    }

    /// Moves new lanes past what the consumer is known to have handled, which saves reading it.
    pub(crate) async fn start(&self, lanes: &mut [Lane], deadline: Instant) -> Result<(), Error> {
        match self.role {
            Role::Fold(it) if it.placement == Placement::InRow => Ok(()),
            _ => by(deadline, self.pass.skip_to_checkpoints(lanes)).await,
        }
    }

    /// Makes the rounds also bring their rows' index keys, timers and shaped attributes up to date. The
    /// lanes must then go over all events, and not [start](Self::start) at their checkpoints.
    pub(crate) fn refill(&mut self) {
        self.refills = true;
    }

    /// Takes the lanes on by about `most` events, and says how many it read to fold. A lane ends at a
    /// failure, with all before that done, and is stalled by an outage or the deadline.
    pub(crate) async fn round(&self, lanes: &mut [Lane], most: usize, deadline: Instant) -> u64 {
        let pass = &self.pass;
        let mut events = 0;
        match self.role {
            Role::Fold(_) => events = self.fold_round(lanes, most, deadline).await,
            Role::Publish(sink) => Publishing::new(pass, sink).round(lanes, deadline).await,
        }
        for lane in lanes.iter_mut().filter(|lane| !lane.is_over()) {
            if pass.is_open(&lane.stream) {
                lane.stall();
            } else if let Some(failure) = pass.failure(&lane.stream) {
                lane.advance(failure.sequence.previous());
                lane.end();
            } else {
                lane.advance_past_queue();
            }
        }
        events
    }

    async fn fold_round(&self, lanes: &mut [Lane], most: usize, deadline: Instant) -> u64 {
        let (pass, stop) = (&self.pass, wind_down(deadline));
        let portion = Portion {
            events: most,
            ..Portion::of(Purpose::Fold)
        };
        let gathered = by(stop, pass.gather(lanes.iter_mut().collect(), portion)).await;
        if gathered
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::OutOfTime)
        {
            lanes
                .iter_mut()
                .filter(|lane| !lane.is_over())
                .for_each(Lane::stall);
        }
        pass.tally.check(gathered);
        for lane in lanes.iter() {
            if let Some((sequence, gap)) = lane.gap() {
                pass.fail(&lane.stream, sequence, gap.reason(sequence));
            }
        }
        let events: Vec<_> = lanes.iter().flat_map(Lane::events).cloned().collect();
        pass.history.hold(&events, self.handle(&events, stop)).await;
        if let (true, Role::Fold(definition)) = (self.refills, self.role) {
            Fold::new(pass, definition).refill(&events, stop).await;
        }
        // Only counts are reported, so a long stream's rows must not pile up.
        pass.tally.with(|report| report.rows.clear());
        self.drain(deadline).await;
        events.len() as u64
    }

    /// Stores a note for each stream that has failed.
    pub(crate) async fn park(&self, deadline: Instant) {
        self.pass
            .tally
            .check(by(deadline, self.pass.park_failures().map(Ok)).await);
    }

    /// Sends the effects that the pass has stored since the last call, and has not claimed.
    async fn drain(&self, deadline: Instant) {
        let (pass, keys) = (&self.pass, std::mem::take(&mut *lock(&self.pass.undrained)));
        if let Role::Fold(definition) = self.role {
            let rows = keys.iter().map(|key| definition.row_id(key)).collect();
            // Waiting for a destination that hangs after every round would leave no time for folding.
            if !pass.dispatch.has_timed_out() && !self.drainer().drain_fresh(rows, deadline).await {
                pass.dispatch.time_out();
            }
        }
    }
}
