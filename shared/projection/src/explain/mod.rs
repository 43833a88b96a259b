//! Telling how a row came to be, by folding its events again in memory.

mod story;
mod walk;

use std::collections::{BTreeMap, BTreeSet};

use foldstream_log::{EntityId, Position, Segment, Sequence};
use futures::{StreamExt, TryStreamExt, future, stream};
use jiff::Timestamp;

use self::story::Story;
use self::walk::Walk;
use crate::definition::Definition;
use crate::fold::Fold;
use crate::follower::Follower;
use crate::format::row::Row;
use crate::operate::difference;
use crate::{Engine, Error, Placement, RowId};

const STREAMS_PER_PAGE: usize = 100;
/// Every event is read once, so the history need keep next to nothing.
const MEMORY: usize = 4 << 20;

/// What to explain. Start from [`Inquiry::default`], which is all there is.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Inquiry {
    /// Ends each stream before its first event that is later than this.
    pub at: Option<Timestamp>,
    /// Reads only these streams, unless there are none.
    pub streams: Vec<EntityId>,
}

/// What an explanation tells its caller as it goes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Telling {
    /// The row does not say which streams feed it, so all are read, and this many have been.
    WholeLog(u64),
    /// The next event.
    Event(Box<Explained>),
}

/// An event that addressed the row, or one of the same stream that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explained {
    /// Its stream and sequence.
    pub position: Position,
    /// `None` if the log lacks it, or its item is malformed.
    pub event_type: Option<String>,
    /// When it was committed.
    pub time: Option<Timestamp>,
    /// What became of it.
    pub fate: Fate,
}

/// What became of an event.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// The row took it.
    #[non_exhaustive]
    Applied {
        /// The row's attributes as a JSON object; `None` if it was absent.
        before: Option<String>,
        /// The same afterwards.
        after: Option<String>,
        /// Its effects.
        effects: Vec<Caused>,
    },
    /// The row rejected it, for this reason.
    Rejected(String),
    /// An operator skipped it.
    Skipped,
    /// Its stream is parked at it, for this reason.
    Parked(String),
    /// This build cannot fold it, for this reason, and no note says so.
    Failed(String),
    /// The row has not had it yet.
    Waiting,
}

/// An effect that an event gives. The log does not say whether it has been sent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caused {
    /// The id that it has as a message.
    pub id: String,
    /// The destination's name.
    pub destination: String,
    /// Its JSON.
    pub body: String,
    /// Whether it was left out: the event lies before `LIVE_FROM`, or outside the version's window.
    pub is_muted: bool,
}

/// Whether the stored row is what its events give.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Agreement {
    /// It is.
    Agrees,
    /// It is not, in this way.
    Differs(String),
    /// It was written while the log was read.
    Moved,
    /// The inquiry left out events that it may have had.
    NotCompared,
}

/// How an explanation ends.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// The row that the applied events give, as in [`Fate::Applied`].
    pub row: Option<String>,
    /// Whether that is the stored one.
    pub agreement: Agreement,
    /// How many events of its streams were passed over, by their type, which the source lacks.
    pub passed_over: BTreeMap<String, u64>,
    /// How many events of other streams could not be read, and so may or may not address it.
    pub unread: u64,
}

impl Engine {
    /// The streams that a row lists.
    ///
    /// # Errors
    ///
    /// If the projection keeps its checkpoints per stream, there is no such row, or it cannot be read.
    pub async fn streams_of(&self, row: &RowId) -> Result<Vec<EntityId>, Error> {
        let definition = self.application().definition(&row.consumer())?;
        if definition.placement != Placement::InRow {
            return Err(Error::invalid(format!(
                "rows of {} do not list their streams; `explain` finds them",
                row.consumer()
            )));
        }
        let stored = self.stored_row(definition, &row.key).await?;
        match stored.checkpoints.is_empty() {
            true => Err(Error::invalid(
                stored
                    .value
                    .err()
                    .unwrap_or_else(|| format!("there is no row {row}")),
            )),
            false => Ok(stored.checkpoints.into_keys().collect()),
        }
    }

    async fn stored_row(&self, definition: &Definition, key: &str) -> Result<Row, Error> {
        let pass = Follower::new(self).pass(definition.consumer());
        Fold::new(&pass, definition).read_row(key).await
    }

