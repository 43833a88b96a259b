//! What is carried along, and who finds it there.

use std::time::Duration;

use foldstream_local::When;
use foldstream_log::ErrorKind::{Duplicate, HistoryDependentProjection, InvalidArgument, Sealed};
use foldstream_log::{Append, ManifestChange, Once, Read};

use super::*;
use crate::sample::*;

/// Each way to read, by a reader that has to find the stream first.
async fn assert_found(open: impl Fn() -> DynamoLog, head: i64) {
    let id = "a".into();
    for after in 0..=head {
        for through in [None, Some(head), Some(head + 1)] {
            let page = open()
                .read_page(&id, at(after), through.map(at), 100)
                .await
                .unwrap();
            assert_eq!(
                numbers(&page.events),
                Vec::from_iter(after + 1..=head),
                "{through:?}"
            );
            assert!(page.events.iter().all(|event| event.entity_id == id));
        }
    }
    assert_eq!(
        numbers(&open().read_latest(&id, 2).await.unwrap()),
        [head - 1, head]
    );
    assert_eq!(open().head(&id).await.unwrap(), at(head));
    assert_eq!(
        open().read_snapshot(&id).await.unwrap(),
        Some(snapshot("a", 2, 4))
    );
    assert_eq!(
        open().find_command(&id, "later").await.unwrap(),
        Some(at(4))
    );
}

async fn everyone_follows(to: KeySpace) {
    let tables = Tables::moving_to(to).await;
    let mut poller = tables.poller(tables.to.table());
    let first = commit("a", 1..=3).with_snapshot(1, "{}");
    tables
        .log
        .commit(&write("stays", 1..=1).commit(first))
        .await
        .unwrap();
    triggered(&mut poller);
    assert_eq!(tables.moved("a").await, 4);

    let later = commit("a", 4..=4).once(Once::new("later"));
    tables.log.commit(&later.into()).await.unwrap();
    assert!(
        tables
            .source()
            .write_snapshot(&snapshot("a", 2, 4))
            .await
            .unwrap()
    );
    tables
        .source()
        .commit(&write("stays", 2..=2).commit(commit("a", 5..=5)))
        .await
        .unwrap();
    tables
        .source()
        .commit(&write("stays", 3..=3).fence(fence("a", 5)))
        .await
        .unwrap();
    let events = triggered(&mut poller).into_iter().map(|event| event.id);
    assert_eq!(
        Vec::from_iter(events.filter(|id| !id.starts_with("stays"))),
        ["a:4", "a:5"]
    );

    let streams = [("a", 5), ("stays", 3)].map(|(id, head)| StreamInfo::new(id, ACCOUNT, at(head)));
    assert_found(|| tables.source(), 5).await;
    assert_eq!(listed(&tables.source()).await, streams);
    assert_eq!(tables.deleted("a").await, 4);
    assert_found(|| tables.source(), 5).await;
    assert_eq!(listed(&tables.source()).await, streams);
    assert_eq!(listed(&tables.target()).await, streams[..1]);
    assert_eq!(
        tables.source().compact(&"a".into(), at(2)).await.unwrap(),
        2
    );
    assert_eq!(stored(&tables.target(), "a").await, [3, 4, 5]);
}

#[tokio::test]
async fn readers_and_writers_follow_to_another_table() {
    everyone_follows(KeySpace::new(TARGET)).await;
}

#[tokio::test]
async fn readers_and_writers_follow_to_a_prefix_in_the_same_table() {
    everyone_follows(KeySpace::new(TABLE).with_prefix("tenant").unwrap()).await;
}

#[tokio::test]
async fn a_writer_that_has_followed_once_goes_straight_there() {
    let tables = Tables::new().await;
    tables.log.append(append("a", 1)).await.unwrap();
    tables.moved("a").await;
    tables.log.commit(&write("a", 2..=98)).await.unwrap();

    tables.dynamo.services.reset_counts();
    tables.log.append(append("a", 1)).await.unwrap();
    let counts = tables.dynamo.services.counts();
    assert_eq!((counts.total(), counts.resource(TABLE)), (2, 0));
}

#[tokio::test]
async fn markers_seals_and_declarations_are_carried_along() {
    let tables = Tables::new().await;
    let (log, declared) = (
        &tables.log,
        ManifestChange::AddHistoryDependent(vec![ACCOUNT.into()]),
    );
    log.change_manifest(&declared).await.unwrap();
    log.append(Append::new("a", ACCOUNT).once(Once::new("idle")))
        .await
        .unwrap();
    let last = commit("a", 1..=2)
        .with_snapshot(1, "{}")
        .once(Once::new("close"))
        .seal();
    log.commit(&last.into()).await.unwrap();
    assert_eq!(tables.moved("a").await, 5);
    tables.deleted("a").await;

    for open in [Tables::source, Tables::target] {
        for command in ["idle", "close"] {
            let repeat = append("a", 1).after(at(0)).once(Once::new(command));
            refused(open(&tables).append(repeat).await, Duplicate);
        }
        refused(open(&tables).commit(&write("a", 3..=3)).await, Sealed);
        refused(
            open(&tables).compact(&"a".into(), at(1)).await,
            HistoryDependentProjection,
        );
    }
}

