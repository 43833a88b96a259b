//! Writing rows again that have all their events, but lack what this build stores beside their fields.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::step::check_attributes;
use super::work::Attempt;
use super::{Fold, Rules, fire};
use crate::Error;
use crate::deadline::by;
use crate::format::row::Row;
use crate::pass::{Reading, Scope, SharedEvent};
use crate::store::limits;
use crate::store::reads::READ_WEIGHT;

impl Fold<'_> {
    /// Gives the rows that `events` address their index keys, timers and shaped attributes, and says in an
    /// adopted one whose checkpoint it has. A row that cannot take them fails its event.
    pub(crate) async fn refill(&self, events: &[Arc<SharedEvent>], deadline: Instant) {
        let mut causes = BTreeMap::new();
        for event in events.iter().filter(|it| !self.pass.is_open(it.stream())) {
            for (key, location) in event.read(self.definition).rows() {
                causes
                    .entry((key.clone(), location.clone()))
                    .or_insert(event);
            }
        }
        // Nothing else is open for these streams, so a stream is done once all the rows are.
        causes
            .values()
            .for_each(|it| self.pass.open(it.stream(), Scope::Streams));
        let (wanted, causes): (Vec<_>, Vec<_>) = causes.into_iter().unzip();
        let work = async {
            let mut done = 0;
            while done < wanted.len() {
                let _lease = self.pass.budget.rows.reserve(READ_WEIGHT).await;
                let (rows, _) = self.read_rows(&wanted[done..], |_| Vec::new()).await?;
                let (causes, count) = (&causes[done..], rows.len());
                let writes: Vec<_> = rows
                    .into_values()
                    .zip(causes)
                    .map(|(row, cause)| self.refill_row(row, Some(cause)))
                    .collect();
                stream::iter(writes)
                    .buffer_unordered(self.pass.engine.settings().concurrency)
                    .try_collect::<()>()
                    .await?;
                done += count;
            }
            Ok(())
        };
        if self.pass.tally.check(by(deadline, work).await).is_some() {
            causes
                .iter()
                .for_each(|it| self.pass.close(it.stream(), Scope::Streams));
        }
    }

    /// Without a `cause` to fail, a row that cannot be written stays as it is, for `verify` to name.
    pub(crate) async fn refill_row(
        &self,
        mut read: Row,
        cause: Option<&SharedEvent>,
    ) -> Result<(), Error> {
        let engine = self.pass.engine;
        let mut backoff = engine.settings().conflicts.start();
        loop {
            let mut row = read.clone();
            if let Some(cause) = cause
                && let Reading::Addressed { source, .. } = &*cause.read(self.definition)
                && row.unowned.contains(source)
            {
                // One that finds no owner has failed in the fold already.
                let _ = self
                    .find_owner(&mut row, *source, cause.stream(), &[cause.sequence()])
                    .await?;
            }
            if read.value.is_err() || (read.audit.stale.is_empty() && row.unowned == read.unowned) {
                return Ok(());
            }
            let reading = engine.reading().await?;
            let rules = Rules {
                permit: self.permit(&reading),
                live_from: Some(engine.live_from),
                ..self.rules(Scope::Streams)
            };
            let counts = fire::settle(&rules, &read, &mut row);
            let obstacle = rules
                .permit
                .and_then(|it| it.obstacle())
                .map_or(Ok(()), Err);
            let writes = obstacle
                .and_then(|()| check_attributes(&rules, &row))
                .and_then(|()| Ok(vec![row.replace(&read, self.definition, rules.now)?]))
                .and_then(|writes| limits::check_writes(&writes).map(|()| writes));
            let attempt = match writes {
                Ok(writes) => self.store(writes).await?,
                Err(reason) => Attempt::Unstorable(reason),
            };
            match attempt {
                Attempt::Stored => {
                    self.pass.tally.count(|total| *total += counts);
                    return Ok(());
                }
                Attempt::Lost => backoff.lost("a row").await?,
                Attempt::Unstorable(reason) => {
                    if let Some(cause) = cause {
                        self.pass.fail(cause.stream(), cause.sequence(), reason);
                    }
                    return Ok(());
                }
            }
            read = self.read_row(&read.key).await?;
        }
    }
}
