//! What an erasure refuses before it writes, and what it names as left over.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldstream_projection::testing::{Events, check_erasure};
use foldstream_projection::{Application, Change, Projection, Source};

use super::*;

/// Why the erasure of both members is refused, which must leave every item as it was.
async fn refusal(world: &World, application: Application) -> String {
    let (engine, before) = (world.build(application), everything(world).await);
    let error = engine
        .erase(&[Erase::new("bob"), Erase::new("ada")], ample())
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), everything(world).await),
        (ErrorKind::Unerasable, before)
    );
    error.to_string()
}

fn picky(
    change: fn(&str) -> Result<Change<Card>, foldstream_projection::BoxError>,
) -> Projection<Card> {
    Projection::new("picky", 1).source(Source::new(move |_, event: &Member, _| match event {
        Member::Named { name, .. } if name.is_empty() => change(name),
        _ => Ok(Change::put(Card::default())),
    }))
}

#[tokio::test]
async fn a_redaction_that_would_break_the_stream_changes_nothing() {
    let world = World::memory();
    join(&world, &world.build(club(&world))).await;
    let by_name = |event: &Member, _: &Event| match event {
        Member::Named { name, .. } => vec![format!("name {name}")],
        Member::Visited => Vec::new(),
    };
    let keyed = Projection::new("names", 1).source(Source::keyed(by_name, |_, _, _, _| {
        Ok(Change::put(Card::default()))
    }));
    let longer = |event| match event {
        Member::Named { name, team } => Some(Member::Named {
            name: name + "?",
            team,
        }),
        Member::Visited => None,
    };
    for (application, why) in [
        (
            world.application(),
            r#"does not say what is personal in "member" events"#,
        ),
        (
            club(&world).projector(picky(|_| Err("no name".into()))),
            "picky@1 would fail",
        ),
        (
            club(&world).projector(picky(|_| Ok(Change::reject("no name")))),
            "picky@1 would reject it",
        ),
        (
            club(&world).projector(keyed),
            "a row's key cannot be erased",
        ),
        (
            club(&world).redact(|_: Member| Some(Member::Visited)),
            r#"turns it into a "member:visited""#,
        ),
        (club(&world).redact(longer), "changes it again"),
        (
            club(&world).redact(|_: Member| std::panic::resume_unwind(Box::new("oops"))),
            "panicked: oops",
        ),
    ] {
        let refusal = refusal(&world, application).await;
        assert!(
            refusal.contains(why) && !refusal.contains(NAME),
            "{refusal}"
        );
    }
}

