//! Three builds of one aggregate take turns on a stream. Each gets the state that its own replay
//! would give, or an error, and an error only after a compaction.

use std::sync::Arc;

use foldstream_log::{
    Aggregate, DomainEvent, EntityId, ErrorKind, EventLog, MemoryLog, Repository, SnapshotPolicy,
};
use serde::{Deserialize, Serialize};

use super::Rule;
use crate::world::{Sabotage, World, one_in};

#[derive(Serialize, Deserialize)]
enum Paid {
    #[serde(rename = "purse:paid")]
    In { amount: u32 },
}

impl DomainEvent for Paid {
    const ENTITY_TYPE: &'static str = "purse";
}

/// The second build adds `count`, and the third changes what `total` means.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Purse<const BUILD: u32> {
    total: u32,
    #[serde(default, skip_serializing_if = "Purse::<BUILD>::has_no_count")]
    count: u32,
}

impl<const BUILD: u32> Purse<BUILD> {
    fn has_no_count(_: &u32) -> bool {
        BUILD == 1
    }
}

impl<const BUILD: u32> Aggregate for Purse<BUILD> {
    type Event = Paid;
    type Command = u32;
    type Rejection = &'static str;

    const SNAPSHOT_VERSION: u32 = if BUILD == 3 { 2 } else { 1 };

    fn decide(&self, &amount: &u32) -> Result<Vec<Paid>, &'static str> {
        Ok(vec![Paid::In { amount }])
    }

    fn evolve(&mut self, Paid::In { amount }: &Paid) {
        self.total += amount * Self::SNAPSHOT_VERSION;
        self.count += u32::from(BUILD > 1);
    }
}

#[derive(Default)]
struct Stream {
    log: Arc<MemoryLog>,
    amounts: Vec<u32>,
    is_compacted: bool,
}

pub async fn run(world: &World) {
    let (mut stream, id) = (Stream::default(), EntityId::from("purse"));
    stream.log.initialize().await.unwrap();
    for _ in 0..10 {
        match fastrand::u8(..3) {
            0 => stream.pay::<1>(world, &id).await,
            1 => stream.pay::<2>(world, &id).await,
            _ => stream.pay::<3>(world, &id).await,
        }
        if let Some(snapshot) = stream
            .log
            .read_snapshot(&id)
            .await
            .unwrap()
            .filter(|_| one_in(12))
        {
            stream
                .log
                .compact(&id, snapshot.event_sequence)
                .await
                .unwrap();
            stream.is_compacted = true;
        }
    }
}

impl Stream {
    async fn pay<const BUILD: u32>(&mut self, world: &World, id: &EntityId) {
        let has_other_version = self.disguise::<BUILD>(world, id).await;
        let purses = Repository::<Purse<BUILD>>::new(self.log.clone())
            .with_snapshots(SnapshotPolicy::Every(2));
        if let Err(error) = purses.load(id).await {
            world.mark("snapshot could not be replaced");
            return world.demand(
                self.is_compacted && error.kind() == ErrorKind::Snapshot,
                "safe change",
                || error.to_string(),
            );
        }
        world.mark_if(has_other_version, "snapshot ignored");
        self.amounts.push(fastrand::u32(1..100));
        let state = purses
            .execute(id, self.amounts.last().unwrap())
            .await
            .unwrap()
            .state;
        let mut expected = Purse::default();
        self.amounts
            .iter()
            .for_each(|&amount| expected.evolve(&Paid::In { amount }));
        world.demand(state == expected, "safe change", || {
            format!("build {BUILD} has {state:?}, not {expected:?}")
        });
    }

    /// Under sabotage, makes the stored snapshot pass one of the reader's checks whatever it holds.
    /// Says whether it has another version than the reader's.
    async fn disguise<const BUILD: u32>(&self, world: &World, id: &EntityId) -> bool {
        let Some(mut snapshot) = self.log.read_snapshot(id).await.unwrap() else {
            return false;
        };
        let state = String::from_utf8(snapshot.state().unwrap().into()).unwrap();
        let stored = String::from_utf8_lossy(&snapshot.payload).replace(&state, "");
        let own = if BUILD == 3 {
            "foldstream-version:2:"
        } else {
            ""
        };
        let payload = match world.sabotage {
            Some(Sabotage::Without(Rule::SnapshotsHaveVersions)) => format!("{own}{state}"),
            Some(Sabotage::Without(Rule::SnapshotsMustRoundTrip)) => {
                let decoded: Purse<BUILD> = serde_json::from_str(&state).unwrap();
                format!("{stored}{}", serde_json::to_string(&decoded).unwrap())
            }
            _ => return stored != own,
        };
        (snapshot.payload, snapshot.counter) = (payload.into(), snapshot.counter + 1);
        self.log.write_snapshot(&snapshot).await.unwrap()
    }
}
