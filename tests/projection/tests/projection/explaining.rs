//! Explaining a row, and listing all rows.

use std::num::NonZeroU8;

use foldstream_local::{Fault, When};
use foldstream_projection::operate::{Agreement, Explained, Explanation, Fate, Inquiry, Telling};
use foldstream_projection::{EffectWindow, Engine, ErrorKind, Placement, Rows};
use futures::StreamExt;
use serde_json::json;

use crate::till::{FAILS, PLACEMENTS, closed, rang, ringing, row_id};
use crate::world::{HOUR, World, ample, deliver, key, note};

/// The events, whether the whole log was read, and the end.
async fn explain(
    engine: &Engine,
    row: &str,
    inquiry: &Inquiry,
) -> (Vec<Explained>, bool, Explanation) {
    let (mut events, mut is_whole) = (Vec::new(), false);
    let mut tell = |telling| match telling {
        Telling::Event(event) => events.push(*event),
        _ => is_whole = true,
    };
    let end = engine
        .explain(&row_id(row), inquiry, &mut tell)
        .await
        .unwrap();
    (events, is_whole, end)
}

fn outline(events: &[Explained]) -> Vec<String> {
    let fate = |fate: &Fate| match fate {
        Fate::Applied { after, .. } => after.clone().unwrap_or("removed".into()),
        Fate::Rejected(reason) => format!("rejected: {reason}"),
        Fate::Parked(_) => "parked".into(),
        other => format!("{other:?}"),
    };
    events
        .iter()
        .map(|it| format!("{} {}", it.position, fate(&it.fate)))
        .collect()
}

#[tokio::test]
async fn each_event_of_the_row_is_told_with_its_fate() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let engine = world.engine(world.bug.loud(placement));
        world
            .append(
                "t",
                &[
                    ringing("a", 5, 2),
                    rang("other", 1),
                    rang("a", -1),
                    closed("a"),
                    rang("a", FAILS),
                ],
            )
            .await;
        world.append_raw("t", "till:polished", 1, "{}").await;
        deliver(
            &engine,
            &world
                .append("t", &[rang("a", 7), rang("a", FAILS), rang("a", 1)])
                .await,
        )
        .await;
        engine
            .skip(&note(&engine, "t").await.unwrap(), ample())
            .await
            .unwrap();

        let (events, is_whole, end) = explain(&engine, "a", &Inquiry::default()).await;
        assert_eq!(
            outline(&events),
            [
                r#"t:1 {"last":5,"total":5}"#,
                "t:3 rejected: no refunds",
                "t:4 removed",
                "t:5 Skipped",
                r#"t:7 {"last":7,"total":7}"#,
                "t:8 parked",
                "t:9 Waiting"
            ]
        );
        assert_eq!(
            (is_whole, end.agreement),
            (placement == Placement::PerStream, Agreement::Agrees)
        );
        assert_eq!(
            (end.row.unwrap(), end.passed_over["till:polished"]),
            (r#"{"last":7,"total":7}"#.into(), 1)
        );
        let Fate::Applied { effects, .. } = &events[0].fate else {
            panic!()
        };
        assert_eq!(
            Vec::from_iter(
                effects
                    .iter()
                    .map(|it| (it.id.clone(), it.body.clone(), it.is_muted))
            ),
            Vec::from_iter(world.sent().into_iter().map(|it| (it.id, it.body, false)))
        );

        world
            .tamper(key("row#takings#1#a", "row"), "total", json!(8))
            .await;
        let (.., end) = explain(&engine, "a", &Inquiry::default()).await;
        assert!(matches!(end.agreement, Agreement::Differs(how) if how.contains("total")));
    }
}

