//! Handling a batch of delivered events, and saying which may be acknowledged.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldstream_log::{Event, Sequence};
use futures::FutureExt;
use futures::future::{OptionFuture, Ready, join_all};
use tokio::time::Instant;

use super::{Follower, Following};
use crate::deadline::{by, wind_down};
use crate::pass::{History, Pass, SharedEvent};
use crate::{Consumer, Engine, Error, Feed, Report};

struct Delivery {
    /// The event at each place of the batch, or why it cannot be handled.
    places: Vec<Result<Arc<SharedEvent>, Error>>,
    /// The distinct events. Streams are in the order of their first records, since a shard moves on
    /// only over the records before the first unfinished one.
    events: Vec<Arc<SharedEvent>>,
}

impl Delivery {
    fn new(batch: Vec<Result<Event, Error>>, history: &History<'_>) -> Self {
        let admit = |event: Result<Event, Error>| {
            let event = event?;
            match event.sequence > Sequence::ZERO && event.entity_id.validate().is_ok() {
                true => Ok(history.deliver(event)),
                false => Err(Error::invalid(
                    "an event needs a valid entity id and a sequence from 1",
                )),
            }
        };
        let places: Vec<_> = batch.into_iter().map(admit).collect();
        let (mut ranks, mut events) = (BTreeMap::new(), BTreeMap::new());
        for (place, event) in places.iter().flatten().enumerate() {
            let rank = *ranks.entry(event.stream()).or_insert(place);
            events.insert((rank, event.sequence()), Arc::clone(event));
        }
        let events = events.into_values().collect();
        Self { places, events }
    }

    /// Hands the events to every consumer at once.
    async fn run(&self, consumers: &[Following<'_>], deadline: Instant) {
        let run = async |following: &Following<'_>| {
            for event in &self.events {
                following
                    .pass
                    .park_on_failure(event.stream(), event.sequence());
            }
            following.handle(&self.events, wind_down(deadline)).await;
            following.park(deadline).await;
            following.drain(deadline).await;
        };
        join_all(Vec::from_iter(consumers.iter().map(|it| run(it).boxed()))).await;
    }

    /// Parks the events for the versions that need them and that this build lacks.
    async fn stand_in<'a>(
        &self,
        follower: &Follower<'a>,
        feed: Feed,
    ) -> Result<Vec<Pass<'a>>, Error> {
        if self.events.is_empty() {
            return Ok(Vec::new());
        }
        let passes = follower.stand_in(feed, &self.events).await?;
        for pass in &passes {
            pass.park_failures().await;
        }
        Ok(passes)
    }

    fn report(&self, follower: &Follower<'_>, passes: Vec<&Pass<'_>>) -> Report {
        let mut report = Report::default();
        for (place, event) in self.places.iter().enumerate() {
            if let Err(error) = event {
                report.error(error.clone());
            }
            let is_done = |event: &Arc<SharedEvent>| {
                passes.iter().all(|it| it.may_acknowledge(event.stream()))
            };
            if !event.as_ref().is_ok_and(is_done) {
                report.unfinished.push(place);
            }
        }
        passes.iter().for_each(|it| report.merge(it.tally.take()));
        report.counts.gap_filled = follower.events_read();
        report
    }
}

impl<'a> Follower<'a> {
    /// `consumers` are the engine's own, so each can be followed.
    fn follow_all(&self, consumers: impl Iterator<Item = Consumer>) -> Vec<Following<'a>> {
        consumers
            .flat_map(|consumer| self.follow(&consumer))
            .collect()
    }
}

impl Engine {
    /// Folds a batch into every projection of `feed`, and sends the effects that this stores.
    ///
    /// The events may be in any order and may repeat; what is missing before them is read from the
    /// log. An event that cannot be folded parks its stream and counts as done.
    pub async fn project(&self, feed: Feed, events: Vec<Event>, deadline: Instant) -> Report {
        let follower = Follower::new(self);
        let fed = self
            .application()
            .projections()
            .filter(|(by, _)| *by == feed);
        let consumers = follower.follow_all(fed.map(|(_, consumer)| consumer));
        let events = self.without_erased_data(events, deadline).boxed().await;
        let delivery = Delivery::new(events, &follower.upcast);
        self.catalog.take_as_deployed();
        let run = delivery.run(&consumers, deadline);
        let ((), absent) = futures::join!(run, by(deadline, delivery.stand_in(&follower, feed)));
        let passes = consumers
            .iter()
            .map(|it| &it.pass)
            .chain(absent.iter().flatten());
        let mut report = delivery.report(&follower, passes.collect());
        if let Err(error) = absent {
            report.unfinished = (0..delivery.places.len()).collect();
            report.error(error);
        }
        report
    }

    /// Sends a batch to every [FIFO destination](crate::EngineBuilder::ordered), so that each
    /// stream's events first arrive in order and with no hole.
    ///
    /// An event that a destination can never take parks its stream there and counts as done. So does
    /// one that a destination fails to take twice while another is sound, which would otherwise
    /// get the same batch again and again.
    pub async fn publish(&self, events: Vec<Event>, deadline: Instant) -> Report {
        self.publish_with(events, None::<Ready<bool>>, deadline)
            .await
    }

    /// As [`publish`](Self::publish), beside `standard`, which sends the same batch to standard
    /// destinations by the deadline and says whether they are sound.
    pub async fn publish_beside(
        &self,
        standard: impl Future<Output = bool>,
        events: Vec<Event>,
        deadline: Instant,
    ) -> Report {
        self.publish_with(events, Some(standard), deadline).await
    }

    async fn publish_with(
        &self,
        events: Vec<Event>,
        standard: Option<impl Future<Output = bool>>,
        deadline: Instant,
    ) -> Report {
        let follower = Follower::new(self);
        let consumers = follower.follow_all(self.ordered.iter().map(|sink| sink.consumer()));
        let events = self.without_erased_data(events, deadline).boxed().await;
        let delivery = Delivery::new(events, &follower.as_stored);
        // A whole batch may need notes, which takes longer than winding down.
        let for_notes = deadline.saturating_duration_since(Instant::now()) / 4;
        let has_others = standard.is_some() || consumers.len() > 1;
        let run = delivery.run(
            &consumers,
            if has_others {
                deadline - for_notes
            } else {
                deadline
            },
        );
        let (standard, ()) = futures::join!(OptionFuture::from(standard), run);
        let is_sound = |it: &Following<'_>| {
            delivery
                .events
                .iter()
                .all(|event| it.pass.may_acknowledge(event.stream()))
        };
        if standard == Some(true) || consumers.iter().any(is_sound) {
            for Following { pass, .. } in &consumers {
                let reason = format!(
                    "the destination has fallen behind: {}",
                    pass.tally.first_error()
                );
                for event in &delivery.events {
                    pass.defer(event.stream(), event.sequence(), &reason);
                }
            }
            join_all(Vec::from_iter(consumers.iter().map(|it| it.park(deadline)))).await;
        }
        delivery.report(&follower, consumers.iter().map(|it| &it.pass).collect())
    }
}
