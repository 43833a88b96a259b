//! What an erasure did, and what it cannot reach.

use foldstream_lambda::{Config, LogLocation};
use foldstream_log::Erasure;
use foldstream_projection::operate::{Erased, SnapshotChange};
use serde_json::json;

use crate::error::Result;
use crate::options::Options;
use crate::output::{self, count};

/// The question names this many streams.
const MAX_NAMED: usize = 10;

/// Completes "This would".
pub(super) fn summary(planned: &[Erased]) -> String {
    let named = planned
        .iter()
        .take(MAX_NAMED)
        .map(|it| format!("{:?}", it.erasure.entity_id.as_str()));
    let mut streams = Vec::from_iter(named).join(", ");
    if planned.len() > MAX_NAMED {
        streams += &format!(" and {} more", planned.len() - MAX_NAMED);
    }
    let events = count(planned.iter().map(|it| it.events).sum::<u64>(), "event");
    let rows = count(planned.iter().map(|it| it.rows).sum::<u64>(), "row");
    format!(
        "erase the personal data of {streams} for good, rewriting {events} and rebuilding {rows}"
    )
}

pub(super) fn print_record(options: &Options, record: &Erasure) -> Result<()> {
    let state = if record.finished {
        "finished"
    } else {
        "NOT FINISHED"
    };
    let (stream, at, through) = (&record.entity_id, record.at, record.through);
    options.print(
        format_args!("{stream}  {at:.0}  through event {through}  {state}"),
        record.to_json(),
    )
}

pub(super) fn print(
    options: &Options,
    results: &[Erased],
    dry_run: bool,
    config: &Config,
) -> Result<()> {
    results
        .iter()
        .try_for_each(|it| print_result(options, it, dry_run))?;
    if !options.json {
        output::line("Copies that are out of its reach:")?;
    }
    out_of_reach(config)
        .into_iter()
        .try_for_each(|(place, expires)| {
            options.print(
                format_args!("  {place}: {expires}"),
                json!({"kind": "outOfReach", "place": place, "expires": expires}),
            )
        })
}

fn print_result(options: &Options, erased: &Erased, dry_run: bool) -> Result<()> {
    let Erased {
        erasure,
        events,
        rows,
        skipped_effects,
        kept,
        leftovers,
        ..
    } = erased;
    let snapshot = match erased.snapshot {
        SnapshotChange::Replaced => "replaced",
        SnapshotChange::Deleted => "deleted",
        _ => "absent",
    };
    if options.json {
        return output::line(json!({
            "kind": "stream", "stream": erasure.entity_id, "at": erasure.at, "through": erasure.through, "dryRun": dry_run,
            "principal": erasure.principal, "events": events, "snapshot": snapshot, "rows": rows,
            "skippedEffects": skipped_effects, "kept": kept, "leftovers": leftovers,
        }));
    }
    let verb = match (dry_run, leftovers.is_empty()) {
        (true, _) => "Would erase",
        (false, true) => "Erased",
        (false, false) => "Partly erased",
    };
    let mut parts = vec![
        format!("{} rewritten", count(*events, "event")),
        format!("snapshot {snapshot}"),
        format!("{} rebuilt", count(*rows, "row")),
    ];
    parts.extend(
        (*skipped_effects > 0)
            .then(|| format!("{} deleted", count(*skipped_effects, "skipped effect"))),
    );
    let (stream, through) = (erasure.entity_id.as_str(), erasure.through);
    output::line(format_args!(
        "{verb} {stream:?} through event {through}: {}.",
        parts.join(", ")
    ))?;
    let kept = kept
        .iter()
        .map(|it| format!("  kept, as the application does not know it: {it}"));
    let left = leftovers.iter().map(|it| format!("  left over: {it}"));
    kept.chain(left).try_for_each(output::line)
}

/// Each place that may still hold the data, and when it lets go.
fn out_of_reach(config: &Config) -> Vec<(&'static str, String)> {
    let days = |variable, parameter| match config.get(variable).as_deref() {
        Some("0") => format!("never, unless you set the stack's {parameter}"),
        Some(days) => format!("within {days} days"),
        None => format!("as the stack's {parameter} says"),
    };
    let log = match config.log() {
        Ok(LogLocation::Database(_)) => (
            "PostgreSQL's old row versions, WAL, replicas and backups",
            "after a VACUUM, and as long as you keep them",
        ),
        _ => (
            "the events table's stream",
            "within 24 hours, and until then a late delivery can still reach a standard destination",
        ),
    };
    let mut places = vec![
        (log.0, log.1.into()),
        (
            "point-in-time recovery of the tables",
            "within 35 days".into(),
        ),
        (
            "other backups and exports",
            "when you delete them; after a restore, run `erase --again`".into(),
        ),
        ("queues and dead-letter queues", "within 14 days".into()),
        (
            "the failure bucket",
            days("FAILED_BATCHES_EXPIRY_DAYS", "FailedBatchesExpiryDays"),
        ),
        (
            "the functions' logs, if your code quotes it in a reason",
            days("LOG_RETENTION_DAYS", "LogRetentionDays"),
        ),
        (
            "subscribers, and whoever received an effect",
            "when they erase it".into(),
        ),
    ];
    if let Ok(LogLocation::Database(_)) = config.log() {
        places.push((
            "events that were compacted while they waited for the relay",
            "once it has published them".into(),
        ));
    }
    if config.get("MIRROR_DATABASE_URL").is_some() {
        places.extend([
            ("the views table's stream", "within 24 hours".into()),
            ("the mirror", "once it has the rebuilt rows, as `verify --mirror` shows; its old row versions, WAL and backups as long as you keep them".into()),
        ]);
    }
    places
}
