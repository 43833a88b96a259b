//! A log that lives in memory.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use jiff::Timestamp;

use crate::commit::extra::{self, Write};
use crate::commit::once::{self, StoredMarker};
use crate::commit::plan::{self, Plan};
use crate::commit::writes::{SnapshotWrite, StreamWrite};
use crate::stream::{erasure, read, seal, snapshot};
use crate::{
    EntityId, Erasure, Error, Event, EventLog, Manifest, ManifestChange, Metadata, Page, Receipt,
    Segment, Sequence, Snapshot, StreamInfo, StreamPage, Transaction, manifest,
};

/// An [`EventLog`] for tests, with the same rules and limits as the databases.
///
/// It is deterministic: commit ids count up, and its clock stands at 2026-01-01T00:00:00Z until it
/// is [set](Self::set_time). It initializes itself on the first write. Clones share their content.
#[derive(Clone, Debug, Default)]
pub struct MemoryLog {
    state: Arc<Mutex<State>>,
    page_size: Option<usize>,
}

const START: Timestamp = Timestamp::constant(1_767_225_600, 0);

#[derive(Debug, Default)]
struct State {
    manifest: Manifest,
    streams: BTreeMap<EntityId, Stream>,
    snapshots: BTreeMap<EntityId, Snapshot>,
    /// By stream and command: the head after it, and when that is forgotten.
    markers: BTreeMap<(EntityId, String), (StoredMarker, Option<i64>)>,
    erasures: BTreeMap<EntityId, Erasure>,
    values: BTreeMap<String, String>,
    stamps: u128,
    time: Option<Timestamp>,
}

#[derive(Debug, Default)]
struct Stream {
    entity_type: String,
    head: Sequence,
    is_sealed: bool,
    /// `None` stands for an event that does not decode.
    events: BTreeMap<Sequence, Option<Event>>,
}

impl MemoryLog {
    /// An empty log.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cuts pages of events short at this many, to exercise a reader's paging.
    #[must_use]
    pub fn with_page_size(mut self, events: usize) -> Self {
        self.page_size = Some(events.max(1));
        self
    }

    /// Sets the time with which later appends are stamped.
    pub fn set_time(&self, time: Timestamp) {
        self.state().time = Some(time);
    }

    /// Takes an event out, leaving a hole as expiry does, and returns it.
    pub fn remove_event(&self, entity_id: &EntityId, sequence: Sequence) -> Option<Event> {
        self.state()
            .streams
            .get_mut(entity_id)?
            .events
            .remove(&sequence)?
    }

    /// Makes a stored event undecodable, and returns what it was.
    pub fn corrupt_event(&self, entity_id: &EntityId, sequence: Sequence) -> Option<Event> {
        self.state()
            .streams
            .get_mut(entity_id)?
            .events
            .get_mut(&sequence)?
            .take()
    }

    /// Stores an event at its place with no check, raising the head to it if that is lower.
    /// This seeds a log, or restores what was removed or corrupted.
    pub fn put_event(&self, event: Event) {
        self.state().put(event);
    }

    /// What [extra writes](crate::Extra::memory) have left under `key`.
    pub fn value(&self, key: &str) -> Option<String> {
        self.state().values.get(key).cloned()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn initialize(&mut self) -> bool {
        self.manifest
            .declared()
            .map(|next| self.manifest = next)
            .is_some()
    }

    fn head(&self, id: &EntityId) -> Sequence {
        self.streams
            .get(id)
            .map_or(Sequence::ZERO, |stream| stream.head)
    }

    fn put(&mut self, event: Event) {
        let stream = self.streams.entry(event.entity_id.clone()).or_default();
        if stream.head == Sequence::ZERO {
            stream.entity_type.clone_from(&event.entity_type);
        }
        stream.head = stream.head.max(event.sequence);
        stream.is_sealed |= event.seals_stream();
        stream.events.insert(event.sequence, Some(event));
    }

    fn now(&self) -> Timestamp {
        self.time.unwrap_or(START)
    }

    fn marker(&self, id: &EntityId, command_id: &str) -> Option<StoredMarker> {
        let (marker, expiry) = self.markers.get(&(id.clone(), command_id.to_owned()))?;
        let is_live = expiry.is_none_or(|expiry| expiry > self.now().as_second());
        is_live.then(|| marker.clone())
    }

    fn refusal(&self, stream: &StreamWrite<'_>) -> Option<Error> {
        let head = self.head(stream.id);
        if self.streams.get(stream.id).is_some_and(|it| it.is_sealed) {
            return Some(seal::sealed(stream.id, head));
        }
        let counter = self
            .snapshots
            .get(stream.id)
            .map_or(0, |stored| stored.counter);
        let stale = stream
            .snapshot
            .as_ref()
            .is_some_and(|new| new.counter - 1 != counter);
        (stale || head != stream.first.previous()).then(|| stream.refusal(head))
    }
}

/// FNV-1a, because the standard hasher may change between releases and a seeded test must not.
fn is_in(segment: Segment, id: &EntityId) -> bool {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    id.as_str().bytes().fold(0x811c_9dc5, step) % segment.total() == segment.index()
}

#[async_trait]
impl EventLog for MemoryLog {
    async fn initialize(&self) -> Result<bool, Error> {
        Ok(self.state().initialize())
    }

