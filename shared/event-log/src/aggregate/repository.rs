//! Loading aggregates, and storing what they decide.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use futures::TryStreamExt;

use crate::commit::once;
use crate::{
    Aggregate, Append, CommandError, Commit, DomainEvent, EntityId, Error, ErrorKind, EventLog,
    Executed, Loaded, Metadata, Once, Position, Read, ReplayPhase, Retry, Sequence, Snapshot,
    SnapshotPolicy, Transaction, Upcasters, json,
};

/// A load starts again only when a further compaction has overtaken it, so this many is no accident.
const MAX_LOAD_ATTEMPTS: usize = 8;

/// The entities of one [`Aggregate`] type in a log. See that trait for an example.
pub struct Repository<A> {
    log: Arc<dyn EventLog>,
    upcasters: Upcasters,
    snapshots: SnapshotPolicy,
    pack_above: Option<usize>,
    retry: Retry,
    aggregate: PhantomData<fn() -> A>,
}

impl<A: Aggregate> Repository<A> {
    /// A repository with no upcasters, and the default snapshot policy and retries.
    pub fn new(log: Arc<dyn EventLog>) -> Self {
        Self {
            log,
            upcasters: Upcasters::new(),
            snapshots: SnapshotPolicy::default(),
            pack_above: None,
            retry: Retry::default(),
            aggregate: PhantomData,
        }
    }

    /// Brings old events up to date as they are loaded.
    #[must_use]
    pub fn with_upcasters(self, upcasters: Upcasters) -> Self {
        Self { upcasters, ..self }
    }

    /// Sets when to take snapshots.
    #[must_use]
    pub fn with_snapshots(self, snapshots: SnapshotPolicy) -> Self {
        Self { snapshots, ..self }
    }

    /// [Packs](Snapshot::packed) the snapshot of a state of more than `bytes`. Every repository
    /// reads packed snapshots, but evt does not.
    #[must_use]
    pub fn with_packing_above(self, bytes: usize) -> Self {
        Self {
            pack_above: Some(bytes),
            ..self
        }
    }

    /// Sets how often a command is tried.
    #[must_use]
    pub fn with_retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// The entity's state: its snapshot, and then the later events. If a compaction deletes those
    /// meanwhile, it starts again from the newer snapshot.
    ///
    /// # Errors
    ///
    /// `Replay` for an event that cannot be applied, one of an unknown type included, since a
    /// decision must not rest on part of the history. `Snapshot` if that does not decode.
    /// `SequenceGap` for a hole. `InvalidArgument` if the stream is of another entity type.
    /// `Transient` if compactions keep overtaking it.
    pub async fn load(&self, entity_id: impl Into<EntityId>) -> Result<Loaded<A>, Error> {
        let id = entity_id.into();
        let (mut snapshot, head) = self.log.read_snapshot_and_head(&id).await?;
        for _ in 0..MAX_LOAD_ATTEMPTS {
            let mut loaded = Loaded::empty(id.clone());
            if let Some(snapshot) = snapshot.take() {
                check_entity_type::<A>(&id, &snapshot.entity_type)?;
                loaded.state = decode_state(&id, &snapshot.state()?)?;
                (loaded.head, loaded.snapshots) = (snapshot.event_sequence, snapshot.counter);
            }
            let read = self.catch_up(&mut loaded).await;
            let has_missed_events = match &read {
                Ok(()) => loaded.head < head,
                Err(error) => error.kind() == ErrorKind::SequenceGap,
            };
            if has_missed_events {
                snapshot = self.snapshot_beyond(&loaded).await?;
            }
            if snapshot.is_none() {
                return read.map(|()| loaded);
            }
        }
        let message = "compactions kept deleting its events while they were read; try again";
        Err(Error::new(ErrorKind::Transient, message).in_stream(&id))
    }

    /// The stream's snapshot, if it includes events that `loaded` lacks. A compaction needs such a
    /// snapshot first. Without one, events are missing for another reason, such as expiry or a
    /// commit that is still landing, and a commit on this state is refused by the head.
    async fn snapshot_beyond(&self, loaded: &Loaded<A>) -> Result<Option<Snapshot>, Error> {
        let snapshot = self.log.read_snapshot(&loaded.entity_id).await?;
        Ok(snapshot.filter(|snapshot| snapshot.event_sequence > loaded.head))
    }

