use std::pin::pin;

use clap::ArgGroup;
use foldstream_log::rekey::{Rekey, Rekeyed};
use foldstream_log::{DynamoLog, EntityId, EventLog, KeySpace, Segment};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::consent::Consent;
use crate::error::{Error, Result};
use crate::options::{Options, Uses};
use crate::output::count;
use crate::progress::Progress;

const STREAMS_PER_PAGE: usize = 200;

/// Each holds a few megabytes at most.
const STREAMS_AT_ONCE: usize = 8;

const HELP: &str = "\
Example:
  foldstream rekey --to-table events-2 --dry-run
  foldstream rekey --to-table events-2 --yes
  foldstream rekey --to-table events-2 --delete-source --yes

New events of a moved stream are stored in the target. Before moving, give every reader and writer
access to the target table, and connect its stream to the publisher and the projector.";

/// Move streams to another DynamoDB table or key prefix, while writers keep appending
///
/// Each stream is copied and then flipped, and leaves a pointer that foldstream follows. If the
/// command is interrupted, run it again. The old rows stay until a run with --delete-source.
#[derive(clap::Args)]
#[command(after_help = HELP, group = ArgGroup::new("target").required(true).multiple(true))]
pub(super) struct Command {
    /// The table to move to, which must exist [default: the same table]
    #[arg(long, value_name = "NAME", group = "target", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    to_table: Option<String>,
    /// The key prefix to move to, where evt cannot see the streams [default: none]
    #[arg(long, value_name = "PREFIX", group = "target")]
    to_prefix: Option<String>,
    /// Only this stream; can be repeated [default: every stream]
    #[arg(long, value_name = "ID")]
    stream: Vec<String>,
    /// Move nothing, and delete the rows that moved streams have left behind
    #[arg(long)]
    delete_source: bool,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Default)]
struct Tally {
    done: u64,
    rows: u64,
    already_done: u64,
    absent: u64,
    conflicts: u64,
}

impl Command {
    pub async fn run(self, options: &Options) -> Result<()> {
        let mut named: Vec<_> = self.stream.iter().map(|id| EntityId::from(&**id)).collect();
        named.iter().try_for_each(EntityId::validate)?;
        named.sort();
        named.dedup();
        let wiring = options.connect(Uses::Log).await?;
        let Some(from) = wiring.key_space()? else {
            return Err(Error::new(
                "rekey works on DynamoDB only, and EVENTS_DATABASE_URL is set",
            ));
        };
        let mut to = KeySpace::new(self.to_table.as_deref().unwrap_or(from.table()));
        if let Some(prefix) = &self.to_prefix {
            to = to.with_prefix(prefix)?;
        }
        if options.stack.is_some()
            && from.prefix().is_some()
            && to.table() == from.table()
            && !self.delete_source
        {
            return Err(Error::new(
                "the stack's mappings pass only its own key prefix, so its functions would miss the new events of these streams: move them to another table",
            ));
        }
        let log = DynamoLog::in_space(aws_sdk_dynamodb::Client::new(wiring.sdk()), from.clone());
        let mut rekey = Rekey::new(&log, to.clone())?;
        // A misspelt table is reported before the question.
        rekey.clone().dry_run().prepare().await?;

        let which = match named.len() {
            0 => "every stream".to_owned(),
            streams => count(streams, "stream"),
        };
        self.consent.ask(if self.delete_source {
            format!("delete from {from} the old rows of {which} that has moved to {to}")
        } else {
            format!("move {which} of {from} to {to} for good, and store their new events there")
        })?;
        if self.consent.dry_run {
            rekey = rekey.dry_run();
        } else if !self.delete_source {
            rekey.prepare().await?;
        }

        let ids = if named.is_empty() {
            every_stream(&log).left_stream()
        } else {
            stream::iter(named).map(Ok).right_stream()
        };
        let mut tally = Tally::default();
        let finished = self.work(options, &rekey, ids, &mut tally).await;
        if let Err(Error::Failed(why)) = finished {
            let done = self.summary(&tally);
            return Err(Error::new(format!(
                "{why}. Run the command again to go on. So far: {done}"
            )));
        }
        finished?;
        self.conclude(options, &tally)
    }

