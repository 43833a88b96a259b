//! Destinations that fail entries, lose replies and deduplicate, and the record of what arrived.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use foldstream_log::Event;
use foldstream_messaging::{Message, Outcome, Profile, Sink};
use foldstream_projection::{Answer, Effect};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::history::{History, is_poison};
use crate::world::{World, millis, one_in, spawn};

/// A price at which the topics refuse an event for good, until the fix is deployed.
pub const TOO_LARGE: i64 = 19;
pub const SOURCE: &str = "simulation";
const DEDUPLICATION_WINDOW: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq)]
pub struct Arrived {
    pub id: String,
    pub event_id: String,
    pub body: Value,
}

#[derive(Default)]
pub struct Record {
    /// By `projection#key`: first arrivals, in order.
    pub effects: BTreeMap<String, Vec<Arrived>>,
    /// By stream: how many of its events have arrived at the FIFO topic.
    pub ordered: BTreeMap<String, usize>,
    /// The events that the standard topic or its dead-letter queue has.
    pub unordered: BTreeSet<String>,
    /// By stream: how many of its events have arrived at the FIFO topic that only a republish feeds.
    pub archived: BTreeMap<String, i64>,
    /// Every effect and FIFO message that was sent, repeats too.
    pub sends: u64,
}

pub struct Arrivals {
    world: Arc<World>,
    history: Arc<History>,
    pub record: Mutex<Record>,
}

impl Arrivals {
    pub fn new(world: &Arc<World>, history: &Arc<History>) -> Self {
        Self {
            world: Arc::clone(world),
            history: Arc::clone(history),
            record: Mutex::default(),
        }
    }

    /// The user's own destination.
    pub async fn handle(self: Arc<Self>, effect: Effect) -> Answer {
        let request = spawn(async move {
            let world = &self.world;
            world.travel().await;
            if world.strikes(world.rates.refusal / 4.0) {
                return if one_in(8) {
                    Answer::Never("refused".into())
                } else {
                    Answer::Retry("busy".into())
                };
            }
            let row = format!("{}#{}", effect.row.projection, effect.row.key);
            self.record.lock().unwrap().sends += 1;
            self.effect(
                row,
                effect.position,
                Arrived {
                    body: effect.decode().unwrap(),
                    id: effect.id,
                    event_id: effect.event_id,
                },
            );
            if world.strikes(world.rates.lost_reply) {
                Answer::Retry("reply lost".into())
            } else {
                Answer::Done
            }
        });
        request.await.unwrap()
    }

    fn effect(&self, row: String, position: i64, arrived: Arrived) {
        let mut record = self.record.lock().unwrap();
        let earlier = record.effects.entry(row.clone()).or_default();
        if let Some(first) = earlier.get(position as usize - 1) {
            self.world.mark("effect repeated");
            return self.world.demand(*first == arrived, "effects", || {
                format!("{row} position {position} was {first:?}, and is now {arrived:?}")
            });
        }
        let next = earlier.len() + 1;
        self.world.demand(position as usize == next, "effects", || {
            format!("{row} got position {position} before {next}")
        });
        earlier.push(arrived);
    }

    /// The message's event, which must be the log's, in the right group.
    fn event_of(&self, message: &Message) -> &Event {
        let id = Event::from_envelope(message.body()).unwrap().id;
        let event = self.history.events().find(|event| event.id == id).unwrap();
        let group = if self.history.groups_by_type {
            &event.entity_type
        } else {
            event.entity_id.as_str()
        };
        self.world
            .mark_if(self.history.groups_by_type, "shared group");
        let is_right =
            message.body() == event.to_envelope(SOURCE) && message.get_group() == Some(group);
        self.world.demand(is_right, "compatible", || {
            format!("{id} is not its envelope, or not in its group")
        });
        event
    }

    fn ordered(&self, message: &Message) {
        let event = self.event_of(message);
        let (id, stream) = (&event.id, event.entity_id.as_str());
        let place = self
            .history
            .published(stream)
            .iter()
            .position(|it| it.id == *id);
        let mut record = self.record.lock().unwrap();
        let arrived = record.ordered.entry(stream.to_owned()).or_default();
        // Only a republish, which has deduplication ids of its own, may send what lies before `LIVE_FROM`.
        let is_republished = message.get_deduplication_id() != Some(id);
        self.world.mark_if(is_republished, "republished");
        self.world.demand(
            place.map_or(is_republished, |place| place <= *arrived),
            "ordered",
            || format!("{id} arrived after only {arrived} of its stream"),
        );
        let Some(place) = place else { return };
        self.world.mark_if(
            place < *arrived && !is_republished,
            "repeated after the window",
        );
        *arrived = (place + 1).max(*arrived);
    }

