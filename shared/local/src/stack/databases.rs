//! The PostgreSQL databases that a stack is given.

use std::collections::BTreeMap;
use std::fmt;

use foldstream_lambda::{MirrorCopy, Wiring};
use foldstream_log::PostgresOptions;
use foldstream_log::sql::Duty;
use foldstream_projection::Application;

use crate::Hosting;
use crate::error::{Doing, Error};

/// What every embedded stack calls itself in a database.
pub(super) const OWNER: &str = "an embedded stack, such as that of dev";

#[derive(Clone, Default)]
pub(crate) struct Databases {
    pub(super) log: Option<String>,
    pub(super) mirror: Option<String>,
}

/// A URL may hold a password.
impl fmt::Debug for Databases {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Databases").finish_non_exhaustive()
    }
}

impl Hosting {
    /// Has a stack keep its log in this PostgreSQL database, and run the relay in the publisher's
    /// place. A database whose relay no embedded stack installed is refused.
    pub fn database(mut self, url: impl Into<String>) -> Self {
        self.databases.log = Some(url.into());
        self
    }

    /// Has a stack run the mirror into this PostgreSQL database, whose copied rows are first made
    /// those of the stack. It may be the log's, and is refused if it has another's mirror.
    pub fn mirror(mut self, url: impl Into<String>) -> Self {
        self.databases.mirror = Some(url.into());
        self
    }
}

impl Databases {
    /// Marks the databases as an embedded stack's, and adds their variables. On a deployed stack's
    /// database, the relay would take events away from the real topics, and the mirror would erase rows.
    pub(super) async fn claim(
        &self,
        variables: &mut BTreeMap<String, String>,
    ) -> Result<(), Error> {
        for (name, duty, url) in [
            ("EVENTS_DATABASE_URL", Duty::Relay, &self.log),
            ("MIRROR_DATABASE_URL", Duty::Mirror, &self.mirror),
        ] {
            let (Some(url), step) = (url, "use the database") else {
                continue;
            };
            let database = PostgresOptions::new(url).open().await.doing(step)?;
            if database.is_anonymous(duty).await.doing(step)? {
                let why =
                    "it has a relay or a mirror that may be a deployed stack's, so name another";
                return Err(Error::new(step, why));
            }
            database.assign(duty, OWNER).await.doing(step)?;
            variables.insert(name.into(), url.clone());
        }
        Ok(())
    }

    /// Installs the relay's queue, and loads the mirror. The log has been prepared.
    pub(super) async fn prepare(
        &self,
        application: &Application,
        wiring: &Wiring,
    ) -> Result<(), Error> {
        if self.log.is_some() {
            let step = "install the relay's queue";
            wiring
                .relay_queue()
                .await
                .doing(step)?
                .install()
                .await
                .doing(step)?;
        }
        if self.mirror.is_some() {
            let step = "load the mirror";
            let copy = MirrorCopy::open(application, wiring).await.doing(step)?;
            let views = copy
                .views()
                .await
                .doing(step)?
                .into_iter()
                .map(|it| it.view);
            copy.load(&Vec::from_iter(views), |_| ())
                .await
                .doing(step)?;
        }
        Ok(())
    }
}
