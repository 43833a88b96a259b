//! Packed snapshots, and what is too large.

use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::GzEncoder;
use foldstream_log::ErrorKind::{self, CommitTooLarge};
use foldstream_log::{MAX_UNPACKED_BYTES, Repository, Snapshot, SnapshotPolicy};

use crate::sample::*;
use crate::store::Store;

on_every_back_end!(
    a_state_that_is_too_large_fits_when_packed,
    a_snapshot_that_is_left_out_is_reported,
    an_oversized_item_is_named,
);

fn holding(payload: impl Into<Vec<u8>>) -> Snapshot {
    Snapshot::new("a", ACCOUNT, 1, at(1), payload)
}

async fn a_state_that_is_too_large_fits_when_packed(store: &Store) {
    let (log, id) = (store.open().await, "a".into());
    let plain = Repository::<Account>::new(log.clone()).with_snapshots(SnapshotPolicy::Every(1));
    let packing = plain.clone().with_packing_above(1000);
    packing
        .execute("a", &Command::Deposit(vec![1]))
        .await
        .unwrap();
    assert_eq!(
        log.read_snapshot(&id).await.unwrap().unwrap().payload,
        br#"{"cents":1}"#
    );

    for _ in 0..2 {
        let done = packing
            .execute("a", &Command::Note("x".repeat(200_000)))
            .await;
        assert_eq!(done.unwrap().snapshot_left_out, None);
    }
    log.compact(&id, at(3)).await.unwrap();
    assert_eq!(plain.load("a").await.unwrap().state.notes.len(), 400_000);
}

async fn a_snapshot_that_is_left_out_is_reported(store: &Store) {
    let accounts =
        Repository::<Account>::new(store.open().await).with_snapshots(SnapshotPolicy::Every(1));
    let note = Command::Note("x".repeat(200_000));
    assert_eq!(
        accounts
            .execute("a", &note)
            .await
            .unwrap()
            .snapshot_left_out,
        None
    );
    let size = accounts
        .execute("a", &note)
        .await
        .unwrap()
        .snapshot_left_out
        .unwrap();
    assert!(size.bytes > 400_000 && size.limit == 380_000 && !size.fits());

    let crowded = accounts
        .execute("b", &Command::Deposit(vec![1; 97]))
        .await
        .unwrap();
    assert!(crowded.snapshot_left_out.unwrap().fits());
}

async fn an_oversized_item_is_named(store: &Store) {
    let (log, large) = (store.open().await, "x".repeat(380_000));
    let event = write_edited("a", |event| event.payload = large.clone().into());
    let snapshot = write("0", 1..=1).commit(commit("a", 1..=1).with_snapshot(1, &*large));
    for (transaction, name) in [(event, "event 1"), (snapshot, "the snapshot")] {
        let text = refused(log.commit(&transaction).await, CommitTooLarge).to_string();
        assert!(
            text.starts_with(r#"stream "a": "#) && text.ends_with(name),
            "{text}"
        );
    }
}

#[test]
fn a_snapshot_is_measured_as_the_budget_does_with_room_for_its_expiry() {
    let large = "x".repeat(380_000);
    let commit = commit("a", 1..=1).with_snapshot(1, &*large);
    let (_, _, item) = budget(foldstream_log::Transaction::from(commit).validate());
    assert_eq!(holding(large).size().bytes, item + 22);
}

#[test]
fn the_packed_form_is_frozen() {
    let packed = holding("foldstream-packed:gzip:H4sIAAAAAAAAA6tWSk7NKylWsjI0qgUAMyXTTgwAAAA=");
    assert_eq!(*packed.state().unwrap(), *br#"{"cents":12}"#);
    let ours = holding("x".repeat(1000)).packed();
    assert!(ours.payload.starts_with(b"foldstream-packed:gzip:H4sI"));
    assert_eq!(ours.clone().packed(), ours);
    assert_eq!(holding("{}").packed().payload, b"{}");
}

#[test]
fn a_damaged_or_unknown_packing_is_an_error() {
    let mut cut = holding("x".repeat(1000)).packed().payload;
    cut.truncate(cut.len() - 8);
    for payload in [
        &b"foldstream-packed:zstd:AAAA"[..],
        b"foldstream-packed:gzip:!",
        &cut,
    ] {
        refused(holding(payload).state(), ErrorKind::Snapshot);
    }
    let too_large = holding(vec![b'x'; MAX_UNPACKED_BYTES + 1]);
    assert!(!too_large.packed().size().fits());
}

#[test]
fn a_small_payload_cannot_unpack_past_the_limit() {
    let zeros = std::io::repeat(0).take(MAX_UNPACKED_BYTES as u64 + 1);
    let mut gzip = Vec::new();
    GzEncoder::new(zeros, Compression::fast())
        .read_to_end(&mut gzip)
        .unwrap();
    let payload = format!("foldstream-packed:gzip:{}", BASE64_STANDARD.encode(gzip));
    let error = refused(holding(payload).state().map(drop), ErrorKind::Snapshot);
    assert!(
        error.to_string().ends_with("more than 33554432 bytes"),
        "{error}"
    );
}
