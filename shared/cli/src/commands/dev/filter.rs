//! Which of the things that happen are shown.

use foldstream_local::{Accepted, Happening};
use foldstream_projection::Application;

use crate::error::Result;
use crate::journal::LogLine;
use crate::report::attribute;

#[derive(clap::Args)]
pub(super) struct Filter {
    /// Show only what concerns this stream; may be repeated
    #[arg(long = "stream", value_name = "ID")]
    streams: Vec<String>,
    /// Show only what concerns this projection, in any version; may be repeated
    #[arg(long = "projection", value_name = "NAME")]
    projections: Vec<String>,
}

/// What a line concerns. `None` if it does not tell, and such a line is shown: it may be a failure.
type Names = Option<Vec<String>>;

/// The stream in an event's id.
fn stream_of(event_id: &str) -> Names {
    event_id
        .rsplit_once(':')
        .map(|(stream, _)| vec![stream.to_owned()])
}

/// The name at the start of a version, a row or an effect's group.
fn projection_of(text: &str) -> Names {
    text.split_once(['@', '#'])
        .map(|(name, _)| vec![name.to_owned()])
}

fn of_effect(message: &Accepted) -> (Names, Names) {
    (
        stream_of(&attribute(message, "eventId")),
        message.group.as_deref().and_then(projection_of),
    )
}

impl Filter {
    /// A misspelt name would show nothing.
    pub fn check(&mut self, application: &Application) -> Result<()> {
        for name in &mut self.projections {
            let versions = application.projections().map(|(_, it)| it.to_string());
            let known = versions
                .filter_map(|it| projection_of(&it))
                .flatten()
                .any(|it| it == *name);
            if !known {
                *name = projection_of(&application.find(name)?.to_string())
                    .unwrap_or_default()
                    .concat();
            }
        }
        Ok(())
    }

    fn admits(&self, (streams, projections): (Names, Names)) -> bool {
        let matches = |wanted: &[String], names: Names| {
            wanted.is_empty()
                || names.is_none_or(|names| names.iter().any(|it| wanted.contains(it)))
        };
        matches(&self.streams, streams) && matches(&self.projections, projections)
    }

    pub fn shows(&self, happening: &Happening, application: &Application) -> bool {
        self.admits(match happening {
            Happening::Event(event) => {
                let folding = application
                    .projections()
                    .filter(|(_, it)| application.folds(it, &event.entity_type));
                let names = folding
                    .filter_map(|(_, it)| projection_of(&it.to_string()))
                    .flatten();
                (stream_of(&event.id), Some(names.collect()))
            }
            Happening::Envelope(message) => (
                message.json()["id"].as_str().and_then(stream_of),
                Some(Vec::new()),
            ),
            Happening::Row(row) => (
                Some(row.streams.clone()).filter(|it| !it.is_empty()),
                Some(vec![row.id.projection.clone()]),
            ),
            Happening::Effect(_, message) => of_effect(message),
            Happening::Handled(effect) => (
                stream_of(&effect.event_id),
                Some(vec![effect.row.projection.clone()]),
            ),
            Happening::Parked {
                consumer, stream, ..
            }
            | Happening::Healed {
                consumer, stream, ..
            } => (Some(vec![stream.clone()]), projection_of(consumer)),
            Happening::Chaos { events, .. } => (
                Some(
                    events
                        .iter()
                        .filter_map(|it| stream_of(it))
                        .flatten()
                        .collect(),
                ),
                None,
            ),
            _ => (None, None),
        })
    }

    pub fn shows_logged(&self, line: &LogLine) -> bool {
        let named = Some(vec![line.get("stream")]).filter(|it| !it[0].is_empty());
        let projection =
            projection_of(&line.get("projection")).or_else(|| projection_of(&line.get("row")));
        self.admits((named.or_else(|| stream_of(&line.get("event"))), projection))
    }
}