#[tokio::test]
async fn a_time_or_a_stream_narrows_it_and_listed_streams_are_told_by_time() {
    for placement in PLACEMENTS {
        let world = World::memory();
        let (start, mut inquiry) = (world.now(), Inquiry::default());
        let engine = world.engine(
            world
                .bug
                .quiet(placement)
                .effects("out", EffectWindow::since(start + HOUR)),
        );
        for (stream, amount) in [("y", 1), ("x", 10), ("y", 100)] {
            deliver(
                &engine,
                &world.append(stream, &[ringing("a", amount, 1)]).await,
            )
            .await;
            world.wait(HOUR);
        }
        let (events, ..) = explain(&engine, "a", &inquiry).await;
        let is_muted = |it: &Explained| matches!(&it.fate, Fate::Applied { effects, .. } if effects[0].is_muted);
        let told = Vec::from_iter(
            events
                .iter()
                .map(|it| format!("{} {}", it.position, is_muted(it))),
        );
        match placement {
            Placement::InRow => assert_eq!(told, ["y:1 true", "x:1 false", "y:2 false"]),
            _ => assert_eq!(told, ["x:1 false", "y:1 true", "y:2 false"]),
        }

        inquiry.at = Some(start + HOUR);
        let (.., end) = explain(&engine, "a", &inquiry).await;
        assert!(
            end.row.unwrap().contains(r#""total":11}"#) && end.agreement == Agreement::NotCompared
        );
        (inquiry.at, inquiry.streams) = (None, vec!["y".into()]);
        let (_, is_whole, end) = explain(&engine, "a", &inquiry).await;
        assert!(
            !is_whole
                && end.row.unwrap().contains("101")
                && end.agreement == Agreement::NotCompared
        );
    }
}

#[tokio::test]
async fn a_row_that_no_event_has_reached_is_looked_for_in_the_whole_log() {
    let world = World::memory();
    let engine = world.engine(world.bug.quiet(Placement::InRow));
    deliver(&engine, &world.append("t", &[rang("a", FAILS)]).await).await;
    world.append_raw("u", "till:rang", 1, "{}").await;
    let (events, is_whole, end) = explain(&engine, "a", &Inquiry::default()).await;
    assert_eq!(
        (outline(&events), is_whole, end.row, end.unread),
        (vec!["t:1 parked".into()], true, None, 1)
    );
}

#[tokio::test]
async fn all_rows_are_listed_once_whatever_the_segments_and_a_damaged_one_hides_no_other() {
    for world in [World::memory(), World::dynamo().await] {
        let projection = world.bug.loud(Placement::InRow);
        let mut events = Vec::from_iter((0..40).map(|n| ringing(&format!("r#{n}"), n, 1)));
        events.push(closed("r#0"));
        deliver(
            &world.engine(projection.clone()),
            &world.append("t", &events).await,
        )
        .await;
        world
            .tamper(key("row#takings#1#r%231", "row"), "total", json!("one"))
            .await;
        world
            .services
            .inject(When::operation("Scan").always(), Fault::ShortPage(7));
        let rows = Rows::new(projection, world.views.clone());
        for segments in [1, 5] {
            let all: Vec<_> = rows.all(NonZeroU8::new(segments).unwrap()).collect().await;
            let mut totals =
                Vec::from_iter(all.iter().map(|it| it.as_ref().map(|it| it.row.total).ok()));
            totals.sort();
            assert_eq!(
                totals,
                Vec::from_iter([None].into_iter().chain((2..40).map(Some)))
            );
            assert!(all.iter().any(|it| {
                it.as_ref()
                    .is_err_and(|it| it.kind() == ErrorKind::InvalidItem)
            }));
        }
    }
}

#[tokio::test]
async fn a_stream_that_was_parked_before_it_reached_the_row_is_told_too() {
    let world = World::memory();
    let engine = world.engine(world.bug.quiet(Placement::InRow));
    deliver(&engine, &world.append("t", &[rang("a", 5)]).await).await;
    deliver(&engine, &world.append("u", &[rang("a", FAILS)]).await).await;
    deliver(&engine, &world.append("v", &[rang("b", FAILS)]).await).await;
    let (events, is_whole, _) = explain(&engine, "a", &Inquiry::default()).await;
    assert_eq!(
        (&outline(&events)[1..], is_whole),
        (&["u:1 parked".to_owned()][..], false)
    );
}
