//! Rows that are read back, and rows that are folded again.

use foldstream_log::Sequence;
use foldstream_projection::{Change, Placement, Projection, Source};
use serde::{Deserialize, Serialize};

use crate::till::{PLACEMENTS, Takings, Till, closed, rang, row_id};
use crate::world::{HOUR, World, ample, deliver, key};

#[derive(Clone, Serialize, Deserialize)]
struct Coins {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    coins: Vec<u8>,
}

#[tokio::test]
async fn a_row_that_could_not_be_read_back_is_not_stored_and_parks_its_stream() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let source = Source::new(|_, event: &Till, _| {
            let &Till::Rang { amount, .. } = event else {
                unreachable!()
            };
            let coins = vec![1; amount as usize];
            Ok(Change::put(Coins { coins }))
        });
        let engine = world.engine(
            Projection::new("takings", 1)
                .placement(placement)
                .source(source),
        );
        let events = world.append("t", &[rang("t", 2), rang("t", 0)]).await;
        let failure = deliver(&engine, &events).await.parked.remove(0);
        assert_eq!(failure.sequence.get(), 2);
        for part in [
            "could not be read back",
            "missing field `coins`",
            "#[serde(default)]",
        ] {
            assert!(failure.reason.contains(part), "{failure:?}");
        }
        assert_eq!(
            world.stored_row("t").await["coins"],
            serde_json::json!([1, 1])
        );
    }
}

/// Takes the newest amount that is at most `most`.
fn newest_up_to(most: i64) -> Projection<Takings> {
    let source = Source::new(move |_, event: &Till, _| match *event {
        Till::Rang { amount, .. } if amount <= most => Ok(Change::put(Takings {
            total: amount,
            last: amount,
        })),
        _ => Ok(Change::reject("too much")),
    });
    Projection::new("takings", 1).source(source.latest())
}

#[tokio::test(start_paused = true)]
async fn rebuilding_a_latest_row_falls_back_to_the_newest_event_that_is_still_accepted() {
    let world = World::memory();
    let events = world
        .append("t", &Vec::from_iter((1..=3_000).map(|n| rang("t", n))))
        .await;
    deliver(&world.engine(newest_up_to(3_000)), &events[2_999..]).await;
    world
        .memory_log
        .remove_event(&"t".into(), Sequence::new(2_990));
    let expected = [
        (2_999, Some(2_999)),
        (2_990, Some(2_989)),
        (1_500, Some(1_500)),
        (1, Some(1)),
        (0, None),
    ];
    for (most, total) in expected {
        let engine = world.engine(newest_up_to(most));
        assert!(engine.rebuild(&row_id("t"), ample()).await.unwrap());
        assert_eq!(world.total(Placement::InRow, "t").await, total);
        assert_eq!(world.stored_row("t").await["_checkpoints"]["t"], 3_000);
    }
}

/// The exception that `docs/promises.md` states, with its example.
#[tokio::test]
async fn only_with_checkpoints_in_the_row_does_an_expired_tombstone_miscount_several_streams() {
    for (placement, remover, total) in [
        (Placement::InRow, "a", 1),
        (Placement::InRow, "b", 6),
        (Placement::PerStream, "b", 1),
    ] {
        let world = World::memory();
        let engine = world.engine(world.bug.quiet(placement).expire_tombstones(HOUR * 24 * 14));
        deliver(&engine, &world.append("a", &[rang("r", 5)]).await).await;
        deliver(&engine, &world.append(remover, &[closed("r")]).await).await;
        assert!(world.stored_row("r").await["_expires"].is_number());
        world
            .views
            .delete(&[key("row#takings#1#r", "row")])
            .await
            .unwrap();
        let newest = world.append("a", &[rang("r", 1)]).await.pop().unwrap();
        deliver(&engine, &[newest]).await;
        assert_eq!(world.total(placement, "r").await, Some(total));
    }
}
