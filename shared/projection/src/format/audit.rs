//! How a stored row departs from what this build would store for the same value.

use std::collections::BTreeSet;

use crate::store::{AttributeValue, Item};

/// The names of the attributes that the engine carries along for somebody else. Every row that the
/// engine writes has it, so any further attribute there is the work of another build.
pub(crate) const KEPT: &str = "_kept";

/// The names of the attributes that the writer itself would not get back from the row's value.
pub(crate) const VOLATILE: &str = "_volatile";

pub(super) fn names(list: Option<&AttributeValue>) -> Vec<String> {
    let names = list.cloned().map(serde_dynamo::from_attribute_value);
    names.and_then(Result::ok).unwrap_or_default()
}

#[derive(Clone, Default)]
pub(crate) struct Audit {
    /// Attributes that nothing here knows, and that no event is known to change.
    pub(crate) kept: Item,
    /// Attributes that another build wrote, or that hold something which it wrote.
    pub(crate) unknown: BTreeSet<String>,
    /// Index keys and shaped attributes that are not what this build gives the row.
    pub(crate) stale: BTreeSet<String>,
}

/// A row's value in the forms that it takes on its way to being stored.
#[derive(Default)]
pub(super) struct Encoded {
    /// As the row's type gives it, if a `shape` hook then edits it.
    pub(super) plain: Option<Item>,
    /// With the `shape` hook's edits and the index keys.
    pub(super) whole: Item,
}

impl Audit {
    /// `stored` is without the keys and the bookkeeping. `known` names what the build reads or
    /// writes though it is not in `fresh`. `listed` is the row's [`KEPT`].
    pub(super) fn new(
        stored: Item,
        fresh: &Encoded,
        known: &BTreeSet<&str>,
        listed: Option<&AttributeValue>,
        is_adopted: bool,
    ) -> Self {
        let mut audit = Self::default();
        let is_index_key = |name: &str| name.starts_with("_index");
        let is_derived = |name: &&String| match &fresh.plain {
            _ if is_index_key(name) => known.contains(name.as_str()),
            Some(plain) => plain.get(*name) != fresh.whole.get(*name),
            None => false,
        };
        for name in fresh.whole.keys().chain(stored.keys()).filter(is_derived) {
            if !are_same(stored.get(name), fresh.whole.get(name)) {
                audit.stale.insert(name.clone());
            }
        }
        let is_listed = |name: &str| match listed {
            Some(AttributeValue::L(names)) => names
                .iter()
                .any(|it| matches!(it, AttributeValue::S(it) if it == name)),
            _ => true,
        };
        let mut unknown = BTreeSet::new();
        for (name, value) in stored {
            match fresh.whole.get(&name) {
                Some(fresh) if listed.is_some() && !is_within(&value, fresh) => {
                    unknown.insert(name);
                }
                Some(_) => {}
                None if known.contains(name.as_str()) => {}
                None if is_adopted || is_index_key(&name) || is_listed(&name) => {
                    drop(audit.kept.insert(name, value))
                }
                None if matches!(value, AttributeValue::Null(_)) => {}
                None => {
                    unknown.insert(name);
                }
            }
        }
        Self { unknown, ..audit }
    }

    pub(super) fn exempt(&mut self, name: &str) {
        self.kept.remove(name);
        self.unknown.remove(name);
        self.stale.remove(name);
    }
}

/// Whether every field of `stored`, however deep, is still there in `fresh`.
fn is_within(stored: &AttributeValue, fresh: &AttributeValue) -> bool {
    use AttributeValue::{L, M, Null};
    match (stored, fresh) {
        (M(stored), M(fresh)) => stored.iter().all(|(name, value)| {
            fresh
                .get(name)
                .map_or(matches!(value, Null(_)), |fresh| is_within(value, fresh))
        }),
        // A set may come back in another order.
        (L(stored), L(fresh)) => (0..).zip(stored).all(|(place, value)| {
            fresh
                .get(place)
                .into_iter()
                .chain(fresh)
                .any(|fresh: &AttributeValue| is_within(value, fresh))
        }),
        _ => true,
    }
}

/// DynamoDB spells numbers its own way, and keeps sets in no order.
fn are_same(stored: Option<&AttributeValue>, fresh: Option<&AttributeValue>) -> bool {
    use AttributeValue::{Bs, L, M, N, Ns, Ss};
    let number = |text: &String| text.parse::<f64>().ok().map(f64::to_bits);
    match (stored, fresh) {
        (Some(N(a)), Some(N(b))) => number(a) == number(b),
        (Some(Ns(a)), Some(Ns(b))) => {
            BTreeSet::from_iter(a.iter().map(number)) == b.iter().map(number).collect()
        }
        (Some(Ss(a)), Some(Ss(b))) => BTreeSet::from_iter(a) == BTreeSet::from_iter(b),
        (Some(Bs(a)), Some(Bs(b))) => BTreeSet::from_iter(a) == BTreeSet::from_iter(b),
        (Some(L(a)), Some(L(b))) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_same(Some(a), Some(b)))
        }
        (Some(M(a)), Some(M(b))) => {
            a.len() == b.len() && a.iter().all(|(name, a)| are_same(Some(a), b.get(name)))
        }
        _ => stored == fresh,
    }
}
