//! Arguments that several commands take.

use clap::builder::NonEmptyStringValueParser;
use foldstream_local::Hosting;
use foldstream_log::EntityId;
use foldstream_messaging::EventFilter;
use foldstream_projection::{Consumer, RowId};

/// Never taken from the variables, which may name a deployed stack's databases.
#[derive(clap::Args)]
pub(crate) struct Databases {
    /// Keep the log in this PostgreSQL database, which the relay then publishes
    #[arg(long, value_name = "URL")]
    pub database: Option<String>,
    /// Mirror rows to this PostgreSQL database
    #[arg(long, value_name = "URL")]
    pub mirror_database: Option<String>,
}

impl Databases {
    pub fn hosting(&self) -> Hosting {
        let hosting = self
            .database
            .iter()
            .fold(Hosting::default(), Hosting::database);
        self.mirror_database.iter().fold(hosting, Hosting::mirror)
    }
}

#[derive(clap::Args)]
pub(crate) struct Types {
    /// Only events of this type; may be repeated
    #[arg(long = "type", value_name = "TYPE", value_parser = NonEmptyStringValueParser::new())]
    pub event_types: Vec<String>,
    /// Only events of this entity type; may be repeated
    #[arg(long = "entity-type", value_name = "TYPE", value_parser = NonEmptyStringValueParser::new())]
    pub entity_types: Vec<String>,
}

impl Types {
    /// The same filter in whatever order the types were given, since it identifies a job.
    pub fn filter(&self) -> EventFilter {
        let sorted = |types: &[String]| std::collections::BTreeSet::from_iter(types.to_vec());
        let filter = sorted(&self.event_types)
            .into_iter()
            .fold(EventFilter::default(), EventFilter::event_type);
        sorted(&self.entity_types)
            .into_iter()
            .fold(filter, EventFilter::entity_type)
    }
}

pub(crate) fn entity_id(text: &str) -> Result<EntityId, String> {
    let id = EntityId::from(text);
    id.validate().map_err(|error| error.to_string())?;
    Ok(id)
}

pub(crate) fn time(text: &str) -> Result<jiff::Timestamp, &'static str> {
    text.parse()
        .map_err(|_| "give an RFC 3339 time with its offset, such as 2026-03-01T09:00:00Z")
}

/// `NAME@VERSION`, whether or not the application still has it.
pub(crate) fn version(text: &str) -> Result<Consumer, String> {
    let parts = text.split_once('@').filter(|(name, _)| !name.is_empty());
    let parts = parts.and_then(|(name, version)| Some((name.to_owned(), version.parse().ok()?)));
    let (name, version) = parts.ok_or("give it as NAME@VERSION, such as open-orders@1")?;
    Ok(Consumer::Projection { name, version })
}

/// `None` for a FIFO destination, which has no rows.
pub(crate) fn row(consumer: &Consumer, key: &str) -> Option<RowId> {
    match consumer {
        Consumer::Projection { name, version } => Some(RowId::new(name, *version, key)),
        _ => None,
    }
}
