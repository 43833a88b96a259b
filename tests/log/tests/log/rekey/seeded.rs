//! A rekey among racing writers, snapshot writes and a live projection, which dies after its first
//! request on one stream, after its second on the next, and so on through the move and the delete.
//!
//! The seed decides what each party does and when. The order in which the server takes their
//! requests still varies from run to run.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use fastrand::Rng;
use foldstream_log::ErrorKind::Duplicate;
use foldstream_log::rekey::Conflict;
use foldstream_log::{CommandError, Metadata, Once, Read, Repository};
use foldstream_projection::store::MemoryViews;
use foldstream_projection::{Application, Change, Engine, Feed, Projection, Rows, Source};
use serde::{Deserialize, Serialize};

use super::*;
use crate::sample::*;

/// The amounts of a stream's deposits, in order. No two deposits have the same.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Statement {
    amounts: Vec<i64>,
}

fn statements() -> Projection<Statement> {
    Projection::new("statements", 1).source(Source::new(|row: Option<Statement>, event, _| {
        let mut row = row.unwrap_or_default();
        if let AccountEvent::Deposited { cents } = event {
            row.amounts.push(*cents);
        }
        Ok(Change::put(row))
    }))
}

struct World {
    tables: Tables,
    random: RefCell<Rng>,
    views: Arc<MemoryViews>,
    pollers: RefCell<Vec<StreamPoller>>,
    /// The id of every event that a trigger has passed on.
    triggered: RefCell<Vec<String>>,
    /// Events that have been triggered, and are still on their way to the projection.
    late: RefCell<Vec<Event>>,
    amounts: Cell<i64>,
    /// The sequence, amount and command of each deposit that was acknowledged in this stream.
    acknowledged: RefCell<Vec<(i64, i64, String)>>,
}

impl World {
    fn below(&self, limit: u64) -> u64 {
        self.random.borrow_mut().u64(..limit)
    }

    async fn dawdle(&self) {
        tokio::time::sleep(Duration::from_millis(self.below(60))).await;
    }

    fn accounts(log: DynamoLog) -> Repository<Account> {
        Repository::new(Arc::new(log)).with_retry(PERSISTENT)
    }

    async fn deposit(&self, log: DynamoLog, id: &str, events: u64) {
        let first = self.amounts.replace(self.amounts.get() + 10);
        let amounts = Vec::from_iter((first..).take(events as usize));
        let (command, name) = (Command::Deposit(amounts.clone()), format!("c{first}"));
        let (accounts, metadata) = (Self::accounts(log), Metadata::default());
        let done = accounts
            .execute_once(id, &command, &metadata, &Once::new(&name))
            .await;
        let sequences = done.unwrap().position.sequence.get() - events as i64 + 1..;
        let deposits = sequences
            .zip(amounts)
            .map(|(at, cents)| (at, cents, name.clone()));
        self.acknowledged.borrow_mut().extend(deposits);
        if events == 0 {
            self.acknowledged.borrow_mut().push((0, 0, name));
        }
    }

    async fn write(&self, id: &str, open: impl Fn() -> DynamoLog) {
        for _ in 0..3 {
            self.dawdle().await;
            self.deposit(open(), id, self.below(3)).await;
        }
    }

    async fn take_snapshots(&self, id: &str) {
        for _ in 0..2 {
            self.dawdle().await;
            let accounts = Self::accounts(self.tables.source());
            accounts
                .save_snapshot(&mut accounts.load(id).await.unwrap())
                .await
                .unwrap();
        }
    }

    /// Delivers some of what is due, shuffled, so that the rest must be read from the log.
    async fn project(&self, everything: bool) {
        let new = Vec::from_iter(self.pollers.borrow_mut().iter_mut().flat_map(triggered));
        self.triggered
            .borrow_mut()
            .extend(new.iter().map(|event| event.id.clone()));
        let mut events = [self.late.take(), new].concat();
        self.random.borrow_mut().shuffle(&mut events);
        if !everything {
            self.late.replace(events.split_off(events.len() / 2));
        }
        let application = Application::new().projector(statements());
        let engine = Engine::builder(
            application,
            Arc::new(self.tables.source()),
            self.views.clone(),
        );
        let deadline = tokio::time::Instant::now() + Duration::from_secs(60);
        let report = engine
            .build()
            .unwrap()
            .project(Feed::Projector, events, deadline)
            .await;
        assert!(
            report.unfinished.is_empty() && report.parked.is_empty(),
            "{report:?}"
        );
    }

