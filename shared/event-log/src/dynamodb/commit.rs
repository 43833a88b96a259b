//! A commit, sent to wherever its streams are.

use std::time::Duration;

use aws_sdk_dynamodb::types::TransactWriteItem;
use tokio::time::{Instant, sleep};

use super::route::Route;
use super::send::Unconfirmed;
use super::space::MAX_HOPS;
use super::verdict::Verdict;
use super::wire::is_same_table;
use super::{DynamoLog, extra};
use crate::commit::action::{Action, CONTROL_ACTIONS};
use crate::commit::budget;
use crate::commit::plan::Plan;
use crate::stream::seal;
use crate::{Error, ErrorKind, EventLog, Fence, Receipt, Transaction, manifest};

/// DynamoDB takes 5 s to recover a transaction that has stalled, and until then can only say that
/// it is in progress.
const RECOVERY: Duration = Duration::from_secs(6);
const ASK_EVERY: Duration = Duration::from_millis(500);

/// Whether the reason for a refusal may go away, and so let in a send that is still on its way.
/// Heads and the manifest's version never move back, so a conflict with one that moved is final.
fn may_clear(refusal: &Error) -> bool {
    use ErrorKind::{ConditionFailed, RebuildInProgress, SequenceGap, Transient};
    refusal.is_passing_conflict()
        || matches!(
            refusal.kind(),
            ConditionFailed | RebuildInProgress | SequenceGap | Transient
        )
}

impl DynamoLog {
    pub(super) async fn commit_transaction(
        &self,
        transaction: &Transaction,
    ) -> Result<Receipt, Error> {
        let plan = Plan::new(transaction)?;
        if plan.is_empty() {
            return Ok(plan.receipt());
        }
        let (mut route, mut in_doubt) = (Route::new(self, &plan), false);
        let sent = self
            .deliver(transaction, &plan, &mut route, &mut in_doubt)
            .await;
        // A commit without events has no commit id to look for, so it stays in doubt unless its
        // marker is found, whoever wrote that.
        let is_open = |error: &Error| {
            let has_marker = matches!(
                error.kind(),
                ErrorKind::Duplicate | ErrorKind::CommandMismatch
            );
            may_clear(error) || (plan.streams.is_empty() && !has_marker)
        };
        match sent {
            Ok(()) => Ok(plan.receipt()),
            Err(error) if in_doubt && (error.kind() == ErrorKind::Backend || is_open(&error)) => {
                Err(error.unsettled())
            }
            Err(error) => Err(error),
        }
    }

