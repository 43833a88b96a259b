//! The interface of every back end, and the operations that are built on it.

use async_trait::async_trait;
use futures::stream::{self, StreamExt, TryStreamExt};

use crate::commit::once::StoredMarker;
use crate::stream::read;
use crate::{
    Append, EntityId, Erasure, Error, ErrorKind, Event, EventStream, Manifest, ManifestChange,
    Metadata, Once, Page, Position, Read, Receipt, Segment, Sequence, Snapshot, StreamPage,
    Transaction,
};

/// The events that a streamed read asks for at once: more than fit the back ends' bound on bytes.
const EVENTS_PER_PAGE: usize = 10_000;

/// A store of event streams.
///
/// Most code needs only [`append`](Self::append) and [`read`](Self::read). The trait can be used
/// as `dyn EventLog`. Any method can fail with `Backend` or `Transient`, and any that takes an id
/// fails with `InvalidArgument` if that is empty or too long.
#[async_trait]
pub trait EventLog: Send + Sync {
    /// Makes an empty store writable, and says whether this call did it. Safe to repeat and to
    /// run concurrently.
    ///
    /// # Errors
    ///
    /// `UnsupportedFeature`, or `StreamHeadsNotMigrated` if the store holds events from an old evt.
    async fn initialize(&self) -> Result<bool, Error>;

    /// Stores a transaction, all or nothing.
    ///
    /// If the reply is lost, the outcome is settled by the events' commit id.
    ///
    /// # Errors
    ///
    /// `Conflict`, `SequenceGap` or `FenceConflict` if a stream is not where the transaction
    /// expects it, and the other kinds of [`ErrorKind`](crate::ErrorKind) for their reasons. Only
    /// after `Backend` may the transaction have been stored; see [`is_written`](Self::is_written).
    async fn commit(&self, transaction: &Transaction) -> Result<Receipt, Error>;

    /// Up to `limit` of the events after `after` and up to `through`, as stored, in order.
    ///
    /// A page holds about 1 MB at most. Holes are not looked for. A stored event that does not
    /// decode ends the page before it.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if the first event does not decode; `InvalidArgument` if `limit` is 0.
    async fn read_page(
        &self,
        entity_id: &EntityId,
        after: Sequence,
        through: Option<Sequence>,
        limit: usize,
    ) -> Result<Page, Error>;

    /// The highest sequence ever committed to the stream, or zero.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if the head record is malformed.
    async fn head(&self, entity_id: &EntityId) -> Result<Sequence, Error>;

    /// Up to `limit` streams of a segment, from its start or from an earlier page's cursor.
    ///
    /// A stream that exists throughout the listing appears once.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `limit` is 0.
    async fn list_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<StreamPage, Error>;

    /// Like [`list_streams`](Self::list_streams), with the same cursors, but it looks at every event
    /// to find a stream's [`other_types`](crate::StreamInfo::other_types). The default finds none,
    /// which is right for a log that gives each stream one entity type.
    ///
    /// # Errors
    ///
    /// As `list_streams`.
    async fn survey_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<StreamPage, Error> {
        self.list_streams(segment, cursor, limit).await
    }

    /// The stream's snapshot, if it has one.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if it is malformed.
    async fn read_snapshot(&self, entity_id: &EntityId) -> Result<Option<Snapshot>, Error>;

    /// Stores a snapshot outside a commit. False if the stream already has a newer one.
    ///
    /// # Errors
    ///
    /// `StreamHeadDrift` if it includes events beyond the head, and the manifest's refusals.
    async fn write_snapshot(&self, snapshot: &Snapshot) -> Result<bool, Error>;

    /// Deletes the stream's events up to `through` for good, and returns how many there were.
    ///
    /// # Errors
    ///
    /// `CompactionUncovered` unless the snapshot includes them, `HistoryDependentProjection` if
    /// the entity type is declared so, and the manifest's refusals.
    async fn compact(&self, entity_id: &EntityId, through: Sequence) -> Result<u64, Error>;

    /// The store's manifest, read afresh. Its version is 0 if there is none.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if it is malformed.
    async fn manifest(&self) -> Result<Manifest, Error>;

    /// Changes the manifest, unless it already says so, and returns the result.
    ///
    /// # Errors
    ///
    /// `RetentionConflict` if a type would be both retained and history-dependent, and
    /// `FeatureManifestChanged` if other changes kept getting in first.
    async fn change_manifest(&self, change: &ManifestChange) -> Result<Manifest, Error>;

