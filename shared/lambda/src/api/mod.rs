//! The HTTP function: commands in, rows out.

mod request;

use foldstream_log::ErrorKind as LogErrorKind;
use foldstream_projection::serve::{self, Carried, Refusal};
use foldstream_projection::{Application, Engine, ErrorKind as EngineErrorKind};
use futures::FutureExt;
use lambda_http::http::StatusCode;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use self::request::Call;
use crate::{Error, Wiring, budget::Budget, error::describe, wiring::Duty};

/// Takes commands and serves rows, for a function URL or an HTTP API. It checks nobody's rights, so
/// IAM must.
///
/// | Request | Does |
/// | --- | --- |
/// | `POST /commands/ENTITY_TYPE/ID`, with an `Idempotency-Key` | executes a [served](Application::serve_commands) command, once |
/// | `GET /rows/PROJECTION/KEY[?after=POSITION]` | gives a [served](Application::serve_rows) row, at least as new as the position that a command answered |
pub struct Api {
    engine: Engine,
}

/// An answer that is not a success.
struct Failure {
    status: StatusCode,
    message: String,
    /// The method that the path takes, if the request had another.
    allow: Option<&'static str>,
}

impl Failure {
    fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            allow: None,
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        use LogErrorKind::{
            Backend, CommandMismatch, CommitTooLarge, InvalidArgument, ReservedEntityId, Sealed,
        };
        match refusal {
            Refusal::NotServed(why) => Self::new(StatusCode::NOT_FOUND, why),
            Refusal::Malformed(why) => Self::new(StatusCode::BAD_REQUEST, why),
            Refusal::Rejected(why) => Self::new(StatusCode::UNPROCESSABLE_ENTITY, why),
            Refusal::Log(error) => {
                let status = match error.kind() {
                    InvalidArgument | ReservedEntityId => StatusCode::BAD_REQUEST,
                    CommandMismatch | Sealed => StatusCode::CONFLICT,
                    CommitTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
                    kind if kind == Backend || error.is_retryable() => {
                        StatusCode::SERVICE_UNAVAILABLE
                    }
                    _ => StatusCode::INTERNAL_SERVER_ERROR,
                };
                Self::new(status, describe(&error))
            }
            Refusal::Engine(error) => {
                let status = match error.kind() {
                    EngineErrorKind::InvalidArgument => StatusCode::BAD_REQUEST,
                    EngineErrorKind::Contended | EngineErrorKind::Unavailable => {
                        StatusCode::SERVICE_UNAVAILABLE
                    }
                    _ => StatusCode::INTERNAL_SERVER_ERROR,
                };
                Self::new(status, describe(&error))
            }
        }
    }
}

impl Api {
    /// Opens the log and the views table.
    ///
    /// # Errors
    ///
    /// If a variable is missing or wrong, or the application is not valid.
    pub async fn new(application: Application, wiring: &Wiring) -> Result<Self, Error> {
        let engine = wiring.engine_to(Duty::Fold, application).await?;
        Ok(Self { engine })
    }

    /// Answers one request before `deadline`. Both are in the payload format 2.0.
    ///
    /// # Errors
    ///
    /// If the payload is not an HTTP request. Every other failure is a response.
    pub async fn handle(&self, payload: &str, deadline: Instant) -> Result<Value, Error> {
        let request = lambda_http::request::from_str(payload).map_err(|_| {
            Error::refused(
                "the payload is not a request of a function URL, or of an HTTP API in format 2.0",
            )
        })?;
        let answer = async { self.answer(Call::of(&request)?).await }.boxed();
        let result = timeout_at(Budget::until(deadline).last, answer).await.unwrap_or_else(|_| {
            let message = "time ran out, and a command may or may not be stored; send it again with the same key";
            Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, message))
        });
        let mut headers = json!({"content-type": "application/json"});
        let (status, body) = match result {
            Ok(body) => (StatusCode::OK, body),
            Err(Failure {
                status,
                message,
                allow,
            }) => {
                if status.is_server_error() {
                    tracing::warn!(status = status.as_u16(), cause = message, "request failed");
                }
                if let Some(method) = allow {
                    headers["allow"] = method.into();
                }
                (status, json!({"error": message}).to_string())
            }
        };
        Ok(json!({"statusCode": status.as_u16(), "headers": headers, "body": body}))
    }

    async fn answer(&self, call: Call) -> Result<String, Failure> {
        match call {
            Call::Command {
                entity_type,
                command,
            } => {
                let Carried {
                    position,
                    is_repeat,
                } = serve::command(&self.engine, &entity_type, *command).await?;
                Ok(json!({"position": position.to_string(), "repeat": is_repeat}).to_string())
            }
            Call::Row {
                projection,
                key,
                after,
            } => {
                let row = serve::row(&self.engine, &projection, &key, after.as_ref()).await?;
                row.ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, "there is no such row"))
            }
        }
    }
}
