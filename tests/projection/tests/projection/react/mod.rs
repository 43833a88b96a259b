//! Timers, processes, and handlers with their surroundings.

mod changes;
mod handlers;
mod manual;
mod processes;
mod timers;
mod upcasters;

use foldstream_log::{DomainEvent, Event};
use foldstream_projection::{Change, EffectWindow, Engine, Projection, Source, Timer, Timestamp};
use serde::{Deserialize, Serialize};

use crate::world::{HOUR, World, acknowledged, ample};

#[derive(Clone, Serialize, Deserialize)]
enum Loan {
    /// It must be back at each of these times.
    Due(Vec<Timestamp>),
    Noted,
    Returned,
}

impl DomainEvent for Loan {
    const ENTITY_TYPE: &'static str = "loan";
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Row {
    times: Vec<Timestamp>,
}

fn evolve(row: Option<Row>, event: &Loan) -> Change<Row> {
    match event {
        Loan::Due(times) => Change::put(Row {
            times: times.clone(),
        }),
        Loan::Noted => Change::put(row.unwrap_or_default()),
        Loan::Returned => Change::remove(),
    }
}

fn untimed(version: u32, window: EffectWindow) -> Projection<Row> {
    let source = Source::new(|row, event: &Loan, _: &Event| Ok(evolve(row, event)));
    Projection::new("loans", version)
        .source(source)
        .effects("out", window)
}

fn timed(projection: Projection<Row>) -> Projection<Row> {
    projection.timer("remind", "out", |row: &Row| {
        Vec::from_iter(row.times.iter().map(|it| Timer::new(*it, it)))
    })
}

fn loans() -> Projection<Row> {
    timed(untimed(1, EffectWindow::ALL))
}

impl World {
    fn in_hours(&self, hours: i32) -> Timestamp {
        self.now() + jiff::SignedDuration::from_hours(hours.into())
    }

    /// Lets hours pass and sweeps. Gives the number of timers that fired.
    async fn sweep_after(&self, engine: &Engine, hours: u32) -> u64 {
        self.wait(HOUR * hours);
        acknowledged(engine.sweep(ample()).await)
            .counts
            .timers_fired
    }

    /// The times of the reminders that were sent.
    fn reminded(&self) -> Vec<Timestamp> {
        self.sent().iter().map(|it| it.decode().unwrap()).collect()
    }
}
