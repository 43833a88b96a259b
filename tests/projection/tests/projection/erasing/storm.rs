//! An erasure beside everything else that runs, which dies after each of its requests in turn.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use foldstream_projection::{Feed, Job, Start};

use super::mortal::Mortal;
use super::*;
use crate::changes::sweep;

/// What goes on beside the erasure. Each actor is a process of its own.
struct Storm<'a> {
    world: &'a World,
    seed: Cell<u64>,
    /// As they were first stored, which is how they are delivered.
    originals: RefCell<Vec<Event>>,
    is_over: Cell<bool>,
}

impl Storm<'_> {
    fn random(&self) -> fastrand::Rng {
        let mut random = fastrand::Rng::with_seed(self.seed.get());
        self.seed.set(random.u64(..));
        random.fork()
    }

    fn process(&self, requests: usize) -> (Engine, Arc<Mortal>) {
        let (mortal, now) = (
            Mortal::new(self.world, self.random().u64(..), requests),
            self.world.now(),
        );
        let builder = Engine::builder(club(self.world), mortal.clone(), mortal.clone());
        (builder.clock(move || now).build().unwrap(), mortal)
    }

    async fn write(&self) {
        let ((engine, mortal), mut random) = (self.process(usize::MAX), self.random());
        let members = engine.application().repository::<Card>(mortal.clone());
        for _ in 0..4 {
            let event = if random.u8(..4) == 0 {
                named(NAME)
            } else {
                Member::Visited
            };
            let sequence = members
                .execute("ada", &event)
                .await
                .unwrap()
                .position
                .sequence;
            let mut stored = self
                .world
                .log
                .read_all(Read::new("ada").through(sequence))
                .await
                .unwrap()
                .pop()
                .unwrap();
            stored.payload = NewEvent::encode(&event).unwrap().payload;
            self.originals.borrow_mut().push(stored);
            mortal.dawdle().await;
        }
    }

    async fn deliver(&self) {
        let ((engine, mortal), mut random) = (self.process(usize::MAX), self.random());
        while !self.is_over.get() {
            let mut batch = self.originals.borrow().clone();
            random.shuffle(&mut batch);
            batch.truncate(random.usize(1..4));
            acknowledged(engine.project(Feed::Projector, batch, ample()).await);
            mortal.dawdle().await;
        }
    }

    async fn backfill_and_rebuild(&self) {
        let ((engine, _), mut random) = (self.process(usize::MAX), self.random());
        while !self.is_over.get() {
            let (_, version) = random
                .choice(Vec::from_iter(engine.application().projections()))
                .unwrap();
            let job = Job::Backfill(version);
            engine.start_job(&job, 1, Start::Resume).await.unwrap();
            assert!(
                engine
                    .run_segment(&job, 0, None, ample())
                    .await
                    .unwrap()
                    .done
            );
            let row = random
                .choice([RowId::new("cards", 1, "ada"), RowId::new("teams", 1, "red")])
                .unwrap();
            engine.rebuild(&row, ample()).await.unwrap();
        }
    }

    /// `None` if it died.
    async fn erase(&self, requests: usize) -> Option<Erased> {
        let (engine, mortal) = self.process(requests);
        tokio::select! {
            biased;
            () = mortal.died.notified() => None,
            erased = erase(&engine, Erase::new("ada")) => Some(erased),
        }
    }
}

/// False if the first erasure needed fewer requests than it was to die after.
async fn weather(world: &World, seed: u64, requests: usize) -> bool {
    let engine = deployed(world, club(world)).await;
    let originals = RefCell::new(join(world, &engine).await);
    let storm = Storm {
        world,
        seed: seed.into(),
        originals,
        is_over: false.into(),
    };
    let erase_until_done = async {
        let first = storm.erase(requests).await;
        let died = first.is_none();
        let mut done = first.filter(|it| it.erasure.finished);
        for _ in 0..20 {
            if done.is_none() {
                // A claim that the dead process held runs out.
                sweep(world, &engine).await;
                done = storm
                    .erase(usize::MAX)
                    .await
                    .filter(|it| it.erasure.finished);
            }
        }
        storm.is_over.set(true);
        (died, done.expect("the erasure ends").erasure.through)
    };
    let ((died, through), ..) = tokio::join!(biased; erase_until_done, storm.write(), storm.deliver(), storm.deliver(), storm.backfill_and_rebuild());

    let originals = storm.originals.into_inner();
    let context = format!("seed {seed}, dying after {requests} requests");
    // A name that was given after the erasure is a new one.
    if originals.iter().any(|it| {
        it.entity_id.as_str() == "ada" && it.sequence > through && it.event_type == "member:named"
    }) {
        sweep(world, &engine).await;
        drop(
            erase(&engine, Erase::new("ada"))
                .await
                .complete()
                .expect(&context),
        );
    }
    assert_eq!(holding(world, NAME).await, [""; 0], "{context}");
    deliver(&engine, &originals).await;
    assert_eq!(sweep(world, &engine).await, []);
    assert_eq!(holding(world, NAME).await, [""; 0], "{context}");
    for (_, version) in engine.application().projections() {
        assert_eq!(findings(&engine, &version).await, [""; 0], "{context}");
    }
    let caused = BTreeSet::from_iter(world.sent().into_iter().map(|it| (it.row, it.position)));
    assert_eq!(
        (caused.len(), card(world, "bob").await.name),
        (originals.len(), "Bob".into()),
        "{context}"
    );
    died
}

#[tokio::test(start_paused = true)]
async fn it_erases_under_live_traffic_after_a_crash_at_any_request() {
    let seeds = std::env::var("FOLDSTREAM_ERASURE_SEEDS").map_or(1, |it| it.parse().unwrap());
    for seed in 0..seeds {
        let mut requests = 1;
        while weather(&World::memory(), seed * 1_000 + requests as u64, requests).await {
            requests += 1;
        }
        assert!(requests > 50, "{requests}");
    }
}

#[tokio::test]
async fn it_does_on_dynamodb_too() {
    for requests in (5..80).step_by(12) {
        assert!(weather(&World::dynamo().await, requests as u64, requests).await || requests > 50);
    }
}
