//! What an erasure makes of one event. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldstream_log::{DomainEvent, Erasure, Event, NewEvent};
use serde_json::json;
use serde_json::value::RawValue;

use crate::definition::Vocabulary;
use crate::{Application, user_code};

/// The payload that an event gets if the application cannot read it.
const BLANK: &[u8] = br#""erased""#;

/// An event that was upcast, as the application's enum encodes it before and after the redaction.
enum Encodings {
    UnknownType,
    Impersonal,
    Personal { before: NewEvent, after: NewEvent },
}

pub(crate) struct Redaction {
    pub(crate) vocabulary: Vocabulary,
    redact: Box<Redact>,
}

type Redact = dyn Fn(&Event) -> Result<Encodings, String> + Send + Sync;

/// What an erasure does with a stored event.
#[derive(Default)]
pub(super) struct Redacted {
    /// The event to store in its place, unless it stays as it is.
    pub(super) event: Option<Event>,
    /// Whether it is of a kind that holds personal data, even if that is gone already.
    pub(super) is_personal: bool,
    /// What in it is kept because the application does not know it.
    pub(super) unknown: BTreeSet<String>,
}

impl Application {
    /// Says what is personal in the events of one entity type, for [`Engine::erase`](crate::Engine::erase).
    ///
    /// `redact` gives the event without its personal data, or `None` if events of its type hold none.
    /// It must be pure, keep the event's type, and change nothing when it is repeated.
    ///
    /// ```
    /// # use foldstream_projection::declare::Application;
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// enum MemberEvent {
    ///     #[serde(rename = "member:joined")]
    ///     Joined { name: String, plan: String },
    ///     #[serde(rename = "member:left")]
    ///     Left,
    /// }
    /// # impl foldstream_log::DomainEvent for MemberEvent { const ENTITY_TYPE: &'static str = "member"; }
    ///
    /// let application = Application::new().redact(|event| match event {
    ///     MemberEvent::Joined { plan, .. } => Some(MemberEvent::Joined { name: String::new(), plan }),
    ///     MemberEvent::Left => None,
    /// });
    /// assert!(application.redacts("member"));
    /// ```
    pub fn redact<E: DomainEvent>(
        mut self,
        redact: impl Fn(E) -> Option<E> + Send + Sync + 'static,
    ) -> Self {
        let encode = |event: &E| NewEvent::encode(event).map_err(|error| error.to_string());
        let redact = move |event: &Event| {
            let Some(decoded) = event.decode::<E>().map_err(|error| error.to_string())? else {
                return Ok(Encodings::UnknownType);
            };
            let before = encode(&decoded);
            Ok(match redact(decoded) {
                None => Encodings::Impersonal,
                Some(after) => Encodings::Personal {
                    before: before?,
                    after: encode(&after)?,
                },
            })
        };
        let redaction = Redaction {
            vocabulary: Vocabulary::of::<E>(),
            redact: Box::new(redact),
        };
        self.redactions.insert(E::ENTITY_TYPE, Arc::new(redaction));
        self
    }

    /// Whether it has a [redaction](Self::redact) for this entity type.
    pub fn redacts(&self, entity_type: &str) -> bool {
        self.redactions.contains_key(entity_type)
    }

    /// Whether some erasure would change the event.
    pub(crate) fn may_be_erased(&self, event: &Event) -> bool {
        if !self.redacts(&event.entity_type) {
            return false;
        }
        let mut widest = Erasure::new(&event.entity_id, Default::default(), event.sequence);
        (widest.principal, widest.unreadable) = (true, true);
        !self
            .redacted(event, &widest)
            .is_ok_and(|it| it.event.is_none())
    }

    /// The error says why the event cannot be redacted.
    pub(super) fn redacted(&self, stored: &Event, erasure: &Erasure) -> Result<Redacted, String> {
        if !erasure.covers(stored) {
            return Ok(Redacted::default());
        }
        let Some(redaction) = self.redactions.get(&*stored.entity_type) else {
            return Err(format!(
                "the application does not say what is personal in {:?} events; add `.redact(..)`",
                stored.entity_type
            ));
        };
        let (mut event, mut redacted) = (stored.clone(), Redacted::default());
        let upcast = user_code::run("reading it", || {
            let upcast = self
                .upcasters
                .apply(stored.clone())
                .map_err(|error| error.to_string())?;
            (redaction.vocabulary.check)(&upcast).map(|()| upcast)
        });
        let encodings = upcast
            .as_ref()
            .map(|it| user_code::run("redacting it", || (redaction.redact)(it)));
        match (encodings, &upcast) {
            _ if stored.payload == BLANK => redacted.is_personal = true,
            (Err(_) | Ok(Ok(Encodings::UnknownType)), _) if erasure.unreadable => {
                (event.payload, redacted.is_personal) = (BLANK.to_vec(), true);
            }
            (Err(reason), _) | (_, Err(reason)) => {
                return Err(format!(
                    "{reason}; mend the code, or add --unreadable to erase its whole payload"
                ));
            }
            (Ok(Err(reason)), _) => return Err(reason),
            (Ok(Ok(Encodings::Impersonal)), Ok(upcast)) if upcast.version != stored.version => {
                redacted.unknown.insert(format!(
                    "whatever the upcaster drops from version {} of {:?}",
                    stored.version, stored.event_type
                ));
            }
            (Ok(Ok(Encodings::Impersonal)), _) => {}
            (Ok(Ok(Encodings::UnknownType)), _) => {
                redacted
                    .unknown
                    .insert(format!("events of type {:?}", stored.event_type));
            }
            (Ok(Ok(Encodings::Personal { before, after })), Ok(upcast)) => {
                if before.event_type != after.event_type {
                    return Err(format!(
                        "the redaction turns it into a {:?}",
                        after.event_type
                    ));
                }
                // An old version is stored upcast, since what its upcaster drops may be personal.
                event = upcast.clone();
                if let Some(payload) = patched(&upcast.payload, &before.payload, &after.payload) {
                    event.payload = payload.into_bytes();
                    redaction.check_settled(&event)?;
                }
                let fields =
                    unknown_fields(&event.payload, &before.payload, &after.payload).into_iter();
                let name = |field| format!("the field {field:?} of {:?}", stored.event_type);
                (redacted.unknown, redacted.is_personal) = (fields.map(name).collect(), true);
            }
        }
        if erasure.principal {
            (event.metadata.principal_id, event.metadata.address) = (None, None);
            redacted.is_personal = true;
        }
        redacted.event = (event != *stored).then_some(event);
        Ok(redacted)
    }
}

