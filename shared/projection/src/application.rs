//! The one value that lists what an application runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldstream_log::{Event, Upcasters};
use foldstream_messaging::EventFilter;

use crate::definition::Definition;
use crate::erase::Redaction;
use crate::outbox::HandlerKind;
use crate::react::{Aggregates, serve::Served};
use crate::{Consumer, Destination, Effect, Error, Projection, Risk, Settings};

pub(crate) type Group = dyn Fn(&Event) -> String + Send + Sync;

type Watch = dyn Fn(&Effect) + Send + Sync;

/// The function that feeds a projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feed {
    /// `projector`, which reads the log's stream.
    Projector,
    /// `subscriber`, which reads envelopes from a queue.
    Subscriber,
}

/// An application's projections, upcasters and effect destinations, listed once. The functions,
/// the command line and the local stack all take it.
///
/// ```
/// # use foldstream_log::DomainEvent;
/// # use foldstream_projection::declare::*;
/// # #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// # enum AccountEvent { Deposited { cents: i64 } }
/// # impl DomainEvent for AccountEvent { const ENTITY_TYPE: &'static str = "account"; }
/// # #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
/// # struct Balance { cents: i64 }
/// # let balances = || Projection::new("balances", 1).source(Source::new(|_, AccountEvent::Deposited { cents }: &_, _| Ok(Change::put(Balance { cents: *cents }))));
/// let application = Application::new()
///     .projector(balances().effects("mail", EffectWindow::ALL))
///     .destination("mail", Destination::queue("MAIL_QUEUE_URL"))
///     .serve_rows("balances");
/// application.validate()?;
/// # Ok::<(), foldstream_projection::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Application {
    pub(crate) projections: Vec<(Feed, Arc<Definition>)>,
    pub(crate) destinations: BTreeMap<String, Destination>,
    pub(crate) upcasters: Upcasters,
    pub(crate) filter: EventFilter,
    pub(crate) group: Option<Arc<Group>>,
    pub(crate) settings: Settings,
    pub(crate) accepted: BTreeSet<(String, Risk)>,
    pub(crate) shared_as: Option<String>,
    pub(crate) aggregates: Aggregates,
    pub(crate) served: Served,
    /// By entity type.
    pub(crate) redactions: BTreeMap<&'static str, Arc<Redaction>>,
    /// Each name as it was given, with the stem of its views' names if that was given too.
    pub(crate) mirrored: Vec<(String, Option<String>)>,
    local_settings: BTreeMap<String, String>,
    pub(crate) watcher: Option<Arc<Watch>>,
}

impl Application {
    /// An application with nothing in it. It publishes every event.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a projection to the `projector` function.
    pub fn projector<R>(mut self, projection: Projection<R>) -> Self {
        self.projections
            .push((Feed::Projector, Arc::new(projection.definition)));
        self
    }

    /// Adds a projection to the `subscriber` function.
    pub fn subscriber<R>(mut self, projection: Projection<R>) -> Self {
        self.projections
            .push((Feed::Subscriber, Arc::new(projection.definition)));
        self
    }

    /// Names a destination for effects, in place of any with that name. Stored effects refer to it
    /// by this name, so keep it while some are pending.
    pub fn destination(mut self, name: impl Into<String>, destination: Destination) -> Self {
        self.destinations.insert(name.into(), destination);
        self
    }

    /// Gives a [setting](crate::Surroundings::setting) the value that it has on the embedded stack: in
    /// `demo`, `dev` and tests. A deployed stack never sees it.
    pub fn local_setting(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.local_settings.insert(name.into(), value.into());
        self
    }

