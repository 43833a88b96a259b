//! A row's outbox: a head item, and an item for each effect that has not been sent, unless the head
//! holds it.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::sweep::{self, NEVER, Work};
use super::{Fields, item, keys, number, remove, set, text, time, unchanged};
use crate::store::{
    Action, AttributeValue, Condition, Edit, Item, Key, Query, Range, Write, limits,
};
use crate::{Effect, Error, RowId};

const LAST: &str = "_last";
const SENT: &str = "_sent";
const RETIRED: &str = "_retired";
const CLAIM: &str = "_claim";
const ATTEMPTS: &str = "_attempts";
const REASON: &str = "_reason";
const HELD: &str = "_held";
const SKIPPED: &str = "skipped#";
/// With this much in it, a head still takes one read unit.
const MAX_HELD_BYTES: usize = 3_500;
/// With more effects than this a row's next step is likely to follow, and would race with its drainer.
const MAX_CLAIMED: usize = 10;
/// Beyond any real outbox, and far enough from the end of `i64` that counting on cannot overflow.
const MAX_POSITION: i64 = 1 << 62;

/// An effect's id. The projection's version is left out, so that two versions that meet at a
/// cut-over give the same effect the same id.
pub(crate) fn effect_id(projection: &str, row: &str, event_id: &str, ordinal: usize) -> String {
    keys::hex(&keys::digest(&[projection, row, event_id, &ordinal.to_string()])[..16])
}

/// The state of a row's outbox. `retired <= sent <= last`, and none of them needs to be guessed
/// from what a query shows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Head {
    /// The position of the newest effect.
    pub(crate) last: i64,
    /// Effects through this position were delivered or skipped.
    pub(crate) sent: i64,
    /// Effects through this position were deleted as well.
    pub(crate) retired: i64,
    /// When the outbox may next be claimed; `None` if there is nothing to do. A lease, a backoff
    /// and parking are all just a due time.
    pub(crate) due: Option<i64>,
    pub(crate) claim: Option<String>,
    /// Failed attempts at the next effect, and why the last one failed.
    pub(crate) attempts: u32,
    pub(crate) reason: Option<String>,
    /// By position, the effects that have no item of their own.
    pub(crate) held: BTreeMap<i64, Item>,
}

/// The terms on which a transaction claims the idle outboxes that it adds effects to.
#[derive(Clone, Copy)]
pub(crate) struct Lease<'a> {
    pub(crate) token: &'a str,
    pub(crate) until: i64,
}

impl Head {
    pub(crate) fn decode(item: Option<&Item>) -> Result<Self, Error> {
        let Some(fields) = item.map(Fields) else {
            return Ok(Self::default());
        };
        let head = Self {
            last: fields.required_number(LAST)?,
            sent: fields.number(SENT)?.unwrap_or(0),
            retired: fields.number(RETIRED)?.unwrap_or(0),
            due: fields.number(sweep::DUE)?,
            claim: fields.text(CLAIM)?.map(str::to_owned),
            attempts: fields.number(ATTEMPTS)?.unwrap_or(0),
            reason: fields.text(REASON)?.map(str::to_owned),
            held: fields
                .map(HELD)?
                .iter()
                .flat_map(|it| it.0)
                .filter_map(held_effect)
                .collect(),
        };
        if ![0, head.retired, head.sent, head.last, MAX_POSITION].is_sorted() {
            return Err(fields.invalid(SENT, "a position from \"_retired\" through \"_last\""));
        }
        Ok(head)
    }

    pub(crate) fn owner(item: &Item) -> Result<RowId, Error> {
        let fields = Fields(item);
        let (name, key) = (
            fields.required_text("_projection")?,
            fields.required_text("_key")?,
        );
        Ok(RowId::new(name, fields.required_number("_version")?, key))
    }

    pub(crate) fn is_due(&self, now: Timestamp) -> bool {
        self.due.is_some_and(|due| due <= now.as_millisecond())
    }

    fn is_idle(&self) -> bool {
        self.due.is_none() && self.claim.is_none() && self.retired == self.last
    }

    /// Whether no effect is left that has an item to delete.
    pub(crate) fn holds_the_rest(&self) -> bool {
        (self.retired + 1..=self.last).all(|position| self.held.contains_key(&position))
    }

    pub(crate) fn is_parked(&self) -> bool {
        self.due == Some(NEVER)
    }
}

/// The requests on one row's outbox.
#[derive(Clone, Debug)]
pub(crate) struct Outbox {
    pub(crate) row: RowId,
    table: Option<String>,
    partition: String,
}

impl Outbox {
    pub(crate) fn new(row: RowId, table: Option<String>) -> Self {
        Self {
            partition: keys::row_partition(&row.projection, row.version, &row.key),
            row,
            table,
        }
    }

