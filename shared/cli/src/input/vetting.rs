//! Holding a file's events against those that the application knows.

use std::collections::{BTreeMap, BTreeSet};

use foldstream_log::Event;
use foldstream_projection::{Application, KnownEvents};

use crate::output::{count, shortened};

/// Types come from the file, so neither their number nor their length may decide the memory.
const MAX_KINDS: usize = 1_000;
const MAX_NAME_BYTES: usize = 100;
const MAX_LISTED: usize = 15;
/// As many edits as a slip of the hand makes.
const NEAR: usize = 2;

pub(crate) struct Vetting<'a> {
    known: KnownEvents<'a>,
    /// By entity type and event type: the first line, and how many there are.
    unknown: BTreeMap<(String, String), (usize, u64)>,
    uncounted: u64,
}

impl<'a> Vetting<'a> {
    pub fn new(application: &'a Application) -> Self {
        Self {
            known: KnownEvents::of(application),
            unknown: BTreeMap::new(),
            uncounted: 0,
        }
    }

    /// Takes note of an event of an unknown type. The error says why a known one does not decode.
    pub fn take(&mut self, line: usize, event: &Event) -> Result<(), String> {
        if !self.known.check(event)? {
            let name = |name| shortened(name, MAX_NAME_BYTES);
            let kind = (name(&event.entity_type), name(&event.event_type));
            match self.unknown.len() < MAX_KINDS || self.unknown.contains_key(&kind) {
                true => self.unknown.entry(kind).or_insert((line, 0)).1 += 1,
                false => self.uncounted += 1,
            }
        }
        Ok(())
    }

    /// A sentence for each unknown type, or only for those that look like a slip.
    pub fn warnings(&self, file: &str, only_slips: bool) -> Vec<String> {
        let known = self.known.types();
        let mut kinds = Vec::from_iter(&self.unknown);
        kinds.sort_by_key(|(_, (line, _))| *line);
        let mut warnings = Vec::new();
        for ((entity_type, event_type), (line, events)) in kinds {
            let nearest = nearest(&known, entity_type, event_type);
            if only_slips && !nearest.is_some_and(|(_, is_slip)| is_slip) {
                continue;
            }
            let hint = nearest
                .map(|((entity, name), _)| format!("; the nearest is {name:?} of {entity:?}"));
            warnings.push(format!(
                "{file}, line {line}: the application does not know {event_type:?} of {entity_type:?} ({}){}",
                count(*events, "event"),
                hint.unwrap_or_default()
            ));
        }
        if warnings.len() > MAX_LISTED || self.uncounted > 0 {
            warnings.truncate(MAX_LISTED);
            warnings.push(format!(
                "{file} has more types that the application does not know"
            ));
        }
        warnings
    }
}

type Kind = (&'static str, &'static str);

/// The known type that is most like this one, and whether a slip would explain the difference.
fn nearest(known: &BTreeSet<Kind>, entity_type: &str, event_type: &str) -> Option<(Kind, bool)> {
    let edits = |a: &str, b: &str| strsim::osa_distance(&a.to_lowercase(), &b.to_lowercase());
    let distance = |(entity, name): Kind| {
        // "placed" for "order:placed".
        let bare = name.rsplit_once(':').map_or(name, |(_, bare)| bare);
        (
            edits(name, event_type).min(edits(bare, event_type) + 1),
            edits(entity, entity_type),
        )
    };
    let (kind, (name, entity)) = known
        .iter()
        .map(|it| (*it, distance(*it)))
        .min_by_key(|(_, (name, entity))| 2 * name + entity)?;
    Some((kind, name == 0 || (name <= NEAR && entity <= NEAR)))
}
