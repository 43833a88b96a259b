//! The whole of a function's `main`.
//!
//! ```no_run
//! # fn application() -> foldstream_projection::declare::Application { unreachable!() }
//! fn main() -> std::process::ExitCode {
//!     foldstream_lambda::run::projector(application)
//! }
//! ```
//!
//! Each runner installs the JSON logger, reads the environment, and serves invocations on one
//! thread. It returns only if the function cannot start or loses the Lambda runtime API.

use std::{
    cell::Cell,
    io::Write,
    panic::AssertUnwindSafe,
    process::ExitCode,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use aws_config::{SdkConfig, environment::EnvironmentVariableCredentialsProvider};
use foldstream_log::failure::printable;
use foldstream_projection::declare::{Application, Feed};
use futures::FutureExt;
use lambda_runtime::{
    Diagnostic, LambdaEvent, LambdaInvocation, Runtime, layers::TracingLayer, service_fn,
    tower::util::MapRequestLayer,
};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, timeout};

use crate::{
    Api, Backfill, Config, Error, ErrorKind, Handler, Outbox, Projector, Publisher, Setup,
    Subscriber, Wiring, logging, sdk,
};

/// The runtime panics without these. Lambda sets them all.
const RUNTIME_VARIABLES: [&str; 4] = [
    "AWS_LAMBDA_RUNTIME_API",
    "AWS_LAMBDA_FUNCTION_NAME",
    "AWS_LAMBDA_FUNCTION_MEMORY_SIZE",
    "AWS_LAMBDA_FUNCTION_VERSION",
];
/// Reporting a failed start is a courtesy: the error is already in the log.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// No Lambda runs for a day, and a wilder deadline would overflow the clock.
const MAX_TIME_LEFT: Duration = Duration::from_secs(24 * 60 * 60);

/// Runs the function that the handler setting names: `publisher`, `projector`, `subscriber`,
/// `outbox`, `api`, `backfill`, `setup`, `relay` or `mirror`. One binary can thus serve them all.
/// Where there is no such setting, as under cargo-lambda, the variable `FOLDSTREAM_FUNCTION` names it.
pub fn any(application: impl FnOnce() -> Application) -> ExitCode {
    let config = Config::from_env();
    let name = config
        .get("FOLDSTREAM_FUNCTION")
        .or_else(|| config.get("_HANDLER"));
    match name.as_deref().unwrap_or_default() {
        "publisher" => publisher(application),
        "projector" => projector(application),
        "subscriber" => subscriber(application),
        "outbox" => outbox(application),
        "api" => api(application),
        "backfill" => backfill(application),
        "setup" => setup(application),
        #[cfg(feature = "postgres")]
        "relay" => relay(application),
        #[cfg(feature = "postgres")]
        "mirror" => mirror(application),
        #[cfg(not(feature = "postgres"))]
        name @ ("relay" | "mirror") => start(async |_| {
            Err(crate::wiring::not_built(
                &format!("the handler {name}"),
                "postgres",
            ))
        }),
        other => start(async |_| {
            Err(Error::configuration(format!(
                "the function's handler, or else FOLDSTREAM_FUNCTION, must be publisher, projector, subscriber, outbox, api, backfill, setup, relay or mirror, not {other:?}"
            )))
        }),
    }
}

/// Runs the [`Publisher`].
pub fn publisher(application: impl FnOnce() -> Application) -> ExitCode {
    start(async |wiring| {
        let publisher = Publisher::new(application(), &wiring?).await?;
        serve(async |payload, deadline| publisher.handle(payload, deadline).await).await
    })
}

/// Runs a [`Projector`] for the projections of [`Feed::Projector`].
pub fn projector(application: impl FnOnce() -> Application) -> ExitCode {
    project(application, Feed::Projector)
}

/// Runs a [`Projector`] for the projections of [`Feed::Subscriber`].
pub fn subscriber(application: impl FnOnce() -> Application) -> ExitCode {
    project(application, Feed::Subscriber)
}

/// Runs a [`Subscriber`] that calls the application's own handler.
pub fn handler(handler: Handler) -> ExitCode {
    start(async |wiring| {
        let subscriber = Subscriber::new(handler, &wiring?)?;
        serve(async |payload, deadline| subscriber.handle(payload, deadline).await).await
    })
}

