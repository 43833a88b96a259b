//! Configuration from variables.

use std::{fmt, ops::RangeInclusive, sync::Arc};

use jiff::Timestamp;

use crate::Error;

/// What SNS accepts as a topic's `MaximumMessageSize`.
const TOPIC_SIZES: RangeInclusive<usize> = 1_024..=1_048_576;

const QUEUE: &str = "the URL of an SQS queue";
const BUS: &str = "the name or ARN of an EventBridge bus";

type Lookup = dyn Fn(&str) -> Option<String> + Send + Sync;

/// The variables that configure a function or a command.
///
/// Each value is read and checked when it is asked for, so a function fails only over the
/// variables that it uses. An empty value counts as unset, which is how a template leaves one out.
///
/// ```
/// use foldstream_lambda::Config;
///
/// let config = Config::from_pairs([("VIEWS_TABLE", "views"), ("LIVE_FROM", "yesterday")]);
/// assert_eq!(config.views_table()?, "views");
/// assert!(config.live_from().unwrap_err().to_string().starts_with("LIVE_FROM"));
/// # Ok::<(), foldstream_lambda::Error>(())
/// ```
#[derive(Clone)]
pub struct Config {
    lookup: Arc<Lookup>,
}

/// Where the event log is kept.
#[derive(Clone, Eq, PartialEq)]
#[non_exhaustive]
pub enum LogLocation {
    /// The name of a DynamoDB table.
    Table(String),
    /// The URL of a PostgreSQL database, which may hold a password.
    Database(String),
}

/// Where messages can be sent.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Target {
    /// The ARN of an SNS topic.
    Topic(String),
    /// The URL of an SQS queue.
    Queue(String),
    /// The name or ARN of an EventBridge bus.
    Bus(String),
}

impl Target {
    /// Whether the destination keeps order.
    pub fn is_fifo(&self) -> bool {
        matches!(self, Self::Topic(text) | Self::Queue(text) if text.ends_with(".fifo"))
    }

    /// The ARN, URL or name.
    pub fn as_str(&self) -> &str {
        let (Self::Topic(text) | Self::Queue(text) | Self::Bus(text)) = self;
        text
    }
}

impl Config {
    /// Reads the environment of this process.
    pub fn from_env() -> Self {
        Self::from_lookup(|name| {
            std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
        })
    }