    /// Whether the first run died.
    async fn rekey(&self, id: &str, requests: usize) -> bool {
        let run = async |rekey: Rekey| {
            while rekey.move_stream(&id.into()).await? == Outcome::Conflict(Conflict::Contended) {}
            rekey.delete_source(&id.into()).await
        };
        let died = self.tables.crashing(requests, run).await.is_none();
        self.dawdle().await;
        let outcome = run(self.tables.rekey()).await.unwrap();
        assert!(
            matches!(outcome, Outcome::Done { .. } | Outcome::AlreadyDone),
            "{outcome:?}"
        );
        died
    }

    /// Each acknowledged event is in the target once, was triggered once and was folded once.
    async fn check(&self, id: &str) {
        let (mut acknowledged, target) = (self.acknowledged.take(), self.tables.target());
        for (_, _, command) in &acknowledged {
            assert!(
                target
                    .find_command(&id.into(), command)
                    .await
                    .unwrap()
                    .is_some()
            );
        }
        let (accounts, once) = (
            Self::accounts(self.tables.source()),
            Once::new(&acknowledged[0].2),
        );
        let (command, metadata) = (Command::Deposit(vec![1]), Metadata::default());
        let repeat = accounts.execute_once(id, &command, &metadata, &once).await;
        assert!(matches!(repeat, Err(CommandError::Log(error)) if error.kind() == Duplicate));

        acknowledged.retain(|(sequence, ..)| *sequence > 0);
        acknowledged.sort();
        let events = target.read_all(Read::new(id)).await.unwrap();
        let found = events
            .iter()
            .map(|it| (it.sequence.get(), it.decode().unwrap().unwrap()));
        let expected = acknowledged
            .iter()
            .map(|&(at, cents, _)| (at, AccountEvent::Deposited { cents }));
        assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));

        let amounts = Vec::from_iter(acknowledged.iter().map(|(_, cents, _)| *cents));
        assert_eq!(
            accounts.load(id).await.unwrap().state.cents,
            amounts.iter().sum::<i64>()
        );
        let row = Rows::new(statements(), self.views.clone())
            .get(id)
            .await
            .unwrap();
        assert_eq!(row.unwrap().row.amounts, amounts);
        let (mut triggered, mut ids) = (
            self.triggered.take(),
            Vec::from_iter(events.into_iter().map(|it| it.id)),
        );
        triggered.sort();
        ids.sort();
        assert_eq!(triggered, ids);
    }
}

async fn run(seed: u64, to: KeySpace) {
    let tables = Tables::moving_to(to).await;
    tables.rekey().prepare().await.unwrap();
    let mut names = vec![TABLE, tables.to.table()];
    names.dedup();
    let world = World {
        pollers: RefCell::new(names.into_iter().map(|name| tables.poller(name)).collect()),
        tables,
        random: Rng::with_seed(seed).into(),
        views: Arc::new(MemoryViews::new()),
        triggered: RefCell::default(),
        late: RefCell::default(),
        amounts: Cell::new(1),
        acknowledged: RefCell::default(),
    };
    let (tables, mut streams) = (&world.tables, 0);
    loop {
        streams += 1;
        let id = &format!("account-{streams}");
        world.deposit(tables.source(), id, 1 + world.below(6)).await;
        let project = async {
            for _ in 0..3 {
                world.dawdle().await;
                world.project(false).await;
            }
        };
        let (died, ..) = tokio::join!(
            world.rekey(id, streams),
            world.write(id, || tables.log.clone()),
            world.write(id, || tables.source()),
            world.take_snapshots(id),
            project,
        );
        world.deposit(tables.source(), id, 1).await;
        world.project(true).await;
        world.check(id).await;
        if !died {
            break;
        }
    }

    // A move and its delete take more requests than this even when nobody gets in the way.
    assert!(streams > 20, "{streams}");
    assert_eq!(listed(&tables.source()).await.len(), streams);
    for item in tables.items(TABLE).await {
        let pk = item["pk"]["S"].as_str().unwrap();
        let is_marker = pk.starts_with("SYSTEM#COMMANDS#");
        assert!(
            !is_marker && (pk.starts_with("SYSTEM#") || item["sk"]["N"] == "-1"),
            "{item}"
        );
    }
}

fn seed() -> u64 {
    std::env::var("FOLDSTREAM_REKEY_SEED").map_or(7, |seed| seed.parse().unwrap())
}

#[tokio::test]
async fn every_acknowledged_event_ends_up_once_in_another_table() {
    run(seed(), KeySpace::new(TARGET)).await;
}

#[tokio::test]
async fn every_acknowledged_event_ends_up_once_under_a_prefix() {
    run(seed(), KeySpace::new(TABLE).with_prefix("tenant").unwrap()).await;
}