    fn key(&self, sort: String) -> Key {
        keys::key(self.partition.clone(), sort).in_table(self.table.clone())
    }

    pub(crate) fn head_key(&self) -> Key {
        self.key("outbox".to_owned())
    }

    pub(crate) fn effect_key(&self, position: i64) -> Key {
        self.key(effect_sort(position))
    }

    fn update(&self, edits: Vec<Edit>, condition: Condition) -> Write {
        Write::new(self.head_key(), Action::Update(edits)).only_if(condition)
    }

    /// Adds `effects`, which follow on from `read`, and gives the head as that leaves it. A claim or a
    /// backoff stays. With a `lease`, an idle outbox is claimed, and its head holds small effects.
    pub(crate) fn add(
        &self,
        read: &Head,
        effects: &[Effect],
        lease: Option<Lease<'_>>,
        now: Timestamp,
    ) -> (Vec<Write>, Head) {
        let mut head = read.clone();
        head.last += effects.len() as i64;
        let (mut edits, mut guards) = (
            self.extension(head.last),
            vec![unchanged(LAST, (read.last > 0).then(|| number(read.last)))],
        );
        let mut items: Vec<_> = effects.iter().map(|it| (it.position, encode(it))).collect();
        let is_small = items
            .iter()
            .map(|(_, it)| limits::item_size(it))
            .sum::<usize>()
            <= MAX_HELD_BYTES;
        match lease.filter(|_| read.is_idle() && (is_small || items.len() <= MAX_CLAIMED)) {
            None => {
                head.due.get_or_insert(now.as_millisecond());
                edits.push(Edit::SetIfAbsent(
                    sweep::DUE.into(),
                    number(now.as_millisecond()),
                ));
            }
            Some(Lease { token, until }) => {
                (head.claim, head.due) = (Some(token.to_owned()), Some(until));
                edits.extend([set(CLAIM, text(token)), set(sweep::DUE, number(until))]);
                guards.push(Condition::Absent(sweep::DUE.into()));
                if is_small {
                    head.held = items.drain(..).collect();
                    let held = head
                        .held
                        .iter()
                        .map(|(at, it)| (at.to_string(), AttributeValue::M(it.clone())));
                    edits.push(set(HELD, AttributeValue::M(held.collect())));
                }
            }
        }
        let puts = items
            .into_iter()
            .map(|(at, item)| Write::new(self.effect_key(at), Action::Put(item)));
        (
            std::iter::once(self.update(edits, Condition::All(guards)))
                .chain(puts)
                .collect(),
            head,
        )
    }

    fn extension(&self, to: i64) -> Vec<Edit> {
        vec![
            set("_projection", text(&self.row.projection)),
            set("_version", number(self.row.version)),
            set("_key", text(&self.row.key)),
            set(LAST, number(to)),
            Edit::SetIfAbsent(SENT.into(), number(0)),
            set(sweep::SHARD, text(Work::Effects.shard(&self.partition))),
        ]
    }

    pub(crate) fn decode(&self, item: &Item) -> Result<Effect, Error> {
        let fields = Fields(item);
        Ok(Effect {
            id: fields.required_text("_id")?,
            row: self.row.clone(),
            position: fields.required_number("_position")?,
            event_id: fields.required_text("_event")?,
            traceparent: fields.text("_traceparent")?.map(str::to_owned),
            timer: fields.text("_timer")?.map(str::to_owned),
            carried: fields.text("_metadata")?.map(str::to_owned),
            destination: fields.required_text("_destination")?,
            body: fields.required_text("_body")?,
            stored: fields.time("_stored")?.unwrap_or_default(),
        })
    }

    /// The effects after `sent`.
    pub(crate) fn unsent(&self, sent: i64) -> Query {
        Query {
            table: self.table.clone(),
            range: Range::Between(
                effect_sort(sent.saturating_add(1)).into(),
                effect_sort(i64::MAX).into(),
            ),
            ..Query::new(keys::PARTITION, &self.partition, keys::SORT)
        }
    }

    /// Takes the outbox if it is due and free. A claim whose reply was lost can be made again.
    pub(crate) fn claim(&self, token: &str, now: Timestamp, until: i64) -> Write {
        let due = Condition::AtMost(sweep::DUE.into(), now.as_millisecond());
        let free = Condition::All(vec![due, Condition::Absent(CLAIM.into())]);
        self.update(
            vec![set(CLAIM, text(token)), set(sweep::DUE, number(until))],
            Condition::Any(vec![free, held(token)]),
        )
    }

