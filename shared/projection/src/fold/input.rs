//! What one stream brings to a step.

use std::sync::Arc;

use foldstream_log::{EntityId, Sequence};

use crate::definition::Definition;
use crate::pass::{Lane, SharedEvent};

/// An input's place, the event that it cannot get past, and why.
pub(super) type InputFailure = (usize, Sequence, String);

pub(super) struct Input {
    /// The place of the stream's source among the projection's.
    pub(super) source: usize,
    pub(super) events: InputEvents,
}

pub(super) enum InputEvents {
    /// Every event, in order.
    InOrder(Lane),
    /// For a `latest` source, which takes the newest acceptable one and never reads the log.
    Latest {
        stream: EntityId,
        /// Ascending.
        candidates: Vec<Arc<SharedEvent>>,
    },
}

impl Input {
    /// For one stream's `events`, which ascend and are not empty. A stream has one checkpoint, and
    /// so one input, even if its entity type changes on the way.
    pub(super) fn new(definition: &Definition, events: Vec<Arc<SharedEvent>>) -> Option<Self> {
        let source = definition.source_of(&events[0].event.entity_type)?;
        let events = match definition.sources[source].latest {
            true => InputEvents::Latest {
                stream: events[0].stream().clone(),
                candidates: events,
            },
            false => InputEvents::InOrder(Lane::for_delivered(&events)),
        };
        Some(Self { source, events })
    }

    pub(super) fn stream(&self) -> &EntityId {
        match &self.events {
            InputEvents::InOrder(lane) => &lane.stream,
            InputEvents::Latest { stream, .. } => stream,
        }
    }

    pub(super) fn lane(&self) -> Option<&Lane> {
        match &self.events {
            InputEvents::InOrder(lane) => Some(lane),
            InputEvents::Latest { .. } => None,
        }
    }

    /// The lanes of those inputs that have one.
    pub(super) fn lanes(inputs: &mut [Self]) -> Vec<&mut Lane> {
        let lanes = inputs
            .iter_mut()
            .filter_map(|input| match &mut input.events {
                InputEvents::InOrder(lane) => Some(lane),
                InputEvents::Latest { .. } => None,
            });
        lanes.collect()
    }

    /// The first delivered event that is still to be handled.
    pub(super) fn first_wanted(&self) -> Option<Sequence> {
        match &self.events {
            InputEvents::InOrder(lane) => (lane.delivered.iter().copied())
                .find(|sequence| *sequence > lane.at && !lane.is_skipped(*sequence)),
            InputEvents::Latest { candidates, .. } => candidates.first().map(|it| it.sequence()),
        }
    }

    /// Takes note of the stream's checkpoint.
    pub(super) fn advance(&mut self, to: Sequence) {
        match &mut self.events {
            InputEvents::InOrder(lane) => lane.advance(to),
            InputEvents::Latest { candidates, .. } => candidates.retain(|it| it.sequence() > to),
        }
    }

    /// As [`advance`](Self::advance), after a step of its own.
    pub(super) fn pass(&mut self, to: Sequence) {
        match &mut self.events {
            InputEvents::InOrder(lane) => lane.pass(to),
            InputEvents::Latest { .. } => self.advance(to),
        }
    }

    /// The delivered sequences that it is for, ascending.
    pub(super) fn delivered(&self) -> Vec<Sequence> {
        match &self.events {
            InputEvents::InOrder(lane) => lane.delivered.clone(),
            InputEvents::Latest { candidates, .. } => {
                candidates.iter().map(|it| it.sequence()).collect()
            }
        }
    }

    pub(super) fn end(&mut self) {
        match &mut self.events {
            InputEvents::InOrder(lane) => lane.end(),
            InputEvents::Latest { candidates, .. } => candidates.clear(),
        }
    }

    pub(super) fn is_over(&self) -> bool {
        match &self.events {
            InputEvents::InOrder(lane) => lane.is_over(),
            InputEvents::Latest { candidates, .. } => candidates.is_empty(),
        }
    }
}