    /// The entity's state from its events alone. [Save](Self::save_snapshot) the result to replace
    /// a snapshot that an older shape of the state, or a fault in `evolve`, has left behind.
    ///
    /// # Errors
    ///
    /// As [`load`](Self::load); `SequenceGap` if the stream has been compacted.
    pub async fn replay(&self, entity_id: impl Into<EntityId>) -> Result<Loaded<A>, Error> {
        let mut loaded = Loaded::empty(entity_id.into());
        let (snapshot, head) = self.log.read_snapshot_and_head(&loaded.entity_id).await?;
        let mut covered = Sequence::ZERO;
        if let Some(snapshot) = snapshot {
            (covered, loaded.snapshots) = (snapshot.event_sequence, snapshot.counter);
        }
        self.catch_up(&mut loaded).await?;
        if loaded.head < head
            && let Some(newer) = self.snapshot_beyond(&loaded).await?
        {
            covered = newer.event_sequence;
        }
        if loaded.head < covered {
            return Err(Error::gap(&loaded.entity_id, loaded.head, covered.next()));
        }
        Ok(loaded)
    }

    async fn catch_up(&self, loaded: &mut Loaded<A>) -> Result<(), Error> {
        let read = Read::new(&loaded.entity_id)
            .after(loaded.head)
            .upcast(&self.upcasters);
        let mut events = self.log.read(read);
        while let Some(event) = events.try_next().await? {
            if event.sequence != loaded.head.next() {
                return Err(Error::gap(&loaded.entity_id, loaded.head, event.sequence));
            }
            check_entity_type::<A>(&loaded.entity_id, &event.entity_type)?;
            let unknown = || event.replay_error(ReplayPhase::Decode, "the type is unknown");
            loaded.state.evolve(&event.decode()?.ok_or_else(unknown)?);
            loaded.head = event.sequence;
        }
        Ok(())
    }

    /// Loads the entity, lets it decide, and commits the events. After a retryable failure, such
    /// as a conflict, it does all three again.
    ///
    /// # Errors
    ///
    /// The entity's rejection, or the last error of [`load`](Self::load),
    /// [`prepare`](Self::prepare) or [`EventLog::commit`].
    pub async fn execute(
        &self,
        entity_id: impl Into<EntityId>,
        command: &A::Command,
    ) -> Result<Executed<A>, CommandError<A::Rejection>> {
        self.execute_with(entity_id, command, &Metadata::default())
            .await
    }

    /// Like [`execute`](Self::execute), with metadata for the events. An empty `timestamp` or
    /// `commit_id` is filled in.
    ///
    /// # Errors
    ///
    /// As `execute`.
    pub async fn execute_with(
        &self,
        entity_id: impl Into<EntityId>,
        command: &A::Command,
        metadata: &Metadata,
    ) -> Result<Executed<A>, CommandError<A::Rejection>> {
        self.run(entity_id.into(), command, metadata, None).await
    }

    /// Like [`execute_with`](Self::execute_with), but a repeat of the command changes nothing. A
    /// command that decides no events counts as carried out; one that is rejected does not.
    ///
    /// # Errors
    ///
    /// `Duplicate` for a repeat, even if the entity would now reject it. Otherwise as `execute`.
    pub async fn execute_once(
        &self,
        entity_id: impl Into<EntityId>,
        command: &A::Command,
        metadata: &Metadata,
        once: &Once,
    ) -> Result<Executed<A>, CommandError<A::Rejection>> {
        let id = entity_id.into();
        let result = self.run(id.clone(), command, metadata, Some(once)).await;
        // The first sending may be the very reason for the rejection.
        if matches!(result, Err(CommandError::Rejected(_)))
            && let Some(head) = self.log.find_command(&id, &once.command_id).await?
        {
            return Err(once::duplicate(&id, &once.command_id, head).into());
        }
        result
    }

    async fn run(
        &self,
        entity_id: EntityId,
        command: &A::Command,
        metadata: &Metadata,
        once: Option<&Once>,
    ) -> Result<Executed<A>, CommandError<A::Rejection>> {
        entity_id.validate()?;
        let mut backoff = self.retry.start();
        loop {
            match self.attempt(&entity_id, command, metadata, once).await {
                Err(CommandError::Log(error)) if error.is_retryable() && backoff.wait().await => {}
                result => return result,
            }
        }
    }

    async fn attempt(
        &self,
        entity_id: &EntityId,
        command: &A::Command,
        metadata: &Metadata,
        once: Option<&Once>,
    ) -> Result<Executed<A>, CommandError<A::Rejection>> {
        let mut loaded = self.load(entity_id).await?;
        let events = loaded
            .state
            .decide(command)
            .map_err(CommandError::Rejected)?;
        let metadata = metadata.or_stamp(&self.log.stamp());
        let commit = self.commit_of(&mut loaded, &events, &metadata, once)?;
        self.log.commit(&commit.into()).await?;
        let position = Position::new(loaded.entity_id, loaded.head);
        Ok(Executed {
            state: loaded.state,
            events,
            position,
            snapshot_left_out: loaded.snapshot_left_out,
        })
    }

