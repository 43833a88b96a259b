//! Erasing a person's data.

mod club;
mod mortal;
mod refusals;
mod storm;

use std::sync::Arc;

use foldstream_log::{Append, Event, Metadata, NewEvent, Read, Segment, Sequence, Upcasters};
use foldstream_messaging::SqsSink;
use foldstream_projection::operate::{Erase, Erased, SnapshotChange};
use foldstream_projection::store::Scan;
use foldstream_projection::{Answer, Engine, ErrorKind, Placement, RowId, Rows};
use serde_json::json;

use self::club::*;
use crate::changes::{deployed, findings};
use crate::world::{EVENTS, World, acknowledged, ample, deliver, key};

async fn erase(engine: &Engine, request: Erase) -> Erased {
    engine.erase(&[request], ample()).await.unwrap().remove(0)
}

/// Every item of both tables, as text.
async fn everything(world: &World) -> Vec<String> {
    let page = world.views.scan(Scan::new(100_000)).await.unwrap();
    assert!(page.cursor.is_none());
    let plain = |item| {
        serde_dynamo::from_item::<_, serde_json::Value>(item)
            .unwrap()
            .to_string()
    };
    let mut items = Vec::from_iter(page.items.into_iter().map(plain));
    if world.is_dynamo {
        let scan = world
            .services
            .dynamodb()
            .scan()
            .table_name(EVENTS)
            .send()
            .await
            .unwrap();
        assert!(scan.last_evaluated_key().is_none());
        items.extend(
            scan.items()
                .iter()
                .map(|it| format!("{:?}", std::collections::BTreeMap::from_iter(it))),
        );
    }
    for stream in world
        .log
        .list_streams(Segment::ALL, None, 1_000)
        .await
        .unwrap()
        .streams
    {
        let events = world
            .log
            .read_all(Read::new(&stream.entity_id))
            .await
            .unwrap();
        items.extend(
            events
                .iter()
                .map(|it| format!("{} {:?}", String::from_utf8_lossy(&it.payload), it.metadata)),
        );
        let snapshot = world.log.read_snapshot(&stream.entity_id).await.unwrap();
        items.extend(snapshot.map(|it| String::from_utf8_lossy(&it.state().unwrap()).into_owned()));
    }
    items.extend(
        world
            .log
            .erasures()
            .await
            .unwrap()
            .iter()
            .map(|it| it.to_json()),
    );
    items
}

async fn holding(world: &World, text: &str) -> Vec<String> {
    Vec::from_iter(
        everything(world)
            .await
            .into_iter()
            .filter(|it| it.contains(text)),
    )
}

async fn card(world: &World, member: &str) -> Card {
    let rows = Rows::new(cards("cards"), world.views.clone());
    rows.get(member).await.unwrap().unwrap().row
}

/// Ada's three events, and Bob's one.
async fn join(world: &World, engine: &Engine) -> Vec<Event> {
    let members = engine.application().repository::<Card>(world.log.clone());
    for event in [named(NAME), Member::Visited, Member::Visited] {
        members.execute("ada", &event).await.unwrap();
    }
    let bob = world.append("bob", &[named("Bob")]).await;
    [world.log.read_all(Read::new("ada")).await.unwrap(), bob].concat()
}

