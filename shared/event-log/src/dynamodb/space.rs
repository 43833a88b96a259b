//! Key spaces, and following a stream that a rekey has moved to another.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::wire::{self, Item, reader};
use super::{CONTENTION, DynamoLog, lock};
use crate::commit::action::HEAD_SK;
use crate::commit::once::side_partition;
use crate::stream::item::{PREFIXED, split_key};
use crate::{Details, EntityId, Error, ErrorKind, MAX_ENTITY_ID_BYTES, Sequence};

/// Short enough that a prefixed item of the largest size still fits DynamoDB's limit.
const MAX_PREFIX_BYTES: usize = 128;

/// The pointers followed in one call. Each rekey of a stream adds one.
pub(super) const MAX_HOPS: usize = 16;

/// Bounds memory. Forgetting a stream costs a few requests.
const MAX_REMEMBERED_STREAMS: usize = 10_000;

/// Where streams are kept in DynamoDB: a table, and optionally a prefix for the keys in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeySpace {
    pub(super) table: String,
    pub(super) prefix: Option<String>,
}

impl KeySpace {
    /// The keys of `table` that are plain entity ids, as evt has them.
    pub fn new(table: impl Into<String>) -> Self {
        Self {
            table: table.into(),
            prefix: None,
        }
    }

    /// The keys under `prefix` instead. evt cannot see such streams.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless the prefix has 1 to 128 bytes, and no `#` or control character.
    pub fn with_prefix(mut self, prefix: impl Into<String>) -> Result<Self, Error> {
        let prefix = prefix.into();
        let (bytes, limit) = (prefix.len(), MAX_PREFIX_BYTES);
        if !(1..=limit).contains(&bytes) {
            let message =
                format!("a key prefix takes 1 to {limit} bytes, and this one has {bytes}");
            return Err(Error::argument(message).with_details(Details::Length { bytes, limit }));
        }
        if prefix.contains(|c: char| c == '#' || c.is_control()) {
            let message = format!("the key prefix {prefix:?} has a `#` or a control character");
            return Err(Error::argument(message));
        }
        self.prefix = Some(prefix);
        Ok(self)
    }

    /// The table.
    pub fn table(&self) -> &str {
        &self.table
    }

    /// The prefix, if there is one.
    pub fn prefix(&self) -> Option<&str> {
        self.prefix.as_deref()
    }

    /// Whether an item with this partition key has the space's prefix, or like it has none.
    pub fn has_key(&self, pk: &str) -> bool {
        split_key(pk).0 == self.prefix()
    }

    /// Whether the two are one place, though one may give the table's name and the other its ARN.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        wire::is_same_table(&self.table, &other.table) && self.prefix == other.prefix
    }

    /// The partition key of a stream, or of one of its side partitions.
    pub(super) fn pk<'a>(&self, name: &'a str) -> Cow<'a, str> {
        match &self.prefix {
            Some(prefix) => format!("{PREFIXED}{prefix}#{name}").into(),
            None => name.into(),
        }
    }

    pub(super) fn check_key(&self, id: &EntityId) -> Result<(), Error> {
        let (bytes, limit) = (self.pk(id.as_str()).len(), MAX_ENTITY_ID_BYTES);
        if bytes <= limit {
            return Ok(());
        }
        let message = format!("its key in {self} takes {bytes} bytes, and a key holds {limit}");
        let error = Error::argument(message).with_details(Details::Length { bytes, limit });
        Err(error.in_stream(id))
    }

    /// The item that says, in this space, that the stream is in `other`.
    pub(super) fn pointer(&self, id: &EntityId, other: &Self) -> Item {
        let mut item = wire::key(&self.pk(&pointer_partition(id)), 0);
        item.insert("entityId".into(), wire::text(id.as_str()));
        item.insert("table".into(), wire::text(&other.table));
        item.extend(
            other
                .prefix()
                .map(|prefix| ("prefix".into(), wire::text(prefix))),
        );
        item
    }

    pub(super) fn from_pointer(item: &Item) -> Result<Self, String> {
        let item = reader(item);
        Ok(Self {
            table: item.text("table")?.ok_or("`table` is missing")?.to_owned(),
            prefix: item.text("prefix")?.map(str::to_owned),
        })
    }
}

impl fmt::Display for KeySpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "table {:?}", self.table)?;
        match &self.prefix {
            Some(prefix) => write!(f, " under prefix {prefix:?}"),
            None => Ok(()),
        }
    }
}

pub(super) fn pointer_partition(id: &EntityId) -> String {
    side_partition("POINTER", id)
}

/// What a head item says. All but an open stream's are negative, which fails the condition of every
/// commit, fence and snapshot write that does not know better.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Head {
    Open(Sequence),
    Sealed(Sequence),
    /// The stream is being copied here. The pointer leads back to it.
    Arriving,
    /// The stream has left for good. The pointer leads on.
    Moved,
}

impl Head {
    pub(super) const MOVED: i64 = i64::MIN;
    pub(super) const ARRIVING: i64 = i64::MIN + 1;

    pub(super) fn of(id: &EntityId, item: &Item) -> Result<Self, Error> {
        let malformed = |why| Error::record(format!("the head is malformed: {why}")).in_stream(id);
        Ok(
            match reader(item)
                .integer("head")
                .map_err(malformed)?
                .unwrap_or(0)
            {
                Self::MOVED => Self::Moved,
                Self::ARRIVING => Self::Arriving,
                sealed @ ..0 => Self::Sealed(Sequence::new(-sealed)),
                head => Self::Open(Sequence::new(head)),
            },
        )
    }
}

