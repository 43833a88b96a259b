//! The one transaction in which a stream changes its place.

use std::collections::BTreeSet;

use aws_sdk_dynamodb::types::{TransactWriteItem, Update};

use super::Rekey;
use super::copy::Progress;
use super::rows::Condition;
use crate::commit::action::{HEAD_SK, SNAPSHOT_SK};
use crate::commit::once::{LAST_IDLE_SK, marker_partition, marker_sort_key};
use crate::dynamodb::read::{Front, MOVED_TO};
use crate::dynamodb::space::Head;
use crate::dynamodb::wire::{self, Item, reader};
use crate::failure::dynamodb::Code;
use crate::{EntityId, Error};

impl Rekey {
    /// Flips a stream whose head and snapshot were `front` before the rest was read. False if it
    /// has changed since.
    pub(super) async fn flip(
        &self,
        id: &EntityId,
        front: Front,
        progress: &mut Progress,
    ) -> Result<bool, Error> {
        let Front {
            head: Some(head),
            snapshot,
        } = front
        else {
            return Ok(false);
        };
        let last = match Head::of(id, &head)? {
            Head::Open(last) | Head::Sealed(last) if last.get() >= progress.last => last.get(),
            _ => return Ok(false),
        };
        let mut actions = self.event_guards(id, last, progress)?;
        let event_guards = actions.len();
        actions.extend(self.marker_guards(id, progress)?);
        actions.push(self.source.check_action(
            self.source.erasure_key(id),
            Condition::as_read(progress.erasure.as_ref()),
        )?);
        actions.extend(self.handover(id, head, snapshot)?);
        actions.extend(self.puts(&progress.batch)?);

        let Some(codes) = self.source.race("flip a stream", actions).await? else {
            return Ok(true);
        };
        if codes
            .iter()
            .take(event_guards)
            .any(|code| *code == Code::Failed)
        {
            // The events are not what they seemed, so they are read again from the start.
            (progress.last, progress.holes) = (0, Vec::new());
        }
        Ok(false)
    }

    fn handover(
        &self,
        id: &EntityId,
        head: Item,
        snapshot: Option<Item>,
    ) -> Result<Vec<TransactWriteItem>, Error> {
        let (source, target, name) = (&self.source, &self.target, id.as_str());
        // It has no `ttl`: a head that expired would let a writer start the stream again.
        let mut moved = source.key(name, HEAD_SK);
        moved.insert("head".into(), wire::number(Head::MOVED));
        let claim = Condition::as_read(Some(&self.claimed_head(id)));
        let mut actions = vec![
            source.put_action(moved, Some(Condition::as_read(Some(&head))))?,
            source.check_action(
                source.key(name, SNAPSHOT_SK),
                Condition::as_read(snapshot.as_ref()),
            )?,
            source.put_action(source.space.pointer(id, &target.space), None)?,
            target.put_action(target.adopt(name, head), Some(claim))?,
        ];
        if let Some(snapshot) = snapshot {
            actions.push(target.put_action(target.adopt(name, snapshot), None)?);
        }
        Ok(actions)
    }

    /// A query can see half a commit, so the flip confirms that what was not seen is not there.
    /// It also marks the last event, which tells a reader that has come so far to look further.
    fn event_guards(
        &self,
        id: &EntityId,
        head: i64,
        progress: &Progress,
    ) -> Result<Vec<TransactWriteItem>, Error> {
        let (source, mut actions) = (&self.source, Vec::new());
        for sk in progress
            .holes
            .iter()
            .chain((progress.last < head).then_some(&head))
        {
            actions
                .push(source.check_action(source.key(id.as_str(), *sk), Condition::as_read(None))?);
        }
        if (1..progress.last).contains(&progress.first) {
            // Compaction takes the oldest events first.
            let key = source.key(id.as_str(), progress.first);
            actions.push(source.check_action(key.clone(), Condition::as_read(Some(&key)))?);
        }
        if progress.last > 0 {
            let mark = (Update::builder().table_name(source.table()))
                .set_key(Some(source.key(id.as_str(), progress.last)))
                .update_expression(format!("SET {MOVED_TO} = :table"))
                .condition_expression("attribute_exists(pk)")
                .expression_attribute_values(":table", wire::text(self.target.table()));
            let mark = mark.build().map_err(Error::backend)?;
            actions.push(TransactWriteItem::builder().update(mark).build());
        }
        Ok(actions)
    }

    /// That no command without events has come since, and that the markers of the last commands,
    /// which a query may have missed, were either copied or do not exist.
    fn marker_guards(
        &self,
        id: &EntityId,
        progress: &Progress,
    ) -> Result<Vec<TransactWriteItem>, Error> {
        let (source, partition) = (&self.source, marker_partition(id));
        let idle = progress.last_idle.as_ref();
        let idle_command = idle.and_then(|item| reader(item).text("commandId").ok().flatten());
        let commands = [idle_command, progress.last_command.as_deref()];
        let unseen: BTreeSet<_> = (commands.into_iter().flatten().map(marker_sort_key))
            .filter(|sk| !progress.markers.contains_key(sk))
            .collect();
        let checks = unseen
            .into_iter()
            .map(|sk| (sk, None))
            .chain([(LAST_IDLE_SK, idle)]);
        checks
            .map(|(sk, item)| {
                source.check_action(source.key(&partition, sk), Condition::as_read(item))
            })
            .collect()
    }
}
