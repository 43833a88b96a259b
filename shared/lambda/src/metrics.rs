//! Metrics in CloudWatch's embedded format: one log line for each invocation, and no request.

use std::{fmt, sync::Arc};

use foldstream_projection::Counts;
use jiff::Timestamp;
use serde_json::{Value, json};

#[cfg(feature = "runtime")]
use crate::{Config, Error};

const NAMESPACE: &str = "foldstream";
/// CloudWatch drops a line whose dimension has a longer value.
#[cfg(feature = "runtime")]
const MAX_DIMENSION_BYTES: usize = 1_024;

/// Takes each line of metrics.
#[derive(Clone)]
pub(crate) struct Outlet(pub Arc<dyn Fn(&str) + Send + Sync>);

/// Writes the metrics of one function, or nothing if they are off.
#[derive(Clone, Default)]
pub(crate) struct Meter {
    outlet: Option<Outlet>,
    stack: String,
    function: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Unit {
    Count,
    Seconds,
}

/// What one invocation measured.
#[derive(Default)]
pub(crate) struct Readings {
    values: Vec<(&'static str, Unit, u64)>,
    /// When the oldest delivered event was appended.
    pub oldest_event: Option<Timestamp>,
}

impl Meter {
    #[cfg(feature = "runtime")]
    pub(crate) fn new(
        config: &Config,
        outlet: Option<Outlet>,
        function: &'static str,
    ) -> Result<Self, Error> {
        let on = config.parsed("METRICS", "on or off", |text| match text {
            "on" => Some(true),
            "off" => Some(false),
            _ => None,
        })?;
        let stack = config.parsed(
            "METRICS_STACK",
            "at most 1024 characters of ASCII",
            |text| {
                let printable = text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
                (printable && text.len() <= MAX_DIMENSION_BYTES).then(|| text.to_owned())
            },
        )?;
        Ok(Self {
            outlet: outlet.filter(|_| on != Some(false)),
            stack: stack
                .or_else(|| config.get("AWS_LAMBDA_FUNCTION_NAME"))
                .unwrap_or_else(|| NAMESPACE.into()),
            function,
        })
    }

    pub(crate) fn is_on(&self) -> bool {
        self.outlet.is_some()
    }

    pub(crate) fn write(&self, readings: &Readings) {
        if let Some(Outlet(write)) = &self.outlet
            && let Some(line) = readings.line(&self.stack, self.function, Timestamp::now())
        {
            write(&line.to_string());
        }
    }
}

impl Readings {
    /// Adds to a count. Zero is left out: CloudWatch charges for each hour in which a metric has data.
    pub(crate) fn count(&mut self, name: &'static str, count: u64) {
        match self.values.iter_mut().find(|(known, ..)| *known == name) {
            Some((.., sum)) => *sum += count,
            None if count > 0 => self.values.push((name, Unit::Count, count)),
            None => {}
        }
    }

    /// States a level. Zero is written too, because that is what ends an alarm.
    pub(crate) fn gauge(&mut self, name: &'static str, unit: Unit, level: u64) {
        self.values.push((name, unit, level));
    }

    pub(crate) fn add(&mut self, counts: &Counts) {
        self.count("Published", counts.published);
        self.count("Folded", counts.folded);
        self.count("GapFilled", counts.gap_filled);
        self.count("Conflicts", counts.conflicts);
        self.count("Rejected", counts.rejected);
        self.count("PassedOver", counts.passed_over);
        self.count("Parked", counts.parked);
        self.count("Healed", counts.healed);
        self.count("EffectsSent", counts.effects_sent);
        self.count("EffectsMuted", counts.effects_muted);
        self.count("EffectsFailed", counts.effects_failed);
        self.count("TimersFired", counts.timers_fired);
        self.count("CommandsRejected", counts.commands_rejected);
    }

    /// Each value of a dimension is a metric of its own on the bill, so only the lag, which cannot
    /// be added up, is told apart by function. Logs Insights can split the rest for nothing.
    fn line(&self, stack: &str, function: &str, now: Timestamp) -> Option<Value> {
        let mut line = json!({"Stack": stack, "Function": function});
        let mut directives = Vec::new();
        let mut declare = |dimensions: &[&str], values: &[(&str, Unit, u64)]| {
            let mut metrics = Vec::new();
            for (name, unit, value) in values {
                line[*name] = (*value).into();
                metrics.push(json!({"Name": name, "Unit": format!("{unit:?}")}));
            }
            if !metrics.is_empty() {
                directives.push(
                    json!({"Namespace": NAMESPACE, "Dimensions": [dimensions], "Metrics": metrics}),
                );
            }
        };
        declare(&["Stack"], &self.values);
        if let Some(oldest) = self.oldest_event {
            let lag = ("Lag", Unit::Seconds, seconds_between(oldest, now));
            declare(&["Stack", "Function"], &[lag]);
        }
        if directives.is_empty() {
            return None;
        }
        line["_aws"] = json!({"Timestamp": now.as_millisecond(), "CloudWatchMetrics": directives});
        Some(line)
    }
}

/// Zero if another machine's clock put `earlier` in the future.
pub(crate) fn seconds_between(earlier: Timestamp, now: Timestamp) -> u64 {
    u64::try_from(now.duration_since(earlier).as_secs()).unwrap_or(0)
}

impl fmt::Debug for Outlet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Outlet")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_line_declares_exactly_the_values_that_it_holds() {
        let mut readings = Readings::default();
        readings.count("Published", 2);
        readings.count("Published", 3);
        readings.count("Folded", 0);
        readings.gauge("OldestEffectAge", Unit::Seconds, 0);
        readings.oldest_event = Some(at(93));
        assert_eq!(
            readings.line("shop", "publisher", at(100)).unwrap(),
            json!({
                "_aws": {"Timestamp": 100_000, "CloudWatchMetrics": [
                    {"Namespace": "foldstream", "Dimensions": [["Stack"]], "Metrics": [
                        {"Name": "Published", "Unit": "Count"},
                        {"Name": "OldestEffectAge", "Unit": "Seconds"},
                    ]},
                    {"Namespace": "foldstream", "Dimensions": [["Stack", "Function"]], "Metrics": [
                        {"Name": "Lag", "Unit": "Seconds"},
                    ]},
                ]},
                "Stack": "shop", "Function": "publisher",
                "Published": 5, "OldestEffectAge": 0, "Lag": 7,
            })
        );
    }

    #[test]
    fn an_invocation_that_measured_nothing_writes_nothing() {
        let mut readings = Readings::default();
        readings.add(&Counts::default());
        assert_eq!(readings.line("shop", "projector", at(0)), None);
    }

    #[test]
    fn no_timestamp_makes_an_age_negative_or_overflows_it() {
        assert_eq!(seconds_between(Timestamp::MAX, at(0)), 0);
        assert!(seconds_between(Timestamp::MIN, at(0)) > 0);
    }
}
