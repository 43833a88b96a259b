//! Reading events and listing streams.

use foldstream_log::ErrorKind::{InvalidArgument, InvalidRecord, Replay};
use foldstream_log::{
    Append, Commit, Details, EventLog, Read, Segment, StreamInfo, Transaction, Upcasters,
};
use futures::StreamExt;

use crate::sample::*;
use crate::store::Store;

on_every_back_end!(
    a_page_keeps_to_its_range_and_limit,
    a_broken_event_ends_the_page_before_it,
    the_latest_events_come_oldest_first,
    a_streamed_read_upcasts_and_stops_at_its_first_error,
    every_stream_is_listed_once,
    a_survey_finds_another_entity_type_anywhere_in_a_stream,
);

async fn a_page_keeps_to_its_range_and_limit(store: &Store) {
    let log = store.open().await;
    log.commit(&commit("a", 1..=12).with_snapshot(1, "{}").into())
        .await
        .unwrap();
    log.commit(&write("a:1", 1..=1)).await.unwrap();
    store.remove_event("a", 6).await;

    for (after, through, limit, expected, more) in [
        (-5, None, 2, &[1, 2][..], true),
        (4, Some(8), 9, &[5, 7, 8], false),
        (8, Some(10), 2, &[9, 10], false),
        (9, None, usize::MAX, &[10, 11, 12], false),
        (12, None, 1, &[], false),
        (5, Some(5), 1, &[], false),
        (5, Some(-1), 1, &[], false),
        (i64::MAX, None, 1, &[], false),
    ] {
        let page = log
            .read_page(&"a".into(), at(after), through.map(at), limit)
            .await
            .unwrap();
        assert_eq!(
            (&numbers(&page.events)[..], page.more),
            (expected, more),
            "after {after}"
        );
    }
    refused(
        log.read_page(&"a".into(), at(0), None, 0).await,
        InvalidArgument,
    );
    let range = log
        .read_all(Read::new("a").after(at(8)).through(at(11)))
        .await
        .unwrap();
    assert_eq!(numbers(&range), [9, 10, 11]);
    assert_eq!(log.head(&"absent".into()).await.unwrap(), at(0));
}

async fn a_broken_event_ends_the_page_before_it(store: &Store) {
    let log = store.open().await;
    log.commit(&write("a", 1..=4)).await.unwrap();
    store.corrupt_event("a", 3).await;

    let page = log.read_page(&"a".into(), at(0), None, 10).await.unwrap();
    assert_eq!((numbers(&page.events), page.more), (vec![1, 2], true));
    let error = refused(
        log.read_page(&"a".into(), at(2), None, 10).await,
        InvalidRecord,
    );
    assert!(
        matches!(error.details(), Some(Details::Record { sequence, .. }) if *sequence == at(3))
    );
    assert_eq!(
        numbers(&log.read_all(Read::new("a").after(at(3))).await.unwrap()),
        [4]
    );
}

async fn the_latest_events_come_oldest_first(store: &Store) {
    let log = store.open().await;
    log.commit(&write("a", 1..=60)).await.unwrap();
    log.commit(&commit("a", 61..=120).with_snapshot(1, "{}").into())
        .await
        .unwrap();

    for (count, first) in [(1, 120), (3, 118), (105, 16), (usize::MAX, 1)] {
        let events = log.read_latest(&"a".into(), count).await.unwrap();
        assert_eq!(numbers(&events), (first..=120).collect::<Vec<_>>());
    }
    assert!(
        log.read_latest(&"absent".into(), 5)
            .await
            .unwrap()
            .is_empty()
    );
    let upcasters =
        Upcasters::new().with_bytes(ACCOUNT, "account:deposited", 1, |_| Ok(Vec::new()));
    let read = Read::new("a").latest(3).through(at(119)).upcast(&upcasters);
    let upcast = log.read_all(read).await.unwrap();
    assert_eq!((numbers(&upcast), upcast[0].version), (vec![118, 119], 2));
    refused(log.read_latest(&"a".into(), 0).await, InvalidArgument);
}

