//! A row's item: the user's attributes, and the engine's beside them.

use std::collections::BTreeMap;

use foldstream_log::{EntityId, Sequence};
use jiff::Timestamp;

use super::outbox::Head;
use super::{Fields, keys, number, text, time, unchanged};
use crate::definition::{Definition, Value};
use crate::reason::Brief;
use crate::store::{Action, AttributeValue, Condition, Item, Key, Write, limits};
use crate::{Error, ErrorKind, Placement, SecondStream, user_code};

/// The most streams that can feed a row which keeps their checkpoints itself. Each one is in every
/// write of the row, and a row that many streams feed is better off with [`Placement::PerStream`].
pub const MAX_STREAMS_PER_ROW: usize = 64;
/// As long as an entity id may be.
const MAX_KEY_BYTES: usize = 2_048;

pub(crate) const KEY: &str = "_key";
const REVISION: &str = "_revision";
const CHECKPOINTS: &str = "_checkpoints";
const CREATED: &str = "_created";
const CHANGED: &str = "_changed";
const REMOVED: &str = "_removed";
/// Unix seconds; the table's time-to-live attribute.
const EXPIRES: &str = "_expires";

/// A row as it was read, or as it is about to be written.
#[derive(Clone)]
pub(crate) struct Row {
    pub(crate) key: String,
    pub(crate) location: Key,
    /// `None` for an absent row and for a tombstone; an error if the stored one does not decode.
    pub(crate) value: Result<Option<Value>, String>,
    /// `None` if nothing is stored.
    pub(crate) revision: Option<i64>,
    pub(crate) checkpoints: BTreeMap<EntityId, Sequence>,
    /// For each source with named checkpoint attributes, the stream that has them.
    pub(crate) owners: BTreeMap<usize, EntityId>,
    pub(crate) created: Option<Timestamp>,
    pub(crate) changed: Option<Timestamp>,
    pub(crate) removed: Option<Timestamp>,
    pub(crate) expires: Option<i64>,
    pub(crate) outbox: Head,
}

/// The item that holds a row. It fails for a key that DynamoDB would refuse, which would otherwise
/// fail the batch read of its neighbours too.
pub(crate) fn locate(definition: &Definition, key: &str) -> Result<Key, String> {
    if key.is_empty() || key.len() > MAX_KEY_BYTES {
        return Err(format!(
            "a row's key has {} bytes, and must have 1 to {MAX_KEY_BYTES}",
            key.len()
        ));
    }
    let Some(adoption) = &definition.adoption else {
        return Ok(keys::key(
            keys::row_partition(&definition.name, definition.version, key),
            "row",
        ));
    };
    user_code::run("making the row's key", || {
        let location = adoption.key(key);
        limits::check_key(&location).map(|_| location)
    })
}

/// The key and place of the row that a scanned item is, if it is one of this projection's.
pub(crate) fn identify(definition: &Definition, item: &Item) -> Option<(String, Key)> {
    let stated = Fields(item).text(KEY).ok().flatten().map(str::to_owned);
    let key = match definition.adoption {
        Some(_) => stated?,
        None => {
            let prefix = keys::row_partition(&definition.name, definition.version, "");
            let part = Fields(item)
                .text(keys::PARTITION)
                .ok()??
                .strip_prefix(&prefix)?;
            keys::unescaped(part).or(stated)?
        }
    };
    let location = locate(definition, &key).ok()?;
    (location.of_sibling(item)? == location).then_some((key, location))
}

fn revision_name(definition: &Definition) -> &str {
    definition
        .adoption
        .as_ref()
        .and_then(|adoption| adoption.revision.as_deref())
        .unwrap_or(REVISION)
}

fn is_reserved(definition: &Definition, name: &str) -> bool {
    match definition.adoption {
        None => name.starts_with('_') || name == keys::PARTITION || name == keys::SORT,
        // An existing model may have underscored attributes of its own.
        Some(_) => is_bookkeeping(name),
    }
}

/// Whether the engine itself writes a row attribute of this name.
pub(crate) fn is_bookkeeping(name: &str) -> bool {
    let names = [
        KEY,
        REVISION,
        CHECKPOINTS,
        CREATED,
        CHANGED,
        REMOVED,
        EXPIRES,
    ];
    names.contains(&name) || name.starts_with("_index")
}

impl Row {
    pub(crate) fn absent(key: String, location: Key) -> Self {
        Self {
            key,
            location,
            value: Ok(None),
            revision: None,
            checkpoints: BTreeMap::new(),
            owners: BTreeMap::new(),
            created: None,
            changed: None,
            removed: None,
            expires: None,
            outbox: Head::default(),
        }
    }