/// Runs the [`Outbox`] sweep.
pub fn outbox(application: impl FnOnce() -> Application) -> ExitCode {
    start(async |wiring| {
        let outbox = Outbox::new(application(), &wiring?).await?;
        serve(async |payload, deadline| outbox.handle(payload, deadline).await).await
    })
}

/// Runs the [`Api`], behind a function URL.
pub fn api(application: impl FnOnce() -> Application) -> ExitCode {
    start(async |wiring| {
        let api = Api::new(application(), &wiring?).await?;
        serve(async |payload, deadline| api.handle(payload, deadline).await).await
    })
}

/// Runs the [`Backfill`] of the state machine.
pub fn backfill(application: impl FnOnce() -> Application) -> ExitCode {
    start(async |wiring| {
        let backfill = Backfill::new(application(), &wiring?).await?;
        serve(async |payload, deadline| backfill.handle(payload, deadline).await).await
    })
}

/// Runs the [`Relay`](crate::Relay), on a schedule.
#[cfg(feature = "postgres")]
pub fn relay(application: impl FnOnce() -> Application) -> ExitCode {
    start(async |wiring| {
        let relay = crate::Relay::new(application(), &wiring?).await?;
        serve(async |payload, deadline| relay.handle(payload, deadline).await).await
    })
}

/// Runs the [`Mirror`](crate::Mirror), on the views table's stream.
#[cfg(feature = "postgres")]
pub fn mirror(application: impl FnOnce() -> Application) -> ExitCode {
    start(async |wiring| {
        let mirror = crate::Mirror::new(application(), &wiring?).await?;
        serve(async |payload, deadline| mirror.handle(payload, deadline).await).await
    })
}

/// Runs the [`Setup`] custom resource. It starts even with a wrong configuration, and reports
/// that to CloudFormation, which would otherwise wait an hour for an answer.
pub fn setup(application: impl FnOnce() -> Application) -> ExitCode {
    start(async |wiring| {
        let application =
            std::panic::catch_unwind(AssertUnwindSafe(application)).map_err(|_| Error::panicked());
        let setup = match (application, wiring) {
            (Ok(application), Ok(wiring)) => Setup::new(application, &wiring),
            (Err(error), _) | (_, Err(error)) => Setup::failing(error),
        };
        serve(async |payload, deadline| setup.handle(payload, deadline).await).await
    })
}

fn project(application: impl FnOnce() -> Application, feed: Feed) -> ExitCode {
    start(async |wiring| {
        let projector = Projector::new(application(), feed, &wiring?).await?;
        serve(async |payload, deadline| projector.handle(payload, deadline).await).await
    })
}

fn start(function: impl AsyncFnOnce(Result<Wiring, Error>) -> Result<(), Error>) -> ExitCode {
    let config = Config::from_env();
    let logger = logging::install(&config);
    // The work is waiting for replies, and a second thread only adds the cost of handing it over.
    let runtime = match tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
    {
        Ok(runtime) => runtime,
        Err(cause) => {
            print_fatal(&Error::caused(
                ErrorKind::Service,
                "starting the async runtime",
                cause,
            ));
            return ExitCode::FAILURE;
        }
    };
    runtime.block_on(async {
        let wiring = async {
            logger?;
            Ok(Wiring::new(config.clone(), load_sdk(&config).await?).with_metrics(print_metrics))
        };
        let Err(error) = caught(async { function(wiring.await).await }).await else {
            return ExitCode::SUCCESS;
        };
        print_fatal(&error);
        report_failed_start(&config, &error).await;
        ExitCode::FAILURE
    })
}

async fn load_sdk(config: &Config) -> Result<SdkConfig, Error> {
    // Without a Region the SDK would wait for an instance metadata service, which Lambda lacks.
    if config
        .get("AWS_REGION")
        .or_else(|| config.get("AWS_DEFAULT_REGION"))
        .is_none()
    {
        return Err(Error::configuration("AWS_REGION is not set"));
    }
    let mut loader = sdk::sdk_loader();
    if config.get("AWS_ACCESS_KEY_ID").is_some() {
        // The default chain would choose the same, after building clients for all its other sources.
        loader = loader.credentials_provider(EnvironmentVariableCredentialsProvider::new());
    }
    Ok(loader.load().await)
}

