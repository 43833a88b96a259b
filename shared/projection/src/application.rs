//! The one value that lists what an application runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use foldstream_log::{Event, Upcasters};
use foldstream_messaging::EventFilter;

use crate::definition::Definition;
use crate::format::row::is_bookkeeping;
use crate::{Consumer, Destination, Error, ErrorKind, Placement, Projection, Risk, Settings};

/// SQS keeps a message for at most this long, so no redelivery from a queue comes later.
const MIN_IN_ROW_EXPIRY: Duration = Duration::from_secs(14 * 24 * 3_600);
/// Longer than an invocation, so that a row cannot be removed, expire and be made anew between one
/// worker's read and its write, which could then meet the revision that it read.
const MIN_EXPIRY: Duration = Duration::from_secs(3_600);
/// Keeps a name readable in keys, metrics and on the command line.
const MAX_NAME_BYTES: usize = 100;

pub(crate) type Group = dyn Fn(&Event) -> String + Send + Sync;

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

    /// Sets the upcasters that events pass before they are decoded. Events are published as stored.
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

    /// Checks that the declarations can keep the promises. Building an engine does this too.
    ///
    /// # Errors
    ///
    /// Names the projection and what is wrong with it.
    pub fn validate(&self) -> Result<(), Error> {
        for (place, (_, definition)) in self.projections.iter().enumerate() {
            let fault = self.fault(definition).or_else(|| {
                self.projections[..place]
                    .iter()
                    .find_map(|(_, earlier)| clash(earlier, definition))
            });
            if let Some(fault) = fault {
                let message = format!(
                    "projection {:?} version {}: {fault}",
                    definition.name, definition.version
                );
                return Err(Error::new(ErrorKind::InvalidApplication, message));
            }
        }
        if let Some((subject, _)) = self
            .accepted
            .iter()
            .find(|(subject, _)| !is_version(subject))
        {
            let message = format!(
                "`accept` takes a version as NAME@VERSION, such as \"balances@1\", and not {subject:?}"
            );
            return Err(Error::new(ErrorKind::InvalidApplication, message));
        }
        self.settings.validate()
    }

    fn fault(&self, definition: &Definition) -> Option<String> {
        let Definition {
            name,
            sources,
            indexes,
            effects,
            expiry,
            ..
        } = definition;
        let in_row = definition.placement == Placement::InRow;
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let named = sources
            .iter()
            .filter_map(|source| source.checkpoint.as_ref());
        let revision = definition.adoption.iter().flat_map(|adoption| {
            adoption
                .revision
                .iter()
                .chain(adoption.map.iter().map(|(name, _)| name))
        });
        let attributes: Vec<_> = named
            .flat_map(|named| [&named.sequence, &named.stream])
            .chain(revision)
            .collect();
        let rules = [
            (
                name.is_empty() || name.len() > MAX_NAME_BYTES || !name.bytes().all(plain),
                "a name is 1 to 100 ASCII letters, digits, '-', '_' and '.'",
            ),
            (sources.is_empty(), "it has no source"),
            (
                repeats(sources, |a, b| a.entity_type == b.entity_type),
                "two of its sources take the same entity type",
            ),
            (
                repeats(indexes, |a, b| a.slot == b.slot || a.name == b.name),
                "two of its indexes share a name or a slot",
            ),
            (
                repeats(&attributes, |a, b| a == b)
                    || attributes
                        .iter()
                        .any(|name| name.is_empty() || is_bookkeeping(name)),
                "its checkpoints, their streams and its revision each need an attribute of their own",
            ),
            (
                !in_row && sources.iter().any(|source| source.latest),
                "a `latest` source needs Placement::InRow",
            ),
            (
                !in_row
                    && (sources.iter().any(|source| source.checkpoint.is_some())
                        || definition.adoption.iter().any(|it| it.map.is_some())),
                "a named checkpoint needs Placement::InRow",
            ),
            (
                in_row && expiry.is_some() && effects.is_some(),
                "its tombstones hold checkpoints, so expiring them would repeat effects; use Placement::PerStream",
            ),
            (
                in_row && expiry.is_some_and(|after| after < MIN_IN_ROW_EXPIRY),
                "its tombstones hold checkpoints, so they must last at least 14 days; or use Placement::PerStream",
            ),
            (
                expiry.is_some_and(|after| after < MIN_EXPIRY),
                "tombstones must last at least an hour",
            ),
        ];
        let broken = rules
            .into_iter()
            .find(|(broken, _)| *broken)
            .map(|(_, rule)| rule.to_owned());
        let missing = effects
            .iter()
            .find(|(destination, _)| !self.destinations.contains_key(destination));
        broken.or(missing
            .map(|(destination, _)| format!("the application has no destination {destination:?}")))
    }

    pub(crate) fn definition(&self, consumer: &Consumer) -> Result<&Arc<Definition>, Error> {
        let mut definitions = self.projections.iter().map(|(_, definition)| definition);
        definitions
            .find(|definition| definition.consumer() == *consumer)
            .ok_or_else(|| Error::invalid(format!("the application has no projection {consumer}")))
    }
}

fn is_version(text: &str) -> bool {
    let parts = text.split_once('@').filter(|(name, _)| !name.is_empty());
    parts.is_some_and(|(_, version)| {
        version
            .parse::<u32>()
            .is_ok_and(|it| it.to_string() == version)
    })
}

fn clash(earlier: &Definition, later: &Definition) -> Option<String> {
    if earlier.name != later.name {
        return None;
    }
    if earlier.version == later.version {
        return Some("it is listed twice".to_owned());
    }
    let ((_, first), (_, second)) = earlier.effects.as_ref().zip(later.effects.as_ref())?;
    first.overlaps(second).then(|| {
        format!(
            "its effect window overlaps that of version {}, so both would send; end one where the other begins",
            earlier.version
        )
    })
}

fn repeats<T>(values: &[T], same: impl Fn(&T, &T) -> bool) -> bool {
    values
        .iter()
        .enumerate()
        .any(|(place, value)| values[..place].iter().any(|earlier| same(earlier, value)))
}