async fn a_streamed_read_upcasts_and_stops_at_its_first_error(store: &Store) {
    let log = store.open().await;
    log.commit(&write("a", 1..=3)).await.unwrap();
    let upcasters = Upcasters::new().with_bytes(ACCOUNT, "account:deposited", 1, |event| {
        if event.sequence == at(2) {
            Err("no".into())
        } else {
            Ok(b"new".to_vec())
        }
    });

    let read: Vec<_> = log.read(Read::new("a").upcast(&upcasters)).collect().await;

    let [Ok(first), Err(error)] = &read[..] else {
        panic!("{read:?}")
    };
    assert_eq!((first.version, &first.payload[..]), (2, &b"new"[..]));
    assert_eq!(error.kind(), Replay);
}

async fn list(log: &dyn EventLog, segments: u32, limit: usize) -> Vec<StreamInfo> {
    let mut streams = Vec::new();
    for index in 0..segments {
        let (segment, mut cursor) = (Segment::new(index, segments).unwrap(), None);
        loop {
            let page = log
                .list_streams(segment, cursor.as_deref(), limit)
                .await
                .unwrap();
            assert!(page.streams.len() <= limit);
            streams.extend(page.streams);
            cursor = page.cursor;
            if cursor.is_none() {
                break;
            }
        }
    }
    streams.sort_by(|a, b| a.entity_id.cmp(&b.entity_id));
    streams
}

async fn every_stream_is_listed_once(store: &Store) {
    let log = store.open().await;
    log.initialize().await.unwrap();
    assert!(list(&*log, 1, 5).await.is_empty());

    let (mut transaction, mut expected) = (Transaction::new(), Vec::new());
    for (id, head) in ["A", "B b", "a", "a:1", "b", "z", "é"]
        .into_iter()
        .zip([1, 2, 14, 40, 1, 3, 1])
    {
        let (kind, deposits) = (format!("type of {id}"), (0..head).map(deposit));
        let append = Append::new(id, &kind).events(deposits);
        let commit: Commit = append.to_commit(at(0), &log.stamp()).unwrap();
        transaction = transaction.commit(commit.with_snapshot(1, "{}"));
        expected.push(StreamInfo::new(id, kind, at(head)));
    }
    log.commit(&transaction).await.unwrap();
    log.compact(&"z".into(), at(3)).await.unwrap();

    for (segments, limit) in [(1, 1), (1, 2), (1, 7), (1, usize::MAX), (3, 1), (4, 100)] {
        assert_eq!(
            list(&*log, segments, limit).await,
            expected,
            "{segments} segments of {limit}"
        );
    }
    refused(Segment::new(2, 2), InvalidArgument);
    refused(
        log.list_streams(Segment::ALL, None, 0).await,
        InvalidArgument,
    );
}

async fn a_survey_finds_another_entity_type_anywhere_in_a_stream(store: &Store) {
    let log = store.open().await;
    for (id, kind, events) in [
        ("mixed", "order", 40),
        ("mixed", "parcel", 1),
        ("mixed", "order", 2),
        ("plain", "order", 40),
    ] {
        log.append(Append::new(id, kind).events((0..events).map(deposit)))
            .await
            .unwrap();
    }
    for limit in [1, 100] {
        let (mut found, mut cursor) = (Vec::new(), None);
        loop {
            let page = log
                .survey_streams(Segment::ALL, cursor.as_deref(), limit)
                .await
                .unwrap();
            found.extend(
                page.streams
                    .iter()
                    .map(|it| (it.entity_id.to_string(), it.may_hold(|it| it == "parcel"))),
            );
            cursor = page.cursor;
            if cursor.is_none() {
                break;
            }
        }
        found.sort();
        assert_eq!(found, [("mixed".into(), true), ("plain".into(), false)]);
    }
}
