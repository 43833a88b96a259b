//! What a build declares, in the catalog's terms.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::Times;
use crate::definition::Definition;
use crate::format::catalog::{ANY_TYPE, Entry, Layout, Lineage};
use crate::format::{keys, row};
use crate::{Application, Consumer, Feed, Placement};

/// What a refused change would do. An application can [accept](Application::accept) it for one version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Risk {
    /// The version causes effects for a time in which effects have been caused already.
    RepeatedEffects,
    /// The version is removed, or its window narrowed, and no other causes the effects still to come.
    Removal,
    /// The version now folds this event type, and its rows lack the ones that it has passed over.
    MissedEvents(&'static str),
    /// The version passes over this event type, or entity type, which it used to fold.
    IgnoredEvents(&'static str),
    /// Stored attributes and index keys that this build does not know are erased.
    LostAttributes,
    /// The version keeps its rows where another has, or keeps them in another way than it did.
    ReusedRows,
    /// The version lacks this timer, and those that rows are waiting for never fire.
    LostTimers(&'static str),
}

pub(crate) struct Build {
    pub(crate) versions: Vec<Declared>,
    /// The same for builds whose declarations are the same.
    pub(crate) fingerprint: String,
    accepted: BTreeSet<(String, Risk)>,
    /// For counting what a refused change would do, on a dry run.
    pub(crate) accepts_all: bool,
    pub(crate) shared_as: Option<String>,
}

pub(crate) struct Declared {
    pub(crate) consumer: Consumer,
    pub(crate) name: String,
    pub(crate) version: u32,
    pub(crate) from_queue: bool,
    pub(crate) layout: Layout,
    /// The event types of each entity type.
    pub(crate) sources: BTreeMap<String, BTreeSet<String>>,
    pub(crate) fields: BTreeSet<String>,
    pub(crate) indexes: BTreeMap<String, String>,
    pub(crate) timers: BTreeSet<String>,
    pub(crate) has_effects: bool,
    pub(crate) window: Times,
}

impl Declared {
    fn new(feed: Feed, definition: &Definition) -> Self {
        let types = |types: Option<&[&str]>| {
            types
                .unwrap_or(&[ANY_TYPE])
                .iter()
                .map(|&it| it.to_owned())
                .collect()
        };
        let (sources, indexes) = (definition.sources.iter(), definition.indexes.iter());
        Self {
            consumer: definition.consumer(),
            name: definition.name.clone(),
            version: definition.version,
            from_queue: feed == Feed::Subscriber,
            layout: Layout {
                per_stream: definition.placement == Placement::PerStream,
                adopted: row::adopted_place(definition),
            },
            sources: sources
                .map(|it| (it.entity_type.to_owned(), types(it.event_types)))
                .collect(),
            fields: definition.fields.iter().map(|&it| it.to_owned()).collect(),
            indexes: indexes
                .map(|it| (it.name.clone(), it.slot.names().0.to_owned()))
                .collect(),
            timers: definition.timers.iter().map(|it| it.name.clone()).collect(),
            has_effects: definition.effects.is_some(),
            window: definition
                .effects
                .as_ref()
                .map(|(_, window)| *window)
                .into(),
        }
    }

    pub(crate) fn folds(&self, entity_type: &str, event_type: &str) -> bool {
        let types = self.sources.get(entity_type);
        types.is_some_and(|types| types.contains(event_type) || types.contains(ANY_TYPE))
    }

    /// Each entity type and event type that it folds.
    pub(crate) fn types(&self) -> impl Iterator<Item = (&String, &String)> {
        self.sources
            .iter()
            .flat_map(|(entity, types)| types.iter().map(move |it| (entity, it)))
    }

    /// Stored, so it must not depend on the release or on the order of declaration.
    fn description(&self) -> String {
        let Self {
            name,
            version,
            from_queue,
            layout,
            sources,
            fields,
            indexes,
            window,
            ..
        } = self;
        let layout = (layout.per_stream, &layout.adopted);
        let parts = serde_json::json!([
            name, version, from_queue, layout, sources, fields, indexes, window
        ]);
        match self.timers.is_empty() {
            true => parts.to_string(),
            false => serde_json::json!([parts, self.timers]).to_string(),
        }
    }
}

impl Build {
    pub(crate) fn new(application: &Application) -> Self {
        let declared = |(feed, definition): &(Feed, std::sync::Arc<Definition>)| {
            Declared::new(*feed, definition)
        };
        let mut versions: Vec<_> = application.projections.iter().map(declared).collect();
        versions.sort_by(|a, b| a.consumer.cmp(&b.consumer));
        let accepted = application.accepted.iter();
        let parts: Vec<_> = (versions.iter().map(Declared::description))
            .chain(accepted.map(|(subject, risk)| Acceptance(subject, risk).to_string()))
            .collect();
        let parts: Vec<_> = parts.iter().map(String::as_str).collect();
        Self {
            fingerprint: keys::hex(&keys::digest(&parts)[..8]),
            versions,
            accepted: application.accepted.clone(),
            accepts_all: false,
            shared_as: application.shared_as.clone(),
        }
    }

    pub(crate) fn get(&self, entry: &Entry) -> Option<&Declared> {
        self.versions.iter().find(|it| entry.is(&it.consumer))
    }

    /// All the time that its versions of this projection declare.
    pub(crate) fn windows(&self, name: &str) -> Times {
        let versions = self.versions.iter().filter(|it| it.name == name);
        versions.map(|it| it.window.clone()).collect()
    }

    pub(crate) fn is_of(&self, lineage: &Lineage) -> bool {
        (self.shared_as.is_some() && self.shared_as == lineage.name)
            || lineage.versions.iter().any(|it| self.knows(it))
    }

    /// Whether it has a projection of this entry's name, or speaks of the entry in an acceptance.
    fn knows(&self, entry: &Entry) -> bool {
        let subject = entry.consumer().to_string();
        self.versions.iter().any(|it| it.name == entry.name)
            || self.accepted.iter().any(|(it, _)| *it == subject)
    }

    fn accepts_any(&self, consumer: &Consumer, matches: impl Fn(Risk) -> bool) -> bool {
        let applies =
            |(subject, risk): &(String, Risk)| matches(*risk) && *subject == consumer.to_string();
        self.accepts_all || self.accepted.iter().any(applies)
    }

    pub(crate) fn accepts(&self, consumer: &Consumer, risk: Risk) -> bool {
        self.accepts_any(consumer, |it| it == risk)
    }

    pub(crate) fn accepts_missing(&self, consumer: &Consumer, event_type: &str) -> bool {
        self.accepts_any(
            consumer,
            |it| matches!(it, Risk::MissedEvents(name) if name == event_type),
        )
    }

    pub(crate) fn accepts_losing(&self, consumer: &Consumer, timer: &str) -> bool {
        self.accepts_any(
            consumer,
            |it| matches!(it, Risk::LostTimers(name) if name == timer),
        )
    }

    pub(crate) fn accepts_ignoring(
        &self,
        consumer: &Consumer,
        entity_type: &str,
        event_type: &str,
    ) -> bool {
        self.accepts_any(consumer, |it| matches!(it, Risk::IgnoredEvents(name) if name == event_type || name == entity_type))
    }
}

/// Displays as the line of code that accepts a risk for a version.
pub(crate) struct Acceptance<S, R>(pub(crate) S, pub(crate) R);

impl<S: fmt::Display, R: fmt::Debug> fmt::Display for Acceptance<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, ".accept(\"{}\", Risk::{:?})", self.0, self.1)
    }
}
