//! Checking that an application's declarations fit together.

use std::time::Duration;

use crate::definition::{Definition, upcaster_fault};
use crate::format::row::is_bookkeeping;
use crate::{Application, Error, ErrorKind, Placement};

/// SQS keeps a message for at most this long, so no redelivery from a queue comes later.
const MIN_IN_ROW_EXPIRY: Duration = Duration::from_secs(14 * 24 * 3_600);
/// Longer than an invocation, so that a row cannot be removed, expire and be made anew between one
/// worker's read and its write, which could then meet the revision that it read.
const MIN_EXPIRY: Duration = Duration::from_secs(3_600);
/// Keeps a name readable in keys, metrics and on the command line.
const MAX_NAME_BYTES: usize = 100;

impl Application {
    /// Checks that the application [can run](Self::check_runnable), and that its upcasters lead from
    /// version 1 of each event type to the one that it reads, and nowhere else.
    ///
    /// # Errors
    ///
    /// Names the projection or the upcaster, and what is wrong with it.
    pub fn validate(&self) -> Result<(), Error> {
        self.check_runnable()?;
        let fault = upcaster_fault(&self.upcasters, &self.vocabularies());
        fault.map_or(Ok(()), |it| {
            Err(Error::new(ErrorKind::InvalidApplication, it))
        })
    }

    /// Checks that the declarations can keep the promises. Building an engine does this too. Upcasters
    /// are left out: a missing one only parks the events that need it, and there may be none.
    ///
    /// # Errors
    ///
    /// Names the projection and what is wrong with it.
    pub fn check_runnable(&self) -> Result<(), Error> {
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
        self.served_rows()
            .map_err(|it| Error::new(ErrorKind::InvalidApplication, it))?;
        self.mirrored_views()?;
        self.settings.validate()
    }

    fn fault(&self, definition: &Definition) -> Option<String> {
        let Definition {
            name,
            sources,
            indexes,
            effects,
            timers,
            expiry,
            ..
        } = definition;
        let in_row = definition.placement == Placement::InRow;
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_name =
            |name: &str| (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(plain);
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
                !is_name(name) || !timers.iter().all(|it| is_name(&it.name)),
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
                repeats(timers, |a, b| a.name == b.name),
                "two of its timers share a name",
            ),
            (
                !timers.is_empty() && effects.is_none(),
                "its timers need `.effects(..)`, whose window says which version fires them",
            ),
            (
                !timers.is_empty() && definition.adoption.is_some(),
                "adopted rows are not in the sweep index, so their timers need a projection of their own",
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
        let used = effects.iter().map(|(destination, _)| destination);
        let mut used = used.chain(timers.iter().map(|it| &it.destination));
        let missing = used.find(|it| !self.destinations.contains_key(*it));
        broken.or(missing
            .map(|destination| format!("the application has no destination {destination:?}")))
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
