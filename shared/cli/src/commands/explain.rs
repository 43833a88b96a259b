use foldstream_log::EntityId;
use foldstream_projection::operate::{Agreement, Explained, Explanation, Fate, Inquiry, Telling};
use foldstream_projection::{Application, RowId};
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::Notify;

use crate::error::{Error, Result};
use crate::options::Options;
use crate::output::{self, count};
use crate::progress::Progress;
use crate::report::{MAX_LAST_CELL_CHARS, cut};
use crate::{arguments, changes};

/// Show how a row came to be
///
/// Folds the row's events again in memory, and prints what each did to it. It ends by saying whether
/// the stored row agrees, and writes nothing. For a row that does not list its streams, it reads the whole log.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  foldstream explain order-balance order-1 --stack shop
  foldstream explain open-orders order-1 --at 2026-03-01T09:00:00Z
  foldstream explain product-sales mug --stream order-1 --json")]
pub(super) struct Command {
    /// The projection's name, or NAME@VERSION
    projection: String,
    /// The row's key
    key: String,
    /// Give the row as its events up to this time made it
    #[arg(long, value_name = "TIME", value_parser = arguments::time)]
    at: Option<Timestamp>,
    /// Read only this stream; may be repeated
    #[arg(long = "stream", value_name = "ID", value_parser = arguments::entity_id)]
    streams: Vec<EntityId>,
}

impl Command {
    pub async fn run(self, options: &Options, application: Application) -> Result<()> {
        let consumer = application.find(&self.projection)?;
        let row =
            arguments::row(&consumer, &self.key).ok_or_else(|| Error::new("it has no rows"))?;
        let engine = options.engine(application).await?;
        let mut inquiry = Inquiry::default();
        (inquiry.at, inquiry.streams) = (self.at, self.streams);

        let (progress, unwanted) = (Progress::start("Folding"), Notify::new());
        // The last line also holds the conclusion, so each waits for the next.
        let (mut last, mut waiting, mut printed) = (None, 0_u64, Ok(()));
        let mut tell = |telling| {
            match telling {
            Telling::WholeLog(0) => progress.above(|| {
                output::note("note: the row does not list its streams, so the whole log is read; --stream narrows it");
            }),
            Telling::WholeLog(streams) => progress.set(format_args!("{} read", count(streams, "stream"))),
            Telling::Event(event) => {
                waiting += u64::from(matches!(event.fate, Fate::Waiting | Fate::Parked(_)));
                if let Some(earlier) = last.replace(event)
                    && let Err(error) = progress.above(|| print(options, &earlier, ""))
                {
                    printed = Err(error);
                    unwanted.notify_one();
                }
            }
            _ => {}
        }
        };
        let explanation = tokio::select! {
            explanation = engine.explain(&row, &inquiry, &mut tell) => Some(explanation?),
            () = unwanted.notified() => None,
        };
        drop(progress);
        let Some(explanation) = explanation else {
            return printed;
        };
        match &last {
            Some(event) => print(options, event, &conclusion_keys(&explanation))?,
            None => output::note(format_args!("note: no event that was read addresses {row}")),
        }
        for line in conclusion(&row, self.at, &explanation, waiting) {
            match options.json {
                true => output::note(line),
                false => output::line(line)?,
            }
        }
        Ok(())
    }
}

/// `more` is further JSON members, each after a comma.
fn print(options: &Options, event: &Explained, more: &str) -> Result<()> {
    let (outcome, reason) = match &event.fate {
        Fate::Applied { .. } => ("applied", None),
        Fate::Rejected(reason) => ("rejected", Some(&**reason)),
        Fate::Skipped => ("skipped", Some("an operator gave it up")),
        Fate::Parked(reason) => ("parked", Some(&**reason)),
        Fate::Failed(reason) => ("failed", Some(&**reason)),
        _ => ("waiting", Some("the row has not had it yet")),
    };
    let (before, after, effects) = match &event.fate {
        Fate::Applied {
            before,
            after,
            effects,
            ..
        } => (before.as_deref(), after.as_deref(), &effects[..]),
        _ => (None, None, &[][..]),
    };
    if options.json {
        let about = json!({
            "eventId": event.position.to_string(), "type": event.event_type, "time": event.time,
            "outcome": outcome, "reason": reason, "removes": before.is_some() && after.is_none(),
        })
        .to_string();
        let effects = effects.iter().map(|it| {
            let (id, destination, muted, body) =
                (&it.id, json!(it.destination), it.is_muted, &it.body);
            format!(
                r#"{{"effectId":"{id}","destination":{destination},"muted":{muted},"body":{body}}}"#
            )
        });
        return output::line(format_args!(
            r#"{},"changes":{},"effects":[{}]{more}}}"#,
            &about[..about.len() - 1],
            changes::to_json(&changes::between(before, after)),
            Vec::from_iter(effects).join(","),
        ));
    }
    let time = event.time.map_or("(no time)".into(), |it| it.to_string());
    let event_type = event.event_type.as_deref().unwrap_or("(unreadable)");
    output::line(format_args!("{}  {event_type}  {time}", event.position))?;
    let details = match reason {
        Some(reason) => vec![format!("{outcome}: {reason}")],
        None => changes::describe(before, after),
    };
    let effects = effects.iter().map(|it| {
        let muted = if it.is_muted {
            ", left out as history"
        } else {
            ""
        };
        format!(
            "effect to {}{muted}: {}",
            it.destination,
            cut(&it.body, MAX_LAST_CELL_CHARS)
        )
    });
    details
        .into_iter()
        .chain(effects)
        .try_for_each(|it| output::line(format_args!("  {it}")))
}

fn conclusion_keys(explanation: &Explanation) -> String {
    let stored = match explanation.agreement {
        Agreement::Agrees => "agrees",
        Agreement::Differs(_) => "differs",
        Agreement::Moved => "moved",
        _ => "not compared",
    };
    format!(
        r#","row":{},"stored":"{stored}""#,
        explanation.row.as_deref().unwrap_or("null")
    )
}

fn conclusion(
    row: &RowId,
    at: Option<Timestamp>,
    explanation: &Explanation,
    waiting: u64,
) -> Vec<String> {
    let when = at.map_or(String::new(), |at| format!(" at {at}"));
    let mut lines = vec![format!(
        "{row}{when}: {}",
        explanation.row.as_deref().unwrap_or("no row")
    )];
    for (event_type, events) in &explanation.passed_over {
        lines.push(format!(
            "Passed over: {} of type {event_type:?}, which the source does not know.",
            count(*events, "event")
        ));
    }
    if explanation.unread > 0 {
        lines.push(format!(
            "Not readable, and so not known to address it: {} of other streams.",
            count(explanation.unread, "event")
        ));
    }
    lines.push(match &explanation.agreement {
        Agreement::Agrees if waiting > 0 => format!(
            "The stored row agrees, and has yet to get {}.",
            count(waiting, "event")
        ),
        Agreement::Agrees => "The stored row agrees.".into(),
        Agreement::Differs(how) => format!("The stored row differs: {how}."),
        Agreement::Moved => {
            "The stored row changed while the log was read, so it was not compared.".into()
        }
        _ => "The stored row may have had further events, so it was not compared.".into(),
    });
    lines
}
