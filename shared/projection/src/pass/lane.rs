//! One stream's way from a checkpoint to a target, in order.

use std::collections::VecDeque;
use std::sync::Arc;

use foldstream_log::{EntityId, Sequence};

use super::{Gap, SharedEvent};
use crate::budget::Lease;
use crate::format::marks::{Marks, Restores};
use crate::format::skips::Skips;

/// What comes next in a stream.
#[derive(Clone)]
pub(crate) enum Next {
    Event(Arc<SharedEvent>),
    Gap(Sequence, Gap),
}

impl Next {
    pub(crate) fn sequence(&self) -> Sequence {
        match self {
            Self::Event(event) => event.sequence(),
            Self::Gap(sequence, _) => *sequence,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum LaneState {
    Going,
    /// It goes no further, and all before that is settled.
    Ended,
    /// An outage stopped it, so its work must stay open.
    Stalled,
}

#[derive(Clone)]
pub(crate) struct Lane {
    pub(crate) stream: EntityId,
    /// The checkpoint.
    pub(crate) at: Sequence,
    pub(crate) target: Sequence,
    /// The delivered sequences that this lane is for, ascending.
    pub(crate) delivered: Vec<Sequence>,
    /// What follows the checkpoint, as far as it has been gathered. A gap is always the last.
    pub(crate) queue: VecDeque<Next>,
    /// `None` until there is a reason to read them.
    pub(crate) skips: Option<Arc<Skips>>,
    /// Of the stream's checkpoint item, if it has one.
    pub(crate) marks: Marks,
    pub(crate) restores: Restores,
    /// How many events to ask for next, as the last read suggests. `None` before the first.
    pub(crate) read_size: Option<usize>,
    /// The memory for the queue, unless all of it was delivered.
    pub(super) lease: Option<Arc<Lease>>,
    state: LaneState,
}

impl Lane {
    pub(crate) fn new(stream: EntityId, at: Sequence, target: Sequence) -> Self {
        let (delivered, queue, skips, read_size, lease) = Default::default();
        Self {
            stream,
            at,
            target,
            delivered,
            queue,
            skips,
            marks: Marks::default(),
            restores: Restores::default(),
            read_size,
            lease,
            state: LaneState::Going,
        }
    }

    /// A lane from the stream's start to the last of `events`, which ascend and are not empty.
    pub(crate) fn for_delivered(events: &[Arc<SharedEvent>]) -> Self {
        let last = &events[events.len() - 1];
        Self {
            delivered: events.iter().map(|event| event.sequence()).collect(),
            ..Self::new(last.stream().clone(), Sequence::ZERO, last.sequence())
        }
    }

    /// Takes note of the checkpoint, which never falls.
    pub(crate) fn advance(&mut self, to: Sequence) {
        self.at = self.at.max(to);
        let at = self.at;
        while self
            .queue
            .pop_front_if(|next| next.sequence() <= at)
            .is_some()
        {}
        if self.queue.is_empty() {
            self.empty_queue();
        }
    }

    /// As [`advance`](Self::advance), for a lane whose own work has moved the checkpoint item.
    pub(crate) fn pass(&mut self, to: Sequence) {
        self.marks = self.marks_at(to);
        self.advance(to);
    }

    /// The marks once the gathered events through `to` are handled.
    pub(crate) fn marks_at(&self, to: Sequence) -> Marks {
        let mut marks = self.marks.clone();
        let passed = self.events().take_while(|it| it.sequence() <= to);
        passed.for_each(|it| marks.advance(&it.event));
        marks
    }

    /// Moves past all that was gathered, a gap included.
    pub(crate) fn advance_past_queue(&mut self) {
        let Some(last) = self.queue.back() else {
            return;
        };
        self.advance(self.skip(last).unwrap_or(match last {
            Next::Event(event) => event.sequence(),
            Next::Gap(first, gap) => gap.last(*first, self.target),
        }));
    }

    /// Whether this pass has no more to do for it: it is at its target, ended or stalled.
    pub(crate) fn is_over(&self) -> bool {
        self.state != LaneState::Going || self.at >= self.target
    }

    /// How many events it still has to go.
    pub(crate) fn remaining(&self) -> usize {
        usize::try_from(self.target.get().saturating_sub(self.at.get())).unwrap_or(0)
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.state == LaneState::Stalled
    }

    pub(crate) fn end(&mut self) {
        self.empty_queue();
        if self.state == LaneState::Going {
            self.state = LaneState::Ended;
        }
    }

    pub(crate) fn stall(&mut self) {
        self.empty_queue();
        self.state = LaneState::Stalled;
    }

    fn empty_queue(&mut self) {
        (self.queue, self.lease) = Default::default();
    }

    /// The gathered events, skipped ones included.
    pub(crate) fn events(&self) -> impl Iterator<Item = &Arc<SharedEvent>> {
        self.queue.iter().filter_map(|next| match next {
            Next::Event(event) => Some(event),
            Next::Gap(..) => None,
        })
    }

    pub(crate) fn unskipped_events(&self) -> impl Iterator<Item = &Arc<SharedEvent>> {
        self.events()
            .filter(|event| !self.is_skipped(event.sequence()))
    }

    /// The gap that follows the gathered events, unless an operator has skipped it.
    pub(crate) fn gap(&self) -> Option<(Sequence, &Gap)> {
        match self.queue.back()? {
            Next::Gap(sequence, gap) if !self.is_skipped(*sequence) => Some((*sequence, gap)),
            _ => None,
        }
    }

    /// Where the checkpoint goes if an operator has skipped `next`.
    pub(crate) fn skip(&self, next: &Next) -> Option<Sequence> {
        let through = self.skips.as_ref()?.covering(next.sequence())?;
        Some(match next {
            Next::Event(event) => event.sequence(),
            Next::Gap(..) => through.min(self.target),
        })
    }

    pub(crate) fn is_skipped(&self, sequence: Sequence) -> bool {
        self.skips
            .as_ref()
            .is_some_and(|skips| skips.covering(sequence).is_some())
    }
}
