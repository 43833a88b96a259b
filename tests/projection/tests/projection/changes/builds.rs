//! A bank's `balances`, as its first build has them and as later ones do.

use foldstream_log::{DomainEvent, Event};
use foldstream_projection::{
    Application, Change, Consumer, EffectWindow, Placement, Projection, Source,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::world::{World, key};

#[derive(Serialize, Deserialize)]
pub enum Early {
    #[serde(rename = "account:deposited")]
    Deposited { cents: i64 },
}

#[derive(Serialize, Deserialize)]
pub enum Account {
    #[serde(rename = "account:deposited")]
    Deposited { cents: i64 },
    #[serde(rename = "account:charged")]
    Charged { cents: i64 },
}

/// Addresses the row of the account `a`.
#[derive(Serialize, Deserialize)]
pub enum Card {
    #[serde(rename = "card:swiped")]
    Swiped { cents: i64 },
}

impl DomainEvent for Early {
    const ENTITY_TYPE: &'static str = "account";
}

impl DomainEvent for Account {
    const ENTITY_TYPE: &'static str = "account";
}

impl DomainEvent for Card {
    const ENTITY_TYPE: &'static str = "card";
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Balance {
    pub cents: i64,
}

fn add(row: Option<Balance>, change: i64) -> Change<Balance> {
    Change::put(Balance {
        cents: row.unwrap_or_default().cents + change,
    })
    .effect(&change)
}

pub fn deposits() -> Source<Balance> {
    Source::new(|row, Early::Deposited { cents }: &Early, _| Ok(add(row, *cents)))
}

pub fn deposits_and_charges() -> Source<Balance> {
    Source::new(|row, event: &Account, _| {
        Ok(match *event {
            Account::Deposited { cents } => add(row, cents),
            Account::Charged { cents } => add(row, -cents),
        })
    })
}

pub fn cards() -> Source<Balance> {
    Source::keyed(
        |_: &Card, _| ["a".to_owned()],
        |_, row, Card::Swiped { cents }: &Card, _| Ok(add(row, -cents)),
    )
}

pub fn balances(version: u32, window: EffectWindow) -> Projection<Balance> {
    Projection::new("balances", version)
        .source(deposits())
        .effects("out", window)
}

/// Version 1 with this source, and all effects.
pub fn folding(source: Source<Balance>, placement: Placement) -> Projection<Balance> {
    Projection::new("balances", 1)
        .placement(placement)
        .source(source)
        .effects("out", EffectWindow::ALL)
}

pub fn version(version: u32) -> Consumer {
    Consumer::Projection {
        name: "balances".into(),
        version,
    }
}

impl World {
    pub fn with<R>(&self, projections: impl IntoIterator<Item = Projection<R>>) -> Application {
        projections
            .into_iter()
            .fold(self.application(), Application::projector)
    }

    /// Appends one event, and gives it as a batch.
    pub async fn happen<E: DomainEvent>(&self, stream: &str, event: E) -> Vec<Event> {
        Vec::from_iter(self.append(stream, &[event]).await.pop())
    }

    pub async fn deposit(&self, cents: i64) -> Vec<Event> {
        self.happen("a", Account::Deposited { cents }).await
    }

    pub async fn charge(&self, cents: i64) -> Vec<Event> {
        self.happen("a", Account::Charged { cents }).await
    }

    pub async fn balance(&self, version: u32) -> Value {
        self.stored(key(&format!("row#balances#{version}#a"), "row"))
            .await
    }
}
