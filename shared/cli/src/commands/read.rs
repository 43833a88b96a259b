use foldstream_log::{EntityId, Read, Sequence};
use futures::TryStreamExt;

use crate::error::Result;
use crate::input::events;
use crate::options::{Options, Uses};
use crate::output;

/// Print a stream's events as JSON Lines
///
/// Events are printed as stored, oldest first, in the form that append takes.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  foldstream read order-1 | jq .payload\n  foldstream read order-1 --metadata --stack prod | foldstream append - --stack staging"
)]
pub(super) struct Command {
    /// The stream's entity id
    id: String,
    /// Add each event's metadata: its time, principal, cause and the rest
    #[arg(long)]
    metadata: bool,
}

impl Command {
    pub async fn run(self, options: &Options) -> Result<()> {
        let id = EntityId::from(self.id);
        id.validate()?;
        let log = options.connect(Uses::Log).await?.log().await?;
        let (mut events, mut last) = (log.read(Read::new(&id)), Sequence::ZERO);
        while let Some(event) = events.try_next().await? {
            if event.sequence != last.next() {
                let (from, to) = (last.next(), event.sequence.previous());
                output::note(format_args!("note: the log lacks events {from} to {to}"));
            }
            last = event.sequence;
            output::line(match self.metadata {
                true => events::to_line_with_metadata(&event),
                false => events::to_line(&event),
            })?;
        }
        if last == Sequence::ZERO {
            output::note(format_args!(
                "note: the stream {:?} has no events",
                id.as_str()
            ));
        }
        Ok(())
    }
}
