//! Repositories that are set up as the application says, wherever they are made.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::sync::Arc;

use foldstream_log::{Aggregate, EventLog, Repository, Upcasters};

use crate::Application;
use crate::definition::Vocabulary;

type Configure<A> = fn(Repository<A>) -> Repository<A>;

/// The aggregates that an application lists, each with its [`Configure`].
#[derive(Clone, Default)]
pub(crate) struct Aggregates(BTreeMap<TypeId, (Vocabulary, Arc<dyn Any + Send + Sync>)>);

impl Aggregates {
    pub(crate) fn vocabularies(&self) -> impl Iterator<Item = Vocabulary> {
        self.0.values().map(|(vocabulary, _)| *vocabulary)
    }

    pub(super) fn repository<A: Aggregate + 'static>(
        &self,
        log: Arc<dyn EventLog>,
        upcasters: &Upcasters,
    ) -> Repository<A> {
        let repository = Repository::new(log).with_upcasters(upcasters.clone());
        let listed = self.0.get(&TypeId::of::<A>());
        match listed.and_then(|(_, configure)| configure.downcast_ref::<Configure<A>>()) {
            Some(configure) => configure(repository),
            None => repository,
        }
    }
}

impl Application {
    /// Lists an aggregate, and says how to set up its repositories: `|it| it` for the defaults. That
    /// reaches processes and served commands too, and [`validate`](Self::validate) checks its upcasters.
    pub fn aggregate<A: Aggregate + 'static>(
        mut self,
        configure: fn(Repository<A>) -> Repository<A>,
    ) -> Self {
        let listing = (Vocabulary::of::<A::Event>(), Arc::new(configure) as _);
        self.aggregates.0.insert(TypeId::of::<A>(), listing);
        self
    }

    /// A repository on `log` with the application's upcasters, and set up as the aggregate is listed.
    pub fn repository<A: Aggregate + 'static>(&self, log: Arc<dyn EventLog>) -> Repository<A> {
        self.aggregates.repository(log, &self.upcasters)
    }
}
