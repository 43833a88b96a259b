//! Draining one row's outbox under a claim.
//!
//! Order does not rest on the claim, which only saves work: a drainer sends a position only when
//! the one before it is known to be delivered, so even one whose lease has run out cannot overtake.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::fresh::Claimed;
use super::post::{Post, Ticket};
use super::{Drainer, Reply};
use crate::budget::{Pool, item_weight, page_weight};
use crate::format::outbox::{Head, Outbox};
use crate::format::sweep::{NEVER, due_after, due_after_failures};
use crate::reason::shortened;
use crate::report::Tally;
use crate::store::limits::MAX_DELETES;
use crate::store::{Item, Written};
use crate::{Answer, Effect, Engine, Error, ErrorKind, RetryPolicy};

/// A query can miss an effect whose transaction is just landing, so it counts as missing only
/// after this many looks.
const LOOKS: RetryPolicy =
    RetryPolicy::new(4, Duration::from_millis(25), Duration::from_millis(200));

/// The most effects that are sent before that is recorded, and so the most that a crash repeats.
const PAGE: usize = 100;
/// How long a row goes on sending while others wait for its place.
const TURN: Duration = Duration::from_secs(1);
const ABANDONED: &str =
    "its drainer did not finish within the lease: it crashed, was killed or lost the table";

/// How long a row may keep its place. Every turn is long enough for one effect.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    /// Until its outbox is empty or the time is up.
    Whole,
    /// For [`TURN`], and only while its effects go to the same destination. The row has one of that
    /// destination's places, which a different destination must not keep by hanging.
    First,
    /// For [`TURN`], to any destination.
    Later,
}

/// Why a drainer stops with effects left.
pub(super) enum Halt {
    /// Its time or its lease is used up, which is not the effect's fault.
    Time,
    /// Its turn is over.
    Turn,
    /// This engine has no sink for the next effect.
    Unconnected,
    Retry(String),
    Never(String),
}

pub(super) struct Claim<'a> {
    engine: &'a Engine,
    outbox: &'a Outbox,
    tally: &'a Tally,
    post: &'a Post,
    /// Until the first send.
    ticket: Option<Ticket>,
    token: String,
    head: Head,
    /// No send starts after this, so that each ends inside the lease.
    last_start: Instant,
    /// No send goes on after this.
    stop: Instant,
    /// When the first effect was sent, and where to.
    first_send: Option<(Instant, String)>,
    /// Effects through this position are recorded one by one. Any on the last drainer's page may
    /// have killed it, and the attempts must be counted against that one.
    suspect_through: i64,
}

impl<'a> Claim<'a> {
    fn new(
        drainer: &'a Drainer<'_>,
        outbox: &'a Outbox,
        token: String,
        ticket: Ticket,
        stop: Instant,
    ) -> Self {
        Self {
            engine: drainer.engine,
            outbox,
            tally: drainer.tally,
            post: &drainer.post,
            ticket: Some(ticket),
            token,
            head: Head::default(),
            last_start: stop,
            stop,
            first_send: None,
            suspect_through: 0,
        }
    }

    /// Claims the outbox, if it is due and nobody else is sending.
    pub(super) async fn take(
        drainer: &'a Drainer<'_>,
        outbox: &'a Outbox,
        stop: Instant,
    ) -> Result<Option<Self>, Error> {
        let token = ulid::Ulid::generate().to_string();
        let mut claim = Self::new(drainer, outbox, token, drainer.post.expect(), stop);
        let is_taken = claim.try_take().await?
            || (claim.end_expired_claim().await? && claim.try_take().await?);
        Ok(is_taken.then_some(claim))
    }

    /// Goes on with a claim that a row's transaction has taken.
    pub(super) fn resume(
        drainer: &'a Drainer<'_>,
        outbox: &'a Outbox,
        claimed: Claimed,
        stop: Instant,
    ) -> Self {
        let (token, settings) = (
            claimed.head.claim.clone().unwrap_or_default(),
            drainer.engine.settings(),
        );
        Self {
            head: claimed.head,
            last_start: stop.min(claimed.since + settings.lease - settings.send_timeout),
            ..Self::new(drainer, outbox, token, claimed.ticket, stop)
        }
    }

    async fn try_take(&mut self) -> Result<bool, Error> {
        let (settings, now) = (self.engine.settings(), self.engine.now());
        self.last_start = self
            .stop
            .min(Instant::now() + settings.lease - settings.send_timeout);
        let claim = self
            .outbox
            .claim(&self.token, now, due_after(now, settings.lease));
        let Written::Done(item) = self.engine.write(claim).await? else {
            return Ok(false);
        };
        self.head = Head::decode(item.as_ref())?;
        if self.head.reason.as_deref() == Some(ABANDONED) {
            self.suspect_through = self.head.sent + PAGE as i64;
        }
        Ok(true)
    }