    /// Records delivery, under whatever claim the outbox now has: what was delivered stays delivered.
    /// If `read` was backed off or parked for a failure, that was of an effect which is now sent.
    pub(crate) fn record(&self, sent: i64, retired: i64, read: &Head, now: Timestamp) -> Write {
        let mut edits = vec![
            set(SENT, number(sent)),
            set(RETIRED, number(retired)),
            remove(ATTEMPTS),
            remove(REASON),
        ];
        let mut guards = vec![
            Condition::AtMost(SENT.into(), sent - 1),
            unchanged(CLAIM, read.claim.as_deref().map(text)),
        ];
        if read
            .held
            .last_key_value()
            .is_some_and(|(last, _)| *last <= sent)
        {
            edits.push(remove(HELD));
        }
        match (&read.claim, &read.reason) {
            (Some(_), _) => {}
            (None, Some(_)) => edits.push(set(sweep::DUE, number(now.as_millisecond()))),
            (None, None) => guards.push(Condition::Absent(REASON.into())),
        }
        self.update(edits, Condition::All(guards))
    }

    /// Records that all through `last` is sent and deleted, and leaves the sweep, unless effects were added.
    pub(crate) fn finish(&self, token: &str, last: i64) -> Write {
        let edits = vec![
            set(SENT, number(last)),
            set(RETIRED, number(last)),
            remove(HELD),
            remove(ATTEMPTS),
            remove(REASON),
            remove(CLAIM),
            remove(sweep::SHARD),
            remove(sweep::DUE),
        ];
        self.update(
            edits,
            Condition::All(vec![
                held(token),
                Condition::Equal(LAST.into(), number(last)),
            ]),
        )
    }

    /// Gives the outbox back with work left, which is due at once.
    pub(crate) fn release(&self, token: &str, now: Timestamp) -> Write {
        let due = set(sweep::DUE, number(now.as_millisecond()));
        self.update(vec![remove(CLAIM), due], held(token))
    }

    /// Gives the outbox back with one more failed attempt at the next effect of `head`, unless
    /// another drainer has delivered that meanwhile.
    pub(crate) fn fail(&self, token: &str, head: &Head, due: i64, reason: &str) -> Write {
        let edits = vec![
            remove(CLAIM),
            set(sweep::DUE, number(due)),
            set(ATTEMPTS, number(head.attempts.saturating_add(1))),
            set(REASON, text(reason)),
        ];
        let unsent = Condition::Equal(SENT.into(), number(head.sent));
        self.update(edits, Condition::All(vec![held(token), unsent]))
    }

    /// Makes an outbox that is as it was read free and due, with fresh attempts. With `skip`,
    /// its next effect counts as sent.
    pub(crate) fn revive(&self, read: &Head, due: i64, skip: bool) -> Write {
        let mut edits = vec![
            set(sweep::DUE, number(due)),
            remove(CLAIM),
            remove(ATTEMPTS),
            remove(REASON),
        ];
        if skip {
            edits.push(set(SENT, number(read.sent + 1)));
        }
        let guards = vec![
            unchanged(CLAIM, read.claim.as_deref().map(text)),
            Condition::Equal(SENT.into(), number(read.sent)),
            unchanged(sweep::DUE, read.due.map(number)),
        ];
        self.update(edits, Condition::All(guards))
    }

    /// Keeps a skipped effect for the record, out of the way of the drain.
    pub(crate) fn keep_skipped(&self, effect: &Effect) -> Write {
        Write::new(
            self.key(format!("{SKIPPED}{:019}", effect.position)),
            Action::Put(encode(effect)),
        )
    }

    /// The copies of the skipped effects.
    pub(crate) fn skipped(&self) -> Query {
        Query {
            range: Range::Prefix(SKIPPED.to_owned()),
            ..self.unsent(0)
        }
    }
}

fn encode(effect: &Effect) -> Item {
    let mut body = item([
        ("_id", text(&effect.id)),
        ("_position", number(effect.position)),
        ("_event", text(&effect.event_id)),
        ("_destination", text(&effect.destination)),
        ("_body", text(&effect.body)),
        ("_stored", time(effect.stored)),
    ]);
    for (name, value) in [
        ("_traceparent", &effect.traceparent),
        ("_timer", &effect.timer),
        ("_metadata", &effect.carried),
    ] {
        body.extend(value.iter().map(|value| (name.to_owned(), text(value))));
    }
    body
}

/// One in another form is left out, and is then reported as missing.
fn held_effect((position, effect): (&String, &AttributeValue)) -> Option<(i64, Item)> {
    match effect {
        AttributeValue::M(item) => Some((position.parse().ok()?, item.clone())),
        _ => None,
    }
}

pub(crate) fn is_effect(key: &Key) -> bool {
    keys::sort_text(key).starts_with("effect#")
}

fn held(token: &str) -> Condition {
    Condition::Equal(CLAIM.into(), text(token))
}

/// Padded, because string keys sort `10` before `9`.
fn effect_sort(position: i64) -> String {
    format!("effect#{position:019}")
}