#[tokio::test]
async fn a_stream_that_is_missing_unreadable_or_parked_is_refused_until_that_is_settled() {
    let world = World::memory();
    world.append("bob", &[named("Bob")]).await;
    assert!(
        refusal(&world, club(&world))
            .await
            .contains(r#""ada" cannot be erased: the log has no such stream"#)
    );

    let broken = NewEvent::new("member:named", format!(r#"{{"name":"{NAME}"}}"#));
    world
        .log
        .append(Append::new("ada", "member").event(broken))
        .await
        .unwrap();
    assert!(refusal(&world, club(&world)).await.contains("--unreadable"));

    let engine = world.build(bare(&world).projector(cards("cards")));
    deliver(&engine, &world.append("ada", &[Member::Visited]).await).await;
    let request = Erase::new("ada").with_unreadable();
    let parked = engine
        .erase(std::slice::from_ref(&request), ample())
        .await
        .unwrap_err();
    assert!(
        parked.to_string().contains("cards@1 is parked at event 1"),
        "{parked}"
    );
    let note = engine
        .note(&RowId::new("cards", 1, "").consumer(), &"ada".into())
        .await
        .unwrap()
        .unwrap();
    assert_eq!(engine.skip(&note, ample()).await.unwrap(), None);
    drop(erase(&engine, request).await.complete().unwrap());
    assert_eq!(
        (
            holding(&world, NAME).await.len(),
            card(&world, "ada").await.visits
        ),
        (0, 1)
    );
}

#[tokio::test]
async fn an_effect_that_waits_is_left_over_and_its_copy_goes_once_it_is_skipped() {
    let (world, is_down) = (World::memory(), Arc::new(AtomicBool::new(true)));
    let down = Arc::clone(&is_down);
    let out = world.answering(move |_| {
        if down.load(Relaxed) {
            Answer::Never("no".into())
        } else {
            Answer::Done
        }
    });
    let engine = world.build(club(&world).destination("out", out));
    deliver(&engine, &join(&world, &engine).await).await;
    let left = erase(&engine, Erase::new("ada"))
        .await
        .complete()
        .unwrap_err();
    assert!(
        left.to_string()
            .contains(r#"cards@1 "ada" has effects that are not sent yet"#),
        "{left}"
    );
    assert!(!engine.erasures().await.unwrap()[0].finished);

    let pending = engine
        .pending(&RowId::new("cards", 1, "ada"))
        .await
        .unwrap()
        .unwrap();
    engine.skip_effect(&pending).await.unwrap();
    is_down.store(false, Relaxed);
    assert_eq!(
        erase(&engine, Erase::new("ada"))
            .await
            .complete()
            .unwrap()
            .skipped_effects,
        1
    );
    assert_eq!(
        (holding(&world, NAME).await.len(), world.positions()),
        (0, vec![2, 3])
    );
}

#[tokio::test]
async fn a_version_that_cannot_be_cleaned_is_left_over_until_it_is_dropped() {
    let world = World::memory();
    let engine = deployed(
        &world,
        club(&world).projector(teams("old", Placement::PerStream, str::to_owned)),
    )
    .await;
    deliver(&engine, &join(&world, &engine).await).await;
    let planned = engine
        .check_erase(&[Erase::new("ada")])
        .await
        .unwrap()
        .remove(0);
    // The second time, only the row itself shows that it is wrong.
    for erased in [
        planned,
        erase(&engine, Erase::new("ada")).await,
        erase(&engine, Erase::new("ada")).await,
    ] {
        assert!(
            matches!(&erased.leftovers[..], [it] if it.starts_with(r#"row "red" of old@1"#)),
            "{erased:?}"
        );
    }

    let engine = deployed(&world, club(&world)).await;
    let left = erase(&engine, Erase::new("ada")).await.leftovers;
    assert_eq!(
        left,
        ["old@1 may have rows of it, and this build lacks that version; drop it"]
    );
    engine
        .drop_version(&RowId::new("old", 1, "").consumer(), &|_| {})
        .await
        .unwrap();
    drop(erase(&engine, Erase::new("ada")).await.complete().unwrap());
    assert_eq!(holding(&world, NAME).await, [""; 0]);
}

#[tokio::test]
async fn an_attribute_that_a_rebuild_would_keep_is_left_over_until_it_is_given_up() {
    let world = World::memory();
    let engine = deployed(&world, club(&world)).await;
    deliver(&engine, &join(&world, &engine).await).await;
    let row = || key("row#cards#1#ada", "row");
    world.tamper(row(), "nickname", json!(NAME)).await;
    world.tamper(row(), "_kept", json!(["nickname"])).await;
    let left = erase(&engine, Erase::new("ada")).await.leftovers;
    assert!(
        matches!(&left[..], [it] if it.contains("nickname") && it.contains("LostAttributes")),
        "{left:?}"
    );
    let engine = deployed(
        &world,
        club(&world).accept("cards@1", foldstream_projection::Risk::LostAttributes),
    )
    .await;
    drop(erase(&engine, Erase::new("ada")).await.complete().unwrap());
    assert_eq!(holding(&world, NAME).await, [""; 0]);
}

#[test]
fn the_kit_says_where_a_text_is_left() {
    let world = World::memory();
    let check = |application: Application, text| {
        check_erasure(
            &application,
            Events::of("ada", &[named(NAME), Member::Visited]),
            text,
        )
        .map_err(|it| it.to_string())
    };
    assert_eq!(check(club(&world), NAME), Ok(()));
    let left = check(club(&world).redact(|_: Member| None), NAME).unwrap_err();
    for place in [
        "event ada:1",
        "the snapshot of ada",
        "row#cards#1#ada",
        "row#teams#1#red",
    ] {
        assert!(left.contains(place), "{left}");
    }
    assert!(
        check(club(&world), "Grace")
            .unwrap_err()
            .contains("even before")
    );
}

#[tokio::test]
async fn a_redaction_that_would_make_something_happen_is_refused() {
    let world = World::memory();
    join(&world, &world.build(club(&world))).await;
    let blocking = Source::new(|_, event: &Member, _| match event {
        Member::Named { name, .. } if !name.is_empty() => Ok(Change::reject("blocked")),
        _ => Ok(Change::put(Card::default())),
    });
    let by_length = |card: &Card| {
        let at = jiff::Timestamp::from_second(card.name.len() as i64).unwrap();
        [foldstream_projection::declare::Timer::new(at, &"greet")]
    };
    for (projection, why) in [
        (
            Projection::new("blocking", 1).source(blocking),
            "which has rejected it",
        ),
        (
            cards("timed").timer("greet", "out", by_length),
            r#"set the timer "greet" anew"#,
        ),
    ] {
        let refusal = refusal(&world, bare(&world).projector(projection)).await;
        assert!(refusal.contains(why), "{refusal}");
    }
}

#[tokio::test]
async fn a_stream_whose_events_were_deleted_by_hand_loses_its_row_too() {
    let world = World::dynamo().await;
    let engine = world.build(bare(&world).projector(cards("cards")));
    deliver(&engine, &world.append("ada", &[named(NAME)]).await).await;
    let event = serde_dynamo::to_item(json!({"pk": "ada", "sk": 1})).unwrap();
    let delete = world.services.dynamodb().delete_item().table_name(EVENTS);
    delete.set_key(Some(event)).send().await.unwrap();
    let erased = erase(&engine, Erase::new("ada")).await.complete().unwrap();
    assert!(
        matches!(&erased.kept[..], [it] if it.contains("missing events")),
        "{erased:?}"
    );
    assert_eq!(holding(&world, NAME).await, [""; 0]);
}

#[tokio::test]
async fn a_repeat_spares_a_later_event_that_took_the_number_of_an_erased_one() {
    let mut world = World::memory();
    world.append("ada", &[named(NAME)]).await;
    drop(
        erase(&world.build(bare(&world)), Erase::new("ada"))
            .await
            .complete()
            .unwrap(),
    );

    // The log goes back to before the stream, and the views table keeps the record.
    world.memory_log = foldstream_log::MemoryLog::new();
    world.log = Arc::new(world.memory_log.clone());
    world.wait(crate::world::HOUR);
    world.append("ada", &[named("Grace")]).await;
    let engine = world.build(bare(&world));
    let record = engine.erasures().await.unwrap().remove(0);
    assert_eq!(erase(&engine, Erase::again(record)).await.events, 0);
    assert_eq!(holding(&world, "Grace").await.len(), 1);
}

#[tokio::test]
async fn a_drop_that_was_interrupted_still_holds_the_data() {
    let world = World::dynamo().await;
    let old = club(&world).projector(teams("old", Placement::PerStream, str::to_owned));
    let engine = deployed(&world, old).await;
    deliver(&engine, &join(&world, &engine).await).await;
    let (engine, old) = (
        deployed(&world, club(&world)).await,
        RowId::new("old", 1, "").consumer(),
    );
    let deletes = foldstream_local::When::operation("BatchWriteItem").always();
    world.services.inject(
        deletes,
        foldstream_local::Fault::Error("AccessDeniedException"),
    );
    engine.drop_version(&old, &|_| {}).await.unwrap_err();
    world.services.heal();
    let left = erase(&engine, Erase::new("ada")).await.leftovers;
    assert!(
        matches!(&left[..], [it] if it.starts_with("old@1 may have rows")),
        "{left:?}"
    );

    engine.drop_version(&old, &|_| {}).await.unwrap();
    drop(erase(&engine, Erase::new("ada")).await.complete().unwrap());
    assert_eq!(holding(&world, NAME).await, [""; 0]);
}

#[tokio::test]
async fn a_snapshot_that_stands_for_an_event_of_a_retired_type_is_redacted_and_kept() {
    let world = World::memory();
    let engine = world.build(club(&world));
    let retired = NewEvent::new("member:retired", "{}").at("ada", Sequence::new(1), "member");
    let state = format!(r#"{{"name":"{NAME}","visits":7}}"#);
    let commit = foldstream_log::Commit::new("ada", [retired]).with_snapshot(1, state);
    world.log.commit(&commit.into()).await.unwrap();
    drop(erase(&engine, Erase::new("ada")).await.complete().unwrap());
    let members = engine.application().repository::<Card>(world.log.clone());
    let card = members.load("ada").await.unwrap().state;
    assert_eq!((&*card.name, card.visits), ("", 7));
}

#[tokio::test]
async fn an_event_that_only_an_earlier_build_could_read_is_not_forgotten() {
    #[derive(serde::Serialize, serde::Deserialize)]
    enum Stricter {
        #[serde(rename = "member:named")]
        Named { email: String },
    }
    impl foldstream_log::DomainEvent for Stricter {
        const ENTITY_TYPE: &'static str = "member";
    }
    let world = World::memory();
    let earlier = bare(&world).projector(teams("old", Placement::PerStream, str::to_owned));
    deliver(
        &world.build(earlier),
        &world.append("ada", &[named(NAME)]).await,
    )
    .await;

    let source = Source::new(|_, _: &Stricter, _| Ok(Change::put(Team::default())));
    let old = Projection::new("old", 1)
        .placement(Placement::PerStream)
        .source(source);
    let later = world
        .application()
        .redact(|it: Stricter| Some(it))
        .projector(old);
    let left = erase(&world.build(later), Erase::new("ada").with_unreadable())
        .await
        .leftovers;
    assert!(
        left.iter().any(|it| it.contains("an earlier build folded")),
        "{left:?}"
    );
}
