//! The function that publishes a PostgreSQL log.

use std::{collections::HashSet, time::Duration};

use foldstream_log::Position;
use foldstream_log::sql::{Backlog, Listener, RelayQueue};
use foldstream_projection::Application;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::{
    Error, ErrorKind, Publisher, Wiring,
    budget::Budget,
    database,
    metrics::{Meter, Readings, Unit},
    outbox::check_tick,
    trigger::Batch,
};

/// Within the time for which the database lets a claim lie idle.
const CLAIM_TIME: Duration = Duration::from_secs(20);
/// A claim that is cut short is published again, so none is made with less time than this.
const LAST_CLAIM: Duration = Duration::from_secs(2);
/// How long an entry waits after a destination has failed to take it.
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// A commit that overlapped with another does not notify, and most likely ends soon after it. So
/// the pause between two looks starts short, and doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Between two attempts to listen, and the longest that one may take.
const LISTEN_INTERVAL: Duration = Duration::from_secs(5);

const NOT_FED: &str = "the log has no relay queue, or its trigger is off, so new events are not published: run `setup --relay`";

/// Sends the events of a PostgreSQL log where the [`Publisher`] would, from the queue that
/// `setup --relay` installs. Any number can run at once.
///
/// ```no_run
/// use std::time::Duration;
///
/// use foldstream_lambda::{Config, Relay, Wiring, sdk_loader};
/// use foldstream_projection::declare::Application;
/// use tokio::time::Instant;
///
/// # async fn example() -> Result<(), foldstream_lambda::Error> {
/// let wiring = Wiring::new(Config::from_env(), sdk_loader().load().await);
/// let relay = Relay::new(Application::new(), &wiring).await?;
/// relay.handle("{}", Instant::now() + Duration::from_secs(60)).await?;
/// # Ok(())
/// # }
/// ```
pub struct Relay {
    queue: RelayQueue,
    publisher: Publisher,
    meter: Meter,
}

/// What a relay did.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Relayed {
    /// Events that have left the queue: published, filtered out, parked or dead-lettered.
    pub finished: u64,
    /// Attempts at an event that left it in the queue.
    pub postponed: u64,
}

impl Wiring {
    /// The relay's queue, for the commands. Not part of the stable API.
    #[doc(hidden)]
    pub async fn relay_queue(&self) -> Result<RelayQueue, Error> {
        let url = self
            .config()
            .database(database::EVENTS.url)?
            .ok_or_else(|| {
                Error::configuration(
                    "EVENTS_DATABASE_URL is not set: the relay is for a log in PostgreSQL",
                )
            })?;
        database::open_log(self, url).await.map(RelayQueue::of)
    }
}

fn failed(cause: foldstream_log::Error) -> Error {
    Error::caused(ErrorKind::Service, "using the relay's queue", cause)
}

async fn by<T>(
    deadline: Instant,
    work: impl Future<Output = Result<T, foldstream_log::Error>>,
) -> Result<T, Error> {
    match timeout_at(deadline, work).await {
        Ok(result) => result.map_err(failed),
        Err(_) => Err(Error::new(
            ErrorKind::Service,
            "the database did not answer in time",
        )),
    }
}

impl Relay {
    /// Opens the database, and all that the publisher does.
    ///
    /// # Errors
    ///
    /// As [`Publisher::new`], and if the log is not in PostgreSQL or cannot be reached.
    pub async fn new(application: Application, wiring: &Wiring) -> Result<Self, Error> {
        Ok(Self {
            queue: wiring.relay_queue().await?,
            publisher: Publisher::named("relay", application, wiring).await?,
            meter: wiring.meter("relay")?,
        })
    }

