//! The catalog, and whether the checkpoints and the erasures fit the log.

use foldstream_lambda::Wiring;
use foldstream_projection::{Application, Engine, ErrorKind, Version};

use super::{Check, Verdict, unchecked};
use crate::error::{Error, Result};
use crate::output::count;
use crate::versions;

pub(super) async fn check(wiring: &Wiring, application: &Application, items: usize) -> Vec<Check> {
    if wiring.config().get("VIEWS_TABLE").is_none() {
        return Vec::new();
    }
    let checks = look(wiring, application, items).await;
    checks.unwrap_or_else(|error| vec![unchecked("catalog", error)])
}

async fn look(wiring: &Wiring, application: &Application, items: usize) -> Result<Vec<Check>> {
    let engine = wiring.engine(application.clone()).await?;
    let mut checks = vec![match engine.check_build().await {
        Ok(()) => Verdict::Ok.on("catalog", "this program fits what is deployed"),
        Err(error) if error.kind() == ErrorKind::WrongBuild => {
            Verdict::Warning.on("catalog", error)
        }
        Err(error) if error.kind() == ErrorKind::InvalidItem => {
            return Ok(vec![Verdict::Problem.on("catalog", error)]);
        }
        Err(error) => return Err(error.into()),
    }];
    checks.extend(engine.versions().await?.iter().map(version));
    checks.push(checkpoints(&engine, items).await);
    checks.extend(erasures(&engine).await);
    Ok(checks)
}

fn version(version: &Version) -> Check {
    let unfilled = versions::describe_unfilled(version);
    let verdict = if unfilled.is_some() {
        Verdict::Warning
    } else {
        Verdict::Ok
    };
    let state = format!("{} is {}", version.projection, versions::state(version));
    let parts = [Some(state), versions::describe_windows(version), unfilled];
    verdict.on(
        "version",
        Vec::from_iter(parts.into_iter().flatten()).join("; "),
    )
}

async fn checkpoints(engine: &Engine, items: usize) -> Check {
    const NAME: &str = "checkpoints";
    let found = match engine.rewound(&[], items).await {
        Ok(found) => found,
        Err(error) => return unchecked(NAME, Error::from(error)),
    };
    match (
        versions::describe_rewound(&found),
        versions::describe_foreign(&found),
    ) {
        (Some(problem), _) => Verdict::Problem.on(NAME, problem),
        (_, Some(doubt)) => Verdict::Warning.on(NAME, doubt),
        _ if items == usize::MAX => Verdict::Ok.on(NAME, "the log has the event of each"),
        _ => Verdict::Ok.on(
            NAME,
            format_args!("the log has the event of each, among up to {items} items"),
        ),
    }
}

/// `None` if nothing has ever been erased.
async fn erasures(engine: &Engine) -> Option<Check> {
    const NAME: &str = "erasures";
    let records = match engine.erasures().await {
        Ok(records) => records,
        Err(error) => return Some(unchecked(NAME, Error::from(error))),
    };
    match &Vec::from_iter(records.iter().filter(|it| !it.finished))[..] {
        _ if records.is_empty() => None,
        [] => Some(Verdict::Ok.on(NAME, format_args!("{} on record in both tables", records.len()))),
        all @ [first, ..] => Some(Verdict::Problem.on(
            NAME,
            format_args!(
                "{} did not finish, or a restore has undone it, such as that of {:?}; run `erase --again`",
                count(all.len(), "erasure"),
                first.entity_id.as_str()
            ),
        )),
    }
}
