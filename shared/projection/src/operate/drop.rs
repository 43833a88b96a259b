//! Deleting all that an old version of a projection left in the views table.

use futures::{StreamExt, TryStreamExt, stream};

use crate::catalog::Acceptance;
use crate::format::{job, keys, sweep};
use crate::store::limits::MAX_DELETES;
use crate::store::{Item, Key, KeyValue, Scan};
use crate::{Consumer, Engine, Error, ErrorKind, Note, Risk};

const ITEMS_PER_PAGE: usize = 1_000;
/// Gentle enough to leave the table's throughput to live traffic.
const DELETES_AT_ONCE: usize = 4;

/// What a version of a projection has stored. Adopted rows and their checkpoints are not among it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Remains {
    /// Rows, tombstones included.
    pub rows: u64,
    /// All items: rows, checkpoints, outboxes and the rest.
    pub items: u64,
    /// Parked streams.
    pub notes: u64,
    /// Rows with effects still to send.
    pub outboxes: u64,
}

impl Remains {
    fn add(&mut self, key: &Key, item: &Item) {
        let kind = keys::sort_text(key);
        self.items += 1;
        self.rows += u64::from(kind == "row");
        self.notes += u64::from(kind == "note");
        self.outboxes += u64::from(kind == "outbox" && item.contains_key(sweep::DUE));
    }
}

impl Engine {
    /// Counts what a version has stored, by scanning the table, and says whether it could be dropped.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the application still has the version,
    /// since its functions would fold the rows and send their effects again, or if the version has
    /// parked streams, pending effects or timers left to fire. [`WrongBuild`](ErrorKind::WrongBuild) if the catalog shows
    /// that the version is deployed, or is another application's.
    pub async fn check_drop(&self, consumer: &Consumer) -> Result<Remains, Error> {
        let refuse = |why: String| {
            Err(Error::invalid(format!(
                "{consumer} cannot be dropped: {why}"
            )))
        };
        if self.runs(consumer) {
            return refuse(
                "the application still has it. Take it out, deploy, and drop it with that build"
                    .to_owned(),
            );
        }
        self.look_at_catalog()
            .await?
            .check_drop(&self.catalog.build, consumer)?;
        let timers = self.timers(1).await?;
        if timers
            .iter()
            .any(|it| it.projection == *consumer && it.rows > 0)
        {
            return refuse(format!(
                "it has timers that were its to fire. Deploy it again until they have fired, or add `{}`",
                Acceptance(consumer, Risk::Removal)
            ));
        }
        let remains = self.walk_remains(consumer, false, &|_| {}).await?;
        match remains {
            Remains {
                notes: 0,
                outboxes: 0,
                ..
            } => Ok(remains),
            Remains {
                notes, outboxes, ..
            } => refuse(format!(
                "it has {notes} parked streams and {outboxes} rows with pending effects. Settle those first"
            )),
        }
    }

    /// Deletes all that a version has stored, after [`check_drop`](Self::check_drop). If it is
    /// interrupted, call it again. `progress` is told what has gone so far.
    ///
    /// # Errors
    ///
    /// As `check_drop`, and if the view store cannot be used.
    pub async fn drop_version(
        &self,
        consumer: &Consumer,
        progress: &(dyn Fn(Remains) + Sync),
    ) -> Result<Remains, Error> {
        self.check_drop(consumer).await?;
        self.record_drop(consumer).await?;
        let remains = self.walk_remains(consumer, true, progress).await?;
        self.record_emptied(consumer).await?;
        Ok(remains)
    }

    /// Deletes the note of a version or a FIFO destination that is no longer in use, which nothing
    /// can retry any more. The events behind it stay in the log.
    ///
    /// # Errors
    ///
    /// If this engine runs the note's consumer, the catalog shows that it is deployed or another
    /// application's, or the note has changed since it was read.
    pub async fn discard(&self, note: &Note) -> Result<(), Error> {
        if self.runs(&note.consumer) {
            let message = format!(
                "{} is still in use, so its notes must be retried or skipped",
                note.consumer
            );
            return Err(Error::invalid(message));
        }
        self.check_gone(&note.consumer).await?;
        match self.write(note.clear()).await? {
            crate::store::Written::Done(_) => Ok(()),
            crate::store::Written::Refused => Err(Error::new(
                ErrorKind::Contended,
                "the note has changed; is its consumer still deployed?",
            )),
        }
    }

    async fn walk_remains(
        &self,
        consumer: &Consumer,
        delete: bool,
        progress: &(dyn Fn(Remains) + Sync),
    ) -> Result<Remains, Error> {
        let Consumer::Projection { name, version } = consumer else {
            return Err(Error::invalid(format!("{consumer} is not a projection")));
        };
        let rows = keys::row_partition(name, *version, "");
        let streams = keys::stream_partition(consumer, &"".into());
        // Adopted rows stay. Without their checkpoints, a rollback would fold every event into them again.
        let keeps_checkpoints = self.has_adopted_rows(consumer).await?;
        let backfill = job::backfill_partition(consumer);
        let is_ours = |key: &Key| match &key.partition.1 {
            KeyValue::Text(text) if text.starts_with(&streams) => {
                !keeps_checkpoints || keys::sort_text(key) == "note"
            }
            KeyValue::Text(text) => *text == backfill || text.starts_with(&rows),
            KeyValue::Number(_) => false,
        };
        let mut remains = Remains::default();
        for table in std::iter::once(None).chain(self.outbox_table.clone().map(Some)) {
            let shape = keys::key(String::new(), "").in_table(table.clone());
            let mut scan = Some(Scan {
                table,
                ..Scan::new(ITEMS_PER_PAGE)
            });
            while let Some(items) = self.scan_page(&mut scan).await? {
                let ours: Vec<_> = items
                    .iter()
                    .filter_map(|item| Some((shape.of_sibling(item).filter(is_ours)?, item)))
                    .collect();
                ours.iter().for_each(|(key, item)| remains.add(key, item));
                if delete {
                    let keys: Vec<_> = ours.into_iter().map(|(key, _)| key).collect();
                    let deletes: Vec<_> = keys
                        .chunks(MAX_DELETES)
                        .map(|keys| self.delete(keys))
                        .collect();
                    stream::iter(deletes)
                        .buffer_unordered(DELETES_AT_ONCE)
                        .try_collect::<()>()
                        .await?;
                }
                progress(remains);
            }
        }
        Ok(remains)
    }

    /// The scan's next page, or `None` after the last.
    pub(crate) async fn scan_page(
        &self,
        scan: &mut Option<Scan>,
    ) -> Result<Option<Vec<Item>>, Error> {
        let Some(request) = scan.take() else {
            return Ok(None);
        };
        let page = self
            .settings()
            .conflicts
            .persist(|| self.views().scan(request.clone()))
            .await?;
        *scan = page.cursor.map(|cursor| Scan {
            cursor: Some(cursor),
            ..request
        });
        Ok(Some(page.items))
    }
}
