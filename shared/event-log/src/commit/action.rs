//! The actions of a DynamoDB transaction, free of the SDK.
//!
//! Every back end measures a commit in this form, so that what fits one fits all.

use std::borrow::Cow;

use jiff::Timestamp;

use crate::commit::once::{LAST_IDLE_SK, Marker, marker_partition, marker_sort_key};
use crate::commit::writes::{SnapshotWrite, StreamWrite};
use crate::stream::seal;
use crate::{EntityId, Event, Fence};

pub(crate) const MANIFEST_PK: &str = "SYSTEM#FEATURES";
const REBUILD_PK: &str = "SYSTEM#REBUILD";
pub(crate) const HEAD_SK: i64 = -1;
pub(crate) const SNAPSHOT_SK: i64 = 0;

/// The checks of the manifest and of the rebuild lock, which open every transaction.
pub(crate) const CONTROL_ACTIONS: usize = 2;

/// The one attribute name that expressions cannot spell out, and its placeholder.
pub(crate) const TTL_NAME: (&str, &str) = ("#ttl", "ttl");

#[derive(Clone, Debug)]
pub(crate) enum Value<'a> {
    S(Cow<'a, str>),
    N(i64),
}

pub(crate) type Attributes<'a> = Vec<(&'static str, Value<'a>)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// A check of a control item, of which the budget counts only the key.
    Control,
    Check,
    Put,
    Update(&'static str),
}

#[derive(Clone, Debug)]
pub(crate) struct Action<'a> {
    pub(crate) operation: Operation,
    /// The item of a put, else the key.
    pub(crate) attributes: Attributes<'a>,
    /// Empty for none.
    pub(crate) condition: &'static str,
    pub(crate) values: Vec<(&'static str, i64)>,
    /// In a commit, the stream to which the item belongs.
    pub(crate) stream: Option<&'a EntityId>,
}

impl<'a> Action<'a> {
    pub(crate) fn new(
        operation: Operation,
        pk: impl Into<Cow<'a, str>>,
        sk: i64,
        condition: &'static str,
    ) -> Self {
        let attributes = vec![("pk", Value::S(pk.into())), ("sk", Value::N(sk))];
        Self {
            operation,
            attributes,
            condition,
            values: Vec::new(),
            stream: None,
        }
    }

    pub(crate) fn of(mut self, stream: &'a EntityId) -> Self {
        self.stream = Some(stream);
        self
    }

    /// What an error calls the item, if it is one that can grow too large.
    pub(crate) fn name(&self) -> String {
        match self.attributes.get(1) {
            Some((_, Value::N(sequence @ 1..))) => format!("event {sequence}"),
            _ => "the snapshot".to_owned(),
        }
    }

    pub(crate) fn bind(mut self, placeholder: &'static str, value: i64) -> Self {
        self.values.push((placeholder, value));
        self
    }

    pub(crate) fn text(mut self, name: &'static str, value: impl Into<Cow<'a, str>>) -> Self {
        self.attributes.push((name, Value::S(value.into())));
        self
    }

    pub(crate) fn number(mut self, name: &'static str, value: impl Into<Option<i64>>) -> Self {
        self.attributes
            .extend(value.into().map(|value| (name, Value::N(value))));
        self
    }

    pub(crate) fn manifest_check(version: i64) -> Self {
        let condition = "attribute_not_exists(pk) OR version = :v";
        Self::new(Operation::Control, MANIFEST_PK, 0, condition).bind(":v", version)
    }

    pub(crate) fn rebuild_check() -> Self {
        Self::new(
            Operation::Control,
            REBUILD_PK,
            0,
            "attribute_not_exists(pk)",
        )
    }

    pub(crate) fn head_update(stream: &StreamWrite<'a>, ttl: Option<i64>) -> Self {
        let previous = stream.first.previous().get();
        let update = match ttl {
            None => "SET head = :last",
            Some(_) => "SET head = :last, #ttl = :t",
        };
        let condition = match (previous, ttl) {
            (0, _) => "attribute_not_exists(head)",
            (_, None) => "head = :prev",
            (_, Some(_)) => "head = :prev AND (attribute_not_exists(#ttl) OR #ttl <= :t)",
        };
        let last = if stream.seals {
            seal::stored_head(stream.last)
        } else {
            stream.last.get()
        };
        let mut action = Self::new(
            Operation::Update(update),
            stream.id.as_str(),
            HEAD_SK,
            condition,
        )
        .bind(":last", last);
        action
            .values
            .extend((previous > 0).then_some((":prev", previous)));
        action.values.extend(ttl.map(|ttl| (":t", ttl)));
        action
    }