/// The cause of the error by which a request says that the stream is in another space.
#[derive(Debug, thiserror::Error)]
#[error("the stream is in another key space")]
struct Elsewhere;

pub(super) fn elsewhere(id: &EntityId) -> Error {
    let message = format!("it was not found within {MAX_HOPS} moves");
    Error::new(ErrorKind::Transient, message)
        .in_stream(id)
        .caused_by(Elsewhere)
}

pub(super) fn is_elsewhere(error: &Error) -> bool {
    std::error::Error::source(error).is_some_and(|source| source.is::<Elsewhere>())
}

/// What has been learnt of streams that are out of the ordinary.
#[derive(Clone, Default)]
pub(super) struct Known(Arc<Mutex<HashMap<EntityId, Facts>>>);

#[derive(Default)]
struct Facts {
    /// Where to look first. It is only a hint: every request finds out if it is in the wrong place.
    space: Option<KeySpace>,
    sealed_at: Option<Sequence>,
}

impl Known {
    fn learn(&self, id: &EntityId, edit: impl FnOnce(&mut Facts)) {
        let mut streams = lock(&self.0);
        if streams.len() >= MAX_REMEMBERED_STREAMS && !streams.contains_key(id) {
            streams.clear();
        }
        edit(streams.entry(id.clone()).or_default());
    }

    pub(super) fn learn_seal(&self, id: &EntityId, last: Sequence) {
        self.learn(id, |facts| facts.sealed_at = Some(last));
    }

    pub(super) fn sealed_at(&self, id: &EntityId) -> Option<Sequence> {
        lock(&self.0).get(id)?.sealed_at
    }
}

impl DynamoLog {
    /// Whether an event item with this partition key is this log's: it has the log's key prefix, or
    /// a rekey has moved its stream between that and its own, either way. Only another prefix takes requests.
    ///
    /// # Errors
    ///
    /// If a table cannot be read.
    pub async fn owns_key(&self, pk: &str) -> Result<bool, Error> {
        let (prefix, id) = split_key(pk);
        let (id, table) = (EntityId::from(id), self.space.table.clone());
        let origin = self.at(KeySpace {
            table,
            prefix: prefix.map(str::to_owned),
        });
        Ok(self.has_led_to(&id, |it| it.has_key(pk)).await?
            || origin.has_led_to(&id, |it| it.is_same(&self.space)).await?)
    }

    /// Whether this space is wanted, or one that the stream has moved to from here.
    async fn has_led_to(
        &self,
        id: &EntityId,
        is_wanted: impl Fn(&KeySpace) -> bool,
    ) -> Result<bool, Error> {
        let mut place = self.clone();
        for _ in 0..MAX_HOPS {
            if is_wanted(&place.space) {
                return Ok(true);
            }
            if place.space.check_key(id).is_err() {
                return Ok(false);
            }
            let head = place.get("read a head", id.as_str(), HEAD_SK).await?;
            if !head.is_some_and(|it| matches!(Head::of(id, &it), Ok(Head::Moved))) {
                return Ok(false);
            }
            place = place.at(place.pointer(id).await?);
        }
        Err(elsewhere(id))
    }

    /// This log, with its requests going to another space.
    pub(super) fn at(&self, space: KeySpace) -> Self {
        Self {
            space,
            ..self.clone()
        }
    }

    /// This log, where the stream was last seen.
    pub(super) fn place_of(&self, id: &EntityId) -> Self {
        let hint = lock(&self.known.0).get(id).and_then(|it| it.space.clone());
        hint.map_or_else(|| self.clone(), |space| self.at(space))
    }

    /// Where the pointer of a stream leads, whose head says that it is not here.
    pub(super) async fn pointer(&self, id: &EntityId) -> Result<KeySpace, Error> {
        // A reader can see the head of a transaction a moment before its pointer.
        let mut backoff = CONTENTION.start();
        loop {
            let item = self
                .get("read a pointer", &pointer_partition(id), 0)
                .await?;
            let why = match item.as_ref().map(KeySpace::from_pointer) {
                Some(Ok(space)) => return Ok(space),
                Some(Err(why)) => why,
                None if backoff.wait().await => continue,
                None => "the item is missing".to_owned(),
            };
            let message = format!(
                "it has left {}, and its pointer is malformed: {why}",
                self.space
            );
            return Err(Error::record(message).in_stream(id));
        }
    }

    pub(super) async fn follow(&self, id: &EntityId) -> Result<Self, Error> {
        let space = self.pointer(id).await?;
        self.known
            .learn(id, |facts| facts.space = Some(space.clone()));
        Ok(self.at(space))
    }

    /// This log, where the stream is now.
    pub(super) async fn locate(&self, id: &EntityId) -> Result<Self, Error> {
        let find = |place: Self| async move { place.stored_head(id).await.map(|_| place.clone()) };
        self.following(id, find).await
    }

    /// Runs an operation on one stream in the space where that is.
    pub(super) async fn following<T, F: Future<Output = Result<T, Error>>>(
        &self,
        id: &EntityId,
        operation: impl Fn(Self) -> F,
    ) -> Result<T, Error> {
        id.check_length()?;
        let mut place = self.place_of(id);
        place.space.check_key(id)?;
        for _ in 0..MAX_HOPS {
            match operation(place.clone()).await {
                Err(error) if is_elsewhere(&error) => {}
                result => return result,
            }
            place = place.follow(id).await?;
        }
        Err(elsewhere(id))
    }
}
