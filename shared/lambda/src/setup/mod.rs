//! Preparing the log and recording the build, from CloudFormation or from the command line.

mod databases;
mod resource;

use std::{cmp::Ordering, collections::BTreeSet, fmt, panic::AssertUnwindSafe, time::Duration};

use foldstream_log::{Error as LogError, ErrorKind as LogErrorKind, ManifestChange};
use foldstream_projection::{Application, Deploy, Engine, Plan, Verdict};
use futures::FutureExt;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use self::resource::Request;
use crate::{Error, ErrorKind, Wiring, budget::Budget, error::describe};

/// How long [`prepare`] keeps trying to write the manifest.
const PATIENCE: Duration = Duration::from_secs(60);

/// What [`prepare`] found and did. It displays as a sentence or two for the operator.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Prepared {
    /// Whether this call initialized the log, rather than an earlier one.
    pub initialized: bool,
    /// The entity types whose whole history the application needs. They are now declared so.
    pub history_dependent: BTreeSet<String>,
    /// The versions, as `NAME@VERSION`, whose rows are whole only after a backfill.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub needs_backfill: BTreeSet<String>,
    /// Why the build was not checked against the catalog, if it was not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unchecked: Option<String>,
    /// Why foldstream can only read the log, if that is so. Commands and processes then fail.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<String>,
    /// Whether this call installed the relay's queue, or `None` if that was not asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub relay_installed: Option<bool>,
    /// The mirror's views that lack older rows until `mirror --load` has run.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub needs_load: BTreeSet<String>,
}

/// Makes the log writable, and declares which entity types may never be compacted: those that a
/// projection folds and, with a FIFO destination, those that the publisher's filter names.
///
/// With `VIEWS_TABLE`, it also checks the build against the catalog, and records it as the deployed
/// one. If that table is missing or may not be used, the functions check the build when they start.
///
/// With `SETUP_RELAY=true` it installs the relay's queue, and with `MIRROR_DATABASE_URL` the mirror's views.
///
/// It is safe to repeat. It never takes a declaration back.
///
/// # Errors
///
/// If the application or a variable is wrong, or the log cannot be initialized. Also if a type that
/// is folded or FIFO-published has retention: an expired stream's id can be used again, and the old
/// checkpoint would then hide its new events. Also if the [plan](Engine::plan) has a refusal; nothing
/// is changed then.
pub async fn prepare(application: &Application, wiring: &Wiring) -> Result<Prepared, Error> {
    prepare_for(
        Deploy::Forward,
        application,
        wiring,
        Instant::now() + PATIENCE,
    )
    .await
}