    async fn read_head(&self) -> Result<Head, Error> {
        Head::decode(self.engine.get_one(self.outbox.head_key()).await?.as_ref())
    }

    /// Ends a claim whose lease has run out, as a failed attempt: else an effect that kills its
    /// drainers would never be parked. True if the outbox may be due now.
    async fn end_expired_claim(&self) -> Result<bool, Error> {
        let (head, now, settings) = (
            self.read_head().await?,
            self.engine.now(),
            self.engine.settings(),
        );
        let Some(token) = head.claim.as_ref().filter(|_| head.is_due(now)) else {
            return Ok(head.is_due(now));
        };
        if head.sent >= head.last {
            self.engine.write(self.outbox.release(token, now)).await?;
            return Ok(true);
        }
        // The backoff runs from the start of the attempt, so a short one is over by now.
        let expired = head
            .due
            .and_then(|due| Timestamp::from_millisecond(due).ok());
        let began = expired
            .and_then(|it| it.checked_sub(settings.lease).ok())
            .unwrap_or(now);
        let due = due_after_failures(settings.effects, head.attempts.saturating_add(1), began);
        if self
            .engine
            .write(self.outbox.fail(token, &head, due, ABANDONED))
            .await?
            != Written::Refused
        {
            self.report_failure(&head, due == NEVER, ABANDONED);
        }
        Ok(due <= now.as_millisecond())
    }

    /// Sends what it can, and gives the outbox back. `None` if it is empty, or lost to another drainer.
    pub(super) async fn drain(&mut self, turn: Turn, pages: &Pool) -> Result<Option<Halt>, Error> {
        let halt = match self.work(turn, pages).await {
            // Transactions on a busy row can keep the head from being written for a while.
            Err(error) if error.kind() == ErrorKind::Contended => {
                return self.release(&Halt::Time).await.and(Err(error));
            }
            halt => halt?,
        };
        if let Some(halt) = &halt {
            self.release(halt).await?;
        }
        Ok(halt)
    }