    async fn work(
        &self,
        options: &Options,
        rekey: &Rekey,
        ids: impl Stream<Item = Result<EntityId, foldstream_log::Error>>,
        tally: &mut Tally,
    ) -> Result<()> {
        let step = async |id: EntityId| {
            let outcome = match self.delete_source {
                true => rekey.delete_source(&id).await,
                false => rekey.move_stream(&id).await,
            };
            outcome.map(|outcome| (id, outcome))
        };
        let mut outcomes = pin!(ids.map_ok(&step).try_buffer_unordered(STREAMS_AT_ONCE));
        let progress = Progress::start("Listing streams");
        while let Some((id, outcome)) = outcomes.try_next().await? {
            let id = id.as_str();
            let problem = match outcome {
                Rekeyed::Done { rows, .. } => {
                    (tally.done, tally.rows) = (tally.done + 1, tally.rows + rows);
                    None
                }
                Rekeyed::AlreadyDone => {
                    tally.already_done += 1;
                    None
                }
                Rekeyed::Conflict(conflict) => {
                    tally.conflicts += 1;
                    Some((conflict.code(), conflict.to_string()))
                }
                _ => {
                    tally.absent += 1;
                    Some(("absent", "the source has no head for it".to_owned()))
                }
            };
            if let Some((code, reason)) = problem {
                let json = json!({"entityId": id, "problem": code, "reason": reason});
                // If it cannot be printed, the other streams still move, and the exit code tells.
                drop(
                    progress
                        .above(|| options.print(format_args!("{id:?}: {code}: {reason}"), json)),
                );
            }
            progress.set(self.summary(tally));
        }
        Ok(())
    }

    fn summary(&self, tally: &Tally) -> String {
        let (streams, rows) = (count(tally.done, "stream"), count(tally.rows, "row"));
        let done = match (self.delete_source, self.consent.dry_run) {
            (false, false) => format!("Moved {streams} ({rows})"),
            (false, true) => format!("Would move {streams} ({rows})"),
            (true, false) => format!("Deleted {rows} of {streams}"),
            (true, true) => format!("Would delete {rows} of {streams}"),
        };
        let conflicts = count(tally.conflicts, "conflict");
        format!("{done}; {} done before; {conflicts}.", tally.already_done)
    }

    fn conclude(&self, options: &Options, tally: &Tally) -> Result<()> {
        let json = json!({
            "step": if self.delete_source { "delete" } else { "move" },
            "dryRun": self.consent.dry_run,
            "streams": tally.done,
            "rows": tally.rows,
            "alreadyDone": tally.already_done,
            "absent": tally.absent,
            "conflicts": tally.conflicts,
        });
        let printed = options.print(self.summary(tally), json);
        // A listed stream can expire before its turn, but a named one is expected to be there.
        match tally.conflicts
            + if self.stream.is_empty() {
                0
            } else {
                tally.absent
            } {
            0 => printed,
            left => Err(Error::new(format!("left {} alone", count(left, "stream")))),
        }
    }
}

fn every_stream(log: &DynamoLog) -> impl Stream<Item = Result<EntityId, foldstream_log::Error>> {
    let pages = stream::try_unfold(
        Some(None),
        move |start: Option<Option<String>>| async move {
            let Some(cursor) = start else {
                return Ok(None);
            };
            let page = log
                .list_streams(Segment::ALL, cursor.as_deref(), STREAMS_PER_PAGE)
                .await?;
            let ids = page.streams.into_iter().map(|stream| Ok(stream.entity_id));
            Ok::<_, foldstream_log::Error>(Some((stream::iter(ids), page.cursor.map(Some))))
        },
    );
    pages.try_flatten()
}
