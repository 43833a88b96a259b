//! What a handler is given of the stack that it runs for.

use std::sync::Arc;

use foldstream_log::{Aggregate, EventLog, Repository, Upcasters};

use super::Aggregates;
use crate::store::ViewStore;
use crate::{Engine, Error, Projection, Rows};

pub(crate) type SettingSource = dyn Fn(&str) -> Option<String> + Send + Sync;

/// The log, the rows and the settings of the stack whose effect a handler has. They are the deployed
/// stack's in a function and under `--stack`, and the embedded stack's in `demo` and `dev`.
///
/// ```
/// use foldstream_projection::declare::{Answer, Destination};
///
/// let mail = Destination::handler_with(4, async |effect, stack| {
///     let server = stack.setting("MAIL_SERVER")?;
///     println!("{} goes to {server}", effect.id);
///     Ok(Answer::Done)
/// });
/// ```
#[derive(Clone)]
pub struct Surroundings {
    log: Arc<dyn EventLog>,
    views: Arc<dyn ViewStore>,
    upcasters: Upcasters,
    aggregates: Aggregates,
    settings: Arc<SettingSource>,
}

impl Engine {
    /// What this engine gives to its handlers.
    pub fn surroundings(&self) -> Surroundings {
        Surroundings {
            log: Arc::clone(self.log()),
            views: Arc::clone(self.views()),
            upcasters: self.application.upcasters.clone(),
            aggregates: self.application.aggregates.clone(),
            settings: Arc::clone(&self.named_settings),
        }
    }
}

impl Surroundings {
    /// The event log. To append once for an effect, use its id as the [`Once`](foldstream_log::Once)
    /// and its [`metadata`](crate::Effect::metadata).
    pub fn log(&self) -> &Arc<dyn EventLog> {
        &self.log
    }

    /// The [application's repository](crate::Application::repository) on that log.
    pub fn repository<A: Aggregate + 'static>(&self) -> Repository<A> {
        self.aggregates
            .repository(Arc::clone(&self.log), &self.upcasters)
    }

    /// A reader of a projection's rows.
    pub fn rows<R: Clone + 'static>(&self, projection: Projection<R>) -> Rows<R> {
        Rows::new(projection, Arc::clone(&self.views))
    }

    /// A named setting: the function's variable, under `--stack` the stack's output of that name
    /// (`MailServer` for `MAIL_SERVER`), and on the embedded stack a
    /// [local setting](crate::Application::local_setting).
    ///
    /// # Errors
    ///
    /// If it is not set there.
    pub fn setting(&self, name: &str) -> Result<String, Error> {
        (self.settings)(name).ok_or_else(|| {
            Error::invalid(format!(
                "the setting {name} is missing: a function takes it from its variables, --stack from the stack's outputs, \
                 and the embedded stack from `local_setting`"
            ))
        })
    }
}
