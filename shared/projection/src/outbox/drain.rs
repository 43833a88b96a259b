//! Draining one row's outbox under a claim.
//!
//! Order does not rest on the claim, which only saves work: a drainer sends a position only when
//! the one before it is known to be delivered, so even one whose lease has run out cannot overtake.

use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use crate::deadline::{by, wind_down};
use crate::format::outbox::{Head, Outbox};
use crate::format::sweep::{NEVER, due_after};
use crate::reason::shortened;
use crate::report::Tally;
use crate::store::limits::MAX_DELETES;
use crate::store::{Item, Written};
use crate::{Answer, Effect, Engine, Error, Report, RetryPolicy, RowId};

/// A query can miss an effect whose transaction is just landing, so it counts as missing only
/// after this many looks.
const LOOKS: RetryPolicy =
    RetryPolicy::new(4, Duration::from_millis(25), Duration::from_millis(200));

/// Why a drainer stops with effects left.
enum Halt {
    /// Its time or its lease is used up, which is not the effect's fault.
    Time,
    /// This engine has no sink for the next effect.
    Unconnected,
    Retry(String),
    Never(String),
}

struct Claim<'a> {
    engine: &'a Engine,
    outbox: &'a Outbox,
    tally: &'a Tally,
    token: String,
    head: Head,
    /// No send starts after this, so that each ends inside the lease.
    last_start: Instant,
    /// No send goes on after this.
    stop: Instant,
}

impl Engine {
    /// Sends a row's pending effects, if they are due and nobody else is sending them.
    pub async fn drain(&self, row: &RowId, deadline: Instant) -> Report {
        let tally = Tally::default();
        self.drain_rows(vec![row.clone()], wind_down(deadline), deadline, &tally)
            .await;
        tally.take()
    }

    /// Sends effects that were just stored, for a short while: a slow destination must not stall the shard.
    pub(crate) async fn drain_fresh(&self, rows: Vec<RowId>, deadline: Instant, tally: &Tally) {
        let stop = wind_down(deadline).min(Instant::now() + self.settings().drain_time);
        self.drain_rows(rows, stop, deadline, tally).await;
    }

    pub(crate) async fn drain_rows(
        &self,
        rows: Vec<RowId>,
        stop: Instant,
        deadline: Instant,
        tally: &Tally,
    ) {
        let drain = |row| async move {
            tally.check(self.drain_row(&self.outbox_of(row), stop, tally).await);
        };
        tally.check(
            by(
                deadline,
                stream::iter(rows)
                    .for_each_concurrent(self.settings().concurrency, drain)
                    .map(Ok),
            )
            .await,
        );
    }

    async fn drain_row(&self, outbox: &Outbox, stop: Instant, tally: &Tally) -> Result<(), Error> {
        let settings = self.settings();
        while Instant::now() < stop {
            let (token, now) = (ulid::Ulid::generate().to_string(), self.now());
            let last_start = stop.min(Instant::now() + settings.lease - settings.send_timeout);
            let Written::Done(item) = self
                .write(outbox.claim(&token, now, due_after(now, settings.lease)))
                .await?
            else {
                break;
            };
            let mut claim = Claim {
                engine: self,
                outbox,
                tally,
                token,
                head: Head::decode(item.as_ref())?,
                last_start,
                stop,
            };
            let Some(halt) = claim.work().await? else {
                break;
            };
            claim.release(&halt).await?;
            if !matches!(halt, Halt::Time) {
                break;
            }
        }
        Ok(())
    }
}