    fn archived(&self, message: &Message) {
        let event = self.event_of(message);
        let mut record = self.record.lock().unwrap();
        let arrived = record
            .archived
            .entry(event.entity_id.to_string())
            .or_default();
        self.world
            .demand(event.sequence.get() <= *arrived + 1, "ordered", || {
                format!(
                    "{} was archived after only {arrived} of its stream",
                    event.id
                )
            });
        *arrived = event.sequence.get().max(*arrived);
    }

    fn dead_letter(&self, id: &str) {
        self.world.mark("dead letter");
        let is_bad = self
            .history
            .events()
            .any(|event| event.id == id && is_poison(event));
        self.world.demand(is_bad, "no wedge", || {
            format!("{id:?} was refused for a neighbour's fault")
        });
        self.record.lock().unwrap().unordered.insert(id.to_owned());
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Effects,
    Ordered,
    Standard,
    Archive,
    DeadLetters,
}

#[derive(Clone)]
pub struct Destination {
    kind: Kind,
    profile: Profile,
    arrivals: Arc<Arrivals>,
    seen: Arc<Mutex<BTreeMap<String, Instant>>>,
}

impl Destination {
    pub fn new(kind: Kind, arrivals: &Arc<Arrivals>) -> Arc<Self> {
        let profile = match kind {
            Kind::Effects => Profile::sqs("http://127.0.0.1/0/effects.fifo"),
            Kind::Ordered => Profile::sns("arn:aws:sns:local:0:events.fifo"),
            Kind::Standard => Profile::sns("arn:aws:sns:local:0:events"),
            Kind::Archive => Profile::sns("arn:aws:sns:local:0:archive.fifo"),
            Kind::DeadLetters => Profile::sqs("http://127.0.0.1/0/dead-letters"),
        };
        Arc::new(Self {
            kind,
            profile,
            arrivals: Arc::clone(arrivals),
            seen: Arc::default(),
        })
    }

    fn is_too_large(&self, message: &Message) -> bool {
        let is_large = |event: Event| {
            String::from_utf8_lossy(&event.payload)
                .contains(&format!("\"unitCents\":{TOO_LARGE}}}"))
        };
        ![Kind::Effects, Kind::DeadLetters].contains(&self.kind)
            && !self.arrivals.world.is_fixed()
            && Event::from_envelope(message.body()).is_ok_and(is_large)
    }

    fn accept(&self, message: &Message) {
        let arrivals = &self.arrivals;
        if self.kind == Kind::Standard {
            let id = Event::from_envelope(message.body()).unwrap().id;
            arrivals.record.lock().unwrap().unordered.insert(id);
            return;
        }
        if self.kind == Kind::DeadLetters {
            return arrivals.dead_letter(message.get_attribute("eventId").unwrap_or_default());
        }
        arrivals.record.lock().unwrap().sends += 1;
        let id = message.get_deduplication_id().unwrap();
        let mut seen = self.seen.lock().unwrap();
        if seen
            .get(id)
            .is_some_and(|first| first.elapsed() < DEDUPLICATION_WINDOW)
        {
            return arrivals.world.mark("deduplicated");
        }
        seen.insert(id.to_owned(), Instant::now());
        if self.kind == Kind::Ordered {
            return arrivals.ordered(message);
        }
        if self.kind == Kind::Archive {
            return arrivals.archived(message);
        }
        let attribute = |name| message.get_attribute(name).unwrap().to_owned();
        let arrived = Arrived {
            id: attribute("effectId"),
            event_id: attribute("eventId"),
            body: serde_json::from_str(message.body()).unwrap(),
        };
        arrivals.effect(
            message.get_group().unwrap().to_owned(),
            attribute("position").parse().unwrap(),
            arrived,
        );
    }

    async fn call(self, batch: Vec<Message>) -> Vec<Outcome> {
        let world = &self.arrivals.world;
        world.travel().await;
        // One such entry fails the whole call, as a bad attribute does on SNS.
        if batch.iter().any(|message| self.is_too_large(message)) {
            return vec![Outcome::Never("too large".into()); batch.len()];
        }
        // An entry's failure does not stop the ones behind it, even in its own group.
        let entry = |message| {
            if world.strikes(world.rates.refusal) {
                return Outcome::Retry("internal error".into());
            }
            self.accept(message);
            Outcome::Sent
        };
        let outcomes = batch.iter().map(entry).collect();
        sleep(millis(10)).await;
        if world.strikes(world.rates.lost_reply) {
            vec![Outcome::Retry("reply lost".into()); batch.len()]
        } else {
            outcomes
        }
    }
}

#[async_trait]
impl Sink for Destination {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    async fn send(&self, batch: &[&Message]) -> Vec<Outcome> {
        spawn(self.clone().call(batch.iter().copied().cloned().collect()))
            .await
            .unwrap()
    }
}