    /// Each local setting's name and value.
    pub fn local_settings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.local_settings
            .iter()
            .map(|(name, value)| (&**name, &**value))
    }

    /// Shows `watch` each effect that a handler has done, for the embedded stack. Not part of the stable API.
    #[doc(hidden)]
    pub fn watch_handlers(mut self, watch: impl Fn(&Effect) + Send + Sync + 'static) -> Self {
        self.watcher = Some(Arc::new(watch));
        self
    }

    /// Whether its functions append to the log: `None` if that depends on what a handler does.
    pub fn appends(&self) -> Option<bool> {
        let kinds: Vec<_> = self
            .destinations
            .values()
            .filter_map(Destination::handler_kind)
            .collect();
        let has_process = kinds.iter().any(|it| matches!(it, HandlerKind::Process(_)));
        match has_process || !self.served.commands.is_empty() {
            true => Some(true),
            false => kinds.is_empty().then_some(false),
        }
    }

    /// Sets the upcasters that events pass before they are decoded, by projections and by the
    /// application's [repositories](Self::repository). Events are published as stored.
    pub fn with_upcasters(mut self, upcasters: Upcasters) -> Self {
        self.upcasters = upcasters;
        self
    }

    /// Publishes only the events that `filter` matches.
    pub fn publish_only(mut self, filter: EventFilter) -> Self {
        self.filter = filter;
        self
    }

    /// Chooses an event's FIFO group, in place of its entity id. A stream stays in order only if
    /// all its events get one group.
    pub fn group_by(mut self, group: impl Fn(&Event) -> String + Send + Sync + 'static) -> Self {
        self.group = Some(Arc::new(group));
        self
    }

    /// Sets the retry policies and time limits.
    pub fn with_settings(mut self, settings: Settings) -> Self {
        self.settings = settings;
        self
    }

    /// Lets a change of `version`, such as `"balances@1"`, go ahead that would be refused for this
    /// risk. The refusal shows the line to write. Take it out again once the change is deployed.
    pub fn accept(mut self, version: impl Into<String>, risk: Risk) -> Self {
        self.accepted.insert((version.into(), risk));
        self
    }

    /// Lets this application start on a views table that another one uses. Their projections need
    /// different names. `name` must stay: the catalog knows the application's later builds by it.
    pub fn share_views_table(mut self, name: impl Into<String>) -> Self {
        self.shared_as = Some(name.into());
        self
    }

    /// Whether the application has this projection, and it declares effects.
    pub fn causes_effects(&self, consumer: &Consumer) -> bool {
        self.definition(consumer)
            .is_ok_and(|it| it.effects.is_some())
    }

    /// The upcasters.
    pub fn upcasters(&self) -> &Upcasters {
        &self.upcasters
    }

    /// Which events are published.
    pub fn filter(&self) -> &EventFilter {
        &self.filter
    }

    /// Every projection, with the function that feeds it.
    pub fn projections(&self) -> impl Iterator<Item = (Feed, Consumer)> {
        self.projections
            .iter()
            .map(|(feed, definition)| (*feed, definition.consumer()))
    }

    /// Every destination for effects, with its name.
    pub fn destinations(&self) -> impl Iterator<Item = (&str, &Destination)> {
        self.destinations
            .iter()
            .map(|(name, destination)| (name.as_str(), destination))
    }

    /// Whether a projection of this function has effects, so that it needs the destinations.
    pub fn has_effects(&self, feed: Feed) -> bool {
        self.projections
            .iter()
            .any(|(fed_by, definition)| *fed_by == feed && definition.effects.is_some())
    }

    /// The entity types that projections fold, whose history must therefore stay in the log.
    pub fn history_dependent_types(&self) -> BTreeSet<String> {
        let sources = self
            .projections
            .iter()
            .flat_map(|(_, definition)| &definition.sources);
        sources
            .map(|source| source.entity_type.to_owned())
            .collect()
    }

    /// Whether this projection has a source of this entity type.
    pub fn folds(&self, consumer: &Consumer, entity_type: &str) -> bool {
        self.definition(consumer).is_ok_and(|definition| {
            let mut sources = definition.sources.iter();
            sources.any(|source| source.entity_type == entity_type)
        })
    }

    /// Finds a projection by `NAME@VERSION`, or by `NAME` alone if it has one version.
    ///
    /// # Errors
    ///
    /// If none or several match. The message lists what there is.
    pub fn find(&self, name: &str) -> Result<Consumer, Error> {
        let matches = |definition: &&Arc<Definition>| {
            definition.name == name || definition.consumer().to_string() == name
        };
        let found: Vec<_> = self
            .projections
            .iter()
            .map(|(_, definition)| definition)
            .filter(matches)
            .collect();
        if let [definition] = found[..] {
            return Ok(definition.consumer());
        }
        let all: Vec<_> = self
            .projections()
            .map(|(_, consumer)| consumer.to_string())
            .collect();
        let fault = if found.is_empty() {
            "there is no projection"
        } else {
            "there are several versions of"
        };
        Err(Error::invalid(format!(
            "{fault} {name:?}; name one of: {}",
            all.join(", ")
        )))
    }

    pub(crate) fn definition(&self, consumer: &Consumer) -> Result<&Arc<Definition>, Error> {
        let mut definitions = self.projections.iter().map(|(_, definition)| definition);
        definitions
            .find(|definition| definition.consumer() == *consumer)
            .ok_or_else(|| Error::invalid(format!("the application has no projection {consumer}")))
    }
}
