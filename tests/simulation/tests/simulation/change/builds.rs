//! The builds of one projection, `ledger`, and how a user changes one into the next.

use std::collections::BTreeMap;

use foldstream_log::{DomainEvent, Event};
use foldstream_projection::store::Key;
use foldstream_projection::{
    Adoption, Application, Change, EffectWindow, IndexKey, Placement, Projection, Slot, Source,
};
use jiff::{SignedDuration, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::world::one_in;

pub const OPENED: &str = "account:opened";
pub const REFUNDED: &str = "account:refunded";
pub const SWIPED: &str = "card:swiped";

/// Every event's payload. No two events have the same token, even across a restore.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub row: String,
    pub token: u32,
}

#[derive(Serialize, Deserialize)]
enum Account {
    #[serde(rename = "account:opened")]
    Opened(Entry),
}

#[derive(Serialize, Deserialize)]
enum AccountWithRefunds {
    #[serde(rename = "account:opened")]
    Opened(Entry),
    #[serde(rename = "account:refunded")]
    Refunded(Entry),
}

#[derive(Serialize, Deserialize)]
enum Card {
    #[serde(rename = "card:swiped")]
    Swiped(Entry),
}

impl DomainEvent for Account {
    const ENTITY_TYPE: &'static str = "account";
}

impl DomainEvent for AccountWithRefunds {
    const ENTITY_TYPE: &'static str = "account";
}

impl DomainEvent for Card {
    const ENTITY_TYPE: &'static str = "card";
}

pub fn entry(event: &Event) -> Entry {
    serde_json::from_slice(&event.payload).unwrap()
}

/// The tokens folded, by stream.
pub type Seen = BTreeMap<String, Vec<u32>>;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Narrow {
    seen: Seen,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Wide {
    seen: Seen,
    #[serde(default)]
    extra: u32,
}

trait Ledger: Clone + Default + Serialize + DeserializeOwned + Send + Sync + 'static {
    fn open(&mut self) -> &mut Seen;

    fn count(&self) -> usize {
        self.clone().open().values().flatten().count()
    }
}

impl Ledger for Narrow {
    fn open(&mut self) -> &mut Seen {
        &mut self.seen
    }
}

impl Ledger for Wide {
    fn open(&mut self) -> &mut Seen {
        self.extra = 1;
        &mut self.seen
    }
}

fn source<R: Ledger, E: DomainEvent>() -> Source<R> {
    Source::keyed(
        |_: &E, cause: &Event| [entry(cause).row],
        |_, row: Option<R>, _, cause| {
            let (mut row, token) = (row.unwrap_or_default(), entry(cause).token);
            row.open()
                .entry(cause.entity_id.to_string())
                .or_default()
                .push(token);
            Ok(Change::put(row).effect(&token))
        },
    )
}

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub version: u32,
    pub placement: Placement,
    pub is_adopted: bool,
    pub has_refunds: bool,
    pub has_cards: bool,
    pub is_wide: bool,
    pub has_index: bool,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl Spec {
    pub fn first() -> Self {
        Self {
            version: 1,
            placement: some_placement(),
            is_adopted: one_in(5),
            has_refunds: one_in(4),
            has_cards: one_in(4),
            is_wide: one_in(4),
            has_index: one_in(4),
            since: None,
            until: None,
        }
    }

    pub fn folds(&self, event: &Event) -> bool {
        match event.event_type.as_str() {
            REFUNDED => self.has_refunds,
            SWIPED => self.has_cards,
            _ => true,
        }
    }

    pub fn row_key(&self, row: &str) -> Key {
        match self.is_adopted {
            true => adopted_key(row),
            false => Key::new("pk", format!("row#ledger#{}#{row}", self.version)).sort("sk", "row"),
        }
    }

    fn projection<R: Ledger>(&self) -> Projection<R> {
        let window = match (self.since, self.until) {
            (None, None) => EffectWindow::ALL,
            (Some(since), None) => EffectWindow::since(since),
            (None, Some(until)) => EffectWindow::until(until),
            (Some(since), Some(until)) => EffectWindow::between(since, until),
        };
        let accounts = if self.has_refunds {
            source::<R, AccountWithRefunds>()
        } else {
            source::<R, Account>()
        };
        let mut projection = Projection::new("ledger", self.version)
            .placement(self.placement)
            .source(accounts)
            .effects("out", window);
        if self.has_cards {
            projection = projection.source(source::<R, Card>());
        }
        if self.has_index {
            projection = projection.index("all", Slot::First, |row: &R| {
                Some(IndexKey::new("all", row.count().to_string()))
            });
        }
        if self.is_adopted {
            projection = projection.adopt(Adoption::new(adopted_key));
        }
        projection
    }

    pub fn add_to(&self, application: Application) -> Application {
        match self.is_wide {
            true => application.projector(self.projection::<Wide>()),
            false => application.projector(self.projection::<Narrow>()),
        }
    }
}

fn adopted_key(row: &str) -> Key {
    Key::new("pk", format!("legacy#{row}")).sort("sk", "row")
}

fn some_placement() -> Placement {
    if one_in(3) {
        Placement::PerStream
    } else {
        Placement::InRow
    }
}

/// A build's versions, the oldest first.
pub type Build = Vec<Spec>;

/// One ordinary change, right or wrong. `unused` is a version that no build has had.
pub fn change(build: &Build, unused: u32, now: Timestamp) -> Build {
    let mut build = build.clone();
    let (any, last) = (fastrand::usize(..build.len()), build.len() - 1);
    let cut_over = Timestamp::from_second(now.as_second()).unwrap()
        + SignedDuration::from_secs(fastrand::i64(-60..=400));
    let mut next = Spec {
        version: unused,
        is_adopted: build[last].is_adopted && fastrand::bool(),
        ..build[last].clone()
    };
    if !next.is_adopted {
        next.placement = some_placement();
    }
    match fastrand::u8(..12) {
        0 | 1 => build[any].has_refunds ^= true,
        2 => build[any].has_cards ^= true,
        3 => build[any].is_wide ^= true,
        4 => build[any].has_index ^= true,
        // The number is raised, and all else stays.
        5 => build[last] = next,
        6 => build[last].until = Some(cut_over).filter(|it| Some(*it) > build[last].since),
        7 | 8 if last > 0 => drop(build.remove(if one_in(4) { any } else { 0 })),
        9 if last > 0 && Some(cut_over) > build[last - 1].since => {
            (build[last - 1].until, build[last].since, build[last].until) =
                (Some(cut_over), Some(cut_over), None);
        }
        _ if Some(cut_over) > build[last].since => {
            (build[last].until, next.since, next.until) = (Some(cut_over), Some(cut_over), None);
            build.push(next);
        }
        _ => {}
    }
    build
}
