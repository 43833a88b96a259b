//! Retrying or skipping one piece of work, and what came of it.

use std::time::Duration;

use foldstream_projection::{Consumer, Engine, Note, Pending};
use tokio::time::Instant;

use super::held::Held;
use crate::error::Result;
use crate::options::Options;

/// For one stream or row. What a retry gains in this time is kept.
const TIME_LIMIT: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Remedy {
    Retry,
    Skip,
    /// Skips a row's next effect and all behind it.
    SkipRest,
    /// Deletes the notes of a destination that is no longer in use.
    Discard,
}

pub(super) struct Mended {
    remedy: Remedy,
    skipped: bool,
    rest: Rest,
}

/// Where the stream or row stands afterwards.
enum Rest {
    Clear,
    /// Its effects are due, and the `outbox` function sends them.
    Due,
    Failing(String),
    Error(String),
}

impl Remedy {
    /// On a dry run the engine folds for real, in memory. Whether a destination would take an
    /// effect cannot be known without sending it.
    pub async fn apply(self, engine: &Engine, held: &Held, dry_run: bool) -> Mended {
        let (deadline, mut skipped) = (Instant::now() + TIME_LIMIT, false);
        let rest = match held {
            Held::Event(note) => self.on_event(engine, note, deadline, &mut skipped).await,
            Held::Effect(_) if dry_run => {
                skipped = self != Self::Retry;
                Ok(Rest::Due)
            }
            Held::Effect(pending) => {
                self.on_effect(engine, pending, deadline, &mut skipped)
                    .await
            }
        };
        Mended {
            remedy: self,
            skipped,
            rest: rest.unwrap_or_else(|error| Rest::Error(error.to_string())),
        }
    }

    async fn on_event(
        self,
        engine: &Engine,
        note: &Note,
        deadline: Instant,
        skipped: &mut bool,
    ) -> Result<Rest> {
        let is_retired =
            matches!(note.consumer, Consumer::Projection { .. }) && !engine.runs(&note.consumer);
        if self == Self::Discard || (self == Self::Skip && is_retired) {
            engine.discard(note).await?;
            *skipped = true;
            return Ok(Rest::Clear);
        }
        let mut left = engine.retry(note, deadline).await?;
        if self == Self::Skip && left.as_ref().is_some_and(|left| left.from == note.from) {
            left = engine.skip(note, deadline).await?;
            *skipped = true;
        }
        Ok(left.map_or(Rest::Clear, |left| {
            Rest::Failing(format!("event {}: {}", left.from, left.reason))
        }))
    }

    async fn on_effect(
        self,
        engine: &Engine,
        pending: &Pending,
        deadline: Instant,
        skipped: &mut bool,
    ) -> Result<Rest> {
        match self {
            Self::Retry => engine.retry_effect(pending).await?,
            Self::Skip | Self::Discard => engine.skip_effect(pending).await?,
            Self::SkipRest => engine.skip_effects(pending).await?,
        }
        *skipped = self != Self::Retry;
        if let Some(error) = engine.drain(&pending.row, deadline).await.errors.pop() {
            return Err(error.into());
        }
        Ok(
            match engine
                .pending(&pending.row)
                .await?
                .filter(|left| left.count > 0)
            {
                None => Rest::Clear,
                Some(left) if left.attempts == 0 && !left.is_parked() => Rest::Due,
                Some(left) => Rest::Failing(format!(
                    "effect {}: {}",
                    left.position(),
                    left.reason.unwrap_or_default()
                )),
            },
        )
    }
}

impl Mended {
    pub fn is_settled(&self) -> bool {
        matches!(self.rest, Rest::Clear | Rest::Due)
    }

    pub fn print(&self, options: &Options, held: &Held, dry_run: bool) -> Result<()> {
        let (word, text, detail) = match &self.rest {
            Rest::Clear => ("clear", "nothing is left".to_owned(), None),
            Rest::Due => ("due", "what is left is due to be sent".to_owned(), None),
            Rest::Failing(why) => ("failing", format!("it fails at {why}"), Some(why)),
            Rest::Error(why) => ("error", format!("it stopped: {why}"), Some(why)),
        };
        let verb = match (dry_run, self.skipped) {
            (false, false) => "Retried",
            (false, true) => "Skipped",
            (true, false) => "Would retry",
            (true, true) => "Would skip",
        };
        let mut json = held.to_json();
        (json["dryRun"], json["skipped"]) = (dry_run.into(), self.skipped.into());
        (json["outcome"], json["detail"]) = (word.into(), detail.cloned().into());
        let behind = match held {
            Held::Effect(pending) if self.remedy == Remedy::SkipRest && self.skipped => {
                format!(" and {} behind it", pending.count.saturating_sub(1))
            }
            _ => String::new(),
        };
        options.print(
            format_args!("{verb} {}{behind}; then {text}", held.name()),
            json,
        )
    }
}