#[tokio::test]
async fn a_name_goes_from_events_snapshot_and_rows_and_nothing_else_changes() {
    for world in [World::memory(), World::dynamo().await] {
        let engine = deployed(&world, club(&world)).await;
        let events = join(&world, &engine).await;
        deliver(&engine, &events).await;
        let before = everything(&world).await;
        let planned = engine
            .check_erase(&[Erase::new("ada")])
            .await
            .unwrap()
            .remove(0);
        assert_eq!(everything(&world).await, before);

        let erased = erase(&engine, Erase::new("ada")).await.complete().unwrap();
        for it in [&planned, &erased] {
            assert_eq!(
                (it.events, it.snapshot, it.rows, it.erasure.through.get()),
                (1, SnapshotChange::Replaced, 2, 3)
            );
        }
        assert_eq!(holding(&world, NAME).await, [""; 0]);
        assert_eq!(
            card(&world, "ada").await,
            Card {
                name: String::new(),
                visits: 2
            }
        );
        assert_eq!(card(&world, "bob").await.name, "Bob");
        let stored = world.log.read_all(Read::new("ada")).await.unwrap();
        assert_eq!(
            (&stored[0].metadata, &stored[1..]),
            (&events[0].metadata, &events[1..3])
        );

        assert_eq!(deliver(&engine, &events).await.counts.folded, 0);
        assert_eq!(
            erase(&engine, Erase::new("ada"))
                .await
                .complete()
                .unwrap()
                .events,
            0
        );
        assert_eq!(
            (holding(&world, NAME).await.len(), world.sent().len()),
            (0, 4)
        );
        assert_eq!(engine.rewound(&[], usize::MAX).await.unwrap(), []);
    }
}

#[tokio::test]
async fn the_records_have_a_frozen_form() {
    let world = World::memory();
    let engine = world.build(bare(&world));
    world.append("a#1", &[named(NAME)]).await;
    erase(&engine, Erase::new("a#1").with_principal())
        .await
        .complete()
        .map(drop)
        .unwrap();
    let record = r#"{"entityId":"a#1","at":"2030-01-01T00:00:00Z","through":1,"newest":"2030-01-01T00:00:00Z","principal":true,"unreadable":false,"finished":true}"#;
    assert_eq!(
        world.stored(key("erasures", "stream#a%231")).await,
        json!({"pk": "erasures", "sk": "stream#a%231", "_erasure": record})
    );
    assert_eq!(world.log.erasures().await.unwrap()[0].to_json(), record);
}

