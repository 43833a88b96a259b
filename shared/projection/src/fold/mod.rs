//! Folding events into rows. `step` decides, without I/O; the rest reads and writes for it.

mod input;
mod plan;
mod refold;
mod step;
mod work;

use self::step::Rules;
use crate::definition::Definition;
use crate::pass::{Pass, Scope};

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
