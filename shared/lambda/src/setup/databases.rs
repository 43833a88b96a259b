//! What the relay and the mirror need in their databases.

use std::collections::BTreeSet;

use foldstream_projection::{Application, Engine};

use super::resource::Request;
use crate::{Error, Wiring};

const RELAY: &str = "SETUP_RELAY";
const MIRROR: &str = "MIRROR_DATABASE_URL";

/// Whether it installed the queue, or `None` if that is not asked for.
pub(super) async fn install_relay(wiring: &Wiring) -> Result<Option<bool>, Error> {
    if wiring.config().flag(RELAY)? != Some(true) {
        return Ok(None);
    }
    #[cfg(not(feature = "postgres"))]
    return Err(crate::wiring::not_built(RELAY, "postgres"));
    #[cfg(feature = "postgres")]
    {
        let installed = wiring.relay_queue().await?.install().await;
        let failed = |cause| {
            Error::caused(
                crate::ErrorKind::Setup,
                "installing the relay's queue",
                cause,
            )
        };
        installed.map(Some).map_err(failed)
    }
}

/// Makes the relay and the mirror this stack's, unless they are another's.
#[cfg(feature = "postgres")]
pub(super) async fn take_over(
    request: &Request,
    application: &Application,
    wiring: &Wiring,
) -> Result<(), Error> {
    use foldstream_log::sql::Duty;

    use crate::database;

    let config = wiring.config();
    for (switch, duty, variables) in [
        (RELAY, Duty::Relay, database::EVENTS),
        (MIRROR, Duty::Mirror, database::MIRROR),
    ] {
        let is_on = config.get(switch).is_some_and(|it| it != "false");
        if is_on && let Some(url) = config.database(variables.url)? {
            let database = variables.open(wiring, url).await?;
            let assigned = database.assign(duty, request.stack()).await;
            let doing = format!("taking the database in {}", variables.url);
            assigned.map_err(|cause| Error::caused(crate::ErrorKind::Setup, &doing, cause))?;
        }
    }
    // Views that are left from an earlier time have missed the changes since.
    if request.starts_mirroring() && config.get(MIRROR).is_some() {
        let copy = crate::MirrorCopy::open(application, wiring).await?;
        for it in copy.views().await? {
            copy.set_loaded(&it.view, false).await?;
        }
    }
    Ok(())
}

/// The steps that follow name the missing feature.
#[cfg(not(feature = "postgres"))]
pub(super) async fn take_over(_: &Request, _: &Application, _: &Wiring) -> Result<(), Error> {
    Ok(())
}

/// Makes the views before a new version's first row, so that the mirror that still runs copies it.
/// Gives those that lack older rows.
pub(super) async fn prepare_mirror(
    engine: Option<&Engine>,
    wiring: &Wiring,
) -> Result<BTreeSet<String>, Error> {
    match engine.filter(|_| wiring.config().get(MIRROR).is_some()) {
        Some(engine) => create_views(engine, wiring).await,
        None => Ok(BTreeSet::new()),
    }
}

#[cfg(not(feature = "postgres"))]
async fn create_views(_: &Engine, _: &Wiring) -> Result<BTreeSet<String>, Error> {
    Err(crate::wiring::not_built(MIRROR, "postgres"))
}

#[cfg(feature = "postgres")]
async fn create_views(engine: &Engine, wiring: &Wiring) -> Result<BTreeSet<String>, Error> {
    use foldstream_projection::{Consumer, store::Scan};

    let failed =
        |cause| Error::caused(crate::ErrorKind::Setup, "looking for rows to mirror", cause);
    let page = wiring.views()?.scan(Scan::new(1)).await.map_err(failed)?;
    let is_empty = page.items.is_empty() && page.cursor.is_none();
    // Without a catalog nothing is listed, and any version may have rows.
    let known = engine.versions().await.map_err(failed)?;
    let is_new =
        |it: &Consumer| !known.is_empty() && known.iter().all(|known| known.projection != *it);
    let copy = crate::MirrorCopy::open(engine.application(), wiring).await?;
    let views = copy.prepare(|it| is_empty || is_new(it)).await?;
    Ok(views
        .into_iter()
        .filter(|it| it.is_chosen && !it.is_loaded)
        .map(|it| it.view.name)
        .collect())
}
