//! A row's item: the user's attributes, and the engine's beside them.

use std::collections::{BTreeMap, BTreeSet};

use foldstream_log::{EntityId, Event, Sequence};
use jiff::Timestamp;

use super::audit::{self, Audit, Encoded, KEPT, VOLATILE};
use super::marks::{MARKS, Marks};
use super::outbox::Head;
use super::timers::{Asker, TIMERS, Timers};
use super::{Fields, keys, number, text, time, unchanged};
use crate::definition::{Definition, Value};
use crate::reason::Brief;
use crate::store::{Action, AttributeValue, Condition, Item, Key, KeyValue, Write, limits};
use crate::{Error, ErrorKind, Placement, SecondStream, user_code};

/// The most streams that can feed a row which keeps their checkpoints itself. Each one is in every
/// write of the row, and a row that many streams feed is better off with [`Placement::PerStream`].
pub const MAX_STREAMS_PER_ROW: usize = 64;
/// As long as an entity id may be.
const MAX_KEY_BYTES: usize = 2_048;

pub(crate) const KEY: &str = "_key";
pub(crate) const REVISION: &str = "_revision";
const CHECKPOINTS: &str = "_checkpoints";
const CREATED: &str = "_created";
const CHANGED: &str = "_changed";
pub(crate) const REMOVED: &str = "_removed";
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
    /// The sources whose named checkpoint is stored without its stream. The row's key stands in.
    pub(crate) unowned: BTreeSet<usize>,
    pub(crate) marks: BTreeMap<EntityId, Marks>,
    /// Empty unless the row was [audited](Self::audited).
    pub(crate) audit: Audit,
    pub(crate) created: Option<Timestamp>,
    pub(crate) changed: Option<Timestamp>,
    pub(crate) removed: Option<Timestamp>,
    pub(crate) expires: Option<i64>,
    pub(crate) timers: Timers,
    /// Those of the same key in the build's earlier versions. They are only read.
    pub(crate) earlier_timers: Timers,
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

/// Tells one adopted place for rows from another: by the item that one fixed row would have.
pub(crate) fn adopted_place(definition: &Definition) -> Option<String> {
    let adoption = definition.adoption.as_ref()?;
    let Ok(key) = locate(definition, "1") else {
        return Some(adoption.table.clone().unwrap_or_default());
    };
    let part = |(name, value): &(_, KeyValue)| match value {
        KeyValue::Text(text) => format!(" {name}={text}"),
        KeyValue::Number(number) => format!(" {name}={number}"),
    };
    Some(
        key.table
            .iter()
            .cloned()
            .chain(key.parts().map(part))
            .collect(),
    )
}

/// The time of the newest event in a row's item, of any projection.
pub(crate) fn changed(item: &Item) -> Option<Timestamp> {
    Fields(item).time(CHANGED).ok()?
}

/// A stream's checkpoint and its marks in a row's item, of any projection.
pub(crate) fn listed_checkpoint(item: &Item, stream: &EntityId) -> Option<(Sequence, Marks)> {
    let map = |name| Fields(item).map(name).ok().flatten();
    let checkpoint = map(CHECKPOINTS)?.number(stream.as_str()).ok()??;
    let marks = map(MARKS).and_then(|it| it.0.get(stream.as_str()));
    Some((Sequence::new(checkpoint), Marks::decode(marks)))
}

/// The attribute of the checkpoint map, and the offset of its numbers.
fn map_name(definition: &Definition) -> (&str, i64) {
    let own = definition.adoption.as_ref().and_then(|it| it.map.as_ref());
    own.map_or((CHECKPOINTS, 0), |(name, offset)| (name, *offset))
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
        None => is_reserved_in_views(name),
        // An existing model may have underscored attributes of its own.
        Some(_) => is_bookkeeping(name),
    }
}

