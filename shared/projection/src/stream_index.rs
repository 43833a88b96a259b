//! A ready-made projection of pointers, for finding events by a key that is derived from them.

use std::any::TypeId;
use std::collections::BTreeSet;
use std::sync::Arc;

use foldstream_log::{DomainEvent, EntityId, Event, EventLog, Position, Sequence};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::definition::{SourceDefinition, Value, Vocabulary};
use crate::format::keys;
use crate::store::ViewStore;
use crate::{
    Change, Error, ErrorKind, IndexKey, IndexQuery, Placement, Projection, Rows, Slot, Source,
};

const ACROSS_STREAMS: &str = "all";
const WITHIN_STREAM: &str = "stream";

/// The events of a page that are read from the log at once.
const CONCURRENT_READS: usize = 16;

/// The row of a [`StreamIndex`]: where one event with one key is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pointer {
    /// The key, as a part of the row's key: escaped, and hashed if it is long.
    key: String,
    entity_id: EntityId,
    sequence: Sequence,
    /// In Unix seconds. An event without a time counts as oldest.
    time: u64,
}

impl Pointer {
    fn row_keys(event: &Event, keys: impl IntoIterator<Item = String>) -> Vec<String> {
        let (stream, sequence) = (keys::part(event.entity_id.as_str()), event.sequence);
        let row = |key: String| format!("{}#{stream}#{sequence}", keys::part(&key));
        Vec::from_iter(keys.into_iter().map(row).collect::<BTreeSet<_>>())
    }

    fn to(event: &Event, row_key: &str) -> Change<Self> {
        let time = event
            .time()
            .and_then(|time| time.as_second().try_into().ok());
        Change::put(Self {
            key: row_key.split('#').next().unwrap_or_default().to_owned(),
            entity_id: event.entity_id.clone(),
            sequence: event.sequence,
            time: time.unwrap_or(0),
        })
    }

    fn across_streams(&self) -> Option<IndexKey> {
        let (time, stream) = (self.time, keys::part(self.entity_id.as_str()));
        let sort = format!("{time:012}#{stream}#{:019}", self.sequence.get());
        Some(IndexKey::new(&self.key, sort))
    }

    fn within_stream(&self) -> Option<IndexKey> {
        let sort = format!("{:019}", self.sequence.get());
        Some(IndexKey::new(
            stream_partition(&self.key, &self.entity_id),
            sort,
        ))
    }
}

fn stream_partition(key: &str, stream: &EntityId) -> String {
    format!("{key}#{}", keys::part(stream.as_str()))
}

/// An index of events by keys that are derived from them. It is a projection, so it covers events
/// whoever wrote them, lags behind the log, and is backfilled and versioned like any other.
///
/// ```
/// use std::sync::Arc;
///
/// use foldstream_log::{Append, EventLog, MemoryLog, NewEvent, Read};
/// use foldstream_projection::store::MemoryViews;
/// use foldstream_projection::{declare::{Application, Feed, StreamIndex}, operate::Engine, read::Lookup};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let by_type = StreamIndex::new("by-type", 1).raw_source("order", |event| [event.event_type.clone()]);
/// let application = Application::new().projector(by_type.projection());
/// # let (log, views) = (Arc::new(MemoryLog::new()), Arc::new(MemoryViews::new()));
/// # let engine = Engine::builder(application, log.clone(), views.clone()).build()?;
/// # log.append(Append::new("order-1", "order").event(NewEvent::new("order:shipped", "{}"))).await?;
/// # let deadline = tokio::time::Instant::now() + std::time::Duration::from_secs(5);
/// # engine.project(Feed::Projector, log.read_all(Read::new("order-1")).await?, deadline).await;
///
/// let page = by_type.reader(views).events(Lookup::new("order:shipped"), &*log).await?;
/// assert_eq!(page.items[0].id, "order-1:1");
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct StreamIndex(Projection<Pointer>);

impl StreamIndex {
    /// An index with no source yet. Raise the version whenever the keys change.
    pub fn new(name: impl Into<String>, version: u32) -> Self {
        // With checkpoints in the rows, each new pointer would read its stream from the start.
        let projection = Projection::new(name, version)
            .placement(Placement::PerStream)
            .index(ACROSS_STREAMS, Slot::First, Pointer::across_streams)
            .index(WITHIN_STREAM, Slot::Second, Pointer::within_stream);
        Self(projection)
    }