    /// Never fails: a broken item must hold up its own streams only, so it becomes a row with no value.
    pub(crate) fn decode(
        definition: &Definition,
        key: String,
        location: Key,
        item: Option<Item>,
    ) -> Self {
        let mut row = Self::absent(key, location);
        let Some(mut item) = item else { return row };
        if let Err(error) = row.read_bookkeeping(definition, Fields(&item)) {
            row.value = Err(format!("row {:?} is damaged: {error}", Brief(&row.key)));
            // A rebuild from only some of them would let the others fall to zero.
            row.checkpoints.clear();
        } else if row.removed.is_none() {
            item.retain(|name, _| !is_reserved(definition, name));
            row.value = user_code::run(
                &format!("the stored row {:?} no longer decodes", Brief(&row.key)),
                || (definition.decode)(item),
            )
            .map(Some)
            .map_err(|reason| {
                format!("{reason}; if its shape has changed, raise the projection's version")
            });
        }
        row
    }

    fn read_bookkeeping(
        &mut self,
        definition: &Definition,
        fields: Fields<'_>,
    ) -> Result<(), Error> {
        self.revision = fields.number(revision_name(definition))?;
        self.created = fields.time(CREATED)?;
        self.changed = fields.time(CHANGED)?;
        self.removed = fields.time(REMOVED)?;
        self.expires = fields.number(EXPIRES)?;
        let map = fields.map(CHECKPOINTS)?;
        for (stream, map) in map
            .into_iter()
            .flat_map(|map| map.0.keys().map(move |stream| (stream, map)))
        {
            self.checkpoints.insert(
                stream.as_str().into(),
                Sequence::new(map.required_number(stream)?),
            );
        }
        for (place, source) in definition.sources.iter().enumerate() {
            let Some(named) = &source.checkpoint else {
                continue;
            };
            let Some(stored) = fields.number::<i64>(&named.sequence)? else {
                continue;
            };
            let owner = EntityId::from(fields.text(&named.stream)?.unwrap_or(&self.key));
            self.checkpoints.insert(
                owner.clone(),
                Sequence::new(stored.saturating_sub(named.offset)),
            );
            self.owners.insert(place, owner);
        }
        // The engine's own in-row writes always leave the map, and its per-stream writes never do.
        if fields.0.contains_key(KEY) && map.is_some() != (definition.placement == Placement::InRow)
        {
            let message = "it was written with the other checkpoint placement; raise the projection's version";
            return Err(Error::new(ErrorKind::InvalidItem, message));
        }
        Ok(())
    }

    pub(crate) fn checkpoint(&self, stream: &EntityId) -> Sequence {
        self.checkpoints
            .get(stream)
            .copied()
            .unwrap_or(Sequence::ZERO)
    }

    /// Says why the row cannot keep a checkpoint for this stream.
    pub(crate) fn admits(
        &self,
        definition: &Definition,
        source: usize,
        stream: &EntityId,
    ) -> Result<(), String> {
        if self.checkpoints.contains_key(stream) {
            return Ok(());
        }
        let named = definition.sources[source].checkpoint.as_ref();
        if let Some((named, owner)) = named.zip(self.owners.get(&source))
            && named.second == SecondStream::Refuse
        {
            return Err(format!(
                "row {:?} belongs to stream {:?} (attribute {:?}), so stream {:?} is refused",
                Brief(&self.key),
                Brief(owner.as_str()),
                named.stream,
                Brief(stream.as_str())
            ));
        }
        if self.checkpoints.len() >= MAX_STREAMS_PER_ROW {
            return Err(format!(
                "row {:?} is fed by {MAX_STREAMS_PER_ROW} streams, the most for checkpoints in the row; \
                 use Placement::PerStream in a new version of the projection",
                Brief(&self.key)
            ));
        }
        Ok(())
    }

    pub(crate) fn set_checkpoint(
        &mut self,
        definition: &Definition,
        source: usize,
        stream: &EntityId,
        to: Sequence,
    ) {
        if definition.sources[source].checkpoint.is_some() {
            self.owners.entry(source).or_insert_with(|| stream.clone());
        }
        self.checkpoints.insert(stream.clone(), to);
    }

    /// Takes an event's result. Times are the events' own, so that a rebuild arrives at the same ones.
    pub(crate) fn set_value(&mut self, value: Option<Value>, at: Timestamp) {
        let existed = matches!(self.value, Ok(Some(_)));
        self.changed = self.changed.max(Some(at));
        (self.created, self.removed) = match (&value, existed) {
            (Some(_), true) => (self.created.map(|created| created.min(at)), None),
            (Some(_), false) => (Some(at), None),
            (None, true) => (None, Some(at)),
            (None, false) => (None, self.removed.or(Some(at))),
        };
        self.value = Ok(value);
    }