    /// Sends until the outbox is empty or lost to another drainer, or until something halts it.
    async fn work(&mut self, turn: Turn, pages: &Pool) -> Result<Option<Halt>, Error> {
        let mut looks = LOOKS.start();
        loop {
            self.retire().await?;
            let before = self.head.sent;
            if before < self.head.last {
                let (sent, halt) = self.send_page(turn, pages).await?;
                // With no item to delete, one write both records and finishes.
                if sent == self.head.last && self.head.holds_the_rest() && self.finish().await? {
                    return Ok(None);
                }
                self.record(sent).await?;
                if halt.is_some() {
                    self.retire().await?;
                    return Ok(halt);
                }
            } else if self.finish().await? {
                return Ok(None);
            }
            if self.head.sent > before {
                looks.reset();
                continue;
            }
            // Effects were added, or the next one is not there: the head says which.
            let head = self.read_head().await?;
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

    async fn finish(&self) -> Result<bool, Error> {
        let finish = self.outbox.finish(&self.token, self.head.last);
        Ok(self.engine.write(finish).await? != Written::Refused)
    }

    async fn read_page(&self) -> Result<Vec<Item>, Error> {
        let mut query = self.outbox.unsent(self.head.sent);
        query.limit = if self.head.sent < self.suspect_through {
            1
        } else {
            PAGE
        };
        let next = self.head.sent + 1;
        if self.head.held.contains_key(&next) {
            return Ok(self
                .head
                .held
                .range(next..)
                .take(query.limit)
                .map(|(_, it)| it.clone())
                .collect());
        }
        loop {
            let page = self.engine.query(&query).await?;
            if !page.items.is_empty() || page.cursor.is_none() {
                return Ok(page.items);
            }
            query.cursor = page.cursor;
        }
    }

    /// Sends a page for as long as its positions follow on, and says how far it got.
    async fn send_page(&mut self, turn: Turn, pages: &Pool) -> Result<(i64, Option<Halt>), Error> {
        let weight = match self.head.held.contains_key(&(self.head.sent + 1)) {
            true => 0,
            false => page_weight(usize::try_from(self.head.last - self.head.sent).unwrap_or(PAGE)),
        };
        let lease = timeout_at(self.last_start, pages.reserve(weight)).await;
        let Some(mut lease) = lease.ok().filter(|_| Instant::now() < self.last_start) else {
            return Ok((self.head.sent, Some(Halt::Time)));
        };
        let page = self.read_page().await?;
        lease.resize(page.iter().map(item_weight).sum());
        let (mut sent, mut halt) = (self.head.sent, None);
        for item in page {
            halt = match self.outbox.decode(&item) {
                Ok(effect) if effect.position != sent + 1 => break,
                Ok(effect) => self
                    .send(&effect, turn)
                    .await
                    .map(|()| sent = effect.position)
                    .err(),
                Err(error) => Some(Halt::Never(error.to_string())),
            };
            if halt.is_some() {
                break;
            }
        }
        Ok((sent, halt))
    }

    /// Effects are recorded before they are deleted, or a crash between would leave a hole for good.
    async fn record(&mut self, sent: i64) -> Result<(), Error> {
        if sent > self.head.sent {
            self.store_sent(sent).await?;
            (self.head.sent, self.head.last, self.head.attempts) =
                (sent, self.head.last.max(sent), 0);
        }
        Ok(())
    }

    async fn store_sent(&self, sent: i64) -> Result<(), Error> {
        let (engine, mut read) = (self.engine, self.head.clone());
        let mut backoff = engine.settings().conflicts.start();
        loop {
            let record = self
                .outbox
                .record(sent, self.head.retired, &read, engine.now());
            if engine.write(record).await? != Written::Refused {
                return Ok(());
            }
            match self.read_head().await? {
                head if head.sent >= sent => return Ok(()),
                head => read = head,
            }
            backoff.lost("an outbox").await?;
        }
    }

    async fn send(&mut self, effect: &Effect, turn: Turn) -> Result<(), Halt> {
        self.ticket = None;
        if let Some((began, first)) = self.first_send.as_ref().filter(|_| turn != Turn::Whole)
            && (began.elapsed() >= TURN || (turn == Turn::First && *first != effect.destination))
        {
            return Err(Halt::Turn);
        }
        self.first_send
            .get_or_insert_with(|| (Instant::now(), effect.destination.clone()));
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
        let _place = timeout_at(self.last_start, destination.place())
            .await
            .map_err(|_| Halt::Time)?;
        if Instant::now() >= self.last_start {
            return Err(Halt::Time);
        }
        let limit = self.engine.settings().send_timeout;
        let deadline = self.stop.min(Instant::now() + limit);
        let send = destination.send(self.engine, effect, self.post, deadline);
        let answer = match timeout_at(deadline, send).await {
            Ok(Reply::Answer(answer)) => answer,
            Ok(Reply::Rejected) => {
                self.tally.count(|counts| counts.commands_rejected += 1);
                Answer::Done
            }
            Err(_) => Answer::Retry(format!("no answer within {limit:?}")),
        };
        match answer {
            Answer::Done => self.tally.count(|counts| counts.effects_sent += 1),
            Answer::Retry(_) if Instant::now() >= self.stop => return Err(Halt::Time),
            Answer::Retry(reason) => return Err(Halt::Retry(reason)),
            Answer::Never(reason) => return Err(Halt::Never(reason)),
        }
        if let (None, Some(watch)) = (destination.address(), &self.engine.application().watcher) {
            watch(effect);
        }
        Ok(())
    }

    /// Deletes the effects that are sent, also those that a crashed drainer left.
    async fn retire(&mut self) -> Result<(), Error> {
        while self.head.retired < self.head.sent {
            let through = self.head.sent.min(self.head.retired + MAX_DELETES as i64);
            let items =
                (self.head.retired + 1..=through).filter(|at| !self.head.held.contains_key(at));
            let keys: Vec<_> = items.map(|at| self.outbox.effect_key(at)).collect();
            if !keys.is_empty() {
                self.engine.delete(&keys).await?;
            }
            self.head.retired = through;
        }
        Ok(())
    }

    async fn release(&self, halt: &Halt) -> Result<(), Error> {
        let (engine, now) = (self.engine, self.engine.now());
        let attempts = self.head.attempts.saturating_add(1);
        let failure = match halt {
            Halt::Time | Halt::Turn | Halt::Unconnected => None,
            Halt::Retry(reason) => Some((
                due_after_failures(engine.settings().effects, attempts, now),
                reason,
            )),
            Halt::Never(reason) => Some((NEVER, reason)),
        };
        if let Some((due, reason)) = failure {
            let reason = shortened(reason.clone());
            let fail = self.outbox.fail(&self.token, &self.head, due, &reason);
            let is_stored = engine.write(fail).await? != Written::Refused;
            self.report_failure(&self.head, is_stored && due == NEVER, &reason);
            if is_stored {
                return Ok(());
            }
        }
        engine
            .write(self.outbox.release(&self.token, now))
            .await
            .map(drop)
    }

    fn report_failure(&self, head: &Head, parked: bool, reason: &str) {
        let (position, attempts) = (head.sent + 1, head.attempts.saturating_add(1));
        tracing::warn!(row = %self.outbox.row, position, attempts, parked, reason, "effect failed");
        self.tally.count(|counts| {
            counts.effects_failed += 1;
            counts.effects_parked += u64::from(parked);
        });
    }
}
