use std::num::NonZeroU8;

use foldstream_projection::{Application, ErrorKind};
use futures::StreamExt;

use crate::error::{Error, Result};
use crate::options::Options;
use crate::output::{self, count};
use crate::rows;

/// Print every row of a projection
///
/// It scans the whole views table, and needs no index. The rows come in no order, each as get prints it.
#[derive(clap::Args)]
#[command(after_help = "Example:
  foldstream rows order-balance --json > balances.jsonl
  duckdb -c \"SELECT sum(row.dueCents) FROM 'balances.jsonl'\"")]
pub(super) struct Command {
    /// The projection's name, or NAME@VERSION
    projection: String,
    /// Scan this many parts of the table at once, up to 255
    #[arg(long, value_name = "N", default_value = "8")]
    segments: NonZeroU8,
}

impl Command {
    pub async fn run(self, options: &Options, application: &Application) -> Result<()> {
        let rows = rows::open(options, application, &self.projection).await?;
        if rows.is_adopted() {
            output::note("note: adopted rows that foldstream has not written yet are left out");
        }
        let (mut all, mut damaged) = (rows.all(self.segments), 0_u64);
        while let Some(row) = all.next().await {
            match row {
                Ok(row) => rows::print(options, &row)?,
                Err(error) if error.kind() == ErrorKind::InvalidItem => {
                    output::note(format_args!("note: {error}"));
                    damaged += 1;
                }
                Err(error) => {
                    return Err(Error::new(format!(
                        "{}. The list is not complete.",
                        Error::from(error)
                    )));
                }
            }
        }
        match damaged {
            0 => Ok(()),
            _ => Err(Error::new(format!(
                "{} could not be read",
                count(damaged, "row")
            ))),
        }
    }
}
