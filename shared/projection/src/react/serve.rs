//! Commands and rows as JSON, for the HTTP function. Not part of the stable API.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;

use foldstream_log::{
    Aggregate, CommandError, Details, DomainEvent, EntityId, Metadata, Once, Position,
};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::process::{log_executed, log_rejected};
use crate::definition::{Definition, Vocabulary};
use crate::fold::Fold;
use crate::follower::Follower;
use crate::reason::{Brief, shortened};
use crate::{Application, Engine, Error, ErrorKind, Surroundings};

/// A command as it came in.
pub struct Command {
    /// The entity.
    pub entity_id: EntityId,
    /// The command's JSON.
    pub body: Vec<u8>,
    /// The idempotency key.
    pub key: String,
    /// For its events.
    pub metadata: Metadata,
}

/// A command that has been carried out.
pub struct Carried {
    /// The stream's head just after it.
    pub position: Position,
    /// Whether that was at an earlier sending.
    pub is_repeat: bool,
}

/// Why a request has no result.
pub enum Refusal {
    /// The application serves nothing of that name.
    NotServed(String),
    /// The request makes no sense.
    Malformed(String),
    /// The aggregate's reason.
    Rejected(String),
    /// The log's.
    Log(foldstream_log::Error),
    /// The engine's.
    Engine(Error),
}

type Execute = fn(Surroundings, Command) -> BoxFuture<'static, Result<Carried, Refusal>>;

/// What an application serves.
#[derive(Clone, Default)]
pub(crate) struct Served {
    /// By entity type.
    pub(crate) commands: BTreeMap<&'static str, (Vocabulary, Execute)>,
    /// As [`Application::find`] takes them.
    rows: BTreeSet<String>,
}

impl Application {
    /// Lets the `api` function take this aggregate's commands, as their JSON.
    pub fn serve_commands<A>(mut self) -> Self
    where
        A: Aggregate<Command: DeserializeOwned + Send, Rejection: Display> + 'static,
    {
        let execute: Execute = |stack, command| execute::<A>(stack, command).boxed();
        self.served.commands.insert(
            A::Event::ENTITY_TYPE,
            (Vocabulary::of::<A::Event>(), execute),
        );
        self
    }

    /// Lets the `api` function serve the rows of a projection: `NAME`, or `NAME@VERSION` if it has
    /// several. The path has only the name, so changing the version here switches the readers.
    pub fn serve_rows(mut self, projection: impl Into<String>) -> Self {
        self.served.rows.insert(projection.into());
        self
    }

    /// Whether it has anything for the `api` function. Not part of the stable API.
    #[doc(hidden)]
    pub fn serves_anything(&self) -> bool {
        !(self.served.commands.is_empty() && self.served.rows.is_empty())
    }

    /// By name.
    pub(crate) fn served_rows(&self) -> Result<BTreeMap<&str, &Arc<Definition>>, String> {
        let mut served = BTreeMap::new();
        for name in &self.served.rows {
            let found = self.find(name).and_then(|it| self.definition(&it));
            let definition = found.map_err(|error| format!("`serve_rows`: {error}"))?;
            if served.insert(&*definition.name, definition).is_some() {
                return Err(format!("`serve_rows` names {:?} twice", definition.name));
            }
        }
        Ok(served)
    }
}

async fn execute<A>(stack: Surroundings, request: Command) -> Result<Carried, Refusal>
where
    A: Aggregate<Command: DeserializeOwned + Send, Rejection: Display> + 'static,
{
    let malformed = |what: &str, why: &dyn Display| {
        Refusal::Malformed(shortened(format!("the body is not {what}: {why}")))
    };
    let mut json: serde_json::Value =
        serde_json::from_slice(&request.body).map_err(|why| malformed("JSON", &why))?;
    let command: A::Command =
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&request.body))
            .map_err(|why| malformed("a command", &why))?;
    // A client that sends again may well write the same command in another way.
    json.sort_all_objects();
    let (id, once) = (
        request.entity_id,
        Once::new(request.key).with_fingerprint(json.to_string()),
    );
    let repository = stack.repository::<A>();
    match repository
        .execute_once(&id, &command, &request.metadata, &once)
        .await
    {
        Ok(executed) => {
            log_executed(&executed.position);
            Ok(Carried {
                position: executed.position,
                is_repeat: false,
            })
        }
        Err(CommandError::Rejected(rejection)) => {
            log_rejected(&id, rejection.to_string());
            Err(Refusal::Rejected(rejection.to_string()))
        }
        Err(CommandError::Log(error)) => match error.details() {
            Some(Details::Duplicate { head, .. }) => Ok(Carried {
                position: Position::new(id, *head),
                is_repeat: true,
            }),
            _ => Err(Refusal::Log(error)),
        },
    }
}

fn not_served<'a>(what: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Refusal {
    let (name, known) = (Brief(name), Vec::from_iter(known));
    Refusal::NotServed(format!(
        "no {what} {name:?} are served; there are {known:?}"
    ))
}

/// Carries a command out, unless its key shows that it has been.
///
/// # Errors
///
/// Whatever stood in the way.
pub async fn command(
    engine: &Engine,
    entity_type: &str,
    command: Command,
) -> Result<Carried, Refusal> {
    let served = &engine.application().served.commands;
    match served.get(entity_type) {
        Some((_, execute)) => execute(engine.surroundings(), command).await,
        None => Err(not_served(
            "commands of",
            entity_type,
            served.keys().copied(),
        )),
    }
}

/// A row's JSON, at least as new as `after`.
///
/// # Errors
///
/// Whatever stood in the way.
pub async fn row(
    engine: &Engine,
    projection: &str,
    key: &str,
    after: Option<&Position>,
) -> Result<Option<String>, Refusal> {
    let served = engine.application().served_rows().unwrap_or_default();
    let Some(definition) = served.get(projection) else {
        return Err(not_served("rows of", projection, served.keys().copied()));
    };
    let pass = Follower::new(engine).pass(definition.consumer());
    let fold = Fold::new(&pass, definition);
    let row = match after {
        Some(position) => fold.row_at(key, position).await,
        None => fold.read_row(key).await,
    };
    let broken = |reason| Refusal::Engine(Error::new(ErrorKind::InvalidItem, reason));
    let value = row.map_err(Refusal::Engine)?.value.map_err(broken)?;
    let json = value.map(|it| (definition.to_json)(&it)).transpose();
    json.map_err(|error| broken(format!("the row is not JSON: {error}")))
}
