//! Effects that become commands and events.

use foldstream_local::{Fault, When};
use foldstream_log::{Aggregate, Append, Metadata, Read};
use foldstream_projection::{Application, Destination, MAX_PROCESS_DEPTH, RowId};
use futures::TryStreamExt;

use super::*;
use crate::world::{at, deliver, key, undrained};

/// Takes a note unless the loan is returned.
#[derive(Default, Serialize, Deserialize)]
struct Book {
    is_back: bool,
}

impl Aggregate for Book {
    type Event = Loan;
    type Command = ();
    type Rejection = &'static str;

    fn decide(&self, (): &()) -> Result<Vec<Loan>, &'static str> {
        if self.is_back {
            Err("it is back")
        } else {
            Ok(vec![Loan::Noted])
        }
    }

    fn evolve(&mut self, event: &Loan) {
        self.is_back = matches!(event, Loan::Returned);
    }
}

/// Every event of a stream `a…` has an effect, which names the stream `target`.
fn reacting(world: &World, target: &'static str, process: Destination) -> Application {
    let source = Source::new(move |_, _: &Loan, cause: &Event| {
        let change = Change::put(Row::default());
        Ok(if cause.entity_id.as_str().starts_with('a') {
            change.effect(&target)
        } else {
            change
        })
    });
    let projection = Projection::new("loans", 1)
        .source(source)
        .effects("process", EffectWindow::ALL);
    world
        .application()
        .projector(projection)
        .destination("process", process)
}

fn processes() -> [Destination; 2] {
    [
        Destination::command::<Book, _>(|id: String| (id, ())),
        Destination::events(|id: String| (id, [Loan::Noted])),
    ]
}

async fn stream(world: &World, id: &str) -> Vec<Event> {
    world.log.read_all(Read::new(id)).await.unwrap()
}

#[tokio::test]
async fn a_reaction_whose_delivery_is_not_recorded_is_appended_once() {
    for process in processes() {
        let world = World::dynamo().await;
        let engine = world.build(reacting(&world, "b", process).with_settings(undrained()));
        deliver(&engine, &world.append("a", &[Loan::Noted]).await).await;
        // The first update takes the claim, and the second would record the delivery.
        world.services.inject(
            When::operation("UpdateItem").after(1).always(),
            Fault::Error("AccessDeniedException"),
        );
        assert_eq!(engine.sweep(ample()).await.counts.effects_sent, 1);
        world.services.heal();
        world.wait(HOUR);
        assert_eq!(
            acknowledged(engine.sweep(ample()).await)
                .counts
                .effects_sent,
            1
        );
        assert_eq!(stream(&world, "b").await.len(), 1);
    }
}

#[tokio::test]
async fn a_reaction_has_a_fresh_time_and_commit_and_the_trace_of_its_cause() {
    for process in processes() {
        let world = World::memory();
        let engine = world.build(reacting(&world, "b", process).with_settings(undrained()));
        let mut metadata = Metadata::stamped(at("2020-01-01T00:00:00Z"), "old");
        metadata.trace = Some(
            [("traceparent", "00-1"), ("baggage", "k=v")]
                .map(|(k, v)| (k.into(), v.into()))
                .into(),
        );
        metadata.extensions = [("tenant", "t"), ("evt.own", "x")]
            .map(|(k, v)| (k.into(), v.into()))
            .into();
        world
            .log
            .append(
                Append::of("a", &[Loan::Noted])
                    .unwrap()
                    .metadata(metadata.clone())
                    .seal(),
            )
            .await
            .unwrap();
        deliver(&engine, &stream(&world, "a").await).await;
        let id = engine
            .pending(&RowId::new("loans", 1, "a"))
            .await
            .unwrap()
            .unwrap()
            .next
            .unwrap()
            .id;
        world.sweep_after(&engine, 1).await;

        let reaction = stream(&world, "b").await.remove(0);
        assert_eq!(reaction.time(), Some(world.now()));
        let Metadata {
            commit_id,
            command_id,
            causation_id,
            trace,
            extensions,
            ..
        } = reaction.metadata;
        assert_ne!(commit_id, metadata.commit_id);
        assert_eq!(
            (command_id, causation_id.as_deref(), trace),
            (Some(id), Some("a:1"), metadata.trace)
        );
        assert_eq!(
            serde_json::json!(extensions),
            serde_json::json!({"tenant": "t", "foldstream.depth": "1"})
        );
    }
}

#[tokio::test]
async fn a_rejected_command_is_done_and_counted_and_stays_rejected_when_it_comes_again() {
    let world = World::memory();
    let [command, _] = processes();
    let engine = world.build(reacting(&world, "b", command).with_settings(undrained()));
    world.append("b", &[Loan::Returned]).await;
    deliver(&engine, &world.append("a", &[Loan::Noted]).await).await;
    let outbox = ["outbox", "effect#0000000000000000001"].map(|sort| key("row#loans#1#a", sort));
    let unsent = [
        world.stored(outbox[0].clone()).await,
        world.stored(outbox[1].clone()).await,
    ];
    let counts = acknowledged(engine.sweep(ample()).await).counts;
    assert_eq!(
        (
            counts.commands_rejected,
            counts.effects_sent,
            counts.effects_failed
        ),
        (1, 1, 0)
    );

    world.append("b", &[Loan::Due(Vec::new())]).await;
    for (key, item) in outbox.into_iter().zip(unsent) {
        world.store(key, item).await;
    }
    assert_eq!(
        acknowledged(engine.sweep(ample()).await)
            .counts
            .effects_sent,
        1
    );
    assert_eq!(stream(&world, "b").await.len(), 2);
}

#[tokio::test]
async fn a_chain_that_feeds_itself_stops_at_the_stated_depth_and_says_why() {
    for process in processes() {
        let world = World::memory();
        let engine = world.build(reacting(&world, "a", process));
        world.append("a", &[Loan::Noted]).await;
        for _ in 0..MAX_PROCESS_DEPTH * 2 {
            deliver(&engine, &stream(&world, "a").await).await;
        }
        assert_eq!(
            stream(&world, "a").await.len() as u32,
            1 + MAX_PROCESS_DEPTH
        );
        let pending = engine
            .outboxes()
            .try_collect::<Vec<_>>()
            .await
            .unwrap()
            .remove(0);
        assert!(pending.is_parked() && pending.reason.unwrap().contains("16 reactions in a row"));
    }
}

#[tokio::test]
async fn what_the_log_can_never_take_is_parked_and_a_body_that_does_not_fit_is_tried_again() {
    let [_, events] = processes();
    let numbered = Destination::events(|id: u32| (id.to_string(), [Loan::Noted]));
    for (target, process, is_parked, reason) in [
        ("", events.clone(), true, "an entity id takes"),
        ("sealed", events, true, "takes no more events"),
        (
            "a secret",
            numbered,
            false,
            "cannot read the effect: expected u32",
        ),
    ] {
        let world = World::memory();
        world
            .log
            .append(Append::of("sealed", &[Loan::Noted]).unwrap().seal())
            .await
            .unwrap();
        let engine = world.build(reacting(&world, target, process));
        deliver(&engine, &world.append("a", &[Loan::Noted]).await).await;
        let pending = engine
            .outboxes()
            .try_collect::<Vec<_>>()
            .await
            .unwrap()
            .remove(0);
        assert_eq!(pending.is_parked(), is_parked);
        assert!(
            pending
                .reason
                .as_ref()
                .is_some_and(|it| it.contains(reason) && !it.contains("secret")),
            "{pending:?}"
        );
    }
}
