//! One stream, read from its start, with what the version has stored about it.

use std::collections::VecDeque;
use std::sync::Arc;

use foldstream_log::{EntityId, Sequence};
use futures::{StreamExt, TryStreamExt, stream};

use crate::definition::Definition;
use crate::format::checkpoint::Checkpoint;
use crate::format::marks::Restores;
use crate::format::row::Row;
use crate::format::skips::Skips;
use crate::pass::{Next, Pass, Wanted};
use crate::{Error, Note, Placement};

/// A hundred walks hold this much each, and one event more.
const BYTES_PER_READ: usize = 256 << 10;
const EVENTS_PER_READ: usize = 200;

pub(super) struct Walk {
    pub(super) stream: EntityId,
    /// The row has had the events through this one.
    pub(super) checkpoint: Sequence,
    pub(super) restores: Restores,
    pub(super) skips: Arc<Skips>,
    pub(super) note: Option<Note>,
    /// Whether the stream is known to feed the row.
    pub(super) is_related: bool,
    /// Empty only at the end.
    pub(super) queue: VecDeque<Next>,
    read_through: Sequence,
    head: Sequence,
}

impl Walk {
    pub(super) async fn start_all(
        pass: &Pass<'_>,
        definition: &Definition,
        row: &Row,
        heads: Vec<(Sequence, EntityId)>,
    ) -> Result<Vec<Self>, Error> {
        let (engine, consumer) = (pass.engine, &pass.consumer);
        pass.read_skips(heads.iter().map(|(_, stream)| stream).collect())
            .await?;
        let keys = heads
            .iter()
            .flat_map(|(_, it)| [Note::key(consumer, it), Checkpoint::key(consumer, it)]);
        let items = engine.get(&Vec::from_iter(keys)).await?;
        let mut walks = Vec::new();
        for ((head, stream), items) in heads.into_iter().zip(items.chunks(2)) {
            let mut checkpoint = Checkpoint::decode(items[1].as_ref())?;
            if definition.placement == Placement::InRow {
                checkpoint.sequence = row.checkpoint(&stream);
                checkpoint.restores.reused = row
                    .marks
                    .get(&stream)
                    .map_or(Sequence::ZERO, |it| it.reused);
            }
            walks.push(Self {
                checkpoint: checkpoint.sequence,
                restores: checkpoint.restores,
                skips: pass.skips(&stream),
                note: items[0].as_ref().map(Note::decode).transpose()?,
                is_related: false,
                queue: VecDeque::new(),
                read_through: Sequence::ZERO,
                head: head.max(checkpoint.sequence),
                stream,
            });
        }
        let reads = Vec::from_iter(walks.iter_mut().map(|it| it.refill(pass)));
        stream::iter(reads)
            .buffer_unordered(engine.settings().concurrency)
            .try_collect::<()>()
            .await?;
        Ok(walks)
    }

    pub(super) async fn refill(&mut self, pass: &Pass<'_>) -> Result<(), Error> {
        if !self.queue.is_empty() || self.read_through >= self.head {
            return Ok(());
        }
        let wanted = Wanted {
            stream: &self.stream,
            after: self.read_through,
            through: self.head,
            events: EVENTS_PER_READ,
            bytes: BYTES_PER_READ,
        };
        match pass.history.fetch(wanted).await? {
            Ok(events) => {
                self.read_through = events.last().map_or(self.head, |it| it.sequence());
                self.queue.extend(events.into_iter().map(Next::Event));
            }
            Err(gap) => {
                let first = self.read_through.next();
                self.read_through = gap.last(first, self.head);
                self.queue.push_back(Next::Gap(first, gap));
            }
        }
        Ok(())
    }

    pub(super) fn end(&mut self) {
        self.queue.clear();
        self.read_through = self.head;
    }
}
