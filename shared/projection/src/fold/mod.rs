//! Folding events into rows. `step` decides, without I/O; the rest reads and writes for it.

mod draft;
mod examine;
mod fire;
mod input;
mod plan;
mod read;
mod refill;
mod refold;
mod step;
mod unread;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use jiff::Timestamp;

pub(crate) use self::draft::{Draft, Taken};
pub(crate) use self::fire::{CaughtUp, streams_of};
use crate::Destination;
use crate::catalog::{self, Fact, Permit};
use crate::definition::Definition;
use crate::format::outbox::Lease;
use crate::pass::{Pass, Scope};

/// All that a step depends on, apart from its rows and inputs.
#[derive(Clone, Copy)]
struct Rules<'a> {
    definition: &'a Definition,
    scope: Scope<'a>,
    destinations: &'a BTreeMap<String, Destination>,
    outbox_table: Option<&'a str>,
    /// `None` for a fold that is never stored.
    permit: Option<Permit<'a>>,
    /// Whether effects are caused at all, and if so, from which time on.
    live_from: Option<Option<Timestamp>>,
    now: Timestamp,
    /// For claiming outboxes, if their effects can be sent at once.
    lease: Option<Lease<'a>>,
    /// The most events to take.
    limit: usize,
}

/// A projection, in a pass.
pub(crate) struct Fold<'a> {
    pass: &'a Pass<'a>,
    definition: &'a Definition,
    rebuild: Option<Rebuild<'a>>,
}

/// For a fold in memory that is then stored: the catalog, and what it must be told first.
struct Rebuild<'a> {
    reading: &'a catalog::Reading,
    facts: Mutex<BTreeSet<Fact>>,
}

impl<'a> Fold<'a> {
    pub(crate) fn new(pass: &'a Pass<'a>, definition: &'a Definition) -> Self {
        Self {
            pass,
            definition,
            rebuild: None,
        }
    }

    fn permit<'b>(&'b self, reading: &'b catalog::Reading) -> Option<Permit<'b>> {
        self.pass
            .engine
            .catalog
            .permit(reading, &self.pass.consumer)
    }

    /// For a fold in memory, which causes no effects.
    fn rules<'b>(&'b self, scope: Scope<'b>) -> Rules<'b> {
        let engine = self.pass.engine;
        Rules {
            definition: self.definition,
            scope,
            destinations: &engine.application().destinations,
            outbox_table: engine.outbox_table.as_deref(),
            permit: self.rebuild.as_ref().and_then(|it| self.permit(it.reading)),
            live_from: None,
            now: engine.now(),
            lease: None,
            limit: usize::MAX,
        }
    }
}