    /// Publishes events as they are committed, until shortly before `deadline`. It outlasts a
    /// restart of the database. The payload is a scheduled event, `{}` or nothing.
    ///
    /// # Errors
    ///
    /// If the payload holds records, the queue is not installed or not fed, or the database is out
    /// of reach at the end. What could be done has been done.
    pub async fn handle(&self, payload: &str, deadline: Instant) -> Result<Relayed, Error> {
        check_tick(payload)?;
        let end = Budget::until(deadline).work;
        let stop = end - LAST_CLAIM.min(end.saturating_duration_since(Instant::now()) / 4);
        let (mut all, mut backlog, mut outage) = (Relayed::default(), None, None::<Error>);
        let (mut waker, mut pause) = (Waker::default(), FIRST_PAUSE);
        while Instant::now() < stop {
            waker.listen(&self.queue, stop).await;
            let attempt = async {
                if backlog.is_none() {
                    backlog = Some(self.survey(end).await?);
                }
                self.relay_once(end).await
            };
            let done = match attempt.await {
                Ok(done) => {
                    outage = None;
                    done
                }
                Err(error) => {
                    let is_final = error.kind() == ErrorKind::Configuration;
                    if outage.replace(error).is_none() && !is_final {
                        let cause = outage.as_ref().map(Error::to_string);
                        tracing::warn!(cause, "the relay waits for its database");
                    }
                    if is_final {
                        break;
                    }
                    Relayed::default()
                }
            };
            all.finished += done.finished;
            all.postponed += done.postponed;
            if done.finished > 0 || waker.wait(stop.min(Instant::now() + pause)).await {
                pause = FIRST_PAUSE;
            } else {
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
        waker.close().await;
        match outage {
            Some(error) => Err(error),
            None if backlog.is_some_and(|it| !it.is_fed) => Err(Error::configuration(NOT_FED)),
            None => Ok(all),
        }
    }

    /// Publishes one batch of what is due, without waiting for more, and returns before `deadline`.
    ///
    /// # Errors
    ///
    /// If the database cannot be used. The batch then stays in the queue.
    pub async fn relay_once(&self, deadline: Instant) -> Result<Relayed, Error> {
        let deadline = deadline.min(Instant::now() + CLAIM_TIME);
        let Some((claim, entries)) = by(deadline, self.queue.claim()).await? else {
            return Ok(Relayed::default());
        };
        let names = Vec::from_iter(entries.iter().map(|it| {
            let record = json!({"entityId": it.entity_id, "sequence": it.sequence});
            (
                Position::new(&it.entity_id, it.sequence).to_string(),
                record.to_string(),
            )
        }));
        let records = names.iter().zip(entries);
        let batch = Batch::of(records.map(|((id, record), it)| (&**id, &**record, it.event)));
        let response = self
            .publisher
            .publish(batch, Budget::until(deadline).last)
            .await?;

        let left: HashSet<_> = response.failures().collect();
        let is_done = |place: usize| !left.contains(&*names[place].0);
        by(deadline, claim.settle(is_done, RETRY_AFTER)).await?;
        let finished = (0..names.len()).filter(|place| is_done(*place)).count() as u64;
        Ok(Relayed {
            finished,
            postponed: names.len() as u64 - finished,
        })
    }

    /// A queue that is not fed looks empty, so it gets no gauges. Their alarm goes by that too.
    async fn survey(&self, deadline: Instant) -> Result<Backlog, Error> {
        let backlog = by(deadline, self.queue.backlog()).await?;
        let backlog = backlog.ok_or_else(|| Error::configuration(NOT_FED))?;
        by(deadline, self.queue.tidy()).await?;
        if backlog.is_fed {
            let mut readings = Readings::default();
            readings.gauge("RelayDepth", Unit::Count, backlog.depth);
            readings.gauge("RelayAge", Unit::Seconds, backlog.age.as_secs());
            self.meter.write(&readings);
        }
        Ok(backlog)
    }
}

/// Cuts a pause short when an event is committed, if the database lets it listen.
#[derive(Default)]
struct Waker {
    listener: Option<Listener>,
    next_attempt: Option<Instant>,
}

impl Waker {
    async fn listen(&mut self, queue: &RelayQueue, deadline: Instant) {
        self.listener.take_if(|it| it.is_closed());
        if self.listener.is_some() || self.next_attempt > Some(Instant::now()) {
            return;
        }
        match by(
            deadline.min(Instant::now() + LISTEN_INTERVAL),
            queue.listen(),
        )
        .await
        {
            Ok(listener) => self.listener = Some(listener),
            Err(cause) => tracing::info!(%cause, "cannot listen, and polls"),
        }
        self.next_attempt = Some(Instant::now() + LISTEN_INTERVAL);
    }

    /// Whether it was woken before `until`.
    async fn wait(&self, until: Instant) -> bool {
        match &self.listener {
            Some(listener) => timeout_at(until, listener.notified()).await.is_ok(),
            None => {
                sleep_until(until).await;
                false
            }
        }
    }

    async fn close(self) {
        if let Some(listener) = self.listener {
            listener.close().await;
        }
    }
}
