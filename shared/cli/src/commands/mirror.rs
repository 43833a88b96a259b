use std::time::Duration;

use foldstream_lambda::{MirrorCopy, Wiring};
use foldstream_projection::mirror::View;
use foldstream_projection::{Application, Consumer};
use serde_json::json;

use crate::consent::Consent;
use crate::error::{Error, Result};
use crate::options::{Options, Uses};
use crate::output::{self, count};
use crate::progress::Progress;
use crate::{arguments, databases};

/// List, load or drop the SQL views that rows are mirrored to
///
/// The mirror function copies a row when it changes. --load copies the rows that are there already,
/// and mends whatever else differs. It is safe beside live traffic, and safe to repeat.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  foldstream mirror --stack shop
  foldstream mirror --load --stack shop
  foldstream mirror --drop open-orders@1 --stack shop")]
pub(super) struct Command {
    /// Make the copy equal to the views table: of all that is mirrored, or of one projection
    #[arg(long, value_name = "PROJECTION", num_args = 0..=1, conflicts_with = "dry_run")]
    load: Option<Option<String>>,
    /// Delete the view and the copied rows of a version that the application no longer mirrors
    #[arg(long, value_name = "NAME@VERSION", value_parser = arguments::version, conflicts_with = "load")]
    drop: Option<Consumer>,
    #[command(flatten)]
    consent: Consent,
}

impl Command {
    pub async fn run(self, options: &Options, application: &Application) -> Result<()> {
        let copy = open(options, application).await?;
        match (&self.load, &self.drop) {
            (Some(name), _) => load(options, application, &copy, name.as_deref()).await,
            (_, Some(version)) => self.drop(options, &copy, version).await,
            _ => list(options, &copy).await,
        }
    }

    async fn drop(&self, options: &Options, copy: &MirrorCopy, version: &Consumer) -> Result<()> {
        let mut views = copy.views().await?;
        views.retain(|it| it.view.consumer() == *version);
        if views.is_empty() {
            return Err(Error::new(format!("the mirror has no view of {version}")));
        }
        // Of a version whose view was renamed, the old one goes.
        views.retain(|it| !it.is_chosen);
        if views.is_empty() {
            return Err(Error::new(format!(
                "the application mirrors {version}, so its view would come back empty: take that out and deploy first"
            )));
        }
        let names = Vec::from_iter(views.iter().map(|it| it.view.name.as_str()));
        let (what, dry_run) = (
            format!("the view {} of {version}", names.join(" and ")),
            self.consent.dry_run,
        );
        self.consent.ask(format_args!("delete {what}"))?;
        for it in views.iter().filter(|_| !dry_run) {
            copy.drop_view(&it.view).await?;
        }
        let verb = if dry_run { "Would delete" } else { "Deleted" };
        options.print(
            format_args!("{verb} {what}."),
            json!({"views": names, "dryRun": dry_run}),
        )
    }
}

async fn open(options: &Options, application: &Application) -> Result<MirrorCopy> {
    let wiring = options.connect(Uses::Views).await?;
    if options.stack.is_some() && !databases::has_mirror(&wiring) {
        return Err(Error::new(
            "the stack has no mirror: deploy it with MirrorDatabaseUrl",
        ));
    }
    Ok(MirrorCopy::open(application, &wiring).await?)
}

/// The views that the application asks for, of one version or of all. There is at least one.
fn chosen(application: &Application, version: Option<&Consumer>) -> Result<Vec<View>> {
    let mut views = application.mirrored_views()?;
    views.retain(|it| version.is_none_or(|version| it.consumer() == *version));
    if views.is_empty() {
        let what = version.map_or("any projection".into(), ToString::to_string);
        return Err(Error::new(format!(
            "the application does not mirror {what}; add `.mirror(..)` to it"
        )));
    }
    Ok(views)
}

