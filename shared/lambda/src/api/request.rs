//! What an HTTP request asks for. Pure.

use foldstream_log::{MAX_COMMAND_ID_BYTES, Metadata, Origin, Position, Sequence};
use foldstream_projection::serve::Command;
use lambda_http::http::StatusCode;
use lambda_http::request::RequestContext;
use lambda_http::{Request, RequestExt};
use percent_encoding::percent_decode_str;

use super::Failure;

/// Leaves room below the largest event, which also holds the metadata.
const MAX_BODY_BYTES: usize = 256 * 1_024;
/// What W3C Trace Context asks to be passed on. A longer header is dropped, as it allows.
const MAX_TRACE_BYTES: usize = 512;

pub(super) enum Call {
    Command {
        entity_type: String,
        command: Box<Command>,
    },
    Row {
        projection: String,
        key: String,
        after: Option<Position>,
    },
}

fn bad(message: impl Into<String>) -> Failure {
    Failure::new(StatusCode::BAD_REQUEST, message)
}

impl Call {
    pub(super) fn of(request: &Request) -> Result<Self, Failure> {
        // Not the URI, in which a key such as ".." has been resolved. The last part keeps its slashes.
        let parts: Vec<_> = request.raw_http_path().splitn(4, '/').collect();
        let (method, name, id) = match parts[..] {
            ["", "commands", name, id] => ("POST", name, id),
            ["", "rows", name, id] => ("GET", name, id),
            _ => {
                let paths =
                    "the paths are POST /commands/ENTITY_TYPE/ID and GET /rows/PROJECTION/KEY";
                return Err(Failure::new(StatusCode::NOT_FOUND, paths));
            }
        };
        if request.method() != method {
            let failure = Failure::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("this path takes {method}"),
            );
            return Err(Failure {
                allow: Some(method),
                ..failure
            });
        }
        let (name, id) = (decoded(name)?, decoded(id)?);
        let query = request.query_string_parameters();
        let after = match (method, &Vec::from_iter(query.iter())[..]) {
            (_, []) => None,
            ("GET", [("after", text)]) => Some(position(text)?),
            _ => return Err(bad("the only query parameter is `after`, once, for a row")),
        };
        Ok(match method {
            "GET" => Self::Row {
                projection: name,
                key: id,
                after,
            },
            _ => Self::Command {
                command: Box::new(command(request, &name, id)?),
                entity_type: name,
            },
        })
    }
}

fn decoded(part: &str) -> Result<String, Failure> {
    let text = percent_decode_str(part).decode_utf8();
    Ok(text.map_err(|_| bad("the path is not UTF-8"))?.into_owned())
}

fn position(text: &str) -> Result<Position, Failure> {
    let parse = || {
        let (stream, sequence) = text.rsplit_once(':')?;
        let sequence = sequence.parse().ok().filter(|it| *it >= 0)?;
        Some(Position::new(stream, Sequence::new(sequence)))
            .filter(|it| it.entity_id.validate().is_ok())
    };
    parse().ok_or_else(|| {
        bad("`after` must be the position that a command answered, such as order-1:3")
    })
}

/// All its values, as one.
fn header(request: &Request, name: &str) -> Option<String> {
    let values = request
        .headers()
        .get_all(name)
        .iter()
        .map(|it| it.to_str().ok());
    Some(values.collect::<Option<Vec<_>>>()?.join(","))
}

fn command(request: &Request, entity_type: &str, id: String) -> Result<Command, Failure> {
    let body: &[u8] = request.body();
    if body.len() > MAX_BODY_BYTES {
        let message = format!(
            "the body has {} bytes, and the limit is {MAX_BODY_BYTES}",
            body.len()
        );
        return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let key = header(request, "idempotency-key")
        .filter(|it| (1..=MAX_COMMAND_ID_BYTES).contains(&it.len()));
    let key = key.ok_or_else(|| {
        bad(format!(
            "a command needs an Idempotency-Key header of 1 to {MAX_COMMAND_ID_BYTES} ASCII characters, the same each time that it is sent"
        ))
    })?;
    let mut metadata = Metadata::default();
    metadata.origin = Some(Origin::new("api", format!("/commands/{entity_type}")));
    if let Some(RequestContext::ApiGatewayV2(context)) = request.request_context_ref() {
        metadata.principal_id = context
            .authorizer
            .as_ref()
            .and_then(|it| it.iam.as_ref()?.user_arn.clone());
    }
    for name in ["traceparent", "tracestate"] {
        if let Some(value) =
            header(request, name).filter(|it| (1..=MAX_TRACE_BYTES).contains(&it.len()))
        {
            metadata
                .trace
                .get_or_insert_default()
                .insert(name.to_owned(), value);
        }
    }
    // A body is often a file, which an editor may have begun with a byte order mark.
    let body = body
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(body)
        .to_vec();
    Ok(Command {
        entity_id: id.into(),
        body,
        key,
        metadata,
    })
}
