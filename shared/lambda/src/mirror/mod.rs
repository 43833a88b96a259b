//! The function that copies rows to PostgreSQL, and what the commands do with that copy.

mod compare;
mod copy;
mod records;
mod views;

use foldstream_log::sql::Database;
use foldstream_projection::{
    Application,
    mirror::{RowSource, View},
};
use tokio::time::{Instant, timeout_at};

pub use self::{
    compare::{Compared, Loaded},
    views::MirroredView,
};
use crate::{
    BatchResponse, BoxError, Error, ErrorKind, Wiring,
    budget::Budget,
    database::MIRROR,
    dead_letters::{DeadLetters, Letter},
    metrics::{Meter, Readings},
    trigger::{Batch, Record},
};

/// The table of rows. Its name is also that of the advisory lock on the schema.
const ROWS: &str = "foldstream_rows";
/// The records of one transaction. What is committed stays done if the deadline cuts a batch short.
const RECORDS_AT_ONCE: usize = 250;

/// Copies the rows of the [mirrored](Application::mirror) projections from the views table's stream
/// to PostgreSQL. Records may come in any order, and any number of times.
///
/// ```no_run
/// use std::time::Duration;
///
/// use foldstream_lambda::{Config, Mirror, Wiring, sdk_loader};
/// use tokio::time::Instant;
///
/// # async fn example(application: foldstream_projection::Application, payload: &str) -> Result<(), foldstream_lambda::Error> {
/// let wiring = Wiring::new(Config::from_env(), sdk_loader().load().await);
/// let mirror = Mirror::new(application, &wiring).await?;
/// let response = mirror.handle(payload, Instant::now() + Duration::from_secs(30)).await?;
/// assert_eq!(response.failures().len(), 0);
/// # Ok(())
/// # }
/// ```
pub struct Mirror {
    copy: MirrorCopy,
    dead_letters: DeadLetters,
    meter: Meter,
}

/// The copy in PostgreSQL, beside the views table that it follows.
pub struct MirrorCopy {
    database: Database,
    source: RowSource,
    /// What this build mirrors. The database may have views of other builds too.
    chosen: Vec<View>,
}

fn failed(cause: impl Into<BoxError>) -> Error {
    Error::caused(ErrorKind::Service, "mirroring", cause)
}

impl MirrorCopy {
    /// Connects to `MIRROR_DATABASE_URL`, and changes nothing.
    ///
    /// # Errors
    ///
    /// If a variable or the application is wrong, or the database cannot be reached.
    pub async fn open(application: &Application, wiring: &Wiring) -> Result<Self, Error> {
        application.check_runnable().map_err(Error::application)?;
        let url = wiring.config().database(MIRROR.url)?.ok_or_else(|| {
            Error::configuration("MIRROR_DATABASE_URL is not set: give it the URL of the database that rows are copied to")
        })?;
        let source = RowSource::new(wiring.views()?);
        Ok(Self {
            database: MIRROR.open(wiring, url).await?,
            source,
            chosen: application.mirrored_views().map_err(Error::application)?,
        })
    }
}

impl Mirror {
    /// Opens the database and the views table.
    ///
    /// # Errors
    ///
    /// If a variable is missing or wrong, the application is not valid, or the database cannot be reached.
    pub async fn new(application: Application, wiring: &Wiring) -> Result<Self, Error> {
        let (dead_letters, meter) = (wiring.dead_letters("mirror")?, wiring.meter("mirror")?);
        let copy = MirrorCopy::open(&application, wiring).await?;
        if copy.chosen.is_empty() {
            tracing::warn!("the application mirrors no projection; add `.mirror(..)` to it");
        }
        Ok(Self {
            copy,
            dead_letters,
            meter,
        })
    }

    /// Handles one invocation, and returns before `deadline`. It creates the tables and views that it lacks.
    ///
    /// # Errors
    ///
    /// If the payload is refused, or a record is unfinished and cannot be handed back alone.
    pub async fn handle(&self, payload: &str, deadline: Instant) -> Result<BatchResponse, Error> {
        let (budget, batch) = (Budget::until(deadline), Batch::parse(payload)?);
        let records = batch.records();
        // For each record that has been dealt with, why it cannot be copied.
        let mut faults = Vec::new();
        let outage = match timeout_at(budget.work, self.copy_all(records, &mut faults)).await {
            Ok(copied) => copied.err().map(|error| error.to_string()),
            Err(_) => Some("time ran out".into()),
        };

        let mut finished = Vec::from_iter(faults.iter().map(Option::is_none));
        let letter = |(place, fault): (usize, Option<String>)| {
            let letter = Letter {
                record: &records[place],
                event_id: None,
                reason: fault?,
            };
            Some((place, letter))
        };
        let (places, letters): (Vec<_>, Vec<_>) =
            faults.into_iter().enumerate().filter_map(letter).unzip();
        let mut readings = Readings::default();
        for (place, stored) in places
            .into_iter()
            .zip(self.dead_letters.store(&letters, budget.last).await)
        {
            finished[place] = stored;
            readings.count("DeadLettered", stored.into());
        }
        finished.resize(records.len(), false);
        let unfinished = finished.iter().filter(|it| !**it).count();
        match unfinished {
            0 => tracing::info!(records = records.len(), "finished the batch"),
            _ => tracing::warn!(
                records = records.len(),
                unfinished,
                cause = outage,
                "handed back part of the batch"
            ),
        }
        readings.count("HandedBack", unfinished as u64);
        self.meter.write(&readings);
        batch.respond(|place| !finished[place])
    }

    async fn copy_all(
        &self,
        records: &[Record<'_>],
        faults: &mut Vec<Option<String>>,
    ) -> Result<(), Error> {
        let views = self.copy.prepare(|_| false).await?;
        for records in records.chunks(RECORDS_AT_ONCE) {
            let read = Vec::from_iter(records.iter().map(|it| records::image_in(it.raw())));
            let images = records::merged(read.iter().flatten().flatten());
            let mut refused = self.copy.offer(&images).await?;
            self.copy.drop_emptied(&views, &images).await?;
            faults.extend(read.into_iter().map(|it| match it {
                Ok(image) => refused.remove(&image?.place),
                Err(broken) => Some(broken),
            }));
        }
        Ok(())
    }
}
