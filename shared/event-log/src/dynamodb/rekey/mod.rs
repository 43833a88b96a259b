//! Moving streams to another [`KeySpace`] while writers keep appending.
//!
//! A stream is *claimed* in the target, its rows are copied, and one transaction *flips* it, if it
//! is still as copied. The source keeps a pointer, which every [`DynamoLog`] follows. Its old rows
//! stay until they are [deleted](Rekey::delete_source). All progress is in the two tables, so any
//! call can be interrupted and repeated.
//!
//! ```no_run
//! use foldstream_log::rekey::{Rekeyed, Rekey};
//! use foldstream_log::{DynamoLog, KeySpace};
//!
//! # async fn run(log: DynamoLog) -> Result<(), foldstream_log::Error> {
//! let rekey = Rekey::new(&log, KeySpace::new("events-2"))?;
//! if let Rekeyed::Conflict(why) = rekey.move_stream(&"order-1".into()).await? {
//!     println!("not moved: {why}");
//! }
//! # Ok(())
//! # }
//! ```

mod copy;
mod delete;
mod flip;
pub(super) mod rows;

use std::fmt;
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::space::{Head, Known};
use super::{DynamoLog, KeySpace};
use crate::{EntityId, Error, EventLog, ManifestChange};

#[doc(no_inline)]
pub use self::Rekeyed as Outcome;

/// What became of one stream; in a dry run, what would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rekeyed {
    /// It was moved, or its old rows were deleted.
    #[non_exhaustive]
    Done {
        /// The events, snapshots and markers that this call copied or deleted.
        rows: u64,
    },
    /// That had been done before.
    AlreadyDone,
    /// The source has no such stream.
    Absent,
    /// It stays as it is in the source, where it goes on working.
    Conflict(Conflict),
}

/// Why a stream was left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conflict {
    /// The target has, or once had, a stream with this id.
    TargetTaken,
    /// A row in the target is not the source's row with the same key.
    RowsDiffer,
    /// Writers kept getting in first. What was copied is kept for the next run.
    Contended,
    /// It has events above its head, and needs a repair.
    HeadDrift,
    /// An earlier rekey has moved it to a different place.
    MovedElsewhere,
    /// With the target's prefix, its id is too long for a key.
    KeyTooLong,
    /// It has not been moved, so its rows cannot be deleted.
    NotMoved,
}

impl Conflict {
    /// A name that will not change, such as `target-taken`.
    pub fn code(self) -> &'static str {
        match self {
            Self::TargetTaken => "target-taken",
            Self::RowsDiffer => "rows-differ",
            Self::Contended => "contended",
            Self::HeadDrift => "head-drift",
            Self::MovedElsewhere => "moved-elsewhere",
            Self::KeyTooLong => "key-too-long",
            Self::NotMoved => "not-moved",
        }
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TargetTaken => "the target has, or had, a stream with this id",
            Self::RowsDiffer => "its rows in the source and in the target differ",
            Self::Contended => "it kept changing; run again",
            Self::HeadDrift => "it has events above its head, and needs a repair",
            Self::MovedElsewhere => "it has been moved to a different place",
            Self::KeyTooLong => "its id is too long for a key with the target's prefix",
            Self::NotMoved => "it has not been moved",
        })
    }
}

/// Moves streams from one key space to another. Calls for different streams can run at once.
#[derive(Clone, Debug)]
pub struct Rekey {
    source: DynamoLog,
    target: DynamoLog,
    is_dry: bool,
    prepared: Arc<OnceCell<()>>,
}

impl Rekey {
    /// A move from the key space of `source`. The target's table must exist, in the same account
    /// and region. Nothing is sent yet.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the two spaces are the same.
    pub fn new(source: &DynamoLog, target: KeySpace) -> Result<Self, Error> {
        let from = &source.space;
        if from.is_same(&target) {
            return Err(Error::argument(format!(
                "the streams are in {target} already"
            )));
        }
        // Until a flip, one id can name different streams in the two spaces.
        let place = |space| DynamoLog {
            space,
            consistent: true,
            known: Known::default(),
            ..source.clone()
        };
        Ok(Self {
            source: place(from.clone()),
            target: place(target),
            is_dry: false,
            prepared: Arc::default(),
        })
    }

    /// Writes nothing, and reports what would be done.
    #[must_use]
    pub fn dry_run(mut self) -> Self {
        (self.is_dry, self.prepared) = (true, Arc::default());
        self
    }

    /// Checks both tables, initializes the target, and declares there the entity types that the
    /// source declares history-dependent or retained. The first move does this unasked.
    ///
    /// # Errors
    ///
    /// The refusals of either manifest, and `Backend` if a table is missing.
    pub async fn prepare(&self) -> Result<(), Error> {
        let prepare = async || {
            let manifest = self.source.read_manifest().await?;
            manifest.check_writable(self.source.undeclared())?;
            let changes = [
                ManifestChange::AddHistoryDependent(
                    manifest.history_dependent.into_iter().collect(),
                ),
                ManifestChange::AddRetention(manifest.retention.into_iter().collect()),
            ];
            let target = self.target.read_manifest().await?;
            target.check_supported()?;
            let mut needed = Vec::new();
            for change in &changes {
                needed.extend(target.changed(change)?.map(|_| change));
            }
            if self.is_dry {
                return Ok(());
            }
            if !target.is_initialized() {
                self.target.initialize().await?;
            }
            for change in needed {
                self.target.change_manifest(change).await?;
            }
            Ok(())
        };
        self.prepared.get_or_try_init(prepare).await.copied()
    }

    /// Copies a stream with its snapshot, markers and seal, and flips it.
    ///
    /// # Errors
    ///
    /// As [`prepare`](Self::prepare), and `Backend` or `Transient` if a request fails. The stream
    /// is then whole in one of the two spaces, and the call can be repeated.
    pub async fn move_stream(&self, entity_id: &EntityId) -> Result<Rekeyed, Error> {
        entity_id.validate()?;
        self.source.space.check_key(entity_id)?;
        self.prepare().await?;
        if self.target.space.check_key(entity_id).is_err() {
            return Ok(Rekeyed::Conflict(Conflict::KeyTooLong));
        }
        self.copy_and_flip(entity_id).await
    }

    /// Deletes what a moved stream has left in the source, but for its head and its pointer. Each
    /// event is first compared with its copy, and each row goes only while it is as read.
    ///
    /// # Errors
    ///
    /// `Backend` or `Transient` if a request fails. The call can be repeated.
    pub async fn delete_source(&self, entity_id: &EntityId) -> Result<Rekeyed, Error> {
        entity_id.validate()?;
        self.source.space.check_key(entity_id)?;
        let Some(head) = self.source.front(entity_id, true).await?.head else {
            return Ok(Rekeyed::Absent);
        };
        Ok(match Head::of(entity_id, &head)? {
            Head::Moved if self.leads_to_target(entity_id).await? => self.delete(entity_id).await?,
            Head::Moved => Rekeyed::Conflict(Conflict::MovedElsewhere),
            _ => Rekeyed::Conflict(Conflict::NotMoved),
        })
    }

    async fn leads_to_target(&self, id: &EntityId) -> Result<bool, Error> {
        Ok(self.source.pointer(id).await?.is_same(&self.target.space))
    }
}