async fn list(options: &Options, copy: &MirrorCopy) -> Result<()> {
    let readings = databases::of_views(copy).await?;
    if readings.is_empty() {
        output::note("note: nothing is mirrored; add `.mirror(..)` to the application");
    }
    readings.iter().try_for_each(|it| {
        let text = format_args!("{:6}  {}: {}", it.health.word(), it.name, it.detail);
        options.print(text, it.to_json())
    })
}

async fn load(
    options: &Options,
    application: &Application,
    copy: &MirrorCopy,
    name: Option<&str>,
) -> Result<()> {
    let version = name.map(|it| application.find(it)).transpose()?;
    let views = chosen(application, version.as_ref())?;
    copy.prepare(|_| false).await?;
    let progress = Progress::start("Loading");
    let loaded = copy
        .load(&views, |it| progress.set(count(it.rows, "row")))
        .await;
    let loaded = loaded.map_err(Error::interrupted)?;
    drop(progress);

    let refused = loaded.refused;
    for view in &views {
        if let Some((rows, fault)) = copy.faults(view).await? {
            output::warning(format_args!(
                "{} leaves out {}, such as {fault}",
                view.name,
                count(rows, "row")
            ));
        }
    }
    let printed = options.print(
        format_args!(
            "Loaded {}: {} read, {} written.",
            count(views.len(), "view"),
            count(loaded.rows, "row"),
            loaded.written
        ),
        json!({"views": views.len(), "rows": loaded.rows, "written": loaded.written, "refusedRows": refused}),
    );
    match refused {
        0 => printed,
        _ => Err(Error::new(format!(
            "{} could not be copied; `verify --mirror` names each",
            count(refused, "row")
        ))),
    }
}

/// `verify --mirror`.
pub(super) async fn verify(
    options: &Options,
    application: &Application,
    version: &Consumer,
    grace: Duration,
) -> Result<()> {
    let view = chosen(application, Some(version))?.remove(0);
    let copy = open(options, application).await?;
    if !copy
        .views()
        .await?
        .iter()
        .any(|it| it.view == view && it.exists)
    {
        return Err(Error::new(format!(
            "the database lacks the view {}; run `mirror --load`",
            view.name
        )));
    }
    let progress = Progress::start("Comparing");
    let compared = copy
        .compare(&view, grace, |rows| progress.set(count(rows, "row")))
        .await?;
    drop(progress);

    let (rows, findings) = (compared.rows, compared.findings.len());
    let each = compared
        .findings
        .iter()
        .try_for_each(|(row, kind, detail)| {
            let text = format_args!("{kind:10}  row {row}: {detail}");
            options.print(text, json!({"kind": kind, "row": row, "detail": detail}))
        });
    let cut = if compared.is_cut_short {
        ", and stopped there"
    } else {
        ""
    };
    let summary = options.print(
        format_args!("Compared {} with {version}: {}, {}{cut}.", view.name, count(rows, "row"), count(findings, "finding")),
        json!({"kind": "summary", "projection": version.to_string(), "view": view.name, "rows": rows, "findings": findings, "cutShort": compared.is_cut_short}),
    );
    match findings {
        0 => each.and(summary),
        _ => Err(Error::new(format!(
            "{} does not agree with the views table; `mirror --load` mends all but refused rows",
            view.name
        ))),
    }
}

/// For `drop`. The function would do it once it has seen the last row go, but a version may have none.
pub(super) async fn forget(wiring: &Wiring, application: &Application, version: &Consumer) {
    let dropped = async {
        let copy = MirrorCopy::open(application, wiring).await?;
        for it in copy
            .views()
            .await?
            .iter()
            .filter(|it| it.view.consumer() == *version)
        {
            copy.drop_view(&it.view).await?;
        }
        Result::<_>::Ok(())
    };
    if databases::has_mirror(wiring)
        && let Err(cause) = dropped.await
    {
        output::warning(format_args!(
            "the mirror may still have its view; run `mirror --drop {version}` ({cause})"
        ));
    }
}
