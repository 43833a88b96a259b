//! Bringing old payloads up to their current version as they are read.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Event, ReplayPhase, json};

type Convert = dyn Fn(&Event) -> Result<Vec<u8>, String> + Send + Sync;

#[derive(Clone)]
struct Step {
    entity_type: String,
    event_type: String,
    from: i64,
    convert: Arc<Convert>,
}

/// Steps that each turn one version of an event type's payload into the next.
///
/// Stored events stay as they are, so the steps run on every read.
///
/// ```
/// use foldstream_log::{Event, Sequence, Upcasters};
/// use serde_json::{Value, json};
///
/// let upcasters = Upcasters::new().with("parcel", "parcel:scanned", 1, |old: Value| {
///     json!({ "place": old["depot"] })
/// });
/// let old = Event::new("p-1", Sequence::new(1), "parcel", "parcel:scanned", r#"{"depot":"Hull"}"#);
/// let new = upcasters.apply(old)?;
/// assert_eq!((new.version, &*new.payload), (2, &br#"{"place":"Hull"}"#[..]));
/// # Ok::<(), foldstream_log::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Upcasters {
    steps: Arc<Vec<Step>>,
}

impl Upcasters {
    /// No steps: events pass unchanged.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the step from version `from` to the next, between any two serde types.
    /// It replaces an earlier step for the same types and version.
    #[must_use]
    pub fn with<Old: DeserializeOwned, New: Serialize>(
        self,
        entity_type: impl Into<String>,
        event_type: impl Into<String>,
        from: i64,
        convert: impl Fn(Old) -> New + Send + Sync + 'static,
    ) -> Self {
        self.with_bytes(entity_type, event_type, from, move |event| {
            let old = str::from_utf8(&event.payload).map_err(|error| error.to_string())?;
            let new = json::to_text(&convert(json::parse(old)?));
            new.map(String::into_bytes)
                .map_err(|error| json::describe(&error))
        })
    }

    /// Adds a step that sees the whole event, returns the new payload, and may fail.
    ///
    /// The reason that it gives becomes part of an error, which gets logged.
    #[must_use]
    pub fn with_bytes(
        mut self,
        entity_type: impl Into<String>,
        event_type: impl Into<String>,
        from: i64,
        convert: impl Fn(&Event) -> Result<Vec<u8>, String> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.steps).push(Step {
            entity_type: entity_type.into(),
            event_type: event_type.into(),
            from,
            convert: Arc::new(convert),
        });
        self
    }

    /// Runs every step that applies, in order of version.
    ///
    /// # Errors
    ///
    /// `Replay`, naming the event type and the version at which a step failed.
    pub fn apply(&self, mut event: Event) -> Result<Event, Error> {
        while let Some(step) = self.step_for(&event) {
            event.payload = (step.convert)(&event)
                .map_err(|why| event.replay_error(ReplayPhase::Upcast, why))?;
            event.version += 1;
        }
        Ok(event)
    }

    /// The entity type, the event type and the version that each step starts from.
    pub fn steps(&self) -> impl Iterator<Item = (&str, &str, i64)> {
        let steps = self.steps.iter();
        steps.map(|step| (&*step.entity_type, &*step.event_type, step.from))
    }

    fn step_for(&self, event: &Event) -> Option<&Step> {
        self.steps.iter().rfind(|step| {
            step.from == event.version
                && step.from < i64::MAX
                && step.event_type == event.event_type
                && step.entity_type == event.entity_type
        })
    }
}

impl fmt::Debug for Upcasters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.steps()).finish()
    }
}
