//! Deleting the events that a snapshot has replaced.

use aws_sdk_dynamodb::types::{Delete, TransactWriteItem};

use super::DynamoLog;
use super::manifest::manifest_changed;
use super::read::Range;
use super::wire::{Item, is_same_table};
use crate::commit::action::{Action, MANIFEST_PK, Operation};
use crate::stream::snapshot::check_covered;
use crate::{EntityId, Error, MAX_ACTIONS, Sequence, Snapshot};

/// How often to send a batch again when a manifest changes under it.
const MAX_RESENDS: usize = 8;

impl DynamoLog {
    /// `home` is the log that was asked, from which the stream may have moved here.
    pub(super) async fn delete_through(
        &self,
        home: &Self,
        id: &EntityId,
        through: Sequence,
    ) -> Result<u64, Error> {
        let (snapshot, _) = self.snapshot_and_head(id, true).await?;
        let snapshot = snapshot.as_ref();
        let mut checks = self.compaction_checks(home, snapshot).await?;
        check_covered(id, snapshot, through)?;

        let range = Range::events(id)
            .between(1, through.get())
            .only(&["pk", "sk"]);
        let (mut deleted, mut start) = (0, None);
        loop {
            let (keys, next) = self
                .query(&range, start, MAX_ACTIONS - checks.len())
                .await?;
            if !keys.is_empty() {
                self.delete_batch(home, &keys, &mut checks, snapshot)
                    .await?;
                deleted += keys.len() as u64;
            }
            if next.is_none() {
                // After a flip, the events that count are the copies.
                return self.confirm_here(id).await.map(|()| deleted);
            }
            start = next;
        }
    }

    /// Actions that hold while the manifests allow compacting the snapshot's stream. A type may have
    /// been declared history-dependent at home after the stream left.
    async fn compaction_checks(
        &self,
        home: &Self,
        snapshot: Option<&Snapshot>,
    ) -> Result<Vec<TransactWriteItem>, Error> {
        let other = Some(home).filter(|home| !is_same_table(home.table(), self.table()));
        let mut checks = Vec::new();
        for log in [Some(self), other].into_iter().flatten() {
            let manifest = log.read_manifest().await?;
            manifest.check_writable(log.undeclared())?;
            if let Some(snapshot) = snapshot {
                manifest.check_compactable(&snapshot.entity_id, &snapshot.entity_type)?;
            }
            let check = Action::new(Operation::Control, MANIFEST_PK, 0, "version = :observed");
            checks.push(log.transact_item(check.bind(":observed", manifest.version))?);
        }
        Ok(checks)
    }

    /// Renews `checks` if a manifest has changed.
    async fn delete_batch(
        &self,
        home: &Self,
        keys: &[Item],
        checks: &mut Vec<TransactWriteItem>,
        snapshot: Option<&Snapshot>,
    ) -> Result<(), Error> {
        for _ in 0..=MAX_RESENDS {
            let mut items = checks.clone();
            for key in keys {
                let delete = Delete::builder()
                    .table_name(self.table())
                    .set_key(Some(key.clone()));
                let delete = delete.build().map_err(Error::backend)?;
                items.push(TransactWriteItem::builder().delete(delete).build());
            }
            match self.send("compact", items, checks.len()).await {
                Ok(()) => return Ok(()),
                Err(unconfirmed)
                    if unconfirmed
                        .first_failed()
                        .is_some_and(|at| at < checks.len()) =>
                {
                    *checks = self.compaction_checks(home, snapshot).await?;
                }
                Err(unconfirmed) => return Err(unconfirmed.into_error()),
            }
        }
        Err(manifest_changed())
    }
}