#[tokio::test]
async fn what_a_move_leaves_behind_is_frozen() {
    let tables = Tables::moving_to(KeySpace::new(TARGET).with_prefix("p").unwrap()).await;
    let retaining = tables
        .source()
        .with_retention(ACCOUNT, Duration::from_secs(3600));
    retaining.append(append("a", 1)).await.unwrap();
    tables.moved("a").await;
    assert_eq!(
        item_json(tables.dynamo.get("a", 1).await.unwrap())["movedTo"]["S"],
        TARGET
    );
    tables.deleted("a").await;

    let [source, target] = tables.both().await;
    let pointer = "SYSTEM#POINTER#ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb";
    let expected = [
        json!({
            "pk": {"S": pointer}, "sk": {"N": "0"},
            "entityId": {"S": "a"}, "table": {"S": TARGET}, "prefix": {"S": "p"},
        }),
        json!({"pk": {"S": "a"}, "sk": {"N": "-1"}, "head": {"N": "-9223372036854775808"}}),
    ];
    assert_eq!(source[1..], expected);
    let copy = target.last().unwrap();
    assert_eq!(copy["pk"]["S"], "SYSTEM#SPACE#p#a");
    assert!(copy["copiedFrom"]["S"] == TABLE && copy["ttl"].is_object());
}

#[tokio::test]
async fn a_stream_is_followed_through_several_moves() {
    let tables = Tables::new().await;
    tables.log.commit(&write("a", 1..=2)).await.unwrap();
    tables.moved("a").await;
    tables.log.append(append("a", 3)).await.unwrap();
    let onward = Rekey::new(
        &tables.target(),
        KeySpace::new(TABLE).with_prefix("p").unwrap(),
    )
    .unwrap();
    assert_eq!(rows(onward.move_stream(&"a".into()).await.unwrap()), 3);
    assert_eq!(rows(onward.delete_source(&"a".into()).await.unwrap()), 3);
    assert_eq!(tables.deleted("a").await, 2);

    tables.log.append(append("a", 4)).await.unwrap();
    assert_eq!(stored(&tables.source(), "a").await, [1, 2, 3, 4]);
}

#[tokio::test]
async fn until_the_flip_the_target_leads_back_to_the_source() {
    let tables = Tables::new().await;
    tables.log.commit(&write("a", 1..=90)).await.unwrap();
    let flip = tables
        .dynamo
        .services
        .hold(When::operation("TransactWriteItems").on(TABLE));
    let early = async {
        flip.reached(1).await;
        assert!(listed(&tables.target()).await.is_empty());
        let rest = tables
            .target()
            .read_all(Read::new("a").after(at(78)))
            .await
            .unwrap();
        assert_eq!(rest.len(), 12);
        tables.target().commit(&write("a", 91..=91)).await.unwrap();
        assert!(tables.dynamo.get("a", 91).await.is_some());
        flip.release();
    };
    assert_eq!(tokio::join!(tables.moved("a"), early).0, 91);
}

#[tokio::test]
async fn large_items_and_compacted_streams_move() {
    let tables = Tables::new().await;
    let large = || foldstream_log::NewEvent::new("account:noted", "x".repeat(370_000));
    let events = Append::new("a", ACCOUNT).events((0..7).map(|_| large()));
    tables.log.append(events).await.unwrap();
    let mut state = snapshot("a", 1, 7);
    state.payload = vec![b'y'; 400_000];
    tables.log.write_snapshot(&state).await.unwrap();
    tables
        .log
        .commit(&commit("b", 1..=3).with_snapshot(1, "{}").into())
        .await
        .unwrap();
    tables.log.compact(&"b".into(), at(3)).await.unwrap();

    for (id, rows, next) in [("a", 8, 8), ("b", 1, 4)] {
        assert_eq!(
            (tables.moved(id).await, tables.deleted(id).await),
            (rows, rows)
        );
        let appended = tables.source().append(append(id, 1)).await.unwrap();
        assert_eq!(appended.sequence, at(next));
    }
    assert_eq!(
        tables.source().read_snapshot(&"a".into()).await.unwrap(),
        Some(state)
    );
}

#[tokio::test]
async fn prefixes_keep_streams_apart_and_are_checked() {
    let tables = Tables::new().await;
    let under = |prefix| {
        let space = KeySpace::new(TABLE).with_prefix(prefix).unwrap();
        DynamoLog::in_space(tables.dynamo.services.dynamodb(), space)
    };
    for (log, id) in [
        (under("a"), "bc"),
        (under("ab"), "c"),
        (tables.source(), "abc"),
    ] {
        log.append(append(id, 1).once(Once::new("c1")))
            .await
            .unwrap();
        assert_eq!(listed(&log).await, [StreamInfo::new(id, ACCOUNT, at(1))]);
    }
    let long = refused(
        under("a").commit(&write(&"x".repeat(2048), 1..=1)).await,
        InvalidArgument,
    );
    assert!(
        long.to_string()
            .ends_with("takes 2063 bytes, and a key holds 2048")
    );
    for prefix in ["", "a#b", "a\n", &"p".repeat(129)] {
        refused(KeySpace::new(TABLE).with_prefix(prefix), InvalidArgument);
    }
    refused(
        Rekey::new(&tables.log, KeySpace::new(TABLE)),
        InvalidArgument,
    );
}