/// Whether a row in the engine's own layout may not have a field of this name.
pub(crate) fn is_reserved_in_views(name: &str) -> bool {
    name.starts_with('_') || name == keys::PARTITION || name == keys::SORT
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
        MARKS,
        KEPT,
        VOLATILE,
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
            unowned: BTreeSet::new(),
            marks: BTreeMap::new(),
            audit: Audit::default(),
            created: None,
            changed: None,
            removed: None,
            expires: None,
            timers: Timers::default(),
            earlier_timers: Timers::default(),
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
        } else if row.removed.is_none()
            && !definition.adoption.iter().any(|it| it.is_tombstone(&item))
        {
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

    /// As [`decode`](Self::decode), for a row that may be written or is to be verified.
    pub(crate) fn audited(
        definition: &Definition,
        key: String,
        location: Key,
        item: Option<Item>,
    ) -> Self {
        let mut row = Self::decode(definition, key, location, item.clone());
        item.into_iter()
            .for_each(|it| row.audit_against(definition, it));
        let stored = row.timers.clone();
        row.follow_timers(definition, None);
        if row.timers != stored {
            row.audit.stale.insert(TIMERS.to_owned());
        }
        row
    }

    /// Brings the timers in line with the value. If user code fails here it fails again when the row
    /// is encoded, which is where that is reported.
    pub(crate) fn follow_timers(&mut self, definition: &Definition, cause: Option<&Event>) {
        let Ok(value) = &self.value else { return };
        if value.is_none() {
            self.timers.cancel_all();
        }
        if let Ok(asked) = definition.asked_by(value.as_ref()) {
            let asker = cause.map_or(Asker::Build(self.changed), Asker::Event);
            self.timers.follow(definition, &asked, asker);
        }
    }

    fn audit_against(&mut self, definition: &Definition, mut stored: Item) {
        let (Ok(Some(_)), Ok(fresh)) = (&self.value, self.encoded(definition, true)) else {
            return;
        };
        let named = definition
            .sources
            .iter()
            .filter_map(|it| it.checkpoint.as_ref());
        let mut own: BTreeSet<&str> = named.flat_map(|it| [&*it.sequence, &*it.stream]).collect();
        own.extend([revision_name(definition), map_name(definition).0]);
        own.extend(self.location.parts().map(|(name, _)| &**name));
        let listed = stored.remove(KEPT);
        let volatile = audit::names(stored.get(VOLATILE));
        stored.retain(|name, _| {
            !own.contains(&**name) && (name.starts_with("_index") || !is_reserved(definition, name))
        });
        let slots = definition.indexes.iter().map(|it| it.slot.names());
        let known = slots
            .flat_map(|(_, partition, sort)| [partition, sort])
            .chain(definition.fields.iter().copied());
        let mut audit = Audit::new(
            stored,
            &fresh,
            &known.collect(),
            listed.as_ref(),
            definition.adoption.is_some(),
        );
        audit.stale.retain(|name| !own.contains(&**name));
        volatile.iter().for_each(|name| audit.exempt(name));
        self.audit = audit;
    }

    fn read_bookkeeping(
        &mut self,
        definition: &Definition,
        fields: Fields<'_>,
    ) -> Result<(), Error> {
        self.revision = fields.number(revision_name(definition))?;
        if definition.adoption.is_none() {
            self.timers = Timers::decode(fields)?;
        }
        self.created = fields.time(CREATED)?;
        self.changed = fields.time(CHANGED)?;
        self.removed = fields.time(REMOVED)?;
        self.expires = fields.number(EXPIRES)?;
        let (mut has_map, mut maps) = (false, vec![(CHECKPOINTS, 0), map_name(definition)]);
        maps.dedup();
        for (name, offset) in maps {
            let Some(map) = fields.map(name)? else {
                continue;
            };
            has_map = true;
            for stream in map.0.keys() {
                let sequence =
                    Sequence::new(map.required_number::<i64>(stream)?.saturating_sub(offset));
                let known = self.checkpoints.entry(stream.as_str().into()).or_default();
                *known = sequence.max(*known);
            }
        }
        for (stream, marks) in fields.map(MARKS)?.into_iter().flat_map(|it| it.0) {
            self.marks
                .insert(stream.as_str().into(), Marks::decode(Some(marks)));
        }
        for (place, source) in definition.sources.iter().enumerate() {
            let Some(named) = &source.checkpoint else {
                continue;
            };
            let Some(stored) = fields.number::<i64>(&named.sequence)? else {
                continue;
            };
            let owner = fields.text(&named.stream)?;
            self.unowned.extend(owner.is_none().then_some(place));
            let owner = EntityId::from(owner.unwrap_or(&self.key));
            self.checkpoints.insert(
                owner.clone(),
                Sequence::new(stored.saturating_sub(named.offset)),
            );
            self.owners.insert(place, owner);
        }
        // The engine's own in-row writes always leave the map, and its per-stream writes never do.
        if fields.0.contains_key(KEY) && has_map != (definition.placement == Placement::InRow) {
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

    /// Gives a source's named checkpoint, which was stored without its stream, to `stream`.
    pub(crate) fn set_owner(&mut self, source: usize, stream: &EntityId) {
        self.unowned.remove(&source);
        let stand_in = self.owners.insert(source, stream.clone());
        if let Some(sequence) = stand_in.and_then(|it| self.checkpoints.remove(&it)) {
            self.checkpoints
                .insert(stream.clone(), sequence.max(self.checkpoint(stream)));
        }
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
        if value.is_none() {
            self.audit.kept.clear();
        }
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
        let mut item = self.encode(definition)?;
        self.audit.stale.clear();
        self.timers.held = None;
        if !is_tombstone && self.read_back(definition, &mut item).is_err() {
            self.forget_aliases(definition)?;
            item = self.encode(definition)?;
            self.read_back(definition, &mut item)?;
        }
        Ok(Write::new(self.location.clone(), Action::Put(item)).only_if(guard))
    }

    /// A row that is stored and then does not decode could be neither read nor changed again. What
    /// only comes back different is listed in the item, or it would pass for another build's.
    fn read_back(&self, definition: &Definition, item: &mut Item) -> Result<(), String> {
        let mut stored = item.clone();
        stored.extend(self.location.to_item());
        let value = self.decode_written(definition, stored.clone())?;
        let asked = definition.asked_by(self.value.clone()?.as_ref())?;
        if !asked.keys().eq(definition.asked_by(Some(&value))?.keys()) {
            return Err(format!(
                "row {:?} asks for other timers once it is read back; a timer must go by the row's stored fields, and not by the clock",
                Brief(&self.key)
            ));
        }
        let mut again = Self {
            value: Ok(Some(value)),
            ..Self::absent(self.key.clone(), self.location.clone())
        };
        again.audit_against(definition, stored);
        let names = again.audit.unknown.union(&again.audit.stale);
        let names: Vec<_> = names
            .filter(|it| !it.starts_with("_index"))
            .map(text)
            .collect();
        item.extend((!names.is_empty()).then(|| (VOLATILE.to_owned(), AttributeValue::L(names))));
        Ok(())
    }

    fn decode_written(&self, definition: &Definition, mut item: Item) -> Result<Value, String> {
        item.retain(|name, _| !is_reserved(definition, name));
        let doing = format!("row {:?} could not be read back", Brief(&self.key));
        user_code::run(&doing, || (definition.decode)(item)).map_err(|reason| {
            format!("{reason}; a field that is left out when it is stored needs #[serde(default)]")
        })
    }

    /// A type that does not tell its fields may read a kept attribute as another name for one.
    fn forget_aliases(&mut self, definition: &Definition) -> Result<(), String> {
        let mut own = self.data(definition)?;
        own.extend(self.location.to_item());
        let mut kept = std::mem::take(&mut self.audit.kept);
        kept.retain(|name, value| {
            let mut item = own.clone();
            item.entry(name.clone()).or_insert_with(|| value.clone());
            self.decode_written(definition, item).is_ok()
        });
        self.audit.kept = kept;
        Ok(())
    }

    /// The user's attributes and the index keys: all that a tombstone lacks.
    pub(crate) fn data(&self, definition: &Definition) -> Result<Item, String> {
        Ok(self.encoded(definition, false)?.whole)
    }

    fn encoded(&self, definition: &Definition, with_plain: bool) -> Result<Encoded, String> {
        let Some(value) = self.value.clone()? else {
            return Ok(Encoded::default());
        };
        user_code::run(&format!("storing row {:?}", Brief(&self.key)), || {
            let mut item = (definition.encode)(&value)?;
            let plain = (with_plain && definition.shape.is_some()).then(|| item.clone());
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
            Ok(Encoded { plain, whole: item })
        })
    }

    fn encode(&self, definition: &Definition) -> Result<Item, String> {
        let mut item = self.data(definition)?;
        let mut kept: Vec<_> = self
            .audit
            .kept
            .iter()
            .filter(|(name, _)| !item.contains_key(*name))
            .collect();
        kept.sort_by_key(|(name, _)| *name);
        item.extend(
            kept.iter()
                .map(|&(name, value)| (name.clone(), value.clone())),
        );
        if matches!(self.value, Ok(None)) {
            item.extend(
                definition
                    .adoption
                    .iter()
                    .filter_map(|it| it.tombstone.clone()),
            );
        }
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
                match self.unowned.contains(&place) {
                    true => item.remove(&named.stream),
                    false => item.insert(named.stream.clone(), text(owner.as_str())),
                };
            }
        }
        let (map_name, offset) = map_name(definition);
        let map = checkpoints
            .iter()
            .map(|(stream, sequence)| {
                (
                    stream.to_string(),
                    number(sequence.get().saturating_add(offset)),
                )
            })
            .collect();
        let marks = self
            .marks
            .iter()
            .map(|(stream, marks)| (stream.to_string(), marks.encode()));
        let bookkeeping = [
            (KEY, Some(text(&self.key))),
            (revision_name(definition), self.revision.map(number)),
            (
                MARKS,
                (!self.marks.is_empty()).then(|| AttributeValue::M(marks.collect())),
            ),
            (
                KEPT,
                matches!(self.value, Ok(Some(_)))
                    .then(|| AttributeValue::L(kept.iter().map(|(name, _)| text(*name)).collect())),
            ),
            (
                map_name,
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
        self.timers.encode(definition, &self.key, &mut item)?;
        Ok(item)
    }
}