    /// Sets `in_doubt` once a send has gone unanswered.
    async fn deliver<'a>(
        &self,
        transaction: &Transaction,
        plan: &Plan<'a>,
        route: &mut Route<'a>,
        in_doubt: &mut bool,
    ) -> Result<(), Error> {
        for _ in 0..MAX_HOPS {
            let (items, manifests) = self.request(plan, route).await?;
            let control = manifests.len() * CONTROL_ACTIONS;
            let Err(unconfirmed) = self
                .settle(transaction, plan, (&items, control), in_doubt)
                .await
            else {
                return Ok(());
            };
            let Some(failed) = unconfirmed.first_failed() else {
                return Err(unconfirmed.error);
            };
            match manifests.get(failed / CONTROL_ACTIONS) {
                Some((table, version)) if failed % CONTROL_ACTIONS == 0 => {
                    return Err(table.manifest_moved(*version).await);
                }
                Some(_) => return Err(Error::rebuilding()),
                None => {}
            }
            match self.judge(plan, route, &unconfirmed.codes[control..]).await {
                Ok(Verdict::Rerouted) => {}
                Ok(Verdict::Refused(error)) => return Err(error.unwrap_or(unconfirmed.error)),
                Err(error) if error.kind() == ErrorKind::Backend && !*in_doubt => {
                    return Err(error.noting("the commit was refused, and nothing was written"));
                }
                Err(error) => return Err(error),
            }
        }
        let message = format!("the commit's streams were not found within {MAX_HOPS} moves");
        Err(Error::new(ErrorKind::Transient, message))
    }

    /// Sends the items, of which the first `control` check control items. While it is open whether
    /// they were written, it looks in the log and asks again.
    async fn settle(
        &self,
        transaction: &Transaction,
        plan: &Plan<'_>,
        (items, control): (&[TransactWriteItem], usize),
        in_doubt: &mut bool,
    ) -> Result<(), Unconfirmed> {
        let (mut unanswered, mut give_up) = (None, None);
        loop {
            let Err(mut unconfirmed) = self.send_after(unanswered, "commit", items, control).await
            else {
                return Ok(());
            };
            *in_doubt |= unconfirmed.in_doubt && plan.writes();
            if !*in_doubt {
                return Err(unconfirmed);
            }
            let written = match plan.streams[..] {
                [] => Ok(false),
                _ => self.is_written(transaction).await,
            };
            match written {
                Ok(true) => return Ok(()),
                Ok(false) if unconfirmed.first_failed().is_some() => return Err(unconfirmed),
                _ if Instant::now() < *give_up.get_or_insert(Instant::now() + RECOVERY) => {}
                _ => {
                    unconfirmed.codes.clear();
                    unconfirmed.error = unconfirmed.error.with_kind(ErrorKind::Backend);
                    return Err(unconfirmed);
                }
            }
            sleep(ASK_EVERY).await;
            unanswered = Some(unconfirmed.token);
        }
    }

    /// The transaction, and each of its tables with the manifest version that it checks there.
    async fn request(
        &self,
        plan: &Plan<'_>,
        route: &Route<'_>,
    ) -> Result<(Vec<TransactWriteItem>, Vec<(Self, i64)>), Error> {
        let (now, tables) = ((self.clock)(), route.tables(plan));
        // All is checked before any request, and a manifest's version is not part of the budget.
        let controls = |version| [Action::manifest_check(version), Action::rebuild_check()];
        let mut actions: Vec<_> = tables.iter().flat_map(|_| controls(0)).collect();
        actions.extend(plan.actions(
            now,
            |stream| self.retention.expiry(stream, now),
            |id| route.sealed.contains(id),
        ));
        budget::check(&actions, plan.extras)?;
        plan.ids()
            .try_for_each(|id| route.place(id).space.check_key(id))?;
        let names: Vec<_> = tables
            .iter()
            .map(|log| log.table())
            .chain([self.table()])
            .collect();
        let extras = extra::actions(plan.extras, &names)?;
        manifest::refuse_retained_fences(&plan.fences, |name| self.retention.applies_to(name))?;
        self.refuse_known_seals(plan, route)?;

        let (mut items, mut manifests) = (Vec::new(), Vec::new());
        for table in &tables {
            let version = table.version_allowing(&plan.fences).await?;
            // A table that a stream has moved to may be shared.
            if self.exclusive && is_same_table(table.table(), self.table()) {
                continue;
            }
            for action in controls(version) {
                items.push(table.transact_item(action)?);
            }
            manifests.push((Self::clone(table), version));
        }
        for action in actions.into_iter().skip(tables.len() * CONTROL_ACTIONS) {
            let place = action.stream.map_or(self, |id| route.place(id));
            items.push(place.transact_item(action)?);
        }
        items.extend(extras);
        Ok((items, manifests))
    }

    /// A seal is for good, so one that a read has shown needs no request. A command is still sent,
    /// since it may be a duplicate.
    fn refuse_known_seals(&self, plan: &Plan<'_>, route: &Route<'_>) -> Result<(), Error> {
        let sealed = plan
            .streams
            .iter()
            .filter(|it| route.sealed.contains(it.id));
        let mut errors =
            sealed.filter_map(|it| Some(seal::sealed(it.id, self.known.sealed_at(it.id)?)));
        errors
            .next()
            .filter(|_| plan.markers.is_empty())
            .map_or(Ok(()), Err)
    }

    async fn version_allowing(&self, fences: &[&Fence]) -> Result<i64, Error> {
        let mut manifest = self.writable_manifest().await?;
        if manifest.check_fences(fences).is_err() {
            // No request would tell us that the cached set of retained types is out of date.
            manifest = self.revalidate(manifest.version).await?;
            manifest.check_fences(fences)?;
        }
        Ok(manifest.version)
    }
}
