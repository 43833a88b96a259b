//! What an application needs of its stack.

use std::collections::BTreeSet;

use foldstream_projection::{Address, Application, Feed};
use serde::Serialize;

use crate::deployed;
use crate::error::{Error, Result};

/// Where the functions' packages are.
pub(crate) enum Layout {
    /// In `function`: one binary, which its handler setting gives a role.
    OneBinary,
    /// In these folders of `functions`.
    Named(BTreeSet<String>),
}

/// The variables of `stack.yaml.j2`.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Needs {
    pub one_binary: bool,
    pub projector: bool,
    pub subscriber: bool,
    pub backfill: bool,
    pub api: bool,
    /// Whether it has the option of a log in PostgreSQL.
    pub relay: bool,
    /// Whether it has the option of a mirror.
    pub mirror: bool,
    pub appends: bool,
    pub projector_has_effects: bool,
    pub subscriber_has_effects: bool,
    /// From 1.
    pub slots: Vec<usize>,
    pub destinations: Vec<Destination>,
}

/// A queue, topic or bus for effects. Its logical id is its stem and its kind.
#[derive(Clone, Serialize)]
pub(crate) struct Destination {
    variable: String,
    stem: String,
    kind: &'static str,
    /// The output from which `--stack` gets the variable.
    output: String,
}

impl Needs {
    /// It keeps the `slots` that the stack has, since a rollback may need them.
    pub fn of(application: &Application, layout: &Layout, slots: usize) -> Result<Self> {
        let is_fed = |feed| application.projections().any(|(it, _)| it == feed);
        let has = |name: &str, is_needed: bool| match layout {
            Layout::OneBinary => Ok(is_needed),
            // Its `main` may run code of the user's own, such as a handler.
            Layout::Named(folders) if folders.contains(name) => Ok(true),
            Layout::Named(_) if !is_needed => Ok(false),
            Layout::Named(_) => Err(Error::new(format!(
                "the application needs the function `{name}`: add the package functions/{name}, like those beside it"
            ))),
        };
        for name in ["setup", "publisher", "outbox"] {
            has(name, true)?;
        }
        let mut addresses = Vec::new();
        for address in application
            .destinations()
            .filter_map(|(_, it)| it.address())
        {
            addresses.extend((!addresses.contains(&address)).then_some(address));
        }
        let may_append = || {
            application
                .destinations()
                .any(|(_, it)| it.is_given_surroundings())
        };
        Ok(Self {
            one_binary: matches!(layout, Layout::OneBinary),
            projector: has("projector", is_fed(Feed::Projector))?,
            subscriber: has("subscriber", is_fed(Feed::Subscriber))?,
            backfill: has("backfill", application.projections().next().is_some())?,
            api: has("api", application.serves_anything())?,
            relay: has("relay", matches!(layout, Layout::OneBinary))?,
            mirror: has("mirror", !application.mirrored_views()?.is_empty())?,
            appends: application.appends().unwrap_or_else(may_append),
            projector_has_effects: application.has_effects(Feed::Projector),
            subscriber_has_effects: application.has_effects(Feed::Subscriber),
            slots: (1..=application.index_slots().max(slots)).collect(),
            destinations: addresses
                .into_iter()
                .map(Destination::at)
                .collect::<Result<_>>()?,
        })
    }
}

impl Destination {
    /// `MAIL_QUEUE_URL` is the resource `MailQueue` and the output `MailQueueUrl`.
    pub fn at(address: &Address) -> Result<Self> {
        let (variable, kind, form) = match address {
            Address::Queue(variable) => (variable, "Queue", "Url"),
            Address::Topic(variable) => (variable, "Topic", "Arn"),
            Address::Bus(variable) => (variable, "Bus", "Name"),
            _ => {
                return Err(Error::new(format!(
                    "the template has nothing for {address:?}"
                )));
            }
        };
        let capitalized = |word: &str| {
            let mut letters = word.chars().filter(char::is_ascii_alphanumeric);
            String::from_iter(
                letters
                    .next()
                    .into_iter()
                    .chain(letters.map(|it| it.to_ascii_lowercase())),
            )
        };
        let output = String::from_iter(variable.split('_').map(capitalized));
        let stem = output.strip_suffix(form).unwrap_or(&output);
        let stem = stem.strip_suffix(kind).unwrap_or(stem).to_owned();
        if !stem.starts_with(|it: char| it.is_ascii_uppercase())
            || deployed::variable(&output) != *variable
        {
            let example = deployed::variable(&format!("Mail{kind}{form}"));
            return Err(Error::new(format!(
                "the variable {variable:?} cannot name a resource: write words of capitals and digits, each starting with a letter, as in {example}"
            )));
        }
        Ok(Self {
            variable: variable.clone(),
            stem,
            kind,
            output,
        })
    }
}
