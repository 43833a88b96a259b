//! Handlers that are given their surroundings.

use foldstream_log::{Append, Once, Read};
use foldstream_projection::{Answer, Destination};
use futures::TryStreamExt;

use super::*;
use crate::world::deliver;

#[tokio::test]
async fn a_handler_gets_the_engines_log_rows_and_settings_and_a_missing_one_is_a_reason_to_wait() {
    let world = World::memory();
    let handler = Destination::handler_with(1, async |effect, stack| {
        let row = stack
            .rows(loans())
            .get(&effect.row.key)
            .await?
            .ok_or("no row")?
            .row;
        let copy = Append::of(stack.setting("COPY_TO")?, &[Loan::Due(row.times)])?;
        stack
            .log()
            .append(copy.metadata(effect.metadata()).once(Once::new(effect.id)))
            .await?;
        Ok(Answer::Done)
    });
    let application = world
        .application()
        .projector(loans())
        .destination("out", handler);
    let unset = world.build(application.clone());
    let events = world
        .append("a", &[Loan::Due(vec![world.in_hours(1)])])
        .await;
    deliver(&unset, &events).await;
    world.sweep_after(&unset, 1).await;
    let pending = unset
        .outboxes()
        .try_collect::<Vec<_>>()
        .await
        .unwrap()
        .remove(0);
    assert!(
        pending
            .reason
            .unwrap()
            .starts_with("the setting COPY_TO is missing")
    );

    let set = world
        .builder(application)
        .named_settings(|name| (name == "COPY_TO").then(|| "copy".into()));
    world.sweep_after(&set.build().unwrap(), 1).await;
    let copy = world
        .log
        .read_all(Read::new("copy"))
        .await
        .unwrap()
        .remove(0);
    assert_eq!(
        (copy.payload, copy.metadata.causation_id),
        (events[0].payload.clone(), Some("a:1".into()))
    );
}

#[tokio::test]
async fn a_body_that_does_not_decode_stays_out_of_the_reason() {
    let world = World::memory();
    let handler = Destination::handler_with(1, async |effect, _| {
        Ok(effect.decode::<u8>().map(|_| Answer::Done)?)
    });
    let engine = world.build(
        world
            .application()
            .projector(loans())
            .destination("out", handler),
    );
    deliver(
        &engine,
        &world.append("a", &[Loan::Due(vec![world.now()])]).await,
    )
    .await;
    world.sweep_after(&engine, 1).await;
    let pending = engine
        .outboxes()
        .try_collect::<Vec<_>>()
        .await
        .unwrap()
        .remove(0);
    assert!(pending.reason.unwrap().starts_with("expected u8"));
}