impl Claim<'_> {
    /// Sends until the outbox is empty or lost to another drainer, or until something halts it.
    async fn work(&mut self) -> Result<Option<Halt>, Error> {
        let mut looks = LOOKS.start();
        loop {
            self.retire().await?;
            let before = self.head.sent;
            if self.head.sent >= self.head.last {
                if self
                    .engine
                    .write(self.outbox.finish(&self.token, self.head.sent))
                    .await?
                    != Written::Refused
                {
                    return Ok(None);
                }
            } else if let Some(halt) = self.send_page().await? {
                self.retire().await?;
                return Ok(Some(halt));
            }
            if self.head.sent > before {
                looks.reset();
                continue;
            }
            // Effects were added, or the next one is not there: the head says which.
            let head = Head::decode(self.engine.get_one(self.outbox.head_key()).await?.as_ref())?;
            if head.claim.as_ref() != Some(&self.token) {
                return Ok(None);
            }
            if head.sent > self.head.sent
                || (self.head.sent >= self.head.last && head.last > self.head.sent)
            {
                looks.reset();
            } else if !looks.wait().await {
                return Ok(Some(Halt::Retry(format!(
                    "the effect at position {} is missing",
                    self.head.sent + 1
                ))));
            }
            self.head.last = self.head.last.max(head.last);
            self.head.sent = self.head.sent.max(head.sent);
        }
    }

    async fn read_page(&self) -> Result<Vec<Item>, Error> {
        let mut query = self.outbox.unsent(self.head.sent);
        loop {
            let page = self.engine.query(&query).await?;
            if !page.items.is_empty() || page.cursor.is_none() {
                return Ok(page.items);
            }
            query.cursor = page.cursor;
        }
    }

    /// Sends a page for as long as its positions follow on, and records how far it got.
    async fn send_page(&mut self) -> Result<Option<Halt>, Error> {
        if Instant::now() >= self.last_start {
            return Ok(Some(Halt::Time));
        }
        let (mut sent, mut halt) = (self.head.sent, None);
        for item in self.read_page().await? {
            halt = match self.outbox.decode(&item) {
                Ok(effect) if effect.position != sent + 1 => break,
                Ok(effect) => self
                    .send(&effect)
                    .await
                    .map(|()| sent = effect.position)
                    .err(),
                Err(error) => Some(Halt::Never(error.to_string())),
            };
            if halt.is_some() {
                break;
            }
        }
        if sent > self.head.sent {
            // Recorded before they are deleted, or a crash between would leave a hole for good.
            self.engine
                .write(self.outbox.record(sent, self.head.retired))
                .await?;
            self.head = Head {
                sent,
                last: self.head.last.max(sent),
                attempts: 0,
                ..std::mem::take(&mut self.head)
            };
        }
        Ok(halt)
    }

    async fn send(&self, effect: &Effect) -> Result<(), Halt> {
        let Some(destination) = self
            .engine
            .application()
            .destinations
            .get(&effect.destination)
        else {
            return Err(Halt::Retry(format!(
                "the application has no destination {:?}",
                effect.destination
            )));
        };
        if !destination.is_connected() {
            return Err(Halt::Unconnected);
        }
        let _turn = timeout_at(self.last_start, destination.turn())
            .await
            .map_err(|_| Halt::Time)?;
        if Instant::now() >= self.last_start {
            return Err(Halt::Time);
        }
        let limit = self.engine.settings().send_timeout;
        let deadline = self.stop.min(Instant::now() + limit);
        let answer = timeout_at(deadline, destination.send(effect, deadline)).await;
        match answer.unwrap_or_else(|_| Answer::Retry(format!("no answer within {limit:?}"))) {
            Answer::Done => self.tally.count(|counts| counts.effects_sent += 1),
            Answer::Retry(_) if Instant::now() >= self.stop => return Err(Halt::Time),
            Answer::Retry(reason) => return Err(Halt::Retry(reason)),
            Answer::Never(reason) => return Err(Halt::Never(reason)),
        }
        Ok(())
    }

    /// Deletes the effects that are sent, also those that a crashed drainer left.
    async fn retire(&mut self) -> Result<(), Error> {
        while self.head.retired < self.head.sent {
            let keys: Vec<_> = (self.head.retired + 1..=self.head.sent)
                .take(MAX_DELETES)
                .map(|at| self.outbox.effect_key(at))
                .collect();
            self.engine.delete(&keys).await?;
            self.head.retired += keys.len() as i64;
        }
        Ok(())
    }

    async fn release(&self, halt: &Halt) -> Result<(), Error> {
        let now = self.engine.now();
        let attempts = self.head.attempts.saturating_add(1);
        let (wait, reason) = match halt {
            Halt::Time | Halt::Unconnected => {
                return self
                    .engine
                    .write(self.outbox.release(&self.token, now.as_millisecond(), None))
                    .await
                    .map(drop);
            }
            Halt::Retry(reason) => (
                self.engine
                    .settings()
                    .effects
                    .wait(attempts, fastrand::f64()),
                reason,
            ),
            Halt::Never(reason) => (None, reason),
        };
        let reason = shortened(reason.clone());
        let due = wait.map_or(NEVER, |wait| due_after(now, wait));
        let released = self
            .engine
            .write(
                self.outbox
                    .release(&self.token, due, Some((attempts, &reason))),
            )
            .await?;
        let parked = wait.is_none() && released != Written::Refused;
        tracing::warn!(row = %self.outbox.row, position = self.head.sent + 1, attempts, parked, reason, "effect failed");
        self.tally.count(|counts| {
            counts.effects_failed += 1;
            counts.effects_parked += u64::from(parked);
        });
        Ok(())
    }
}
