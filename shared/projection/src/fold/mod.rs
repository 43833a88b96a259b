//! Folding events into rows. `step` decides, without I/O; the rest reads and writes for it.

mod draft;
mod input;
mod plan;
mod read;
mod refold;
mod step;
mod work;

use std::collections::BTreeMap;

use jiff::Timestamp;

pub(crate) use self::draft::Draft;
use crate::definition::Definition;
use crate::pass::{Pass, Scope};
use crate::{Destination, EffectWindow};

/// All that a step depends on, apart from its rows and inputs.
#[derive(Clone, Copy)]
struct Rules<'a> {
    definition: &'a Definition,
    scope: Scope<'a>,
    destinations: &'a BTreeMap<String, Destination>,
    outbox_table: Option<&'a str>,
    /// The events whose effects are kept; `None` mutes all.
    window: Option<EffectWindow>,
    now: Timestamp,
    /// The most events to take.
    limit: usize,
}

/// A projection, in a pass.
pub(crate) struct Fold<'a> {
    pass: &'a Pass<'a>,
    definition: &'a Definition,
}

impl<'a> Fold<'a> {
    pub(crate) fn new(pass: &'a Pass<'a>, definition: &'a Definition) -> Self {
        Self { pass, definition }
    }

    fn rules<'b>(&'b self, scope: Scope<'b>) -> Rules<'b> {
        let (engine, effects) = (self.pass.engine, self.definition.effects.as_ref());
        Rules {
            definition: self.definition,
            scope,
            destinations: &engine.application().destinations,
            outbox_table: engine.outbox_table.as_deref(),
            window: effects.map(|(_, window)| window.not_before(engine.live_from)),
            now: engine.now(),
            limit: usize::MAX,
        }
    }
}