    /// The last `count` events of the stream, as stored, oldest first.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if one does not decode; `InvalidArgument` if `count` is 0.
    async fn read_latest(&self, entity_id: &EntityId, count: usize) -> Result<Vec<Event>, Error> {
        read::check_count(count)?;
        let head = self.head(entity_id).await?;
        let after = head
            .get()
            .saturating_sub(i64::try_from(count).unwrap_or(i64::MAX));
        self.read_all(
            Read::new(entity_id)
                .after(Sequence::new(after))
                .through(head),
        )
        .await
    }

    /// The stream's snapshot and its head. A reader whose events end below that head knows that
    /// it has missed some. The databases answer in one request, so a log that wraps another should
    /// forward this.
    ///
    /// # Errors
    ///
    /// As [`read_snapshot`](Self::read_snapshot) and [`head`](Self::head).
    async fn read_snapshot_and_head(
        &self,
        entity_id: &EntityId,
    ) -> Result<(Option<Snapshot>, Sequence), Error> {
        let snapshot = self.read_snapshot(entity_id).await?;
        Ok((snapshot, self.head(entity_id).await?))
    }

    /// Where a command that was committed [once](crate::Once) left the stream's head, or `None` if
    /// the stream has no marker for it. A log that wraps another should forward this.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` for a command id that is empty or too long, and `UnsupportedFeature` from
    /// a log that does not implement this.
    async fn find_command(
        &self,
        entity_id: &EntityId,
        _command_id: &str,
    ) -> Result<Option<Sequence>, Error> {
        Err(unsupported("look up commands", entity_id))
    }

    /// Makes sure that the stream has no marker for this command. A log that wraps another should
    /// forward this: the default compares no fingerprints.
    ///
    /// # Errors
    ///
    /// `Duplicate` or `CommandMismatch`, as a commit would fail. Otherwise as
    /// [`find_command`](Self::find_command).
    async fn check_command(&self, entity_id: &EntityId, once: &Once) -> Result<(), Error> {
        let head = self.find_command(entity_id, &once.command_id).await?;
        let fingerprint = None;
        once.check(
            entity_id,
            head.map(|head| StoredMarker { head, fingerprint }),
        )
    }

    /// Puts a redacted event in the place of `old`, for an erasure. False if the stored event is not
    /// `old`. The table's stream shows it as a change, which the functions pass over.
    ///
    /// A log that wraps another should forward this and the next five methods.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `new` differs in more than its payload, its version, and the lack of a
    /// principal and an address. The manifest's refusals. `UnsupportedFeature` by default.
    async fn rewrite_event(&self, old: &Event, _new: &Event) -> Result<bool, Error> {
        Err(unsupported("rewrite events", &old.entity_id))
    }

    /// Replaces the stream's snapshot, or deletes it. False unless the stored one has this `counter`,
    /// which is 0 for none, and includes no more events than `new`.
    ///
    /// # Errors
    ///
    /// As [`write_snapshot`](Self::write_snapshot). `UnsupportedFeature` by default.
    async fn replace_snapshot(
        &self,
        entity_id: &EntityId,
        _counter: i64,
        _new: Option<&Snapshot>,
    ) -> Result<bool, Error> {
        Err(unsupported("replace snapshots", entity_id))
    }

    /// Stores the record of a stream's erasure, in place of any earlier one. It never expires.
    ///
    /// # Errors
    ///
    /// `UnsupportedFeature` by default.
    async fn record_erasure(&self, erasure: &Erasure) -> Result<(), Error> {
        Err(unsupported("record erasures", &erasure.entity_id))
    }

    /// The record of the stream's erasure, if it has one.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if it is malformed.
    async fn erasure(&self, _entity_id: &EntityId) -> Result<Option<Erasure>, Error> {
        Ok(None)
    }

    /// The records of all erasures, in no stated order.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if one is malformed.
    async fn erasures(&self) -> Result<Vec<Erasure>, Error> {
        Ok(Vec::new())
    }

    /// The places, in words, that a rekey has moved the stream out of and that still hold its events
    /// or its snapshot.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if a head or a pointer is malformed.
    async fn former_places(&self, _entity_id: &EntityId) -> Result<Vec<String>, Error> {
        Ok(Vec::new())
    }

    /// Metadata for a new commit: the time, and a ULID as its id.
    fn stamp(&self) -> Metadata {
        Metadata::stamped(jiff::Timestamp::now(), ulid::Ulid::generate().to_string())
    }

    /// Numbers, stamps and commits new events, and returns the position of the last.
    ///
    /// Retryable failures are retried, except conflicts with a head named by [`Append::after`].
    ///
    /// # Errors
    ///
    /// As [`commit`](Self::commit) and [`Append::to_commit`].
    async fn append(&self, append: Append) -> Result<Position, Error> {
        append.run(self).await
    }

