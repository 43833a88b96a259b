//! One JSON object a line, and never a payload.

use foldstream_log::failure::PrintableLines;
use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{Config, Error};

/// Below `WARN` these crates log requests, responses and the raw event. Targets match by prefix.
const QUOTE_PAYLOADS: [&str; 6] = [
    "aws_",
    "lambda_runtime",
    "hyper",
    "h2",
    "rustls",
    "tokio_postgres",
];

/// Installs the logger and the panic hook. With a wrong level it still does, so that the error
/// can be logged.
pub(crate) fn install(config: &Config) -> Result<(), Error> {
    let level = level(config);
    // CloudWatch stamps each line itself.
    let format = tracing_subscriber::fmt::layer()
        .json()
        .flatten_event(true)
        .with_current_span(false)
        .without_time()
        .with_writer(|| PrintableLines(std::io::stdout()));
    let targets = targets(*level.as_ref().unwrap_or(&LevelFilter::INFO));
    // An application that installed its own subscriber keeps it.
    let _ = tracing_subscriber::registry()
        .with(targets)
        .with(format)
        .try_init();

    // A panic's message often quotes the value that caused it, so only the place is logged.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(
            location = panic.location().map(tracing::field::display),
            "panicked"
        );
    }));
    level.map(drop)
}

fn level(config: &Config) -> Result<LevelFilter, Error> {
    let read = |name| {
        config.parsed(
            name,
            "one of trace, debug, info, warn, error and off",
            |text| {
                // Lambda's logging controls have one level more than `tracing`.
                if text.eq_ignore_ascii_case("fatal") {
                    Some(LevelFilter::ERROR)
                } else {
                    text.parse().ok()
                }
            },
        )
    };
    match read("LOG_LEVEL")? {
        Some(level) => Ok(level),
        None => Ok(read("AWS_LAMBDA_LOG_LEVEL")?.unwrap_or(LevelFilter::INFO)),
    }
}

fn targets(level: LevelFilter) -> Targets {
    let capped = level.min(Level::WARN.into());
    Targets::new()
        .with_default(level)
        .with_targets(QUOTE_PAYLOADS.map(|target| (target, capped)))
        // Only the span that puts the request id on every line.
        .with_target("lambda_runtime::layers::trace", Level::INFO)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_level_switches_on_the_logging_of_payloads() {
        let targets = targets(LevelFilter::TRACE);
        assert!(targets.would_enable("foldstream_lambda::publisher", &Level::TRACE));
        for target in [
            "lambda_runtime::layers::api_response",
            "aws_smithy_runtime::client",
            "tokio_postgres::query",
        ] {
            assert!(!targets.would_enable(target, &Level::DEBUG), "{target}");
            assert!(targets.would_enable(target, &Level::WARN), "{target}");
        }
    }
}
