//! An operator's view of a row's outbox, and what they can do about it.

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;

use crate::format::outbox::Head;
use crate::format::sweep::NEVER;
use crate::store::limits::MAX_ACTIONS;
use crate::store::reads::ReadSize;
use crate::store::{Write, Written};
use crate::{Effect, Engine, Error, ErrorKind, RowId};

/// A row's effects that have not been sent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pending {
    /// The row.
    pub row: RowId,
    /// How many there are.
    pub count: u64,
    /// The oldest, which the rest wait for; `None` if its item is gone or damaged.
    pub next: Option<Effect>,
    /// Failed attempts at it.
    pub attempts: u32,
    /// Why the last attempt failed.
    pub reason: Option<String>,
    head: Head,
}

impl Pending {
    /// Whether they wait for an operator.
    pub fn is_parked(&self) -> bool {
        self.head.is_parked()
    }

    /// When they are next tried, or when the running claim ends; `None` if they are parked.
    pub fn due(&self) -> Option<Timestamp> {
        Timestamp::from_millisecond(self.head.due?).ok()
    }

    /// The position of the oldest.
    pub fn position(&self) -> i64 {
        self.head.sent + 1
    }
}

impl Engine {
    /// Reads the state of a row's outbox; `None` if it has nothing to do.
    ///
    /// # Errors
    ///
    /// If the view store cannot be read.
    pub async fn pending(&self, row: &RowId) -> Result<Option<Pending>, Error> {
        let head = Head::decode(
            self.get_one(self.outbox_of(row.clone()).head_key())
                .await?
                .as_ref(),
        )?;
        let pages: Vec<_> = self
            .describe(vec![(row.clone(), head)])
            .try_collect()
            .await?;
        Ok(pages.into_iter().flatten().next())
    }

    /// Reads the next effect of each outbox that has work, a few at a time since they may be large.
    pub(crate) fn describe(
        &self,
        mut heads: Vec<(RowId, Head)>,
    ) -> BoxStream<'_, Result<Vec<Pending>, Error>> {
        heads.retain(|(_, head)| head.due.is_some());
        let page = move |(mut heads, size): (Vec<(RowId, Head)>, ReadSize)| async move {
            if heads.is_empty() {
                return Ok(None);
            }
            let key =
                |(row, head): &(RowId, Head)| self.outbox_of(row.clone()).effect_key(head.sent + 1);
            let keys: Vec<_> = heads.iter().take(MAX_ACTIONS).map(key).collect();
            let read = self
                .reader()
                .first_few(&size, &keys, |_| Vec::new())
                .await?;
            let described = heads.drain(..read.large.len()).zip(read.large);
            let page = described.map(|((row, head), item)| Pending {
                next: head
                    .held
                    .get(&(head.sent + 1))
                    .cloned()
                    .or(item)
                    .and_then(|item| self.outbox_of(row.clone()).decode(&item).ok()),
                count: u64::try_from(head.last - head.sent).unwrap_or(0),
                attempts: head.attempts,
                reason: head.reason.clone(),
                row,
                head,
            });
            Ok(Some((page.collect(), (heads, size))))
        };
        stream::try_unfold((heads, ReadSize::default()), page).boxed()
    }

    /// Makes parked or backed-off effects due now, with fresh attempts. [`drain`](Self::drain) or
    /// the next sweep sends them.
    ///
    /// # Errors
    ///
    /// [`Contended`](ErrorKind::Contended) if the outbox is being drained, or has moved since it was read.
    pub async fn retry_effect(&self, pending: &Pending) -> Result<(), Error> {
        let revive = self.revive(pending, self.now().as_millisecond(), false)?;
        as_read(pending, self.write(revive).await?)
    }

    /// Gives up the oldest effect for good, keeps a copy of it in the row's partition, and makes
    /// the rest due now.
    ///
    /// # Errors
    ///
    /// As [`retry_effect`](Self::retry_effect).
    pub async fn skip_effect(&self, pending: &Pending) -> Result<(), Error> {
        self.give_up(pending, self.now().as_millisecond()).await
    }

    /// Gives up every effect that `pending` counts, as [`skip_effect`](Self::skip_effect) does one.
    /// The row is parked meanwhile, so none of them is sent, even if this is interrupted.
    ///
    /// # Errors
    ///
    /// As [`retry_effect`](Self::retry_effect).
    pub async fn skip_effects(&self, pending: &Pending) -> Result<(), Error> {
        let mut oldest = pending.clone();
        while oldest.position() < pending.head.last {
            self.give_up(&oldest, NEVER).await?;
            let next = self.pending(&pending.row).await?;
            oldest = next
                .filter(|next| next.position() == oldest.position() + 1)
                .ok_or_else(|| moved_on(pending))?;
        }
        self.skip_effect(&oldest).await
    }

    /// A claim whose lease has run out is no claim: its drainer is most likely dead.
    fn revive(&self, pending: &Pending, due: i64, skip: bool) -> Result<Write, Error> {
        match pending.head.claim.is_some() && !pending.head.is_due(self.now()) {
            true => Err(moved_on(pending)),
            false => Ok(self
                .outbox_of(pending.row.clone())
                .revive(&pending.head, due, skip)),
        }
    }

    async fn give_up(&self, pending: &Pending, rest_due: i64) -> Result<(), Error> {
        if !self.runs(&pending.row.consumer()) {
            self.check_gone(&pending.row.consumer()).await?;
        }
        let outbox = self.outbox_of(pending.row.clone());
        let mut writes = vec![self.revive(pending, rest_due, pending.count > 0)?];
        writes.extend(
            pending
                .next
                .iter()
                .map(|effect| outbox.keep_skipped(effect)),
        );
        as_read(pending, self.transact(writes).await?)?;
        tracing::warn!(row = %pending.row, position = pending.position(), "effect skipped");
        Ok(())
    }
}

fn as_read(pending: &Pending, written: Written) -> Result<(), Error> {
    match written {
        Written::Done(_) => Ok(()),
        Written::Refused => Err(moved_on(pending)),
    }
}

fn moved_on(pending: &Pending) -> Error {
    let message = format!(
        "the outbox of {} is being drained or has moved on; look at it again",
        pending.row
    );
    Error::new(ErrorKind::Contended, message)
}
