//! What a reaction takes over from the event that caused it.

use crate::{Event, Metadata};

/// The metadata extension that counts the reactions which led to an event.
const DEPTH: &str = "foldstream.depth";
/// Extensions with these prefixes describe one event, and not the work that it belongs to.
const OWN_PREFIXES: [&str; 2] = ["evt.", "foldstream."];

impl Metadata {
    /// Metadata for the events that `cause` leads to: its id as their `causation_id`, its trace, the
    /// application's extensions, and a [depth](Self::depth) of one more.
    ///
    /// The time and the commit id are left for the commit to fill. A copy of the cause's own would
    /// date the new events back, perhaps to before an effect window.
    pub fn caused_by(cause: &Event) -> Self {
        let mut extensions = cause.metadata.extensions.clone();
        extensions.retain(|key, _| !OWN_PREFIXES.iter().any(|prefix| key.starts_with(prefix)));
        let depth = cause.metadata.depth().saturating_add(1);
        extensions.insert(DEPTH.to_owned(), depth.to_string());
        Self {
            causation_id: Some(cause.position().to_string()),
            trace: cause.metadata.trace.clone(),
            extensions,
            ..Self::default()
        }
    }

    /// How many reactions in a row led to the event. 0 for one that came from outside.
    pub fn depth(&self) -> u32 {
        let text = self.extensions.get(DEPTH);
        text.and_then(|it| it.parse().ok()).unwrap_or(0)
    }
}