impl Redaction {
    /// An erasure may be repeated, and knows that it is done only when nothing changes any more.
    fn check_settled(&self, redacted: &Event) -> Result<(), String> {
        match user_code::run("reading it once it is redacted", || (self.redact)(redacted))? {
            Encodings::Personal { before, after }
                if patched(&redacted.payload, &before.payload, &after.payload).is_some() =>
            {
                Err("the redaction changes it again when it is repeated".to_owned())
            }
            _ => Ok(()),
        }
    }
}

type Members<'a> = BTreeMap<String, &'a RawValue>;

fn members(json: &[u8]) -> Option<Members<'_>> {
    serde_json::from_slice(json).ok()
}

/// `stored` with the changes that lead from `before` to `after`, if there are any. Whatever else it
/// holds keeps its text: digits that the application's types would round, and fields that they lack.
fn patched(stored: &[u8], before: &[u8], after: &[u8]) -> Option<String> {
    if before == after {
        return None;
    }
    let whole = || Some(String::from_utf8_lossy(after).into_owned());
    let (Some(stored), Some(before), Some(after)) =
        (members(stored), members(before), members(after))
    else {
        return whole();
    };
    let text = |(name, value): (&String, &&RawValue)| (name.clone(), value.get().to_owned());
    let mut result: BTreeMap<_, _> = stored.iter().map(text).collect();
    let mut has_changed = false;
    for name in BTreeSet::from_iter(before.keys().chain(after.keys())) {
        let [old, new, own] = [&before, &after, &stored].map(|it| it.get(name).map(|it| it.get()));
        let value = match (old, new) {
            (Some(old), Some(new)) => match patched(
                own.unwrap_or(old).as_bytes(),
                old.as_bytes(),
                new.as_bytes(),
            ) {
                None => continue,
                changed => changed,
            },
            _ => new.map(str::to_owned),
        };
        // The field was read from under another name, which must go with it.
        if old.is_some() && own.is_none() && stored.keys().any(|it| !before.contains_key(it)) {
            return whole();
        }
        has_changed = true;
        match value {
            Some(value) => result.insert(name.clone(), value),
            None => result.remove(name),
        };
    }
    let members = result
        .iter()
        .map(|(name, value)| format!("{}:{value}", json!(name)));
    has_changed.then(|| format!("{{{}}}", Vec::from_iter(members).join(",")))
}

/// The paths of the fields that are stored, and that the application's type neither reads nor writes.
fn unknown_fields(stored: &[u8], before: &[u8], after: &[u8]) -> Vec<String> {
    let [stored, before, after] = [stored, before, after].map(|it| members(it).unwrap_or_default());
    let mut unknown = Vec::new();
    for (name, value) in stored.into_iter().filter(|(_, it)| it.get() != "null") {
        let [old, new] = [&before, &after].map(|it| it.get(&name).map(|it| it.get().as_bytes()));
        match old.or(new).zip(new.or(old)) {
            None => unknown.push(name),
            Some((old, new)) => {
                let inner = unknown_fields(value.get().as_bytes(), old, new);
                unknown.extend(inner.iter().map(|it| format!("{name}.{it}")));
            }
        }
    }
    unknown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_that_the_application_lacks_is_named_at_any_depth() {
        let (stored, known) = (
            br#"{"fax":1,"to":{"city":"","phone":2}}"#,
            br#"{"to":{"city":""}}"#,
        );
        assert_eq!(unknown_fields(stored, known, known), ["fax", "to.phone"]);
    }

    #[test]
    fn a_patch_changes_only_what_the_redaction_changed() {
        for (stored, before, after, expected) in [
            (
                r#"{"name":"Ada","price":1.10,"n":12345678901234567890123}"#,
                r#"{"name":"Ada","price":1.1}"#,
                r#"{"name":"","price":1.1}"#,
                Some(r#"{"n":12345678901234567890123,"name":"","price":1.10}"#),
            ),
            (
                r#"{"to":{"street":"Elm","zone":1.0}}"#,
                r#"{"to":{"street":"Elm"}}"#,
                r#"{"to":{}}"#,
                Some(r#"{"to":{"zone":1.0}}"#),
            ),
            (
                r#"{"fullName":"Ada"}"#,
                r#"{"name":"Ada"}"#,
                r#"{"name":""}"#,
                Some(r#"{"name":""}"#),
            ),
            (
                r#"["Ada",1]"#,
                r#"["Ada",1]"#,
                r#"["",1]"#,
                Some(r#"["",1]"#),
            ),
            (
                r#"{"a":1,"b":2}"#,
                r#"{"a":1,"b":2}"#,
                r#"{"b":2,"a":1}"#,
                None,
            ),
        ] {
            let patched = patched(stored.as_bytes(), before.as_bytes(), after.as_bytes());
            assert_eq!(patched.as_deref(), expected);
        }
    }
}
