//! Timers, commands and handled effects, as `demo` and `dev` show them.

use foldstream_projection::Effect;
use serde_json::{Value, json};

use crate::journal::LogLine;

/// A timer that fired, or a command that was executed or rejected.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reaction {
    Timer {
        row: String,
        name: String,
        at: String,
    },
    Executed {
        stream: String,
        sequence: String,
    },
    Rejected {
        stream: String,
        reason: String,
    },
}

impl Reaction {
    pub fn in_line(line: &LogLine) -> Option<Self> {
        let stream = line.get("stream");
        Some(match &*line.get("message") {
            "timer fired" => Self::Timer {
                row: line.get("row"),
                name: line.get("timer"),
                at: line.get("at"),
            },
            "command executed" => Self::Executed {
                stream,
                sequence: line.get("sequence"),
            },
            "command rejected" => Self::Rejected {
                stream,
                reason: line.get("reason"),
            },
            _ => return None,
        })
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Timer { .. } => "timer",
            Self::Executed { .. } | Self::Rejected { .. } => "command",
        }
    }

    /// What it concerns, what happened, and more about that.
    pub fn cells(&self) -> [String; 3] {
        match self.clone() {
            Self::Timer { row, name, at } => [row, name, format!("set for {at}")],
            Self::Executed { stream, sequence } => {
                [stream, "executed".into(), format!("up to event {sequence}")]
            }
            Self::Rejected { stream, reason } => [stream, "rejected".into(), reason],
        }
    }

    pub fn to_json(&self) -> Value {
        let kind = self.kind();
        match self {
            Self::Timer { row, name, at } => {
                json!({"kind": kind, "row": row, "timer": name, "at": at})
            }
            Self::Executed { stream, sequence } => {
                json!({"kind": kind, "stream": stream, "outcome": "executed", "sequence": sequence.parse::<i64>().ok()})
            }
            Self::Rejected { stream, reason } => {
                json!({"kind": kind, "stream": stream, "outcome": "rejected", "reason": reason})
            }
        }
    }
}

/// The JSON fields of an effect that went to a handler: those that it would have as a message.
pub(crate) fn about_handled(effect: &Effect) -> Value {
    let mut attributes = json!({"effectId": effect.id, "position": effect.position.to_string(), "eventId": effect.event_id});
    if let Some(timer) = &effect.timer {
        attributes["timer"] = json!(timer);
    }
    json!({"destination": effect.destination, "attributes": attributes})
}