async fn prepare_for(
    why: Deploy,
    application: &Application,
    wiring: &Wiring,
    deadline: Instant,
) -> Result<Prepared, Error> {
    let failed = |doing| move |cause| Error::caused(ErrorKind::Setup, doing, cause);
    application.check_runnable().map_err(Error::application)?;
    if why == Deploy::Forward {
        check_right_to_append(application, wiring)?;
    }
    let ordered = wiring
        .config()
        .destinations()?
        .iter()
        .any(|(_, target)| target.is_fifo());
    let mut needed = application.history_dependent_types();
    if ordered {
        needed.extend(application.filter().entity_types().iter().cloned());
    }

    let log = wiring.log().await?;
    let engine = match wiring.config().get("VIEWS_TABLE") {
        Some(_) => Engine::builder(application.clone(), log.clone(), wiring.views()?)
            .clock(wiring.clock())
            .outbox_table(wiring.config().outbox_table()?)
            .build()
            .map(Some)
            .map_err(Error::application)?,
        None => None,
    };
    // A declaration cannot be taken back, so a build that is refused must not get as far.
    if let Some(engine) = &engine {
        judge(why, engine.plan().await)?.ok();
    }
    let initialized = outlasting_commits(deadline, || log.initialize()).await;
    let manifest = log.manifest().await;
    let (initialized, read_only) = match initialized {
        // evt's journal, for one, binds only those who append.
        Err(error)
            if error.kind() == LogErrorKind::UnsupportedFeature
                && manifest.as_ref().is_ok_and(|it| it.is_initialized()) =>
        {
            (false, Some(error.to_string()))
        }
        result => (result.map_err(failed("initializing the event log"))?, None),
    };
    let manifest = manifest.map_err(failed("reading the event log's manifest"))?;
    let published = |entity_type| ordered && application.filter().matches_entity_type(entity_type);
    let expiring: Vec<_> = manifest
        .retention
        .iter()
        .filter(|name| needed.contains(*name) || published(name))
        .collect();
    if !expiring.is_empty() {
        let message = format!(
            "the entity types {expiring:?} have retention, so their ids can be used again, and they cannot be folded or \
             published to a FIFO destination: end their retention, or leave them out of the projections and the publisher's filter"
        );
        return Err(Error::new(ErrorKind::Setup, message));
    }
    if !needed.is_subset(&manifest.history_dependent) {
        let change = ManifestChange::AddHistoryDependent(needed.iter().cloned().collect());
        outlasting_commits(deadline, || log.change_manifest(&change))
            .await
            .map_err(failed("declaring the history-dependent entity types"))?;
    }
    let relay_installed = databases::install_relay(wiring).boxed().await?;
    // Before the catalog lists the build's new versions, which would then seem to have rows.
    let needs_load = databases::prepare_mirror(engine.as_ref(), wiring)
        .boxed()
        .await?;
    let plan = match &engine {
        Some(engine) => judge(why, engine.deploy(why).await)?,
        None => Err("VIEWS_TABLE is not set".to_owned()),
    };
    let differences = plan.iter().flat_map(|it| &it.differences);
    let unfilled = differences.filter(|it| it.verdict == Verdict::NeedsBackfill && !initialized);
    Ok(Prepared {
        initialized,
        history_dependent: needed,
        needs_backfill: unfilled.map(|it| it.projection.to_string()).collect(),
        unchecked: plan.err(),
        read_only,
        relay_installed,
        needs_load,
    })
}

/// The template says whether it lets the functions append, which must be what the application needs.
fn check_right_to_append(application: &Application, wiring: &Wiring) -> Result<(), Error> {
    let granted = wiring.config().flag("APPLICATION_APPENDS")?;
    let fault = match granted.zip(application.appends()) {
        Some((false, true)) => {
            "has processes or serves commands, and its functions may not append: run `template`, and deploy that"
        }
        Some((true, false)) => {
            "appends nothing, so its functions need no right to: run `template`, and deploy that"
        }
        _ => return Ok(()),
    };
    Err(Error::new(
        ErrorKind::Setup,
        format!("the application {fault}"),
    ))
}

/// Every commit of a shared log holds the manifest for a moment, so under load a write to it can
/// lose many times over.
async fn outlasting_commits<T, F: Future<Output = Result<T, LogError>>>(
    deadline: Instant,
    write: impl Fn() -> F,
) -> Result<T, LogError> {
    loop {
        match write().await {
            Err(error)
                if error.kind() == LogErrorKind::FeatureManifestChanged
                    && Instant::now() < deadline => {}
            result => return result,
        }
    }
}

/// Fails on a refusal. Gives the plan, or else why there is none.
fn judge(
    why: Deploy,
    plan: Result<Plan, foldstream_projection::Error>,
) -> Result<Result<Plan, String>, Error> {
    let plan = match plan {
        Ok(plan) => plan,
        // A role that was made for an earlier release has no access to the views table.
        Err(error) if error.is_denied() => return Ok(Err(describe(&error))),
        Err(error) => {
            return Err(Error::caused(
                ErrorKind::Setup,
                "checking the build against the catalog",
                error,
            ));
        }
    };
    let refusals: Vec<_> = plan.refusals().map(ToString::to_string).collect();
    if why == Deploy::Forward && !refusals.is_empty() {
        let message = format!(
            "this build is refused (see `plan`). {}",
            refusals.join(". ")
        );
        return Err(Error::new(ErrorKind::Setup, message));
    }
    Ok(Ok(plan))
}