    async fn commit(&self, transaction: &Transaction) -> Result<Receipt, Error> {
        let plan = Plan::within_budget(transaction)?;
        if plan.is_empty() {
            return Ok(plan.receipt());
        }
        let swaps = extra::all_for("a log in memory", plan.extras, |write| match write {
            Write::Memory(swap) => Some(swap),
            #[cfg(any(feature = "dynamodb", feature = "postgres"))]
            _ => None,
        })?;
        let mut state = self.state();
        state.initialize();
        state.manifest.check_fences(&plan.fences)?;
        for marker in &plan.markers {
            let found = state.marker(marker.id, &marker.once.command_id);
            marker.once.check(marker.id, found)?;
        }
        let streams = plan
            .streams
            .iter()
            .filter_map(|stream| state.refusal(stream));
        let fences = plan
            .fences
            .iter()
            .filter(|fence| state.head(&fence.entity_id) != fence.head);
        if let Some(error) = plan::worst(streams.chain(fences.map(|fence| fence.conflict()))) {
            return Err(error);
        }
        let holds = |swap: &&extra::Swap| state.values.get(&swap.key) == swap.expected.as_ref();
        if let Some(index) = swaps.iter().position(|swap| !holds(swap)) {
            return Err(extra::failed(index));
        }
        for swap in swaps {
            match &swap.new {
                Some(new) => state.values.insert(swap.key.clone(), new.clone()),
                None => state.values.remove(&swap.key),
            };
        }
        for marker in &plan.markers {
            let key = (marker.id.clone(), marker.once.command_id.clone());
            let expiry = marker.once.expiry(state.now());
            let (head, fingerprint) = (marker.head, marker.once.fingerprint.clone());
            state
                .markers
                .insert(key, (StoredMarker { head, fingerprint }, expiry));
        }
        for stream in &plan.streams {
            for (event, _) in &stream.events {
                let mut event = Event::clone(event);
                // Storing fills in defaults, such as the causation id.
                event.metadata = Metadata::from_json(&event.metadata.to_json())?;
                state.put(event);
            }
            if let Some(snapshot) = &stream.snapshot {
                state
                    .snapshots
                    .insert(stream.id.clone(), snapshot.to_snapshot());
            }
        }
        Ok(plan.receipt())
    }

    async fn read_page(
        &self,
        entity_id: &EntityId,
        after: Sequence,
        through: Option<Sequence>,
        limit: usize,
    ) -> Result<Page, Error> {
        let bounds = read::page_bounds(entity_id, after, through, limit)?;
        let state = self.state();
        let (Some((first, last)), Some(stream)) = (bounds, state.streams.get(entity_id)) else {
            return Ok(Page::default());
        };
        let limit = limit.min(self.page_size.unwrap_or(limit));
        let range = stream.events.range(first..=last);
        let more = range.clone().nth(limit).is_some();
        let decoded = range.take(limit).map(|(sequence, event)| {
            event
                .clone()
                .ok_or_else(|| Error::broken_event(entity_id, *sequence, "corrupted"))
        });
        Page::collect(decoded, more)
    }

    async fn head(&self, entity_id: &EntityId) -> Result<Sequence, Error> {
        entity_id.check_length()?;
        Ok(self.state().head(entity_id))
    }

    async fn list_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<StreamPage, Error> {
        read::check_count(limit)?;
        let start = cursor.map_or(Bound::Unbounded, Bound::Excluded);
        let state = self.state();
        let streams = (state.streams.range::<str, _>((start, Bound::Unbounded)))
            .filter(|(id, _)| is_in(segment, id))
            .take(limit.saturating_add(1))
            .map(|(id, stream)| StreamInfo::new(id, &stream.entity_type, stream.head));
        Ok(StreamPage::first(streams.collect(), limit))
    }