    /// A stream's events in order, read a page at a time. Holes are not looked for.
    fn read(&self, read: Read) -> EventStream<'_> {
        read.run(self)
    }

    /// All that [`read`](Self::read) yields.
    ///
    /// # Errors
    ///
    /// `InvalidRecord` if an event does not decode, and `Replay` if an upcaster fails.
    async fn read_all(&self, read: Read) -> Result<Vec<Event>, Error> {
        self.read(read).try_collect().await
    }

    /// Whether the log now holds this transaction, going by its first event and its commit id.
    ///
    /// Use it after a commit failed with `Backend`. If the answer is no, the request may still be
    /// on its way, so commit the same transaction again: it cannot be stored twice.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the transaction has no event with a commit id, and `Backend` if the
    /// event in its place has been compacted or has expired.
    async fn is_written(&self, transaction: &Transaction) -> Result<bool, Error> {
        transaction.is_in(self).await
    }
}

fn unsupported(what: &str, id: &EntityId) -> Error {
    let message = format!("this log does not {what}");
    Error::new(ErrorKind::UnsupportedFeature, message).in_stream(id)
}

impl Append {
    async fn run(&self, log: &(impl EventLog + ?Sized)) -> Result<Position, Error> {
        self.entity_id.validate()?;
        let mut backoff = self.retry.start();
        loop {
            match self.attempt(log).await {
                Err(error) if self.may_retry(&error) && backoff.wait().await => {}
                result => return result,
            }
        }
    }

    /// A head that the caller named will not come back once it has moved.
    fn may_retry(&self, error: &Error) -> bool {
        let has_moved = error.is_conflict() && !error.is_passing_conflict();
        error.is_retryable() && !(has_moved && self.expected.is_some())
    }

    async fn attempt(&self, log: &(impl EventLog + ?Sized)) -> Result<Position, Error> {
        let head = match self.expected {
            Some(head) => head,
            None => log.head(&self.entity_id).await?,
        };
        let mut transaction = Transaction::from(self.commit(head, &log.stamp())?);
        transaction.extras.clone_from(&self.extras);
        let mut receipt = log.commit(&transaction).await?;
        Ok(receipt
            .positions
            .pop()
            .unwrap_or_else(|| Position::new(&self.entity_id, head)))
    }
}

impl Read {
    async fn first_page(&self, log: &(impl EventLog + ?Sized)) -> Result<Page, Error> {
        let Self {
            entity_id,
            after,
            through,
            ..
        } = self;
        let Some(count) = self.latest else {
            return log
                .read_page(entity_id, *after, *through, EVENTS_PER_PAGE)
                .await;
        };
        let mut events = log.read_latest(entity_id, count).await?;
        events.retain(|e| e.sequence > *after && through.is_none_or(|last| e.sequence <= last));
        Ok(Page {
            events,
            more: false,
        })
    }

    fn run(self, log: &(impl EventLog + ?Sized)) -> EventStream<'_> {
        let upcasters = self.upcasters.clone();
        let pages = stream::try_unfold(Some(self), move |rest| async move {
            let Some(read) = rest else {
                return Ok::<_, Error>(None);
            };
            let page = read.first_page(log).await?;
            let rest = page
                .events
                .last()
                .filter(|_| page.more)
                .map(|last| read.after(last.sequence));
            Ok(Some((stream::iter(page.events).map(Ok::<_, Error>), rest)))
        });
        let events = pages
            .try_flatten()
            .map(move |event| upcasters.apply(event?));
        let until_error = events.scan(false, |failed, event| {
            let failed_before = std::mem::replace(failed, event.is_err());
            std::future::ready((!failed_before).then_some(event))
        });
        until_error.boxed()
    }
}

impl Transaction {
    pub(crate) async fn is_in(&self, log: &(impl EventLog + ?Sized)) -> Result<bool, Error> {
        let mut firsts = self
            .commits
            .iter()
            .filter_map(|commit| commit.events.first());
        let ours = firsts
            .find(|event| !event.metadata.commit_id.is_empty())
            .ok_or_else(|| {
                Error::argument("a transaction can be recognized only by an event with a commit id")
            })?;
        let (id, sequence) = (&ours.entity_id, ours.sequence);
        let read = || log.read_page(id, sequence.previous(), Some(sequence), 1);
        let mut page = read().await?;
        if page.events.is_empty() && log.head(id).await? >= sequence {
            // Either it has landed since the first look, or whose it was can no longer be told.
            page = read().await?;
            if page.events.is_empty() {
                let message = format!(
                    "event {sequence} has been compacted, or has expired, so the commit may or may not be stored"
                );
                return Err(Error::new(ErrorKind::Backend, message).in_stream(id));
            }
        }
        Ok(page.events.first().is_some_and(|stored| {
            stored.metadata.commit_id == ours.metadata.commit_id
                && stored.event_type == ours.event_type
                && stored.payload == ours.payload
        }))
    }
}