    /// Applies decided events to a loaded entity, and returns the commit that stores them, to join
    /// others in a [`Transaction`]. Give all of them one [stamp](EventLog::stamp) as `metadata`.
    /// If this or the transaction fails, load again.
    ///
    /// A snapshot is added if one is due, unless the commit would then be too large, which
    /// [`Loaded::snapshot_left_out`] reports.
    ///
    /// # Errors
    ///
    /// As [`Append::of`]; `Snapshot` if the state does not become JSON that can be read back.
    pub fn prepare(
        &self,
        loaded: &mut Loaded<A>,
        events: &[A::Event],
        metadata: &Metadata,
    ) -> Result<Commit, Error> {
        self.commit_of(loaded, events, metadata, None)
    }

    fn commit_of(
        &self,
        loaded: &mut Loaded<A>,
        events: &[A::Event],
        metadata: &Metadata,
        once: Option<&Once>,
    ) -> Result<Commit, Error> {
        let append = Append::of(&loaded.entity_id, events)?.metadata(metadata.clone());
        let mut commit = append.to_commit(loaded.head, metadata)?;
        let is_due = self.snapshots.is_due(loaded.head, events.len());
        for event in events {
            loaded.state.evolve(event);
            loaded.head = loaded.head.next();
        }
        if let Some(once) = once {
            commit = commit.once(once.clone());
        }
        if !events.is_empty() && loaded.state.is_closed() {
            commit = commit.seal();
        }
        loaded.snapshot_left_out = None;
        if is_due {
            let snapshot = self.next_snapshot(loaded)?;
            let (counter, size) = (snapshot.counter, snapshot.size());
            let with_snapshot = commit.clone().with_snapshot(counter, snapshot.payload);
            if size.fits() && Transaction::from(with_snapshot.clone()).validate().is_ok() {
                loaded.snapshots = counter;
                return Ok(with_snapshot);
            }
            loaded.snapshot_left_out = Some(size);
        }
        Ok(commit)
    }

    fn next_snapshot(&self, loaded: &Loaded<A>) -> Result<Snapshot, Error> {
        let (counter, state) = (loaded.snapshots.saturating_add(1), encode_state(loaded)?);
        let is_large = self.pack_above.is_some_and(|bytes| state.len() > bytes);
        let entity_type = A::Event::ENTITY_TYPE;
        let snapshot = Snapshot::new(&loaded.entity_id, entity_type, counter, loaded.head, state);
        Ok(if is_large {
            snapshot.packed()
        } else {
            snapshot
        })
    }

    /// Stores a loaded state as the stream's snapshot, as before [compaction](EventLog::compact).
    /// False if the stream already has a newer one.
    ///
    /// # Errors
    ///
    /// As [`EventLog::write_snapshot`]; `Snapshot` if the state does not become JSON that can be
    /// read back.
    pub async fn save_snapshot(&self, loaded: &mut Loaded<A>) -> Result<bool, Error> {
        let snapshot = self.next_snapshot(loaded)?;
        let written = self.log.write_snapshot(&snapshot).await?;
        if written {
            loaded.snapshots = snapshot.counter;
        }
        Ok(written)
    }
}

fn check_entity_type<A: Aggregate>(id: &EntityId, found: &str) -> Result<(), Error> {
    let expected = A::Event::ENTITY_TYPE;
    if found == expected {
        return Ok(());
    }
    Err(Error::argument(format!("its entity type is {found:?}, not {expected:?}")).in_stream(id))
}

fn snapshot_error(id: &EntityId, verb: &str, why: impl fmt::Display) -> Error {
    Error::new(
        ErrorKind::Snapshot,
        format!("cannot {verb} the snapshot: {why}"),
    )
    .in_stream(id)
}

fn decode_state<A: Aggregate>(id: &EntityId, payload: &[u8]) -> Result<A, Error> {
    let text = str::from_utf8(payload).map_err(|why| snapshot_error(id, "decode", why))?;
    json::parse(text).map_err(|why| snapshot_error(id, "decode", why))
}

fn encode_state<A: Aggregate>(loaded: &Loaded<A>) -> Result<String, Error> {
    let refuse = |why| snapshot_error(&loaded.entity_id, "encode", why);
    let text = json::to_text(&loaded.state).map_err(|error| refuse(json::describe(&error)))?;
    // One that does not read back would fail every later load.
    json::parse::<A>(&text).map_err(refuse)?;
    Ok(text)
}

impl<A> Clone for Repository<A> {
    fn clone(&self) -> Self {
        Self {
            log: Arc::clone(&self.log),
            upcasters: self.upcasters.clone(),
            ..*self
        }
    }
}

impl<A> fmt::Debug for Repository<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Repository")
            .field("snapshots", &self.snapshots)
            .finish_non_exhaustive()
    }
}
