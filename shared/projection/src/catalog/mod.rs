//! The catalog: what has been deployed to a views table, so that a build can tell a first version
//! from a second, and an event type that nobody wants from one that the next build wants.
//!
//! | Word | Meaning |
//! | --- | --- |
//! | build | An application as one program declares it. A fingerprint tells builds apart. |
//! | lineage | All the builds of one application, and every version that they had. The last build is the *deployed* one. |
//! | hold | A version holds the event times whose effects it causes. A window only asks for time; the catalog gives it. |
//! | reading | The catalog as one engine last saw it, at most a minute and a half ago. |
//! | permit | What a reading lets a build do with one version's events. |
//!
//! [`compare`] judges a build, [`record`] says how it changes the catalog, and [`permit`] what it may
//! then do. All three are pure. An engine acts on an old reading, so whatever another build could
//! undo is either recorded first, under the catalog's guard, or takes effect only after every
//! reading has been renewed.

mod absent;
mod build;
mod compare;
mod deploy;
mod inherit;
mod permit;
mod reading;
mod record;
mod timers;
mod times;

pub use self::build::Risk;
pub(crate) use self::build::{Acceptance, Build};
pub use self::compare::{Difference, Plan, Verdict};
pub use self::deploy::{Deploy, Version};
pub(crate) use self::permit::{Objection, Permit};
pub(crate) use self::reading::{CatalogCache, Reading, Rider};
pub(crate) use self::record::Fact;
pub(crate) use self::timers::TimerFate;
pub(crate) use self::times::Times;