    /// Folds a row's events again with this build's code, and tells what each did. It only reads.
    ///
    /// The streams that the row lists are told together, by time, and then the version's other parked
    /// streams. If it lists none, the whole log is read, one stream after another, in flat memory.
    ///
    /// # Errors
    ///
    /// If the application lacks the projection, the key is not valid, or a store cannot be read.
    pub async fn explain(
        &self,
        row: &RowId,
        inquiry: &Inquiry,
        tell: &mut (dyn FnMut(Telling) + Send),
    ) -> Result<Explanation, Error> {
        let definition = self.application().definition(&row.consumer())?;
        let stored = self.stored_row(definition, &row.key).await?;
        let catalog = self.look_at_catalog().await?;
        let mut story = Story::new(self, definition, &stored, &catalog, inquiry.at);
        let known = known_streams(definition, &stored);
        let named = BTreeSet::from_iter(inquiry.streams.iter().cloned());
        let is_narrowed =
            !named.is_empty() && !known.as_ref().is_some_and(|it| it.is_subset(&named));
        match Some(named).filter(|it| !it.is_empty()).or(known) {
            Some(streams) => {
                let pass = Follower::within(self, MEMORY).pass(row.consumer());
                let heads = self.heads(streams.iter().cloned().collect()).await?;
                let mut walks = Walk::start_all(&pass, definition, &stored, heads).await?;
                walks.iter_mut().for_each(|it| it.is_related = true);
                story.follow(&pass, &mut walks, tell).await?;
                if inquiry.streams.is_empty() && !definition.has_row_per_stream() {
                    self.explain_parked(definition, &stored, &streams, &mut story, tell)
                        .await?;
                }
            }
            None => {
                self.explain_from_whole_log(definition, &stored, &mut story, tell)
                    .await?
            }
        }
        let agreement = match difference(definition, &stored, story.row()) {
            _ if is_narrowed || story.is_cut_short => Agreement::NotCompared,
            None => Agreement::Agrees,
            // Its checkpoints were read later than the row was.
            Some(_)
                if definition.placement == Placement::PerStream
                    && self.stored_row(definition, &row.key).await?.revision != stored.revision =>
            {
                Agreement::Moved
            }
            Some((_, detail)) => Agreement::Differs(detail),
        };
        Ok(story.end(agreement))
    }

    async fn heads(&self, streams: Vec<EntityId>) -> Result<Vec<(Sequence, EntityId)>, Error> {
        let heads = streams
            .into_iter()
            .map(|stream| async { Ok::<_, Error>((self.log().head(&stream).await?, stream)) });
        let heads = stream::iter(Vec::from_iter(heads)).buffered(self.settings().concurrency);
        heads.try_collect().await
    }

    /// A stream that was parked before it got to the row is not among those that the row lists.
    async fn explain_parked(
        &self,
        definition: &Definition,
        stored: &Row,
        told: &BTreeSet<EntityId>,
        story: &mut Story<'_>,
        tell: &mut (dyn FnMut(Telling) + Send),
    ) -> Result<(), Error> {
        let consumer = definition.consumer();
        let untold = self.notes().try_filter_map(|note| {
            let is_untold = note.consumer == consumer && !told.contains(&note.stream);
            future::ok(is_untold.then_some(note.stream))
        });
        let untold: Vec<_> = untold.boxed().try_collect().await?;
        for streams in untold.chunks(STREAMS_PER_PAGE) {
            let pass = Follower::within(self, MEMORY).pass(consumer.clone());
            let heads = self.heads(streams.to_vec()).await?;
            for walk in Walk::start_all(&pass, definition, stored, heads).await? {
                story.follow(&pass, &mut [walk], tell).await?;
            }
        }
        Ok(())
    }

    async fn explain_from_whole_log(
        &self,
        definition: &Definition,
        stored: &Row,
        story: &mut Story<'_>,
        tell: &mut (dyn FnMut(Telling) + Send),
    ) -> Result<(), Error> {
        let (mut cursor, mut count) = (None, 0);
        loop {
            tell(Telling::WholeLog(count));
            let page = self
                .log()
                .survey_streams(Segment::ALL, cursor.as_deref(), STREAMS_PER_PAGE)
                .await?;
            count += page.streams.len() as u64;
            let streams = page
                .streams
                .into_iter()
                .filter(|it| definition.may_fold(it));
            let pass = Follower::within(self, MEMORY).pass(definition.consumer());
            let heads = streams.map(|it| (it.head, it.entity_id)).collect();
            for walk in Walk::start_all(&pass, definition, stored, heads).await? {
                story.follow(&pass, &mut [walk], tell).await?;
            }
            cursor = page.cursor;
            if cursor.is_none() {
                return Ok(());
            }
        }
    }
}

/// The streams that feed the row, if that can be known without reading the log.
fn known_streams(definition: &Definition, stored: &Row) -> Option<BTreeSet<EntityId>> {
    let namesake = Some(EntityId::from(stored.key.as_str())).filter(|it| {
        it.validate().is_ok() && definition.sources.iter().any(|it| it.is_keyed_by_stream)
    });
    let is_known = definition.has_row_per_stream() || !stored.checkpoints.is_empty();
    is_known.then(|| stored.checkpoints.keys().cloned().chain(namesake).collect())
}