    async fn survey_streams(
        &self,
        segment: Segment,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<StreamPage, Error> {
        let mut page = self.list_streams(segment, cursor, limit).await?;
        let state = self.state();
        let with_types = |info: StreamInfo| {
            let stream = state.streams.get(&info.entity_id).into_iter();
            let events = stream.flat_map(|it| it.events.values().flatten());
            info.with_types(events.map(|it| &*it.entity_type))
        };
        page.streams = page.streams.into_iter().map(with_types).collect();
        Ok(page)
    }

    async fn read_snapshot(&self, entity_id: &EntityId) -> Result<Option<Snapshot>, Error> {
        entity_id.check_length()?;
        Ok(self.state().snapshots.get(entity_id).cloned())
    }

    async fn write_snapshot(&self, snapshot: &Snapshot) -> Result<bool, Error> {
        let new = SnapshotWrite::new(snapshot)?;
        let mut state = self.state();
        state.initialize();
        let stored = state.streams.get(new.id).map(|stream| stream.head);
        if new.event_sequence > stored.unwrap_or_default() {
            return Err(Error::drift(new.id, stored, new.event_sequence));
        }
        if state
            .snapshots
            .get(new.id)
            .is_some_and(|old| old.event_sequence > new.event_sequence)
        {
            return Ok(false);
        }
        state.snapshots.insert(new.id.clone(), snapshot.clone());
        Ok(true)
    }

    async fn compact(&self, entity_id: &EntityId, through: Sequence) -> Result<u64, Error> {
        entity_id.validate()?;
        if through <= Sequence::ZERO {
            return Ok(0);
        }
        let mut state = self.state();
        state.manifest.check_writable(manifest::not_migrated)?;
        let stored = state.snapshots.get(entity_id);
        if let Some(stored) = stored {
            state
                .manifest
                .check_compactable(entity_id, &stored.entity_type)?;
        }
        snapshot::check_covered(entity_id, stored, through)?;
        let Some(stream) = state.streams.get_mut(entity_id) else {
            return Ok(0);
        };
        Ok(stream.events.extract_if(..=through, |_, _| true).count() as u64)
    }

    async fn manifest(&self) -> Result<Manifest, Error> {
        Ok(self.state().manifest.clone())
    }

    async fn change_manifest(&self, change: &ManifestChange) -> Result<Manifest, Error> {
        let mut state = self.state();
        if let Some(next) = state.manifest.changed(change)? {
            state.manifest = next;
        }
        Ok(state.manifest.clone())
    }

    async fn find_command(
        &self,
        entity_id: &EntityId,
        command_id: &str,
    ) -> Result<Option<Sequence>, Error> {
        entity_id.check_length()?;
        once::check_command_id(entity_id, command_id)?;
        Ok(self.state().marker(entity_id, command_id).map(|it| it.head))
    }

    async fn check_command(&self, entity_id: &EntityId, once: &crate::Once) -> Result<(), Error> {
        entity_id.check_length()?;
        once::check_command_id(entity_id, &once.command_id)?;
        once.check(entity_id, self.state().marker(entity_id, &once.command_id))
    }

    async fn rewrite_event(&self, old: &Event, new: &Event) -> Result<bool, Error> {
        erasure::check_rewrite(old, new)?;
        let mut state = self.state();
        let stream = state.streams.get_mut(&old.entity_id);
        let stored = stream.and_then(|it| it.events.get_mut(&old.sequence)?.as_mut());
        Ok(stored
            .filter(|stored| *stored == old)
            .map(|stored| stored.clone_from(new))
            .is_some())
    }

    async fn replace_snapshot(
        &self,
        entity_id: &EntityId,
        counter: i64,
        new: Option<&Snapshot>,
    ) -> Result<bool, Error> {
        let mut state = self.state();
        erasure::check_snapshot(entity_id, new, state.head(entity_id))?;
        if !erasure::may_replace(state.snapshots.get(entity_id), counter, new) {
            return Ok(false);
        }
        match new {
            Some(new) => state.snapshots.insert(entity_id.clone(), new.clone()),
            None => state.snapshots.remove(entity_id),
        };
        Ok(true)
    }

    async fn record_erasure(&self, erasure: &Erasure) -> Result<(), Error> {
        erasure.entity_id.validate()?;
        let id = erasure.entity_id.clone();
        self.state().erasures.insert(id, erasure.clone());
        Ok(())
    }

    async fn erasure(&self, entity_id: &EntityId) -> Result<Option<Erasure>, Error> {
        Ok(self.state().erasures.get(entity_id).cloned())
    }

    async fn erasures(&self) -> Result<Vec<Erasure>, Error> {
        Ok(self.state().erasures.values().cloned().collect())
    }

    fn stamp(&self) -> Metadata {
        let mut state = self.state();
        state.stamps += 1;
        Metadata::stamped(state.now(), ulid::Ulid(state.stamps).to_string())
    }
}
