//! Processes: destinations that append to the log, exactly once for each effect.

use std::fmt::Display;
use std::sync::Arc;

use foldstream_log::failure::{describe, parse_json};
use foldstream_log::{
    Aggregate, Append, CommandError, DomainEvent, EntityId, Error, ErrorKind, Metadata, Once,
    Position,
};
use futures::FutureExt;
use serde::de::DeserializeOwned;

use crate::definition::Vocabulary;
use crate::outbox::{HandlerKind, Reply};
use crate::reason::shortened;
use crate::{Answer, Destination, Effect, Engine, Surroundings};

/// The most reactions in a row that can lead to an event. The effect that would go deeper is parked.
pub const MAX_PROCESS_DEPTH: u32 = 16;
/// A log that evt may share takes one commit at a time, and more at once only collide more.
const CONCURRENCY: usize = 8;

/// One effect on its way into the log.
struct Reaction {
    stack: Surroundings,
    /// Made of the effect's id, and kept for ever.
    once: Once,
    metadata: Metadata,
}

impl Destination {
    /// A process that executes a command for each effect, exactly once. `command` turns the effect's
    /// body into the entity's id and the command, and must be pure.
    ///
    /// A command that the aggregate rejects is done: it is counted and logged, and never tried again.
    pub fn command<A, T>(
        command: impl Fn(T) -> (String, A::Command) + Send + Sync + 'static,
    ) -> Self
    where
        A: Aggregate<Command: Send, Rejection: Display> + 'static,
        T: DeserializeOwned,
    {
        process::<A::Event, _, _>(move |body, reaction| {
            let (id, command) = command(body);
            reaction.execute::<A>(id.into(), command)
        })
    }

    /// A process that appends events for each effect, exactly once. `events` turns the effect's body
    /// into the stream's id and the events, and must be pure.
    pub fn events<T, E, I>(events: impl Fn(T) -> (String, I) + Send + Sync + 'static) -> Self
    where
        T: DeserializeOwned,
        E: DomainEvent,
        I: IntoIterator<Item = E>,
    {
        process::<E, _, _>(move |body, reaction| {
            let (id, events) = events(body);
            reaction.append(Append::of(id, &Vec::from_iter(events)))
        })
    }
}

fn process<E, T, F>(react: impl Fn(T, Reaction) -> F + Send + Sync + 'static) -> Destination
where
    E: DomainEvent,
    T: DeserializeOwned,
    F: Future<Output = Result<Reply, Error>> + Send + 'static,
{
    let call = move |effect: Effect, engine: &Engine| {
        let metadata = effect.metadata();
        let refusal = match parse_json(&effect.body) {
            _ if metadata.depth() > MAX_PROCESS_DEPTH => Answer::Never(format!(
                "{MAX_PROCESS_DEPTH} reactions in a row have led to event {:?}, so processes seem to feed each other; \
                 mend the loop, and skip this effect",
                effect.event_id
            )),
            // During a deploy, the build that stored the body may be the one that can read it.
            Err(why) => Answer::Retry(format!("the process cannot read the effect: {why}")),
            Ok(body) => {
                let (stack, once) = (engine.surroundings(), Once::new(effect.id));
                let reaction = react(
                    body,
                    Reaction {
                        stack,
                        once,
                        metadata,
                    },
                );
                return reaction
                    .map(|it| it.unwrap_or_else(|error| Reply::Answer(answer(&error))))
                    .boxed();
            }
        };
        std::future::ready(Reply::Answer(refusal)).boxed()
    };
    Destination::own_code(
        CONCURRENCY,
        HandlerKind::Process(Vocabulary::of::<E>()),
        Arc::new(call),
    )
}

fn answer(error: &Error) -> Answer {
    use ErrorKind::{
        CommandMismatch, CommitTooLarge, InvalidArgument, InvalidCommit, ReservedEntityId, Sealed,
    };
    match error.kind() {
        ErrorKind::Duplicate => Answer::Done,
        CommandMismatch | CommitTooLarge | InvalidArgument | InvalidCommit | ReservedEntityId
        | Sealed => Answer::Never(describe(error)),
        _ => Answer::Retry(describe(error)),
    }
}

pub(super) fn log_executed(position: &Position) {
    let (stream, sequence) = (position.entity_id.as_str(), position.sequence.get());
    tracing::info!(stream, sequence, "command executed");
}

pub(super) fn log_rejected(stream: &EntityId, reason: String) {
    tracing::info!(
        stream = stream.as_str(),
        reason = shortened(reason),
        "command rejected"
    );
}

impl Reaction {
    async fn append(self, append: Result<Append, Error>) -> Result<Reply, Error> {
        let append = append?.metadata(self.metadata).once(self.once);
        log_executed(&self.stack.log().append(append).await?);
        Ok(Reply::Answer(Answer::Done))
    }

    async fn execute<A>(self, id: EntityId, command: A::Command) -> Result<Reply, Error>
    where
        A: Aggregate<Command: Send, Rejection: Display> + 'static,
    {
        let repository = self.stack.repository::<A>();
        let reason = match repository
            .execute_once(&id, &command, &self.metadata, &self.once)
            .await
        {
            Ok(executed) => {
                log_executed(&executed.position);
                return Ok(Reply::Answer(Answer::Done));
            }
            Err(CommandError::Log(error)) => return Err(error),
            Err(CommandError::Rejected(rejection)) => rejection.to_string(),
        };
        // Without a marker, a second delivery could find the entity willing, after the row's later effects.
        // It goes after a head at which the answer is no, since a load can miss a commit that is just landing.
        let loaded = repository.load(&id).await?;
        if loaded.state.decide(&command).is_ok() {
            return Ok(Reply::Answer(Answer::Retry(
                "the entity changed while it decided".to_owned(),
            )));
        }
        let marker = Append::new(&id, A::Event::ENTITY_TYPE)
            .after(loaded.head)
            .once(self.once);
        match self.stack.log().append(marker).await {
            Err(error) if error.kind() != ErrorKind::Sealed => return Err(error),
            _ => log_rejected(&id, reason),
        }
        Ok(Reply::Rejected)
    }
}
