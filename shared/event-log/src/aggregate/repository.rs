//! Loading aggregates, and storing what they decide.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use futures::TryStreamExt;

use super::{Replacement, state};
use crate::{
    Aggregate, Append, CommandError, Commit, Details, DomainEvent, EntityId, Error, ErrorKind,
    EventLog, Executed, Loaded, Metadata, Once, Position, Read, ReplayPhase, Retry, Sequence,
    Snapshot, SnapshotPolicy, Transaction, Upcasters,
};

/// A load starts again only when a further compaction has overtaken it, so this many is no accident.
const MAX_LOAD_ATTEMPTS: usize = 8;

type Migration<A> = fn(u32, &[u8]) -> Option<A>;

/// The entities of one [`Aggregate`] type in a log. See that trait for an example.
pub struct Repository<A> {
    pub(super) log: Arc<dyn EventLog>,
    upcasters: Upcasters,
    pub(super) snapshots: SnapshotPolicy,
    pack_above: Option<usize>,
    retry: Retry,
    migration: Migration<A>,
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
            migration: |_, _| None,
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

    /// Gives the state for a snapshot that is ignored, from its version and its JSON, when its
    /// events are compacted and so cannot be replayed. With `None` the load fails.
    #[must_use]
    pub fn with_snapshot_migration(self, migration: fn(u32, &[u8]) -> Option<A>) -> Self {
        Self { migration, ..self }
    }

