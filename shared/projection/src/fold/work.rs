//! Taking a set of inputs to their targets, step by step.

use std::sync::Arc;

use foldstream_log::Sequence;

use super::input::{Input, InputEvents, InputFailure};
use super::step::{RowsByKey, Step};
use super::{Fold, Rules};
use crate::budget::item_weight;
use crate::catalog;
use crate::format::row;
use crate::mutex::lock;
use crate::outbox::Offer;
use crate::pass::{Lane, Portion, Purpose, Scope};
use crate::reason::shortened;
use crate::store::reads::{READ_WEIGHT, ROW_WEIGHT};
use crate::store::{Action, Write, Written};
use crate::{Error, ErrorKind, RowOutcome};

/// Between steps no lease covers what rows have grown to, so heavier ones are dropped and read again.
const MAX_KEPT_WEIGHT: usize = 1 << 20;

pub(super) enum Attempt {
    Stored,
    /// A guard failed or the store was busy: read again.
    Lost,
    Unstorable(String),
}

fn write_weight(write: &Write) -> usize {
    match &write.action {
        Action::Put(item) => item_weight(item),
        Action::Update(_) | Action::Delete => 0,
    }
}

impl Fold<'_> {
    /// Works until every input is over. `rows` is what has been read, and is kept current, so that
    /// a small row which step after step writes is read only once.
    pub(super) async fn work(
        &self,
        scope: Scope<'_>,
        rows: &mut RowsByKey,
        mut inputs: Vec<Input>,
    ) -> Result<(), Error> {
        let mut backoff = self.pass.engine.settings().conflicts.start();
        let mut limit = usize::MAX;
        self.examine(scope, rows, &mut inputs).await?;
        loop {
            self.close_finished(scope, rows, &mut inputs);
            if inputs.is_empty() {
                return Ok(());
            }
            let gather = self
                .pass
                .gather(Input::lanes(&mut inputs), Portion::of(Purpose::Gap));
            self.pass.tally.check(gather.await);
            let (attempt, step, weight) =
                match self.attempt(scope, rows, &mut inputs, limit).await? {
                    Ok(attempted) => attempted,
                    Err(failure) => {
                        self.fail_all(scope, &mut inputs, vec![failure]).await?;
                        continue;
                    }
                };
            let mut failures = Vec::new();
            match (attempt, step.taken.as_slice()) {
                (Attempt::Stored, _) => {
                    backoff.reset();
                    limit = limit.saturating_mul(2);
                    failures = self.take_in(step, rows, &mut inputs);
                }
                (Attempt::Lost, _) => {
                    drop(step);
                    rows.clear();
                    self.pass.tally.count(|counts| counts.conflicts += 1);
                    backoff.lost("a row").await?;
                    if let Scope::Streams = scope {
                        self.pass
                            .read_checkpoints(Input::lanes(&mut inputs))
                            .await?;
                        self.examine(scope, rows, &mut inputs).await?;
                    }
                }
                (Attempt::Unstorable(reason), []) => {
                    return Err(Error::new(ErrorKind::Unstorable, reason));
                }
                (Attempt::Unstorable(reason), &[(place, sequence)]) => {
                    failures.push((place, sequence, reason))
                }
                // Halving finds the event that is at fault, and commits those before it on the way.
                (Attempt::Unstorable(_), taken) => limit = taken.len() / 2,
            }
            if weight > MAX_KEPT_WEIGHT {
                rows.clear();
            }
            self.fail_all(scope, &mut inputs, failures).await?;
        }
    }

    /// Reads the rows that are not at hand, folds up to `limit` events and writes them, all under
    /// one lease. Gives how that ended, the step, and the weight of what was read and written.
    async fn attempt(
        &self,
        scope: Scope<'_>,
        rows: &mut RowsByKey,
        inputs: &mut Vec<Input>,
        limit: usize,
    ) -> Result<Result<(Attempt, Step, usize), InputFailure>, Error> {
        let has_its_row = matches!(scope, Scope::Row(_)) && !rows.is_empty();
        let to_read = match scope {
            Scope::Row(_) if has_its_row => 0,
            Scope::Row(_) => ROW_WEIGHT,
            Scope::Streams | Scope::Unread => READ_WEIGHT,
        };
        // Even with nothing to read, a step waits while other steps have overdrawn the pool.
        let mut lease = self.pass.budget.steps.reserve(to_read).await;
        let mut weight = 0;
        match scope {
            Scope::Row(_) if has_its_row => {}
            Scope::Row(key) => {
                let location = row::locate(self.definition, key).map_err(Error::invalid)?;
                (*rows, weight) = self
                    .read_rows(&[(key.to_owned(), location)], |_| Vec::new())
                    .await?;
                self.examine(scope, rows, inputs).await?;
                self.close_finished(scope, rows, inputs);
            }
            Scope::Streams | Scope::Unread => match self.read_for_step(rows, inputs).await? {
                Ok(read) => weight = read,
                Err(failure) => return Ok(Err(failure)),
            },
        }
        let engine = self.pass.engine;
        let destination = self.definition.effects.as_ref().map(|(name, _)| name);
        let offer = destination.and_then(|name| self.pass.dispatch.offer(engine, name));
        let fold = |reading: &Arc<catalog::Reading>| {
            let rules = Rules {
                limit,
                lease: offer.as_ref().map(Offer::lease),
                permit: self.permit(reading),
                live_from: Some(engine.live_from),
                ..self.rules(scope)
            };
            let mut step = Step::fold(&rules, rows, inputs);
            let facts = std::mem::take(&mut step.facts);
            let writes = if facts.is_empty() {
                step.writes(&rules, rows, inputs)
            } else {
                Ok(Vec::new())
            };
            ((step, writes), facts)
        };
        let (mut folded, reading) = engine.decide(fold).await?;
        // A version whose time is over may have been dropped, and then its rows are not absent because they are new.
        if folded.0.counts.effects_stored > 0
            && self
                .permit(&reading)
                .is_some_and(|it| it.has_ended(engine.now()))
            && engine.fresh_reading().await?.lineage != reading.lineage
        {
            folded = engine.decide(fold).await?.0;
        }
        let (step, writes) = folded;
        let offer = offer.filter(|offer| {
            step.drafts
                .values()
                .any(|it| offer.has_claimed(&it.row.outbox))
        });
        let attempt = match writes {
            Ok(writes) => {
                weight += writes.iter().map(write_weight).sum::<usize>();
                lease.resize(weight);
                self.store(writes).await?
            }
            Err(reason) => Attempt::Unstorable(reason),
        };
        if matches!(attempt, Attempt::Stored) {
            self.pass_on_effects(&step, offer.as_ref());
        }
        Ok(Ok((attempt, step, weight)))
    }

    fn pass_on_effects(&self, step: &Step, offer: Option<&Offer>) {
        for (key, draft) in step.drafts.iter().filter(|(_, it)| !it.effects.is_empty()) {
            let hand_over = |offer| {
                self.pass
                    .dispatch
                    .hand_over(offer, self.definition.row_id(key), &draft.row.outbox)
            };
            if !offer.is_some_and(hand_over) {
                lock(&self.pass.undrained).insert(key.clone());
            }
        }
    }

    fn close_finished(&self, scope: Scope<'_>, rows: &RowsByKey, inputs: &mut Vec<Input>) {
        inputs.retain_mut(|input| {
            if let Scope::Row(key) = scope
                && let Some(row) = rows.get(key)
            {
                let checkpoint = row.checkpoint(input.stream());
                if input.lane().is_none()
                    && input
                        .first_wanted()
                        .is_some_and(|oldest| oldest < checkpoint)
                {
                    self.report_row(key, RowOutcome::Superseded);
                }
                input.advance(checkpoint);
            }
            if input.is_over() && !input.lane().is_some_and(Lane::is_stalled) {
                self.pass.close(input.stream(), scope);
            }
            !input.is_over()
        });
    }

    pub(super) async fn store(&self, mut writes: Vec<Write>) -> Result<Attempt, Error> {
        let views = self.pass.engine.views();
        let written = match writes.len() {
            0 => Ok(Written::Done(None)),
            1 => views.write(writes.remove(0)).await,
            _ => views.transact(writes).await,
        };
        match written {
            Ok(Written::Done(_)) => Ok(Attempt::Stored),
            Ok(Written::Refused) => Ok(Attempt::Lost),
            Err(error) => match error.kind() {
                ErrorKind::Contended => Ok(Attempt::Lost),
                ErrorKind::Unstorable => Ok(Attempt::Unstorable(error.to_string())),
                _ => Err(error),
            },
        }
    }

    /// Takes in a step that is now stored. Gives its failures.
    fn take_in(&self, step: Step, rows: &mut RowsByKey, inputs: &mut [Input]) -> Vec<InputFailure> {
        self.pass.tally.count(|counts| *counts += step.counts);
        for (row, event, reason) in step.rejections {
            tracing::info!(projection = %self.pass.consumer, row, event, reason = shortened(reason), "event rejected");
        }
        for (key, draft) in step.drafts {
            if let Some(outcome) = draft.outcome {
                self.report_row(&key, outcome);
            }
            rows.insert(key, draft.row);
        }
        let mut failures = Vec::new();
        for (place, (input, reach)) in inputs.iter_mut().zip(step.reaches).enumerate() {
            input.pass(reach.checkpoint.unwrap_or(Sequence::ZERO));
            if reach.exhausted {
                input.end();
            }
            failures.extend(
                reach
                    .failure
                    .map(|(sequence, reason)| (place, sequence, reason)),
            );
        }
        failures
    }

    async fn fail_all(
        &self,
        scope: Scope<'_>,
        inputs: &mut [Input],
        failures: Vec<InputFailure>,
    ) -> Result<(), Error> {
        if !failures.is_empty() {
            self.pass
                .read_skips(inputs.iter().map(Input::stream).collect())
                .await?;
        }
        for (place, sequence, reason) in failures {
            match &mut inputs[place].events {
                InputEvents::InOrder(lane) => self.pass.fail_unless_skipped(lane, sequence, reason),
                InputEvents::Latest { stream, candidates } => {
                    self.pass.fail(stream, sequence, reason);
                    // An earlier event may still be the newest that the row can take.
                    candidates.retain(|candidate| candidate.sequence() < sequence);
                }
            }
            if let Scope::Row(key) = scope {
                self.report_row(key, RowOutcome::Failed);
            }
        }
        Ok(())
    }

    pub(super) fn report_row(&self, key: &str, outcome: RowOutcome) {
        self.pass
            .tally
            .with(|report| report.row(self.definition.row_id(key), outcome));
    }
}