    pub(crate) fn event_put(event: &'a Event, payload: &'a str, ttl: Option<i64>) -> Self {
        let (pk, sk) = (event.entity_id.as_str(), event.sequence.get());
        Self::new(Operation::Put, pk, sk, "attribute_not_exists(sk)")
            .text("type", &event.event_type)
            .number("version", event.version)
            .text("entityType", &event.entity_type)
            .text("payload", payload)
            .text("metadata", event.metadata.to_json())
            .number("ttl", ttl)
    }

    /// The put of a snapshot that must be the next in the stream's chain of counters.
    pub(crate) fn snapshot_put(snapshot: &SnapshotWrite<'a>, ttl: Option<i64>) -> Self {
        let put = |condition| Self::snapshot_put_if(snapshot, ttl, condition);
        match snapshot.counter {
            ..=1 => put("attribute_not_exists(seq)"),
            counter => put("seq = :seq").bind(":seq", counter - 1),
        }
    }

    pub(crate) fn snapshot_put_if(
        snapshot: &SnapshotWrite<'a>,
        ttl: Option<i64>,
        condition: &'static str,
    ) -> Self {
        Self::new(Operation::Put, snapshot.id.as_str(), SNAPSHOT_SK, condition)
            .number("seq", snapshot.counter)
            .number("eventSeq", snapshot.event_sequence.get())
            .text("entityType", snapshot.entity_type)
            .text("payload", snapshot.payload)
            .number("ttl", ttl)
    }

    pub(crate) fn fence_check(fence: &'a Fence, is_sealed: bool) -> Self {
        let check = |when| Self::new(Operation::Check, fence.entity_id.as_str(), HEAD_SK, when);
        match fence.head.get() {
            0 => check("attribute_not_exists(head)"),
            _ if is_sealed => check("head = :head").bind(":head", seal::stored_head(fence.head)),
            head => check("head = :head").bind(":head", head),
        }
    }

    pub(crate) fn names_ttl(&self) -> bool {
        self.condition.contains(TTL_NAME.0)
            || matches!(self.operation, Operation::Update(update) if update.contains(TTL_NAME.0))
    }

    /// The bytes that the action counts for in the budget. evt's format fixes this measure.
    pub(crate) fn size(&self) -> usize {
        let attributes = self.attributes.iter().map(|(name, value)| match value {
            Value::S(text) => name.len() + text.len(),
            Value::N(number) => name.len() + digits(*number),
        });
        let attributes: usize = attributes.sum();
        let update = match self.operation {
            Operation::Control | Operation::Put => return attributes,
            Operation::Check => "",
            Operation::Update(update) => update,
        };
        let names = if self.names_ttl() {
            TTL_NAME.0.len() + TTL_NAME.1.len()
        } else {
            0
        };
        let values: usize = self
            .values
            .iter()
            .map(|(name, n)| name.len() + digits(*n))
            .sum();
        attributes + update.len() + self.condition.len() + names + values
    }
}

impl<'a> Marker<'a> {
    /// The marker's put. A command without events does not move the head, by which a rekey
    /// notices new writes. So it also puts an item at a fixed key, which the rekey checks too.
    pub(crate) fn actions(&self, now: Timestamp) -> impl Iterator<Item = Action<'a>> + use<'a> {
        let put = |sk, condition| {
            Action::new(Operation::Put, marker_partition(self.id), sk, condition)
                .text("entityId", self.id.as_str())
                .text("commandId", &self.once.command_id)
                .number("sequence", self.head.get())
                .number("ttl", self.once.expiry(now))
                .of(self.id)
        };
        let sk = marker_sort_key(&self.once.command_id);
        let mut marker = put(sk, "attribute_not_exists(pk) OR #ttl <= :now");
        if let Some(fingerprint) = &self.once.fingerprint {
            marker = marker.text("fingerprint", fingerprint);
        }
        std::iter::once(marker.bind(":now", now.as_second()))
            .chain(self.is_idle.then(|| put(LAST_IDLE_SK, "")))
    }
}

fn digits(number: i64) -> usize {
    let sign = usize::from(number < 0);
    sign + 1 + number.unsigned_abs().checked_ilog10().unwrap_or(0) as usize
}