async fn serve<R: Serialize>(
    handle: impl AsyncFn(&str, Instant) -> Result<R, Error>,
) -> Result<(), Error> {
    if let Some(name) = RUNTIME_VARIABLES
        .iter()
        .find(|name| std::env::var_os(name).is_none())
    {
        return Err(Error::configuration(format!(
            "{name} is not set: this program runs on Lambda, or under `cargo lambda watch`"
        )));
    }
    // The payload goes round the runtime, which would scan it, copy it and offer it to the logger.
    // Invocations come one at a time, so one slot is enough.
    let slot = &Cell::new(None);
    let divert = MapRequestLayer::new(|mut invocation: LambdaInvocation| {
        slot.set(Some(std::mem::replace(&mut invocation.body, "null".into())));
        invocation
    });
    let handle = &handle;
    let invoke = service_fn(|event: LambdaEvent<()>| async move {
        let body = slot.take().unwrap_or_default();
        let payload =
            str::from_utf8(&body).map_err(|_| Error::refused("the payload is not UTF-8"))?;
        Ok::<_, Diagnostic>(caught(handle(payload, deadline(event.context.deadline))).await?)
    });
    let ended = Runtime::new(invoke)
        .layer(divert)
        .layer(TracingLayer::new())
        .run()
        .await;
    ended
        .map_err(|cause| Error::caused(ErrorKind::Service, "calling the Lambda runtime API", cause))
}

/// The runtime catches panics too, but then sends their message, and any payload in it, to the log.
fn caught<'a, T: 'a>(
    work: impl Future<Output = Result<T, Error>> + 'a,
) -> impl Future<Output = Result<T, Error>> + 'a {
    // The box hides the future's type, whose depth would otherwise add to the runtime's and pass the
    // compiler's recursion limit in the user's crate.
    AssertUnwindSafe(work.boxed_local())
        .catch_unwind()
        .map(|result| result.unwrap_or_else(|_| Err(Error::panicked())))
}

fn deadline(millis: u64) -> Instant {
    Instant::now() + time_left(millis, SystemTime::now())
}

/// Lambda's deadline is a time since 1970. `cargo lambda watch` sends the time left in its place.
fn time_left(millis: u64, now: SystemTime) -> Duration {
    let given = Duration::from_millis(millis);
    if given <= MAX_TIME_LEFT {
        return given;
    }
    let now = now.duration_since(UNIX_EPOCH).unwrap_or_default();
    given.saturating_sub(now).min(MAX_TIME_LEFT)
}

/// Bypasses the logger, so that no log level blinds the alarms. A lost line must not fail a batch.
fn print_metrics(line: &str) {
    let _ = writeln!(std::io::stdout().lock(), "{line}");
}

/// Bypasses the logger, so that no log level hides why the function stopped.
fn print_fatal(error: &Error) {
    let line =
        json!({"level": "ERROR", "message": error.to_string(), "errorType": error_type(error)});
    eprintln!("{}", printable(&line.to_string()));
}

/// Makes Lambda show the cause, where it would only say that the process exited.
async fn report_failed_start(config: &Config, error: &Error) {
    let Some(api) = config.get("AWS_LAMBDA_RUNTIME_API") else {
        return;
    };
    let url = format!(
        "http://{}/2018-06-01/runtime/init/error",
        api.trim_start_matches("http://").trim_end_matches('/')
    );
    let body =
        json!({"errorType": error_type(error), "errorMessage": error.to_string()}).to_string();
    let _ = timeout(
        REPORT_TIMEOUT,
        sdk::Http::default().send("POST", &url, body),
    )
    .await;
}

fn error_type(error: &Error) -> String {
    format!("{:?}", error.kind())
}

impl From<Error> for Diagnostic {
    fn from(error: Error) -> Self {
        Self {
            error_type: error_type(&error),
            error_message: printable(&error.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_is_a_time_or_from_cargo_lambda_a_duration() {
        let now = 1_800_000_000_000;
        for (given, seconds) in [
            (now + 3_000, 3),
            (now - 1, 0),
            (600_000, 600),
            (u64::MAX, 86_400),
        ] {
            let left = time_left(given, UNIX_EPOCH + Duration::from_millis(now));
            assert_eq!(left, Duration::from_secs(seconds), "{given}");
        }
    }
}
