//! A domain whose events say outright which rows they address and how many effects they cause.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldstream_log::{DomainEvent, Event};
use foldstream_projection::{
    BoxError, Change, Consumer, EffectWindow, Placement, Projection, RowId, Source,
};
use serde::{Deserialize, Serialize};

pub const PLACEMENTS: [Placement; 2] = [Placement::InRow, Placement::PerStream];
/// While the [`Bug`] is in, this amount fails.
pub const FAILS: i64 = 666;
/// While the [`Bug`] is in, this amount panics.
pub const PANICS: i64 = 999;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Till {
    /// Adds to each row. A negative amount is rejected.
    #[serde(rename = "till:rang")]
    Rang {
        rows: Vec<String>,
        amount: i64,
        effects: usize,
    },
    #[serde(rename = "till:closed")]
    Closed { row: String },
}

impl DomainEvent for Till {
    const ENTITY_TYPE: &'static str = "till";
}

pub fn rang(row: &str, amount: i64) -> Till {
    ringing(row, amount, 0)
}

pub fn ringing(row: &str, amount: i64, effects: usize) -> Till {
    Till::Rang {
        rows: vec![row.into()],
        amount,
        effects,
    }
}

pub fn closed(row: &str) -> Till {
    Till::Closed { row: row.into() }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Takings {
    pub total: i64,
    pub last: i64,
}

/// A fault in the projection's code, which a test can deploy a fix for.
#[derive(Clone, Default)]
pub struct Bug {
    fixed: Arc<AtomicBool>,
}

impl Bug {
    pub fn fix(&self) {
        self.fixed.store(true, Ordering::Relaxed);
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed.load(Ordering::Relaxed)
    }

    fn evolve(&self, row: Option<Takings>, event: &Till) -> Result<Change<Takings>, BoxError> {
        let &Till::Rang {
            amount, effects, ..
        } = event
        else {
            return Ok(Change::remove());
        };
        match (amount, self.is_fixed()) {
            (FAILS, false) => return Err("the till jammed".into()),
            (PANICS, false) => panic!("the till caught fire"),
            (..0, _) => return Ok(Change::reject("no refunds")),
            _ => {}
        }
        let total = row.unwrap_or_default().total + amount;
        let change = Change::put(Takings {
            total,
            last: amount,
        });
        Ok((0..effects).fold(change, |change, _| {
            change.effect(&serde_json::json!({ "amount": amount }))
        }))
    }

    pub fn source(&self) -> Source<Takings> {
        let bug = self.clone();
        Source::keyed(rows_of, move |_, row, event, _| bug.evolve(row, event))
    }

    /// Version 1 of `takings`, without effects.
    pub fn quiet(&self, placement: Placement) -> Projection<Takings> {
        Projection::new("takings", 1)
            .placement(placement)
            .source(self.source())
    }

    /// Version 1 of `takings`, with effects for the destination `out`.
    pub fn loud(&self, placement: Placement) -> Projection<Takings> {
        self.quiet(placement).effects("out", EffectWindow::ALL)
    }
}

fn rows_of(event: &Till, _: &Event) -> Vec<String> {
    match event {
        Till::Rang { rows, .. } => rows.clone(),
        Till::Closed { row } => vec![row.clone()],
    }
}

pub fn takings() -> Consumer {
    row_id("any").consumer()
}

pub fn row_id(key: &str) -> RowId {
    RowId::new("takings", 1, key)
}