    /// The write that puts this row in the place of `read`, at least one revision on.
    pub(crate) fn replace(
        &mut self,
        read: &Self,
        definition: &Definition,
        now: Timestamp,
    ) -> Result<Write, String> {
        self.revision = self
            .revision
            .max(Some(read.revision.unwrap_or(0).saturating_add(1)));
        let is_tombstone = matches!(self.value, Ok(None));
        self.removed = is_tombstone.then(|| self.removed.unwrap_or(now));
        let lifetime = definition
            .expiry
            .filter(|_| is_tombstone)
            .map(|after| i64::try_from(after.as_secs()).unwrap_or(i64::MAX));
        self.expires = lifetime.map(|seconds| now.as_second().saturating_add(seconds));
        let mut guard = unchanged(
            revision_name(definition).to_owned(),
            read.revision.map(number),
        );
        if let Some(expires) = read.expires {
            // The tombstone may expire now, and a new row could then reach the same revision.
            guard = Condition::All(vec![
                guard,
                Condition::Equal(EXPIRES.into(), number(expires)),
            ]);
        }
        let item = self.encode(definition)?;
        if !is_tombstone {
            self.read_back(definition, item.clone())?;
        }
        Ok(Write::new(self.location.clone(), Action::Put(item)).only_if(guard))
    }

    /// A row that is stored and then does not decode could be neither read nor changed again.
    fn read_back(&self, definition: &Definition, mut item: Item) -> Result<(), String> {
        item.extend(self.location.to_item());
        item.retain(|name, _| !is_reserved(definition, name));
        let doing = format!("row {:?} could not be read back", Brief(&self.key));
        user_code::run(&doing, || (definition.decode)(item))
            .map(drop)
            .map_err(|reason| {
                format!(
                    "{reason}; a field that is left out when it is stored needs #[serde(default)]"
                )
            })
    }

    /// The user's attributes and the index keys: all that a tombstone lacks.
    pub(crate) fn data(&self, definition: &Definition) -> Result<Item, String> {
        let Some(value) = self.value.clone()? else {
            return Ok(Item::new());
        };
        user_code::run(&format!("storing row {:?}", Brief(&self.key)), || {
            let mut item = (definition.encode)(&value)?;
            if let Some(shape) = &definition.shape {
                shape(&value, &mut item);
            }
            if let Some(name) = item
                .keys()
                .filter(|name| is_reserved(definition, name))
                .min()
            {
                return Err(format!(
                    "the attribute name {name:?} is the engine's; rename the field"
                ));
            }
            for index in &definition.indexes {
                let Some(key) = (index.key)(&value) else {
                    continue;
                };
                if key.sort.len() >= limits::MAX_SORT_KEY_BYTES {
                    let (name, bytes) = (&index.name, key.sort.len());
                    return Err(format!(
                        "its sort key in index {name:?} has {bytes} bytes, and the limit is 1023"
                    ));
                }
                let (_, partition, sort) = index.slot.names();
                let text_of_partition = keys::index_partition(
                    &definition.name,
                    definition.version,
                    &index.name,
                    &key.partition,
                );
                item.insert(partition.to_owned(), text(text_of_partition));
                item.insert(sort.to_owned(), text(keys::index_sort(&key.sort)));
            }
            Ok(item)
        })
    }

    fn encode(&self, definition: &Definition) -> Result<Item, String> {
        let mut item = self.data(definition)?;
        let mut checkpoints = self.checkpoints.clone();
        for (place, source) in definition.sources.iter().enumerate() {
            let Some(named) = &source.checkpoint else {
                continue;
            };
            // A field of that name is the engine's to fill; left as it is, it would read as a checkpoint.
            item.remove(&named.sequence);
            if let Some((owner, sequence)) = self
                .owners
                .get(&place)
                .and_then(|owner| checkpoints.remove_entry(owner))
            {
                item.insert(
                    named.sequence.clone(),
                    number(sequence.get().saturating_add(named.offset)),
                );
                item.insert(named.stream.clone(), text(owner.as_str()));
            }
        }
        let map = checkpoints
            .iter()
            .map(|(stream, sequence)| (stream.to_string(), number(sequence.get())))
            .collect();
        let bookkeeping = [
            (KEY, Some(text(&self.key))),
            (revision_name(definition), self.revision.map(number)),
            (
                CHECKPOINTS,
                (definition.placement == Placement::InRow).then_some(AttributeValue::M(map)),
            ),
            (CREATED, self.created.map(time)),
            (CHANGED, self.changed.map(time)),
            (REMOVED, self.removed.map(time)),
            (EXPIRES, self.expires.map(number)),
        ];
        item.extend(
            bookkeeping
                .into_iter()
                .filter_map(|(name, value)| Some((name.to_owned(), value?))),
        );
        Ok(item)
    }
}