    /// Sets how often a command is tried.
    #[must_use]
    pub fn with_retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// The entity's state: its snapshot, and then the later events. If a compaction deletes those
    /// meanwhile, it starts again from the newer snapshot.
    ///
    /// A snapshot is ignored, and the stream replayed, if it has another
    /// [version](Aggregate::SNAPSHOT_VERSION), or if decoding and encoding it gives other JSON.
    ///
    /// # Errors
    ///
    /// `Replay` for an event that cannot be applied, one of an unknown type included, since a
    /// decision must not rest on part of the history, unless the aggregate
    /// [passes over](Aggregate::passes_over) it. `Snapshot` if the snapshot is ignored, its events
    /// are gone, and no [migration](Self::with_snapshot_migration) takes it.
    /// `SequenceGap` for a hole. `InvalidArgument` if the stream is of another entity type.
    /// `Transient` if compactions keep overtaking it.
    pub async fn load(&self, entity_id: impl Into<EntityId>) -> Result<Loaded<A>, Error> {
        let id = entity_id.into();
        let (mut snapshot, head) = self.log.read_snapshot_and_head(&id).await?;
        for _ in 0..MAX_LOAD_ATTEMPTS {
            let mut loaded = Loaded::empty(id.clone());
            if let Some(snapshot) = snapshot.take() {
                check_entity_type::<A>(&id, &snapshot.entity_type)?;
                self.start_from(&mut loaded, &snapshot).await?;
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

    /// Takes a new `loaded` at least as far as the snapshot goes.
    async fn start_from(&self, loaded: &mut Loaded<A>, snapshot: &Snapshot) -> Result<(), Error> {
        loaded.snapshots = snapshot.counter;
        let why = match state::decode(snapshot) {
            Ok(state) => {
                (loaded.state, loaded.head) = (state, snapshot.event_sequence);
                return Ok(());
            }
            Err(why) => why,
        };
        loaded.replacement = match snapshot.version() > A::SNAPSHOT_VERSION.max(1) {
            true => Replacement::Never,
            false => Replacement::AtOnce,
        };
        // The commit that brought the snapshot may still be landing at the first try.
        for _ in 0..2 {
            match self.catch_up(loaded).await {
                Ok(()) if loaded.head >= snapshot.event_sequence => return Ok(()),
                Err(error)
                    if error.kind() != ErrorKind::SequenceGap
                        || loaded.head >= snapshot.event_sequence =>
                {
                    return Err(error);
                }
                _ => {}
            }
        }
        let json = snapshot.state().ok();
        let Some(state) = json.and_then(|it| (self.migration)(snapshot.version(), &it)) else {
            let message = format!(
                "the snapshot cannot be used ({why}), and the stream cannot be replayed, since its events through {} are compacted or missing; \
                 use the build that wrote it, or `Repository::with_snapshot_migration`",
                snapshot.event_sequence
            );
            return Err(Error::new(ErrorKind::Snapshot, message).in_stream(&loaded.entity_id));
        };
        (loaded.state, loaded.head) = (state, snapshot.event_sequence);
        Ok(())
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
        // A read ends at an event that it cannot give, so it starts again behind one that is passed over.
        while let Err(error) = self.apply_events(loaded).await {
            let (sequence, event_type) = match error.details() {
                Some(Details::Replay {
                    sequence,
                    event_type,
                    ..
                }) => (*sequence, Some(&**event_type)),
                Some(Details::Record { sequence }) => (*sequence, None),
                _ => return Err(error),
            };
            if !A::passes_over(&Position::new(&loaded.entity_id, sequence), event_type) {
                return Err(error);
            }
            if sequence != loaded.head.next() {
                return Err(Error::gap(&loaded.entity_id, loaded.head, sequence));
            }
            loaded.pass_over(sequence);
        }
        Ok(())
    }

    async fn apply_events(&self, loaded: &mut Loaded<A>) -> Result<(), Error> {
        let mut events = self
            .log
            .read(Read::new(&loaded.entity_id).after(loaded.head));
        while let Some(event) = events.try_next().await? {
            if event.sequence != loaded.head.next() {
                return Err(Error::gap(&loaded.entity_id, loaded.head, event.sequence));
            }
            check_entity_type::<A>(&loaded.entity_id, &event.entity_type)?;
            let event = self.upcasters.apply(event)?;
            let unknown = || event.replay_error(ReplayPhase::Decode, "the type is unknown");
            match event.decode().and_then(|it| it.ok_or_else(unknown)) {
                Ok(decoded) => loaded.state.evolve(&decoded),
                Err(_) if A::passes_over(&event.position(), Some(&event.event_type)) => {
                    loaded.pass_over(event.sequence);
                }
                Err(error) => return Err(error),
            }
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
    /// `Duplicate` for a repeat, even if the entity would now reject it, and `CommandMismatch` for one
    /// with another [fingerprint](Once::with_fingerprint). Otherwise as `execute`.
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
        if matches!(result, Err(CommandError::Rejected(_))) {
            self.log.check_command(&id, once).await?;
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
        let is_due = match loaded.replacement {
            Replacement::WhenDue => self.snapshots.is_due(loaded.head, events.len()),
            Replacement::AtOnce => {
                !events.is_empty()
                    && !matches!(
                        self.snapshots,
                        SnapshotPolicy::Never | SnapshotPolicy::Every(0)
                    )
            }
            Replacement::Never => false,
        };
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
                (loaded.snapshots, loaded.replacement) = (counter, Replacement::WhenDue);
                return Ok(with_snapshot);
            }
            loaded.snapshot_left_out = Some(size);
        }
        Ok(commit)
    }

    pub(super) fn next_snapshot(&self, loaded: &Loaded<A>) -> Result<Snapshot, Error> {
        let (counter, state) = (loaded.snapshots.saturating_add(1), state::encode(loaded)?);
        let is_large = self.pack_above.is_some_and(|bytes| state.len() > bytes);
        let entity_type = A::Event::ENTITY_TYPE;
        let snapshot = Snapshot::new(&loaded.entity_id, entity_type, counter, loaded.head, state);
        let snapshot = if is_large {
            snapshot.packed()
        } else {
            snapshot
        };
        Ok(snapshot.with_version(A::SNAPSHOT_VERSION))
    }

    /// Stores a loaded state as the stream's snapshot, as before [compaction](EventLog::compact).
    /// False if the stream already has a newer one or one of a higher version, or if an erasure has
    /// replaced it since the load.
    ///
    /// # Errors
    ///
    /// As [`EventLog::write_snapshot`]; `Snapshot` if the state does not become JSON that can be
    /// read back.
    pub async fn save_snapshot(&self, loaded: &mut Loaded<A>) -> Result<bool, Error> {
        if loaded.replacement == Replacement::Never {
            return Ok(false);
        }
        let snapshot = self.next_snapshot(loaded)?;
        let id = &loaded.entity_id;
        // An erasure changes the state and not the head, so only the counter shows a load from before it.
        let written = match self.log.erasure(id).await? {
            Some(_) => {
                self.log
                    .replace_snapshot(id, loaded.snapshots, Some(&snapshot))
                    .await?
            }
            None => {
                let written = self.log.write_snapshot(&snapshot).await?;
                self.clean_if_erased(id).await?;
                written
            }
        };
        if written {
            (loaded.snapshots, loaded.replacement) = (snapshot.counter, Replacement::WhenDue);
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