    /// Indexes each event of one entity type under the keys that `keys` gives it: none, one or
    /// several. Any text is a key.
    pub fn source<E: DomainEvent, K: IntoIterator<Item = String>>(
        self,
        keys: impl Fn(&E, &Event) -> K + Send + Sync + 'static,
    ) -> Self {
        Self(self.0.source(Source::keyed(
            move |event: &E, cause: &Event| Pointer::row_keys(cause, keys(event, cause)),
            |row_key, _, _, cause| Ok(Pointer::to(cause, row_key)),
        )))
    }

    /// The same without decoding, for events of any type: to index by metadata, say.
    pub fn raw_source<K: IntoIterator<Item = String>>(
        mut self,
        entity_type: &'static str,
        keys: impl Fn(&Event) -> K + Send + Sync + 'static,
    ) -> Self {
        self.0.definition.sources.push(SourceDefinition {
            entity_type,
            event_type: TypeId::of::<Self>(),
            event_types: None,
            vocabulary: Vocabulary::any(entity_type),
            is_keyed_by_stream: false,
            latest: false,
            strict: false,
            checkpoint: None,
            decode: |_| Ok(Some(Arc::new(()))),
            address: Arc::new(move |_, cause| Pointer::row_keys(cause, keys(cause))),
            evolve: Arc::new(|row_key, _, _, cause| {
                Ok(Pointer::to(cause, row_key).map(|row| Arc::new(row) as Value))
            }),
        });
        self
    }

    /// The projection to add to the application.
    pub fn projection(&self) -> Projection<Pointer> {
        self.0.clone()
    }

    /// A reader of the index in `views`.
    pub fn reader(&self, views: Arc<dyn ViewStore>) -> IndexReader {
        IndexReader(Rows::new(self.projection(), views))
    }
}

/// Which events of a [`StreamIndex`] to find.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lookup(IndexQuery);

impl Lookup {
    /// The first 100 events with this key in any stream: by time, then stream, then sequence.
    pub fn new(key: &str) -> Self {
        Self(IndexQuery::new(ACROSS_STREAMS, keys::part(key)))
    }

    /// The first 100 events with this key in one stream, by sequence.
    pub fn in_stream(stream: impl Into<EntityId>, key: &str) -> Self {
        let partition = stream_partition(&keys::part(key), &stream.into());
        Self(IndexQuery::new(WITHIN_STREAM, partition))
    }

    /// The last first.
    pub fn descending(self) -> Self {
        Self(self.0.descending())
    }

    /// At most this many on the page, and at least one.
    pub fn limit(self, limit: usize) -> Self {
        Self(self.0.limit(limit))
    }

    /// Goes on from [`Found::cursor`] of the same lookup.
    pub fn after(self, cursor: Option<String>) -> Self {
        Self(self.0.after(cursor))
    }
}

/// A page of what a [`Lookup`] finds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found<T> {
    /// In the lookup's order. Only a missing cursor means that there are no more.
    pub items: Vec<T>,
    /// Where the next page starts.
    pub cursor: Option<String>,
}

/// Reads a [`StreamIndex`].
pub struct IndexReader(Rows<Pointer>);

impl IndexReader {
    /// Where the events are, in one request.
    ///
    /// # Errors
    ///
    /// As [`Rows::query`].
    pub async fn positions(&self, lookup: Lookup) -> Result<Found<Position>, Error> {
        let page = self.0.query(lookup.0).await?;
        let pointers = page.rows.into_iter().map(|stored| stored.row);
        Ok(Found {
            items: pointers
                .map(|it| Position::new(it.entity_id, it.sequence))
                .collect(),
            cursor: page.cursor,
        })
    }

    /// The events as stored, at one more request for each.
    ///
    /// # Errors
    ///
    /// As [`positions`](Self::positions); and if the log cannot be read, or has lost an event.
    pub async fn events(&self, lookup: Lookup, log: &dyn EventLog) -> Result<Found<Event>, Error> {
        let Found { items, cursor } = self.positions(lookup).await?;
        let events = stream::iter(items).map(|position| event_at(log, position));
        Ok(Found {
            items: events.buffered(CONCURRENT_READS).try_collect().await?,
            cursor,
        })
    }
}

async fn event_at(log: &dyn EventLog, position: Position) -> Result<Event, Error> {
    let (stream, sequence) = (&position.entity_id, position.sequence);
    let mut page = log
        .read_page(stream, sequence.previous(), Some(sequence), 1)
        .await?;
    page.events.pop().ok_or_else(|| {
        let message = format!(
            "the index points to event {sequence} of stream {:?}, which the log no longer has",
            stream.as_str()
        );
        Error::new(ErrorKind::InvalidItem, message)
    })
}
