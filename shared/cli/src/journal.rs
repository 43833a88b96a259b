//! The engine's log. It is the only trace of a rejected event or a failed attempt at an effect.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::mpsc::{Receiver, Sender, channel};

use foldstream_log::failure::PrintableLines;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

/// The fields of one line of the log.
#[derive(Default)]
pub(crate) struct LogLine(BTreeMap<&'static str, String>);

impl LogLine {
    pub fn get(&self, field: &str) -> String {
        self.0.get(field).cloned().unwrap_or_default()
    }
}

impl Visit for LogLine {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.0.insert(field.name(), format!("{value:?}"));
    }
}

/// Keeps the log's lines until it is dropped.
pub(crate) struct Journal(Receiver<LogLine>);

impl Journal {
    /// Becomes the process's logger, unless the application has installed its own.
    pub fn install(verbose: bool) -> Self {
        let (sender, receiver) = channel();
        let format = tracing_subscriber::fmt::layer()
            .without_time()
            .with_ansi(false)
            .with_target(false);
        let shown = verbose.then(|| format.with_writer(|| PrintableLines(std::io::stderr())));
        // Only our own crates: the SDK and the embedded database log payloads.
        let ours = Targets::new().with_target("foldstream", LevelFilter::DEBUG);
        let logger = tracing_subscriber::registry().with(Collector(sender));
        let _ = logger.with(shown).with(ours).try_init();
        Self(receiver)
    }

    /// The lines since the last call. Long work must take them, or they pile up.
    pub fn take(&self) -> impl Iterator<Item = LogLine> {
        self.0.try_iter()
    }

    pub fn entries(self) -> Vec<LogLine> {
        self.0.try_iter().collect()
    }
}

struct Collector(Sender<LogLine>);

impl<S: Subscriber> Layer<S> for Collector {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut entry = LogLine::default();
        event.record(&mut entry);
        let _ = self.0.send(entry);
    }
}