impl fmt::Display for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.initialized {
            "Initialized the event log."
        } else {
            "The event log was already initialized."
        })?;
        if let Some(why) = &self.read_only {
            write!(f, " Commands and processes would fail: {why}.")?;
        }
        if let Some(why) = &self.unchecked {
            write!(f, " The build was not checked against the catalog: {why}.")?;
        }
        for version in &self.needs_backfill {
            write!(f, " When the deploy has ended, run `backfill {version}`.")?;
        }
        match self.relay_installed {
            Some(true) => f.write_str(
                " Installed the relay's queue; for earlier events, run `backfill` and `republish`.",
            )?,
            Some(false) => f.write_str(" The relay's queue was already installed.")?,
            None => {}
        }
        if !self.needs_load.is_empty() {
            f.write_str(" When the deploy has ended, run `mirror --load`.")?;
        }
        if self.history_dependent.is_empty() {
            return Ok(());
        }
        let names: Vec<_> = self
            .history_dependent
            .iter()
            .map(|name| name.escape_debug().to_string())
            .collect();
        write!(
            f,
            " Declared history-dependent, so never compacted: {}.",
            names.join(", ")
        )
    }
}

/// The CloudFormation custom resource that runs [`prepare`] on create and on update.
///
/// It answers whatever happens: after a wrong variable, a panic, or shortly before its deadline.
/// A delete changes nothing and always succeeds, so that a failed stack can be rolled back. So
/// does an update to a lower `CodeVersion`, which is how CloudFormation undoes a failed deploy.
pub struct Setup(Result<(Application, Wiring), Error>);

impl Setup {
    /// Reads no variable yet, so that a wrong one can be reported to CloudFormation.
    pub fn new(application: Application, wiring: &Wiring) -> Self {
        Self(Ok((application, wiring.clone())))
    }

    /// A resource that reports why its function could not start.
    pub(crate) fn failing(error: Error) -> Self {
        Self(Err(error))
    }

    /// Handles one request, and returns the answer that CloudFormation was sent.
    ///
    /// # Errors
    ///
    /// If the payload is no custom resource request, or the answer cannot be delivered. A failure
    /// that CloudFormation was told of is no error here, or Lambda would run the request again.
    pub async fn handle(
        &self,
        payload: &str,
        deadline: Instant,
    ) -> Result<serde_json::Value, Error> {
        let request = Request::parse(payload)?;
        let budget = Budget::until(deadline);
        let outcome = match request.request_type.as_str() {
            "Update" if request.code_order() == Some(Ordering::Less) => {
                let outcome = self.run(Deploy::Rollback, &request, budget.work).await;
                Ok(outcome.unwrap_or_else(|cause| {
                    format!("The rollback goes on, but run `setup` after it: {cause}")
                }))
            }
            // The code is running already, and this may be a change of parameters being undone.
            "Update" if request.code_order() == Some(Ordering::Equal) => {
                self.run(Deploy::Rollback, &request, budget.work).await
            }
            "Create" | "Update" => self.run(Deploy::Forward, &request, budget.work).await,
            "Delete" => Ok("The event log is left as it is.".into()),
            _ => Err("the RequestType is none of Create, Update and Delete".into()),
        };
        match &outcome {
            Ok(done) => tracing::info!("{done}"),
            Err(cause) => tracing::error!(cause, "could not prepare the event log"),
        }
        request.answer(outcome, deadline).await
    }

    async fn run(
        &self,
        why: Deploy,
        request: &Request,
        deadline: Instant,
    ) -> Result<String, String> {
        let (application, wiring) = self.0.as_ref().map_err(Error::to_string)?;
        let work = async {
            databases::take_over(request, application, wiring)
                .boxed()
                .await?;
            prepare_for(why, application, wiring, deadline).await
        };
        match timeout_at(deadline, AssertUnwindSafe(work).catch_unwind()).await {
            Ok(Ok(Ok(prepared))) => Ok(prepared.to_string()),
            Ok(Ok(Err(error))) => Err(error.to_string()),
            Ok(Err(_)) => Err(Error::panicked().to_string()),
            Err(_) => Err(
                "ran out of time while preparing the event log; raise the function's timeout"
                    .into(),
            ),
        }
    }
}