    /// Reads each variable by calling `lookup` with its name.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Self {
        Self {
            lookup: Arc::new(lookup),
        }
    }

    /// Takes names and values. Of two with one name, the later holds.
    pub fn from_pairs(
        pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let values: std::collections::HashMap<String, String> = pairs
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        Self::from_lookup(move |name| values.get(name).cloned())
    }

    /// The value of any variable, unless it is unset or blank.
    pub fn get(&self, name: &str) -> Option<String> {
        (self.lookup)(name).filter(|value| !value.trim().is_empty())
    }

    /// `EVENTS_DATABASE_URL`, or else `EVENTS_TABLE`.
    ///
    /// # Errors
    ///
    /// If neither is set, or the one in use is malformed.
    pub fn log(&self) -> Result<LogLocation, Error> {
        match self.database("EVENTS_DATABASE_URL")? {
            Some(url) => Ok(LogLocation::Database(url)),
            None => self
                .table("EVENTS_TABLE")?
                .map(LogLocation::Table)
                .ok_or_else(|| {
                    missing(
                        "EVENTS_TABLE",
                        "the name of the event log's table, or set EVENTS_DATABASE_URL",
                    )
                }),
        }
    }

    /// `VIEWS_TABLE`.
    ///
    /// # Errors
    ///
    /// If it is unset or no table name.
    pub fn views_table(&self) -> Result<String, Error> {
        self.table("VIEWS_TABLE")?.ok_or_else(|| {
            missing(
                "VIEWS_TABLE",
                "the name of the table of rows and checkpoints",
            )
        })
    }

    /// `OUTBOX_TABLE`, if effects are kept apart from the rows.
    ///
    /// # Errors
    ///
    /// If it is no table name.
    pub fn outbox_table(&self) -> Result<Option<String>, Error> {
        self.table("OUTBOX_TABLE")
    }

    /// `EVENT_SOURCE`.
    ///
    /// # Errors
    ///
    /// If it is unset.
    pub fn event_source(&self) -> Result<String, Error> {
        self.get("EVENT_SOURCE").ok_or_else(|| {
            missing(
                "EVENT_SOURCE",
                "the name that envelopes give as their source",
            )
        })
    }

    /// The publisher's destinations, each with the variable that names it. There may be none.
    ///
    /// # Errors
    ///
    /// If one is malformed, or a topic is FIFO where a standard one belongs, or the reverse.
    pub fn destinations(&self) -> Result<Vec<(&'static str, Target)>, Error> {
        type Rule = (
            &'static str,
            &'static str,
            fn(&str) -> bool,
            fn(String) -> Target,
        );
        const RULES: [Rule; 4] = [
            (
                "EVENTS_TOPIC_ARN",
                "the ARN of a standard SNS topic (a FIFO topic goes in EVENTS_FIFO_TOPIC_ARN)",
                |arn| is_topic(arn) && !arn.ends_with(".fifo"),
                Target::Topic,
            ),
            (
                "EVENTS_FIFO_TOPIC_ARN",
                "the ARN of an SNS topic that ends in .fifo",
                |arn| is_topic(arn) && arn.ends_with(".fifo"),
                Target::Topic,
            ),
            ("EVENTS_QUEUE_URL", QUEUE, is_queue, Target::Queue),
            ("EVENTS_BUS_NAME", BUS, is_bus, Target::Bus),
        ];
        let mut destinations = Vec::new();
        for (name, expected, valid, address) in RULES {
            destinations.extend(
                self.checked(name, expected, valid)?
                    .map(|text| (name, address(text))),
            );
        }
        Ok(destinations)
    }

    /// `EVENTS_TOPIC_MAX_BYTES`: the `MaximumMessageSize` of the publisher's topics, if stated.
    ///
    /// # Errors
    ///
    /// If it is not a size that SNS allows.
    pub fn topic_max_bytes(&self) -> Result<Option<usize>, Error> {
        self.parsed(
            "EVENTS_TOPIC_MAX_BYTES",
            "a number from 1024 to 1048576",
            |text| text.parse().ok().filter(|size| TOPIC_SIZES.contains(size)),
        )
    }

    /// The queue whose URL is in the variable `name`.
    ///
    /// # Errors
    ///
    /// If it is unset or malformed.
    pub fn queue(&self, name: &str) -> Result<Target, Error> {
        self.required(name, QUEUE, is_queue).map(Target::Queue)
    }

    /// The topic whose ARN is in the variable `name`.
    ///
    /// # Errors
    ///
    /// If it is unset or malformed.
    pub fn topic(&self, name: &str) -> Result<Target, Error> {
        self.required(name, "the ARN of an SNS topic", is_topic)
            .map(Target::Topic)
    }

    /// The bus whose name or ARN is in the variable `name`.
    ///
    /// # Errors
    ///
    /// If it is unset or malformed.
    pub fn bus(&self, name: &str) -> Result<Target, Error> {
        self.required(name, BUS, is_bus).map(Target::Bus)
    }

    /// `DEAD_LETTER_QUEUE_URL`.
    ///
    /// # Errors
    ///
    /// If it is no queue URL.
    pub fn dead_letter_queue(&self) -> Result<Option<Target>, Error> {
        Ok(self
            .checked("DEAD_LETTER_QUEUE_URL", QUEUE, is_queue)?
            .map(Target::Queue))
    }

    /// `LIVE_FROM`.
    ///
    /// # Errors
    ///
    /// If it is no RFC 3339 time.
    pub fn live_from(&self) -> Result<Option<Timestamp>, Error> {
        self.parsed(
            "LIVE_FROM",
            "an RFC 3339 time such as 2030-01-31T09:00:00Z",
            |text| text.parse().ok(),
        )
    }

    /// `EVENTS_EXCLUSIVE`: whether commits leave out the checks of evt's control items.
    ///
    /// # Errors
    ///
    /// If it is neither `true` nor `false`.
    pub fn is_exclusive(&self) -> Result<bool, Error> {
        Ok(self.flag("EVENTS_EXCLUSIVE")?.unwrap_or(false))
    }

    pub(crate) fn flag(&self, name: &str) -> Result<Option<bool>, Error> {
        self.parsed(name, "true or false", |text| text.parse().ok())
    }

    /// The error never shows the value, which may hold a password.
    pub(crate) fn database(&self, name: &str) -> Result<Option<String>, Error> {
        match self.get(name) {
            Some(url) if !url.starts_with("postgres://") && !url.starts_with("postgresql://") => {
                let message = format!("{name} must start with postgres:// or postgresql://");
                Err(Error::configuration(message))
            }
            url => Ok(url),
        }
    }

    fn table(&self, name: &str) -> Result<Option<String>, Error> {
        self.checked(name, "the name or ARN of a DynamoDB table", is_table)
    }

    fn required(
        &self,
        name: &str,
        expected: &str,
        valid: fn(&str) -> bool,
    ) -> Result<String, Error> {
        self.checked(name, expected, valid)?
            .ok_or_else(|| missing(name, expected))
    }

    fn checked(
        &self,
        name: &str,
        expected: &str,
        valid: fn(&str) -> bool,
    ) -> Result<Option<String>, Error> {
        self.parsed(name, expected, |text| valid(text).then(|| text.to_owned()))
    }

    pub(crate) fn parsed<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let Some(text) = self.get(name) else {
            return Ok(None);
        };
        parse(&text).map(Some).ok_or_else(|| {
            // A database URL pasted into the wrong variable must not reach the logs.
            let shown = if text.contains('@') {
                String::new()
            } else {
                format!(", not {text:?}")
            };
            Error::configuration(format!("{name} must be {expected}{shown}"))
        })
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").finish_non_exhaustive()
    }
}

