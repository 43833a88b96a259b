//! Sending the effects of many rows, each under a [`Claim`] of its own.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::future::ready;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, Stream, StreamExt, stream};
use tokio::time::Instant;

use super::claim::{Claim, Halt, Turn};
use super::fresh::{Claimed, Dispatch};
use super::post::Post;
use crate::budget::{Budget, Pool};
use crate::deadline::{by, wind_down};
use crate::report::Tally;
use crate::{Engine, Error, Report, RowId};

pub(crate) struct Drainer<'a> {
    pub(super) engine: &'a Engine,
    pub(super) tally: &'a Tally,
    pub(super) post: Post,
    /// For the pages of effects that are being sent.
    pages: Pool,
}

impl Engine {
    /// Sends a row's pending effects, if they are due and nobody else is sending them.
    pub async fn drain(&self, row: &RowId, deadline: Instant) -> Report {
        let tally = Tally::default();
        let drainer = Drainer::new(self, &tally, Budget::new(self.memory).effects);
        tally.check(
            by(
                deadline,
                drainer.drain_row(row, Turn::Whole, wind_down(deadline)),
            )
            .await,
        );
        tally.take()
    }
}

impl<'a> Drainer<'a> {
    pub(crate) fn new(engine: &'a Engine, tally: &'a Tally, pages: Pool) -> Self {
        Self {
            engine,
            tally,
            post: Post::default(),
            pages,
        }
    }

    /// Sends the effects of outboxes as their claims are stored, each for a short while. Gives the
    /// rows whose lease was too short for them.
    pub(crate) async fn drain_claimed(
        mut self,
        dispatch: &Dispatch,
        claims: impl Stream<Item = Claimed>,
        stop: Instant,
    ) -> Vec<RowId> {
        self.post = dispatch.post.clone();
        let sent = || self.tally.with(|report| report.counts.effects_sent);
        let drain = async |claimed: Claimed| {
            let (outbox, before) = (self.engine.outbox_of(claimed.row.clone()), sent());
            let stop = stop.min(Instant::now() + self.engine.settings().drain_time);
            let _place = Arc::clone(&claimed.place);
            let halt = Claim::resume(&self, &outbox, claimed, stop)
                .drain(Turn::Whole, &self.pages)
                .await;
            let is_cut_short = matches!(self.tally.check(halt)?, Some(Halt::Time));
            if is_cut_short && sent() == before {
                dispatch.time_out();
            }
            (is_cut_short && Instant::now() < stop).then_some(outbox.row)
        };
        claims
            .map(drain)
            .buffer_unordered(usize::MAX)
            .filter_map(ready)
            .collect()
            .await
    }

    /// Sends effects that were just stored and not claimed, for a short while: a slow destination must
    /// not stall the shard. False if that time ran out with nothing sent.
    pub(crate) async fn drain_fresh(&self, rows: Vec<RowId>, deadline: Instant) -> bool {
        let settings = self.engine.settings();
        let stop = wind_down(deadline).min(Instant::now() + settings.drain_time);
        let sent = || self.tally.with(|report| report.counts.effects_sent);
        let before = sent();
        let drain = self.drain_rows(stream::iter(rows), settings.concurrency, Turn::Whole, stop);
        let left = self.tally.check(by(deadline, drain.map(Ok)).await);
        sent() > before || left.is_some_and(|left| left.is_empty())
    }

    /// Drains the rows whose next effects go to one destination, `at_once` at a time. Each gets a
    /// short turn before any gets a second, so a long outbox holds up no other. False if some are left.
    pub(crate) async fn drain_in_turns(
        &self,
        rows: impl Stream<Item = RowId>,
        at_once: usize,
        stop: Instant,
    ) -> bool {
        let mut left = VecDeque::from(self.drain_rows(rows, at_once, Turn::First, stop).await);
        let mut running = FuturesUnordered::new();
        loop {
            while running.len() < at_once
                && Instant::now() < stop
                && let Some(row) = left.pop_front()
            {
                let others_wait = running.len() + left.len() >= at_once;
                running.push(self.take_turn(
                    row,
                    if others_wait {
                        Turn::Later
                    } else {
                        Turn::Whole
                    },
                    stop,
                ));
            }
            match running.next().await {
                Some(row) => left.extend(row),
                None => return left.is_empty(),
            }
        }
    }

    /// Gives the rows that still have effects due.
    async fn drain_rows(
        &self,
        rows: impl Stream<Item = RowId>,
        at_once: usize,
        turn: Turn,
        stop: Instant,
    ) -> Vec<RowId> {
        let turns = rows.map(|row| self.take_turn(row, turn, stop));
        turns
            .buffer_unordered(at_once)
            .filter_map(ready)
            .collect()
            .await
    }

    /// Gives the row back if it still has effects due.
    async fn take_turn(&self, row: RowId, turn: Turn, stop: Instant) -> Option<RowId> {
        self.tally
            .check(self.drain_row(&row, turn, stop).await)?
            .then_some(row)
    }

    /// True if its turn or the time ended with effects still due.
    async fn drain_row(&self, row: &RowId, turn: Turn, stop: Instant) -> Result<bool, Error> {
        let outbox = self.engine.outbox_of(row.clone());
        while Instant::now() < stop {
            let claim = Claim::take(self, &outbox, stop).await?;
            let Some(mut claim) = claim else {
                return Ok(false);
            };
            match claim.drain(turn, &self.pages).await? {
                Some(Halt::Time) => {}
                halt => return Ok(matches!(halt, Some(Halt::Turn))),
            }
        }
        Ok(true)
    }
}
