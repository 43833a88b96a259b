//! What an erasure asks of the log.

use foldstream_log::{Erasure, ErrorKind, Event, Metadata, Read};

use crate::sample::*;
use crate::store::Store;

on_every_back_end!(
    an_event_is_rewritten_only_while_it_is_as_read,
    a_snapshot_is_replaced_only_at_the_counter_that_was_read,
    records_are_listed_and_are_no_streams,
);

async fn an_event_is_rewritten_only_while_it_is_as_read(store: &Store) {
    let (log, mut metadata) = (store.open().await, Metadata::default());
    (metadata.principal_id, metadata.address) = (Some("ada".into()), Some("192.0.2.7".into()));
    log.append(append("a", 1).metadata(metadata).seal())
        .await
        .unwrap();
    let old = log.read_all(Read::new("a")).await.unwrap().remove(0);
    let edited = |edit: fn(&mut Event)| {
        let mut new = old.clone();
        edit(&mut new);
        new
    };
    for edit in [
        |it: &mut Event| it.event_type.clear(),
        |it: &mut Event| it.metadata.timestamp.clear(),
        |it: &mut Event| it.metadata.principal_id = Some("bob".into()),
        |it: &mut Event| it.payload = vec![0xff],
    ] {
        refused(
            log.rewrite_event(&old, &edited(edit)).await,
            ErrorKind::InvalidArgument,
        );
    }
    let new =
        edited(|it| (it.version, it.payload, it.metadata.principal_id) = (2, b"{}".to_vec(), None));
    assert!(log.rewrite_event(&old, &new).await.unwrap());
    assert!(!log.rewrite_event(&old, &old).await.unwrap());
    assert_eq!(
        log.read_all(Read::new("a")).await.unwrap(),
        std::slice::from_ref(&new)
    );

    store.remove_event("a", 1).await;
    assert!(!log.rewrite_event(&new, &new).await.unwrap());
    assert_eq!(stored(&*log, "a").await, [0; 0]);
}

async fn a_snapshot_is_replaced_only_at_the_counter_that_was_read(store: &Store) {
    let (log, id) = (store.open().await, "a".into());
    log.commit(&write("a", 1..=3)).await.unwrap();
    refused(
        log.replace_snapshot(&id, 0, Some(&snapshot("a", 1, 4)))
            .await,
        ErrorKind::StreamHeadDrift,
    );
    for (counter, new, is_taken) in [
        (1, Some(snapshot("a", 2, 2)), false),
        (0, Some(snapshot("a", 1, 2)), true),
        (1, Some(snapshot("a", 2, 1)), false),
        (1, Some(snapshot("a", 2, 3)), true),
        (1, None, false),
        (2, None, true),
    ] {
        let before = log.read_snapshot(&id).await.unwrap();
        assert_eq!(
            log.replace_snapshot(&id, counter, new.as_ref())
                .await
                .unwrap(),
            is_taken
        );
        assert_eq!(
            log.read_snapshot(&id).await.unwrap(),
            if is_taken { new } else { before }
        );
    }
    log.commit(&commit("a", 4..=4).with_snapshot(1, "{}").into())
        .await
        .unwrap();
}

async fn records_are_listed_and_are_no_streams(store: &Store) {
    let log = store.open().await;
    log.commit(&write("a", 1..=1)).await.unwrap();
    assert_eq!(
        (
            log.erasures().await.unwrap(),
            log.erasure(&"a".into()).await.unwrap()
        ),
        (vec![], None)
    );
    let record = |id: &str, through| Erasure::new(id, jiff::Timestamp::UNIX_EPOCH, at(through));
    let long = "é'".repeat(600);
    for it in [record("a", 1), record(&long, 2), record("a", 3)] {
        log.record_erasure(&it).await.unwrap();
    }
    let mut all = log.erasures().await.unwrap();
    all.sort_by_key(|it| it.through);
    assert_eq!(all, [record(&long, 2), record("a", 3)]);
    assert_eq!(
        log.erasure(&"a".into()).await.unwrap(),
        Some(record("a", 3))
    );
    assert_eq!(
        log.list_streams(foldstream_log::Segment::ALL, None, 10)
            .await
            .unwrap()
            .streams
            .len(),
        1
    );
    match store {
        Store::Memory(_) => {}
        Store::Dynamo(dynamo) => {
            let item = dynamo
                .get("SYSTEM#ERASURES", -3_848_465_438_864_589_366)
                .await
                .unwrap();
            assert_eq!(*item["erasure"].as_s().unwrap(), all[1].to_json());
        }
        Store::Postgres(postgres) => {
            let text: String = postgres
                .value("SELECT erasure FROM $E__evt_fs_erasures WHERE entity_id = 'a'")
                .await;
            assert_eq!(text, all[1].to_json());
        }
    }
}
