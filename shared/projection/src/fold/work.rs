//! Taking a set of inputs to their targets, step by step.

use std::collections::BTreeMap;

use foldstream_log::{EntityId, Sequence};

use super::input::{Input, InputEvents};
use super::step::{self, RowsByKey, Step};
use super::{Fold, Rules};
use crate::format::outbox::Head;
use crate::format::row::Row;
use crate::mutex::lock;
use crate::pass::{Lane, Portion, Scope};
use crate::reason::{Brief, shortened};
use crate::store::{Key, Write, Written};
use crate::{Error, ErrorKind, RowOutcome};

pub(super) enum Attempt {
    Stored,
    /// A guard failed or the store was busy: read again.
    Lost,
    Unstorable(String),
}

impl Fold<'_> {
    /// Reads rows, with their outbox heads if they can have any, and with the skips of `streams`.
    pub(crate) async fn read_rows(
        &self,
        wanted: BTreeMap<String, Key>,
        streams: Vec<&EntityId>,
    ) -> Result<RowsByKey, Error> {
        let engine = self.pass.engine;
        let (streams, mut keys) = self.pass.unread_skips(streams);
        if self.definition.effects.is_some() {
            keys.extend(
                wanted
                    .keys()
                    .map(|key| engine.outbox_of(self.definition.row_id(key)).head_key()),
            );
        }
        let others = keys.len();
        keys.extend(wanted.values().cloned());
        let mut items = engine.get(&keys).await?;
        let (rows, mut others) = (items.split_off(others), items.into_iter());
        self.pass.keep_skips(&streams, others.by_ref());
        let decode = |((key, location), item): ((String, Key), _)| {
            let mut row = Row::decode(self.definition, key.clone(), location, item);
            match Head::decode(others.next().flatten().as_ref()) {
                Ok(head) => row.outbox = head,
                Err(error) => {
                    row.value = Err(format!(
                        "the outbox of row {:?} is damaged: {error}",
                        Brief(&key)
                    ))
                }
            }
            // An earlier delivery may have stored effects and stopped before it sent them.
            if row.outbox.is_due(engine.now()) {
                lock(&self.pass.undrained).insert(key.clone());
            }
            (key, row)
        };
        Ok(wanted.into_iter().zip(rows).map(decode).collect())
    }

    /// Works until every input is over. `rows` is what has been read, and is kept current, so that
    /// a row which step after step writes is read only once.
    pub(super) async fn work(
        &self,
        scope: Scope<'_>,
        rows: &mut RowsByKey,
        mut inputs: Vec<Input>,
    ) -> Result<(), Error> {
        let mut backoff = self.pass.engine.settings().conflicts.start();
        let mut limit = usize::MAX;
        loop {
            self.close_finished(scope, rows, &mut inputs);
            if inputs.is_empty() {
                return Ok(());
            }
            self.pass.tally.check(
                self.pass
                    .gather(Input::lanes(&mut inputs), Portion::FULL)
                    .await,
            );
            if let Scope::Streams = scope {
                let mut needed = step::rows_needed(self.definition, &inputs);
                rows.retain(|key, _| needed.remove(key).is_some());
                rows.extend(self.read_rows(needed, Vec::new()).await?);
            }
            let rules = Rules {
                limit,
                ..self.rules(scope)
            };
            let mut step = Step::fold(&rules, rows, &inputs);
            let attempt = match step.writes(&rules, rows, &inputs) {
                Ok(writes) => self.store(writes).await?,
                Err(reason) => Attempt::Unstorable(reason),
            };
            let failures = match (attempt, step.taken.as_slice()) {
                (Attempt::Stored, _) => {
                    backoff.reset();
                    limit = limit.saturating_mul(2);
                    self.take_in(step, rows, &mut inputs)
                }
                (Attempt::Lost, _) => {
                    self.pass.tally.count(|counts| counts.conflicts += 1);
                    backoff.lost("a row").await?;
                    self.read_again(scope, rows, &mut inputs).await?;
                    continue;
                }
                (Attempt::Unstorable(reason), []) => {
                    return Err(Error::new(ErrorKind::Unstorable, reason));
                }
                (Attempt::Unstorable(reason), &[(place, sequence)]) => {
                    vec![(place, sequence, reason)]
                }
                // Halving finds the event that is at fault, and commits those before it on the way.
                (Attempt::Unstorable(_), taken) => {
                    limit = taken.len() / 2;
                    continue;
                }
            };
            if !failures.is_empty() {
                self.pass
                    .read_skips(inputs.iter().map(Input::stream).collect())
                    .await?;
            }
            for (place, sequence, reason) in failures {
                self.fail(scope, &mut inputs[place], sequence, reason);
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

    async fn read_again(
        &self,
        scope: Scope<'_>,
        rows: &mut RowsByKey,
        inputs: &mut [Input],
    ) -> Result<(), Error> {
        let stale = std::mem::take(rows)
            .into_iter()
            .map(|(key, row)| (key, row.location));
        match scope {
            Scope::Row(_) => *rows = self.read_rows(stale.collect(), Vec::new()).await?,
            Scope::Streams => drop(self.pass.read_checkpoints(Input::lanes(inputs)).await?),
        }
        Ok(())
    }

    /// Takes in a step that is now stored. Gives its failures, each with the place of its input.
    fn take_in(
        &self,
        step: Step,
        rows: &mut RowsByKey,
        inputs: &mut [Input],
    ) -> Vec<(usize, Sequence, String)> {
        self.pass.tally.count(|counts| *counts += step.counts);
        for (row, event, reason) in step.rejections {
            tracing::info!(projection = %self.pass.consumer, row, event, reason = shortened(reason), "event rejected");
        }
        for (key, draft) in step.drafts {
            if let Some(outcome) = draft.outcome {
                self.report_row(&key, outcome);
            }
            if !draft.effects.is_empty() {
                lock(&self.pass.undrained).insert(key.clone());
            }
            rows.insert(key, draft.row);
        }
        let mut failures = Vec::new();
        for (place, (input, reach)) in inputs.iter_mut().zip(step.reaches).enumerate() {
            input.advance(reach.checkpoint.unwrap_or(Sequence::ZERO));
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

    fn fail(&self, scope: Scope<'_>, input: &mut Input, sequence: Sequence, reason: String) {
        match &mut input.events {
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

    pub(super) fn report_row(&self, key: &str, outcome: RowOutcome) {
        self.pass
            .tally
            .with(|report| report.row(self.definition.row_id(key), outcome));
    }
}
