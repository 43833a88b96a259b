mod catalog;
mod destinations;
mod exclusive;
mod log;
mod tables;

use std::fmt::Display;

use aws_sdk_dynamodb::error::ProvideErrorMetadata;
use foldstream_lambda::Config;
use foldstream_projection::Application;
use serde_json::json;

use crate::databases::{self, Health, Reading};
use crate::deployed::why;
use crate::error::{Error, Result};
use crate::options::{Options, Uses};
use crate::output::count;

/// Check the tables, the log and the destinations, changing nothing
///
/// Looks at key schemas, the stream and its readers, the manifest, stream heads, retained and
/// compacted types, the deployed versions, checkpoints, erasures, the relay's queue, the mirror's
/// views, and whether each destination exists. It fails if it finds a problem. What it is not allowed to see is reported as unchecked.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  foldstream doctor --stack shop\n  EVENTS_TABLE=existing-log foldstream doctor --all"
)]
pub(super) struct Command {
    /// Check the heads and first events of this many streams, and as many items of the views table
    #[arg(long, value_name = "N", default_value_t = 1_000)]
    streams: usize,
    /// Check every stream
    #[arg(long, conflicts_with = "streams")]
    all: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Ok,
    Warning,
    Problem,
    Unchecked,
}

struct Check {
    name: String,
    verdict: Verdict,
    detail: String,
}

impl Verdict {
    fn on(self, name: &str, detail: impl Display) -> Check {
        Check {
            name: name.into(),
            verdict: self,
            detail: detail.to_string(),
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Problem => "problem",
            Self::Unchecked => "unchecked",
        }
    }
}

fn unchecked(name: &str, cause: impl Display) -> Check {
    Verdict::Unchecked.on(name, format_args!("could not check: {cause}"))
}

fn judged(
    Reading {
        name,
        health,
        detail,
        ..
    }: Reading,
) -> Check {
    match health {
        Health::Ok => Verdict::Ok.on(&name, detail),
        Health::Behind | Health::Off => Verdict::Warning.on(&name, detail),
        Health::Stuck => Verdict::Problem.on(&name, detail),
        Health::Unknown => unchecked(&name, detail),
    }
}

/// Only AWS's word that there is no such thing is a problem. A denial or an outage proves nothing.
fn failed(
    name: &str,
    resource: &str,
    error: impl ProvideErrorMetadata + std::error::Error,
) -> Check {
    match error.code() {
        Some(
            "ResourceNotFoundException"
            | "NotFound"
            | "QueueDoesNotExist"
            | "AWS.SimpleQueueService.NonExistentQueue",
        ) => Verdict::Problem.on(name, format_args!("{resource} does not exist")),
        _ => unchecked(name, why(error)),
    }
}

impl Command {
    pub async fn run(self, options: &Options, application: &Application) -> Result<()> {
        application.check_runnable()?;
        // A log can be examined before it is adopted, when there is no views table yet.
        let has_views = Config::from_env().get("VIEWS_TABLE").is_some();
        let wiring = options
            .connect(if has_views {
                Uses::LogAndViews
            } else {
                Uses::Log
            })
            .await?;
        let limit = if self.all { usize::MAX } else { self.streams };
        let mut checks = tables::check(&wiring, application.index_slots()).await?;
        checks.extend(log::check(&wiring, application, limit).await);
        checks.extend(
            application
                .validate()
                .err()
                .map(|why| Verdict::Warning.on("upcasters", why)),
        );
        checks.extend(exclusive::check(&wiring, limit).await?);
        checks.extend(catalog::check(&wiring, application, limit).await);
        checks.extend(destinations::check(&wiring, application).await);
        let readings = databases::readings(&wiring, application, options.stack.is_some()).await;
        checks.extend(readings.into_iter().map(judged));

        let width = checks
            .iter()
            .map(|check| check.name.len())
            .max()
            .unwrap_or(0);
        let printed = checks.iter().try_for_each(
            |Check {
                 name,
                 verdict,
                 detail,
             }| {
                options.print(
                    format_args!("{:9}  {name:width$}  {detail}", verdict.word()),
                    json!({"check": name, "verdict": verdict.word(), "detail": detail}),
                )
            },
        );
        let number = |verdict| {
            checks
                .iter()
                .filter(|check| check.verdict == verdict)
                .count()
        };
        match number(Verdict::Problem) {
            0 if number(Verdict::Unchecked) == checks.len() => {
                Err(Error::new("nothing could be checked"))
            }
            0 => printed,
            problems => Err(Error::new(format!("found {}", count(problems, "problem")))),
        }
    }
}
