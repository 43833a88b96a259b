//! Repositories that are set up as the application says, wherever they are made.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::sync::Arc;

use foldstream_log::{
    Aggregate, DomainEvent, EntityId, Event, EventLog, Repository, Snapshot, Upcasters,
};
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::definition::Vocabulary;
use crate::{Application, Engine, user_code};

type Configure<A> = fn(Repository<A>) -> Repository<A>;

/// Applies a stream's events in turn to an aggregate that nobody keeps, and says if that panics.
type Evolve = Box<dyn FnMut(&Event) -> Result<(), String> + Send>;

type MadeSnapshot = Result<Option<Snapshot>, foldstream_log::Error>;

/// The aggregates that an application lists.
#[derive(Clone, Default)]
pub(crate) struct Aggregates(BTreeMap<TypeId, Listing>);

#[derive(Clone)]
struct Listing {
    entity_type: &'static str,
    vocabulary: Vocabulary,
    /// Its [`Configure`].
    configure: Arc<dyn Any + Send + Sync>,
    trial: fn() -> Evolve,
    clean_snapshot: fn(&Engine, EntityId) -> BoxFuture<'static, MadeSnapshot>,
}

fn trial<A: Aggregate + 'static>() -> Evolve {
    let mut state = A::default();
    Box::new(move |event| {
        user_code::run("evolving the aggregate", || {
            event
                .decode()
                .into_iter()
                .flatten()
                .for_each(|it| state.evolve(&it));
            Ok(())
        })
    })
}

impl Engine {
    /// A snapshot of the stream without what has been erased from it; `None` if no aggregate is listed for it.
    pub(crate) async fn clean_snapshot_of(
        &self,
        stream: &EntityId,
        entity_type: &str,
    ) -> Option<MadeSnapshot> {
        let listing = self.application().aggregates.of(entity_type)?;
        Some((listing.clean_snapshot)(self, stream.clone()).await)
    }
}

impl Aggregates {
    pub(crate) fn vocabularies(&self) -> impl Iterator<Item = Vocabulary> {
        self.0.values().map(|it| it.vocabulary)
    }

    fn of(&self, entity_type: &str) -> Option<&Listing> {
        self.0.values().find(|it| it.entity_type == entity_type)
    }

    pub(crate) fn trial(&self, entity_type: &str) -> Option<Evolve> {
        self.of(entity_type).map(|it| (it.trial)())
    }

    pub(super) fn repository<A: Aggregate + 'static>(
        &self,
        log: Arc<dyn EventLog>,
        upcasters: &Upcasters,
    ) -> Repository<A> {
        let repository = Repository::new(log).with_upcasters(upcasters.clone());
        let listed = self.0.get(&TypeId::of::<A>());
        match listed.and_then(|it| it.configure.downcast_ref::<Configure<A>>()) {
            Some(configure) => configure(repository),
            None => repository,
        }
    }
}

impl Application {
    /// Lists an aggregate, and says how to set up its repositories: `|it| it` for the defaults. That
    /// reaches processes, served commands and erasures too, and [`validate`](Self::validate) checks its upcasters.
    pub fn aggregate<A: Aggregate + 'static>(
        mut self,
        configure: fn(Repository<A>) -> Repository<A>,
    ) -> Self {
        let listing = Listing {
            entity_type: A::Event::ENTITY_TYPE,
            vocabulary: Vocabulary::of::<A::Event>(),
            configure: Arc::new(configure),
            trial: trial::<A>,
            clean_snapshot: |engine, stream| {
                let repository = engine
                    .application()
                    .repository::<A>(Arc::clone(engine.log()));
                async move { repository.clean_snapshot(&stream).await }.boxed()
            },
        };
        self.aggregates.0.insert(TypeId::of::<A>(), listing);
        self
    }

    /// A repository on `log` with the application's upcasters, and set up as the aggregate is listed.
    pub fn repository<A: Aggregate + 'static>(&self, log: Arc<dyn EventLog>) -> Repository<A> {
        self.aggregates.repository(log, &self.upcasters)
    }
}
