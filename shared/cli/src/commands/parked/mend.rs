//! Retrying or skipping one piece of work, and what came of it.

use std::time::Duration;

use foldstream_projection::{Consumer, Engine, Note, Pending};
use futures::{StreamExt, stream};
use tokio::time::Instant;

use super::held::Held;
use crate::error::Result;
use crate::options::Options;

/// As many rows as the sweep drains at once.
const AT_ONCE: usize = 32;
/// For each stream or row. What a retry gains in this time is kept.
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
    /// Mends all of `batch` together, and answers in its order. On a dry run the engine folds for
    /// real, in memory. Whether a destination would take an effect cannot be known without sending it.
    pub async fn apply<'h>(self, engine: &Engine, batch: &'h [Held], dry_run: bool) -> Vec<Mended> {
        let deadline = Instant::now() + TIME_LIMIT * batch.len() as u32;
        let notes = batch.iter().filter_map(|held| match held {
            Held::Event(note) if !self.discards(engine, note) => Some(note.clone()),
            _ => None,
        });
        let mut events = self
            .on_events(engine, notes.collect(), deadline)
            .await
            .into_iter();
        let mend = |held: &'h Held| {
            let retried = match held {
                Held::Event(note) if !self.discards(engine, note) => events.next(),
                _ => None,
            };
            async move {
                let mut skipped = false;
                let rest = match (retried, held) {
                    (Some(mended), _) => return mended,
                    (None, Held::Event(note)) => {
                        let discarded = engine.discard(note).await;
                        skipped = discarded.is_ok();
                        discarded.map(|()| Rest::Clear).map_err(Into::into)
                    }
                    (None, Held::Effect(_)) if dry_run => {
                        skipped = self != Self::Retry;
                        Ok(Rest::Due)
                    }
                    (None, Held::Effect(pending)) => {
                        self.on_effect(engine, pending, deadline, &mut skipped)
                            .await
                    }
                };
                self.mended(skipped, rest)
            }
        };
        stream::iter(batch)
            .map(mend)
            .buffered(AT_ONCE)
            .collect()
            .await
    }

    fn mended(self, skipped: bool, rest: Result<Rest>) -> Mended {
        let rest = rest.unwrap_or_else(|error| Rest::Error(error.to_string()));
        Mended {
            remedy: self,
            skipped,
            rest,
        }
    }

    /// Nothing can retry the note of a version or a destination that is no longer in use.
    fn discards(self, engine: &Engine, note: &Note) -> bool {
        let is_retired =
            matches!(note.consumer, Consumer::Projection { .. }) && !engine.runs(&note.consumer);
        self == Self::Discard || (self == Self::Skip && is_retired)
    }

    async fn on_events(self, engine: &Engine, notes: Vec<Note>, deadline: Instant) -> Vec<Mended> {
        let retried = engine.retry_each(&notes, deadline).await;
        let is_stuck = |note: &Note, left: &std::result::Result<Option<Note>, _>| {
            self == Self::Skip && matches!(left, Ok(Some(left)) if left.from == note.from)
        };
        let stuck = notes
            .iter()
            .zip(&retried)
            .filter(|(note, left)| is_stuck(note, left));
        let stuck: Vec<_> = stuck.map(|(note, _)| note.clone()).collect();
        let mut after_skip = engine.skip_each(&stuck, deadline).await.into_iter();
        let mended = notes.iter().zip(retried).map(|(note, left)| {
            let after_skip = is_stuck(note, &left).then(|| after_skip.next()).flatten();
            let skipped = matches!(after_skip, Some(Ok(_)));
            let failing =
                |left: Note| Rest::Failing(format!("event {}: {}", left.from, left.reason));
            let rest = after_skip
                .unwrap_or(left)
                .map(|left| left.map_or(Rest::Clear, failing));
            self.mended(skipped, rest.map_err(Into::into))
        });
        mended.collect()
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