#[tokio::test]
async fn a_late_delivery_gives_the_name_to_no_new_projection_and_no_fifo_destination() {
    let world = World::memory();
    let engine = deployed(&world, club(&world)).await;
    let events = join(&world, &engine).await;
    drop(erase(&engine, Erase::new("ada")).await.complete().unwrap());

    let later = club(&world).projector(teams("later", Placement::PerStream, str::to_owned));
    deliver(&deployed(&world, later.clone()).await, &events).await;
    assert_eq!(holding(&world, NAME).await, [""; 0]);
    assert_eq!(
        world.stored(key("row#later#1#red", "row")).await["members"],
        json!({"ada": "", "bob": "Bob"})
    );

    let url = world.services.create_queue("out.fifo", &[]).unwrap();
    let publisher = world
        .builder(later)
        .ordered(Arc::new(SqsSink::new(world.services.sqs(), url)), "club");
    acknowledged(publisher.build().unwrap().publish(events, ample()).await);
    let sent = world
        .services
        .accepted("out.fifo")
        .into_iter()
        .map(|it| Event::from_envelope(&it.body).unwrap());
    let first = Vec::from_iter(sent.filter(|it| it.id == "ada:1").map(|it| it.payload));
    assert_eq!(first, [br#"{"name":"","team":"red"}"#]);
}

#[tokio::test]
async fn only_a_delivered_event_with_personal_data_costs_a_read_and_its_outage_holds_up_no_other() {
    let world = World::dynamo().await;
    let engine = deployed(&world, club(&world)).await;
    let events = join(&world, &engine).await;
    deliver(&engine, &events[..1]).await;
    let reads = foldstream_local::When::operation("Query")
        .on(EVENTS)
        .always();
    world.services.inject(
        reads,
        foldstream_local::Fault::Error("AccessDeniedException"),
    );
    let report = engine
        .project(
            foldstream_projection::Feed::Projector,
            events[1..].to_vec(),
            ample(),
        )
        .await;
    assert_eq!(
        (report.unfinished, card(&world, "ada").await.visits),
        (vec![2], 2)
    );
}

#[tokio::test]
async fn a_command_that_loaded_before_the_erasure_cannot_store_its_snapshot() {
    for visits in [0, 2] {
        let world = World::memory();
        let engine = world.build(club(&world));
        let members = engine.application().repository::<Card>(world.log.clone());
        for event in [named(NAME)]
            .into_iter()
            .chain(vec![Member::Visited; visits])
        {
            members.execute("ada", &event).await.unwrap();
        }
        let mut stale = members.load("ada").await.unwrap();
        drop(erase(&engine, Erase::new("ada")).await.complete().unwrap());
        assert!(!members.save_snapshot(&mut stale).await.unwrap());
        let commit = members
            .prepare(&mut stale, &[Member::Visited], &world.log.stamp())
            .unwrap();
        assert!(
            world
                .log
                .commit(&commit.into())
                .await
                .unwrap_err()
                .is_conflict()
        );
        assert_eq!(holding(&world, NAME).await, [""; 0]);
    }
}

#[tokio::test]
async fn a_snapshot_is_deleted_if_nothing_can_make_it_and_redacted_if_its_events_are_gone() {
    let world = World::memory();
    join(&world, &world.build(club(&world))).await;
    let unlisted = world.build(bare(&world).projector(cards("cards")));
    assert_eq!(
        erase(&unlisted, Erase::new("ada"))
            .await
            .complete()
            .unwrap()
            .snapshot,
        SnapshotChange::Deleted
    );
    assert_eq!(holding(&world, NAME).await, [""; 0]);

    let world = World::memory();
    let listed = world.build(bare(&world).aggregate::<Card>(|it| it));
    join(&world, &world.build(club(&world))).await;
    world
        .log
        .compact(&"ada".into(), Sequence::new(2))
        .await
        .unwrap();
    let refused = world
        .build(bare(&world))
        .erase(&[Erase::new("ada")], ample())
        .await
        .unwrap_err();
    assert!(
        refused.to_string().contains("`.aggregate(..)`"),
        "{refused}"
    );
    drop(erase(&listed, Erase::new("ada")).await.complete().unwrap());
    let state = listed
        .application()
        .repository::<Card>(world.log.clone())
        .load("ada")
        .await
        .unwrap()
        .state;
    assert_eq!(
        (state, holding(&world, NAME).await.len()),
        (
            Card {
                name: String::new(),
                visits: 2
            },
            0
        )
    );
}

#[tokio::test]
async fn the_principal_and_the_address_go_on_request() {
    let world = World::memory();
    let engine = world.build(club(&world));
    let mut metadata = Metadata::default();
    (metadata.principal_id, metadata.address) = (Some("user-ada".into()), Some("192.0.2.7".into()));
    metadata.command_id = Some("c-1".into());
    world
        .log
        .append(
            Append::of("ada", &[named(NAME), Member::Visited])
                .unwrap()
                .metadata(metadata),
        )
        .await
        .unwrap();
    for (request, left) in [
        (Erase::new("ada"), 2),
        (Erase::new("ada").with_principal(), 0),
    ] {
        drop(erase(&engine, request).await.complete().unwrap());
        for (text, count) in [("user-ada", left), ("192.0.2.7", left), ("c-1", 2)] {
            assert_eq!(holding(&world, text).await.len(), count, "{text}");
        }
    }
}

#[tokio::test]
async fn what_the_application_does_not_know_is_kept_and_named() {
    let world = World::memory();
    let engine = world.build(club(&world));
    let raw =
        |kind, payload: &str| Append::new("ada", "member").event(NewEvent::new(kind, payload));
    let payload = format!(r#"{{"name":"{NAME}","team":"red","fee":1.10}}"#);
    world
        .log
        .append(raw("member:named", &payload))
        .await
        .unwrap();
    world
        .log
        .append(raw("member:nmaed", &payload))
        .await
        .unwrap();
    let erased = erase(&engine, Erase::new("ada")).await.complete().unwrap();
    assert_eq!(
        erased.kept,
        [
            r#"events of type "member:nmaed""#,
            r#"the field "fee" of "member:named""#
        ]
    );
    let first = world
        .log
        .read_all(Read::new("ada"))
        .await
        .unwrap()
        .remove(0);
    assert_eq!(first.payload, br#"{"fee":1.10,"name":"","team":"red"}"#);

    assert_eq!(holding(&world, NAME).await.len(), 1);
    drop(
        erase(&engine, Erase::new("ada").with_unreadable())
            .await
            .complete()
            .unwrap(),
    );
    assert_eq!(holding(&world, NAME).await, [""; 0]);
}

#[tokio::test]
async fn an_old_version_of_an_event_is_stored_upcast_without_what_the_upcaster_drops() {
    #[derive(serde::Serialize, serde::Deserialize)]
    enum Second {
        #[serde(rename = "member:named")]
        Named { team: String },
    }
    impl foldstream_log::DomainEvent for Second {
        const ENTITY_TYPE: &'static str = "member";
        fn version(_: &str) -> i64 {
            2
        }
    }
    let world = World::memory();
    world.append("ada", &[named(NAME)]).await;
    let upcasters = Upcasters::new().with(
        "member",
        "member:named",
        1,
        |old: serde_json::Value| json!({"team": old["team"]}),
    );
    let engine = world.build(
        world
            .application()
            .with_upcasters(upcasters)
            .redact(|it: Second| Some(it)),
    );
    drop(erase(&engine, Erase::new("ada")).await.complete().unwrap());
    let event = world
        .log
        .read_all(Read::new("ada"))
        .await
        .unwrap()
        .remove(0);
    assert_eq!(
        (event.version, &*event.payload),
        (2, &br#"{"team":"red"}"#[..])
    );
}

#[tokio::test]
async fn an_erasure_that_a_restore_of_either_table_has_undone_is_found_and_repeated() {
    for restores_log in [true, false] {
        let (mut world, backup) = (World::memory(), World::memory());
        for world in [&world, &backup] {
            let engine = deployed(world, club(world)).await;
            deliver(&engine, &join(world, &engine).await).await;
        }
        drop(
            erase(&world.build(club(&world)), Erase::new("ada"))
                .await
                .complete()
                .unwrap(),
        );
        match restores_log {
            true => world.log = backup.log.clone(),
            false => world.views = backup.views.clone(),
        }
        world.append("ada", &[named("Ada King")]).await;
        let engine = world.build(club(&world));
        assert_ne!(holding(&world, NAME).await.len(), 0);
        let record = engine.erasures().await.unwrap().remove(0);
        assert!(!record.finished);
        drop(
            erase(&engine, Erase::again(record))
                .await
                .complete()
                .unwrap(),
        );
        assert_eq!(holding(&world, NAME).await, [""; 0]);
        assert_eq!(card(&world, "ada").await.name, "Ada King");
        assert!(engine.erasures().await.unwrap()[0].finished);
    }
}

#[tokio::test]
async fn a_row_whose_stream_was_deleted_by_hand_is_removed_by_a_rebuild_and_stays_removed() {
    let mut world = World::memory();
    let engine = world.build(club(&world));
    let events = join(&world, &engine).await;
    deliver(&engine, &events).await;
    let log = foldstream_log::MemoryLog::new();
    log.put_event(events[3].clone());
    world.log = Arc::new(log);

    let engine = world.build(club(&world));
    for row in [RowId::new("cards", 1, "ada"), RowId::new("teams", 1, "red")] {
        assert_eq!(
            findings(&engine, &row.consumer()).await,
            [r#"the log has no stream "ada""#]
        );
        assert!(engine.rebuild(&row, ample()).await.unwrap());
        assert_eq!(findings(&engine, &row.consumer()).await, [""; 0]);
    }
    deliver(&engine, &events).await;
    assert_eq!(holding(&world, NAME).await, [""; 0]);
    assert_eq!(
        world.stored(key("row#teams#1#red", "row")).await["members"],
        json!({"bob": "Bob"})
    );
}
