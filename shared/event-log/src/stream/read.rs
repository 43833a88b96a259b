//! Pages of events and of streams, and reads that span pages.

use std::collections::BTreeSet;

use futures::stream::BoxStream;

use crate::{EntityId, Error, Event, Sequence, Upcasters};

/// Events as they are read, a page at a time. It ends after its first error.
pub type EventStream<'a> = BoxStream<'a, Result<Event, Error>>;

/// Some events of one stream, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Page {
    /// The events. Never empty while `more` is true.
    pub events: Vec<Event>,
    /// Whether the range may hold later events. The next page can still turn out empty.
    pub more: bool,
}

impl Page {
    /// The events before the first that failed to decode, whose error is returned only if there
    /// are none: a reader can then finish what precedes a broken event before it meets it.
    pub(crate) fn collect(
        decoded: impl IntoIterator<Item = Result<Event, Error>>,
        more: bool,
    ) -> Result<Self, Error> {
        let mut events = Vec::new();
        for event in decoded {
            match event {
                Ok(event) => events.push(event),
                Err(error) if events.is_empty() => return Err(error),
                Err(_) => return Ok(Self { events, more: true }),
            }
        }
        Ok(Self { events, more })
    }
}

/// The first and last sequence that a page may hold, or `None` if there are none between them.
pub(crate) fn page_bounds(
    id: &EntityId,
    after: Sequence,
    through: Option<Sequence>,
    limit: usize,
) -> Result<Option<(Sequence, Sequence)>, Error> {
    check_count(limit)?;
    id.check_length()?;
    let after = after.max(Sequence::ZERO);
    let last = through.unwrap_or(Sequence::new(i64::MAX));
    Ok((after < last).then(|| (after.next(), last)))
}

pub(crate) fn check_count(count: usize) -> Result<(), Error> {
    match count {
        0 => Err(Error::argument(
            "a read must ask for at least 1 item, not 0",
        )),
        _ => Ok(()),
    }
}

/// Which events of a stream to read, for [`read`](crate::EventLog::read) and
/// [`read_all`](crate::EventLog::read_all).
#[derive(Clone, Debug)]
pub struct Read {
    pub(crate) entity_id: EntityId,
    pub(crate) after: Sequence,
    pub(crate) through: Option<Sequence>,
    pub(crate) latest: Option<usize>,
    pub(crate) upcasters: Upcasters,
}

impl Read {
    /// All of a stream's events, as stored.
    pub fn new(entity_id: impl Into<EntityId>) -> Self {
        let (entity_id, upcasters) = (entity_id.into(), Upcasters::new());
        Self {
            entity_id,
            after: Sequence::ZERO,
            through: None,
            latest: None,
            upcasters,
        }
    }

    /// Only the events after this one.
    #[must_use]
    pub fn after(mut self, sequence: Sequence) -> Self {
        self.after = sequence;
        self
    }

    /// Only the events up to and including this one.
    #[must_use]
    pub fn through(mut self, sequence: Sequence) -> Self {
        self.through = Some(sequence);
        self
    }

    /// Only the events that are among the stream's last `count`, which are read in one go.
    #[must_use]
    pub fn latest(mut self, count: usize) -> Self {
        self.latest = Some(count);
        self
    }

    /// Brings each event up to its current version.
    #[must_use]
    pub fn upcast(mut self, upcasters: &Upcasters) -> Self {
        self.upcasters = upcasters.clone();
        self
    }
}

/// One of several disjoint parts of a listing, which can be read in parallel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    index: u32,
    total: u32,
}

impl Segment {
    /// The whole listing.
    pub const ALL: Self = Self { index: 0, total: 1 };

    /// DynamoDB's limit for a parallel scan.
    const MAX_TOTAL: u32 = 1_000_000;

    /// Part `index`, counted from 0, of `total`.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless `index < total <= 1_000_000`.
    pub fn new(index: u32, total: u32) -> Result<Self, Error> {
        if index < total && total <= Self::MAX_TOTAL {
            return Ok(Self { index, total });
        }
        Err(Error::argument(format!(
            "there is no segment {index} of {total}: they count from 0, and there are 1 to {}",
            Self::MAX_TOTAL
        )))
    }

    /// Which part this is, counted from 0.
    pub fn index(self) -> u32 {
        self.index
    }

    /// How many parts there are.
    pub fn total(self) -> u32 {
        self.total
    }
}

/// One stream in a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamInfo {
    /// The stream.
    pub entity_id: EntityId,
    /// The kind of entity. Empty if nothing but the head has survived expiry.
    pub entity_type: String,
    /// Its highest sequence.
    pub head: Sequence,
    /// Further entity types among its events, as when two entities were given one id. Only a
    /// [survey](crate::EventLog::survey_streams) finds them. An event without one counts as `""`.
    pub other_types: BTreeSet<String>,
}

impl StreamInfo {
    /// An entry with these values.
    pub fn new(
        entity_id: impl Into<EntityId>,
        entity_type: impl Into<String>,
        head: Sequence,
    ) -> Self {
        Self {
            entity_id: entity_id.into(),
            entity_type: entity_type.into(),
            head,
            other_types: BTreeSet::new(),
        }
    }

    /// Whether it may have events of an entity type that is wanted. One that has none may be of any.
    pub fn may_hold(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        is_wanted(&self.entity_type)
            || self
                .other_types
                .iter()
                .any(|it| it.is_empty() || is_wanted(it))
    }

    /// Takes in the entity types of its events.
    pub(crate) fn with_types<'a>(mut self, types: impl IntoIterator<Item = &'a str>) -> Self {
        for name in types {
            if (name.is_empty() || name != self.entity_type) && !self.other_types.contains(name) {
                self.other_types.insert(name.to_owned());
            }
        }
        self
    }
}

/// Some of a log's streams, in no promised order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StreamPage {
    /// The streams. There may be none although the listing goes on.
    pub streams: Vec<StreamInfo>,
    /// Where the same segment goes on, even in another process. `None` at its end.
    pub cursor: Option<String>,
}

impl StreamPage {
    /// A page of the first `limit` of these streams, with a cursor if any are left over.
    pub(crate) fn first(mut streams: Vec<StreamInfo>, limit: usize) -> Self {
        let more = streams.len() > limit;
        streams.truncate(limit);
        let cursor = streams
            .last()
            .filter(|_| more)
            .map(|last| last.entity_id.to_string());
        Self { streams, cursor }
    }
}
