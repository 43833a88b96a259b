//! What `status` and `doctor` say of the relay's queue and of the mirror.

use std::time::Duration;

use foldstream_lambda::{LogLocation, MirrorCopy, MirroredView, Wiring};
use foldstream_log::sql::Backlog;
use foldstream_projection::Application;
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::output::count;

/// A relay looks at least twice a second, and tries a failed event again after two.
const BEHIND_AFTER: Duration = Duration::from_secs(10);
/// As the template's alarm has it.
const STUCK_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Health {
    Ok,
    Behind,
    Stuck,
    /// A log in PostgreSQL that has no relay, and need not have one.
    Off,
    Unknown,
}

/// The relay, or one view of the mirror.
pub(crate) struct Reading {
    pub name: String,
    pub health: Health,
    pub detail: String,
    /// An object.
    pub figures: Value,
}

impl Health {
    pub fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Behind => "behind",
            Self::Stuck => "stuck",
            Self::Off => "off",
            Self::Unknown => "unknown",
        }
    }
}

impl Reading {
    fn unknown(name: &str, cause: Error) -> Self {
        Self {
            name: name.into(),
            health: Health::Unknown,
            detail: cause.to_string(),
            figures: json!({}),
        }
    }

    /// `is_expected` if a stack says that a relay runs.
    fn of_relay(backlog: Option<Backlog>, is_expected: bool) -> Self {
        let unfed = "so new events reach no topic and no row; run `setup --relay`";
        let (health, detail) = match backlog {
            None if is_expected => (Health::Stuck, format!("the log has no queue, {unfed}")),
            None => (Health::Off, format!("the log has no queue, {unfed}")),
            Some(it) if !it.is_fed => (Health::Stuck, format!("its trigger is off, {unfed}")),
            Some(it) if it.depth == 0 => (Health::Ok, "its queue is empty".into()),
            Some(Backlog { depth, age, .. }) => {
                let shown = SignedDuration::try_from(age).unwrap_or(SignedDuration::MAX);
                let waiting = format!(
                    "{} in its queue, the oldest for {shown:#}",
                    count(depth, "event")
                );
                match age {
                    _ if age >= STUCK_AFTER => {
                        (Health::Stuck, format!("{waiting}; read the relay's log"))
                    }
                    _ if age >= BEHIND_AFTER => (Health::Behind, waiting),
                    _ => (Health::Ok, waiting),
                }
            }
        };
        let figures = json!({"depth": backlog.map(|it| it.depth), "ageSeconds": backlog.map(|it| it.age.as_secs())});
        Self {
            name: "relay".into(),
            health,
            detail,
            figures,
        }
    }

    fn of_view(mirrored: &MirroredView, faults: Option<(u64, String)>) -> Self {
        let MirroredView {
            view,
            is_chosen,
            exists,
            is_loaded,
        } = mirrored;
        let version = view.consumer();
        let (health, detail) = match &faults {
            _ if !is_chosen => (
                Health::Ok,
                format!(
                    "this application does not mirror {version}; `mirror --drop {version}` removes it"
                ),
            ),
            Some((rows, fault)) => (
                Health::Stuck,
                format!("it leaves out {}, such as {fault}", count(*rows, "row")),
            ),
            None if !exists => (
                Health::Behind,
                "the database lacks it; run `mirror --load`".into(),
            ),
            None if !is_loaded => (
                Health::Behind,
                "it may lack older rows; run `mirror --load`".into(),
            ),
            None => (Health::Ok, format!("it follows {version}")),
        };
        let figures = json!({
            "view": view.name, "projection": version.to_string(), "loaded": is_loaded,
            "refusedRows": faults.map_or(0, |it| it.0),
        });
        Self {
            name: format!("mirror {}", view.name),
            health,
            detail,
            figures,
        }
    }

    pub fn to_json(&self) -> Value {
        let mut line = self.figures.clone();
        line["consumer"] = self.name.as_str().into();
        line["state"] = self.health.word().into();
        line["detail"] = self.detail.as_str().into();
        line
    }
}

pub(crate) fn has_mirror(wiring: &Wiring) -> bool {
    wiring.config().get("MIRROR_DATABASE_URL").is_some()
}

/// Those of the databases that the variables name. One that is out of reach is `Unknown`.
pub(crate) async fn readings(
    wiring: &Wiring,
    application: &Application,
    is_of_stack: bool,
) -> Vec<Reading> {
    let mut readings = Vec::new();
    if let Ok(LogLocation::Database(_)) = wiring.config().log() {
        let backlog = async { Result::<_>::Ok(wiring.relay_queue().await?.backlog().await?) };
        readings.push(match backlog.await {
            Ok(backlog) => Reading::of_relay(backlog, is_of_stack),
            Err(cause) => Reading::unknown("relay", cause),
        });
    }
    if has_mirror(wiring) {
        let views = async { of_views(&MirrorCopy::open(application, wiring).await?).await };
        readings.extend(
            views
                .await
                .unwrap_or_else(|cause| vec![Reading::unknown("mirror", cause)]),
        );
    }
    readings
}

pub(crate) async fn of_views(copy: &MirrorCopy) -> Result<Vec<Reading>> {
    let mut readings = Vec::new();
    for it in copy.views().await? {
        readings.push(Reading::of_view(&it, copy.faults(&it.view).await?));
    }
    Ok(readings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_is_judged_by_its_oldest_entry_and_its_trigger() {
        let backlog = |depth, age, is_fed| {
            Some(Backlog {
                depth,
                age: Duration::from_secs(age),
                is_fed,
            })
        };
        for (backlog, is_expected, health) in [
            (None, false, Health::Off),
            (None, true, Health::Stuck),
            (backlog(0, 0, true), true, Health::Ok),
            (backlog(0, 0, false), false, Health::Stuck),
            (backlog(900, 9, true), true, Health::Ok),
            (backlog(1, 10, true), true, Health::Behind),
            (backlog(1, 300, true), true, Health::Stuck),
        ] {
            assert_eq!(
                Reading::of_relay(backlog, is_expected).health,
                health,
                "{backlog:?}"
            );
        }
    }
}