impl fmt::Debug for LogLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Table(name) => f.debug_tuple("Table").field(name).finish(),
            Self::Database(_) => f.debug_tuple("Database").finish_non_exhaustive(),
        }
    }
}

fn missing(name: &str, meaning: &str) -> Error {
    Error::configuration(format!("{name} is not set: give it {meaning}"))
}

fn is_name(text: &str, lengths: RangeInclusive<usize>, punctuation: &str) -> bool {
    lengths.contains(&text.len())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// The last part of `arn:partition:service:region:account:resource`.
fn resource<'a>(arn: &'a str, service: &str) -> Option<&'a str> {
    match arn.splitn(6, ':').collect::<Vec<_>>()[..] {
        ["arn", _, found, _, _, resource] if found == service => Some(resource),
        _ => None,
    }
}

fn is_table(text: &str) -> bool {
    let name = resource(text, "dynamodb").and_then(|table| table.strip_prefix("table/"));
    is_name(name.unwrap_or(text), 3..=255, "_-.")
}

fn is_topic(text: &str) -> bool {
    resource(text, "sns").is_some_and(|name| is_name(name, 1..=256, "_-."))
}

fn is_queue(text: &str) -> bool {
    let place = text
        .strip_prefix("https://")
        .or_else(|| text.strip_prefix("http://"));
    place
        .and_then(|place| place.rsplit_once('/'))
        .is_some_and(|(_, name)| is_name(name, 1..=80, "_-."))
}

fn is_bus(text: &str) -> bool {
    let name = resource(text, "events").and_then(|bus| bus.strip_prefix("event-bus/"));
    is_name(name.unwrap_or(text), 1..=256, "_-./")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_value_counts_as_unset() {
        let config = Config::from_pairs([
            ("LIVE_FROM", ""),
            ("EVENTS_BUS_NAME", " "),
            ("VIEWS_TABLE", ""),
        ]);
        assert_eq!(config.live_from().unwrap(), None);
        assert_eq!(config.destinations().unwrap(), []);
        assert!(
            config
                .views_table()
                .unwrap_err()
                .to_string()
                .starts_with("VIEWS_TABLE is not set")
        );
    }

    #[test]
    fn a_database_takes_the_place_of_the_table() {
        let config = Config::from_pairs([
            ("EVENTS_TABLE", "events"),
            ("EVENTS_DATABASE_URL", "postgres://db/log"),
        ]);
        assert_eq!(
            config.log().unwrap(),
            LogLocation::Database("postgres://db/log".into())
        );
    }

    #[test]
    fn a_password_is_never_shown() {
        let url = "postgres://shop:hunter2@db/log";
        let shown = [
            format!(
                "{:?}",
                Config::from_pairs([("EVENTS_DATABASE_URL", url)]).log()
            ),
            format!(
                "{:?}",
                Config::from_pairs([("EVENTS_DATABASE_URL", "password=hunter2")]).log()
            ),
            format!("{:?}", Config::from_pairs([("EVENTS_TABLE", url)]).log()),
        ];
        assert!(
            shown.iter().all(|text| !text.contains("hunter2")),
            "{shown:?}"
        );
    }

    #[test]
    fn targets_are_known_by_their_form() {
        assert!(is_topic(
            "arn:aws-cn:sns:cn-north-1:000000000000:events.fifo"
        ));
        assert!(!is_topic("arn:aws:sqs:us-east-1:000000000000:events"));
        assert!(is_queue("http://127.0.0.1:4566/000000000000/effects"));
        assert!(!is_queue("http://127.0.0.1"));
        assert!(is_bus(
            "arn:aws:events:us-east-1:000000000000:event-bus/shop"
        ));
        assert!(is_table(
            "arn:aws:dynamodb:us-east-1:000000000000:table/events"
        ));
    }
}
