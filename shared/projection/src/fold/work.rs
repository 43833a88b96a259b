//! Taking a set of inputs to their targets, step by step.

use foldstream_log::Sequence;

use super::input::{Input, InputEvents, InputFailure};
use super::step::{RowsByKey, Step};
use super::{Fold, Rules};
use crate::budget::item_weight;
use crate::mutex::lock;
use crate::pass::{Lane, Portion, Purpose, Scope};
use crate::reason::shortened;
use crate::store::reads::{READ_WEIGHT, ReadSize};
use crate::store::{Action, Write, Written};
use crate::{Error, ErrorKind, RowOutcome};

/// Between steps no lease covers the rows of a per-stream projection, so heavier ones are read again.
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
    /// a row which step after step writes is read only once.
    pub(super) async fn work(
        &self,
        scope: Scope<'_>,
        rows: &mut RowsByKey,
        mut inputs: Vec<Input>,
    ) -> Result<(), Error> {
        let mut backoff = self.pass.engine.settings().conflicts.start();
        let (mut limit, mut size) = (usize::MAX, ReadSize::new());
        loop {
            self.close_finished(scope, rows, &mut inputs);
            if inputs.is_empty() {
                return Ok(());
            }
            self.pass.tally.check(
                self.pass
                    .gather(Input::lanes(&mut inputs), Portion::of(Purpose::Gap))
                    .await,
            );
            let to_read = if let Scope::Streams = scope {
                READ_WEIGHT
            } else {
                1
            };
            let (mut lease, mut weight) = (self.pass.budget.steps.reserve(to_read).await, 0);
            if let Scope::Streams = scope {
                match self.read_for_step(rows, &inputs, &mut size).await? {
                    Ok(read) => weight = read,
                    Err(failure) => {
                        self.fail_all(scope, &mut inputs, vec![failure]).await?;
                        continue;
                    }
                }
            }
            let rules = Rules {
                limit,
                ..self.rules(scope)
            };
            let mut step = Step::fold(&rules, rows, &inputs);
            let attempt = match step.writes(&rules, rows, &inputs) {
                Ok(writes) => {
                    weight += writes.iter().map(write_weight).sum::<usize>();
                    lease.resize(weight);
                    self.store(writes).await?
                }
                Err(reason) => Attempt::Unstorable(reason),
            };
            let failures = match (attempt, step.taken.as_slice()) {
                (Attempt::Stored, _) => {
                    backoff.reset();
                    limit = limit.saturating_mul(2);
                    let failures = self.take_in(step, rows, &mut inputs);
                    if matches!(scope, Scope::Streams) && weight > MAX_KEPT_WEIGHT {
                        rows.clear();
                    }
                    failures
                }
                (Attempt::Lost, _) => {
                    self.pass.tally.count(|counts| counts.conflicts += 1);
                    drop((step, lease));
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
            self.fail_all(scope, &mut inputs, failures).await?;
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
        let stale = std::mem::take(rows).into_iter();
        let stale: Vec<_> = stale.map(|(key, row)| (key, row.location)).collect();
        match scope {
            Scope::Row(_) => {
                *rows = self
                    .read_rows(&stale, &mut ReadSize::new(), |_| Vec::new())
                    .await?
                    .0
            }
            Scope::Streams => drop(self.pass.read_checkpoints(Input::lanes(inputs)).await?),
        }
        Ok(())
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
