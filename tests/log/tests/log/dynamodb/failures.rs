//! Cancellation reasons, lost replies and races in the middle of a call.

use foldstream_local::{Fault, When};
use foldstream_log::ErrorKind::{self, *};
use foldstream_log::{EventLog, ManifestChange};
use serde_json::json;

use super::{COLLIDED, FAILED, NONE, THROTTLED, cancel, transactions};
use crate::sample::*;
use crate::store::Dynamo;

#[tokio::test]
async fn each_cancellation_has_its_verdict() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&write("a", 1..=1)).await.unwrap();
    // Manifest, rebuild lock, head, event, snapshot, fence.
    let transaction = foldstream_log::Transaction::from(commit("a", 2..=2).with_snapshot(1, "{}"))
        .fence(fence("f", 0));
    let table: &[(&[&str], ErrorKind)] = &[
        (&[FAILED, FAILED, FAILED], FeatureManifestChanged),
        (&[COLLIDED, FAILED, FAILED], RebuildInProgress),
        (&[COLLIDED, THROTTLED, FAILED], Conflict),
        (&[NONE, NONE, FAILED, FAILED], Conflict),
        (&[NONE, NONE, NONE, FAILED], StreamHeadDrift),
        (&[NONE, NONE, COLLIDED, FAILED], Conflict),
        (&[NONE, NONE, NONE, NONE, FAILED], Conflict),
        (&[NONE, NONE, NONE, NONE, FAILED, FAILED], Conflict),
        (&[NONE, NONE, COLLIDED, NONE, NONE, FAILED], FenceConflict),
        (&[NONE, NONE, COLLIDED], Conflict),
        (&[THROTTLED, NONE, NONE, NONE, NONE, COLLIDED], Transient),
        (&[COLLIDED, THROTTLED], Transient),
        (&[NONE, NONE, NONE, THROTTLED], Transient),
        (&["ProvisionedThroughputExceeded"], Transient),
        (&[NONE, NONE, NONE, "ValidationError"], Backend),
    ];
    for (reasons, kind) in table {
        cancel(&dynamo, reasons);
        let error = log.commit(&transaction).await.unwrap_err();
        assert_eq!(error.kind(), *kind, "{reasons:?}: {error}");
        assert_eq!(
            error.is_retryable(),
            !matches!(kind, StreamHeadDrift | Backend)
        );
    }
    log.commit(&transaction).await.unwrap();
}

#[tokio::test]
async fn a_collision_on_a_control_item_is_retried_unseen_but_not_for_ever() {
    let (dynamo, log) = Dynamo::initialized().await;
    for reasons in [&[COLLIDED][..], &[NONE, COLLIDED], &[COLLIDED, COLLIDED]] {
        cancel(&dynamo, reasons);
    }
    log.commit(&write("a", 1..=1)).await.unwrap();
    assert_eq!(dynamo.services.counts().operation("TransactWriteItems"), 4);

    let lasting = dynamo
        .services
        .inject(transactions().always(), Fault::Cancel(vec![COLLIDED]));
    refused(log.commit(&write("a", 2..=2)).await, Transient);
    assert_eq!(lasting.hits(), 9);
}

#[tokio::test]
async fn throttling_is_retried_and_then_transient() {
    let (dynamo, log) = Dynamo::initialized().await;
    dynamo
        .services
        .inject(transactions().times(2), Fault::Throttle);
    log.commit(&write("a", 1..=1)).await.unwrap();

    dynamo
        .services
        .inject(When::any().always(), Fault::Throttle);
    refused(log.commit(&write("a", 2..=2)).await, Transient);
    refused(log.head(&"a".into()).await, Transient);
}

#[tokio::test]
async fn a_commit_whose_reply_was_lost_is_reported_as_written_once() {
    let (dynamo, log) = Dynamo::initialized().await;
    // What happens to the resends of a commit that was applied.
    let resends = [
        None,
        Some(Fault::LoseReply),
        Some(Fault::Throttle),
        Some(Fault::Cancel(vec![NONE, NONE, FAILED, FAILED])),
        Some(Fault::Cancel(vec![FAILED])),
        Some(Fault::Error("TransactionInProgressException")),
        Some(Fault::Error("AccessDeniedException")),
    ];
    for (sequence, resend) in (1..).zip(resends) {
        let lost = dynamo.services.inject(transactions(), Fault::LoseReply);
        resend.map(|fault| dynamo.services.inject(transactions().always(), fault));
        assert_eq!(
            log.append(append("a", sequence)).await.unwrap().sequence,
            at(sequence)
        );
        assert_eq!(lost.hits(), 1);
        dynamo.services.heal();
    }
    assert_eq!(stored(&log, "a").await, [1, 2, 3, 4, 5, 6, 7]);
}

#[tokio::test]
async fn an_unanswered_commit_that_lost_its_place_is_a_conflict() {
    let (dynamo, log) = Dynamo::initialized().await;
    dynamo.services.inject(transactions(), Fault::Unavailable);
    let resend = dynamo.services.hold(transactions());
    let rival = async {
        resend.reached(1).await;
        dynamo.open().commit(&write("a", 1..=1)).await.unwrap();
        resend.release();
    };
    let ours = write("a", 1..=1);
    refused(tokio::join!(log.commit(&ours), rival).0, Conflict);
}

#[tokio::test]
async fn a_commit_that_cannot_be_settled_is_never_called_retryable() {
    let (dynamo, log) = Dynamo::initialized().await;
    let transaction = write("a", 1..=1);
    dynamo.services.inject(transactions(), Fault::LoseReply);
    dynamo
        .services
        .inject(transactions().always(), Fault::Throttle);
    dynamo
        .services
        .inject(When::operation("Query").always(), Fault::Throttle);

    let error = refused(log.commit(&transaction).await, Backend);

    assert!(
        !error.is_retryable() && error.to_string().contains("may or may not"),
        "{error}"
    );
    dynamo.services.heal();
    assert!(log.is_written(&transaction).await.unwrap());

    // Not being there yet proves nothing while the request may still arrive, and nor does a
    // refusal for a reason that can pass.
    dynamo.services.inject(transactions(), Fault::Unavailable);
    cancel(&dynamo, &[NONE, FAILED]);
    refused(log.commit(&write("a", 2..=2)).await, Backend);
    dynamo
        .services
        .inject(transactions().always(), Fault::Unavailable);
    refused(log.commit(&write("a", 2..=2)).await, Backend);
}

#[tokio::test]
async fn a_commit_in_doubt_keeps_asking_until_its_stalled_transaction_is_recovered() {
    let (dynamo, log) = Dynamo::initialized().await;
    dynamo.services.record();
    let stalled = dynamo.services.inject(
        transactions().always(),
        Fault::Error("TransactionInProgressException"),
    );
    let recovery = async {
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        dynamo.services.heal();
    };
    tokio::join!(
        async { log.commit(&write("a", 1..=1)).await.unwrap() },
        recovery
    );
    let sends = dynamo.services.recorded();
    let tokens = std::collections::BTreeSet::from_iter(
        sends
            .iter()
            .filter_map(|it| it.body["ClientRequestToken"].as_str()),
    );
    assert_eq!(
        (stalled.hits() > 3, tokens.len(), stored(&log, "a").await),
        (true, 1, vec![1])
    );
}

#[tokio::test]
async fn a_probe_that_cannot_read_gives_no_verdict() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&write("a", 1..=1)).await.unwrap();
    dynamo.services.inject(
        When::operation("Query"),
        Fault::Error("AccessDeniedException"),
    );
    let error = refused(log.commit(&write("a", 1..=1)).await, Backend);
    assert!(
        error.to_string().contains("AccessDeniedException"),
        "{error}"
    );
}

#[tokio::test]
async fn a_commit_in_the_middle_of_a_probe_is_not_drift() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&write("a", 1..=1)).await.unwrap();
    let derived = dynamo.services.hold_reply(When::operation("Query"));
    let rival = async {
        derived.reached(1).await;
        log.commit(&write("a", 2..=2)).await.unwrap();
        derived.release();
    };
    let stale = write("a", 1..=1);
    refused(tokio::join!(log.commit(&stale), rival).0, Conflict);
}

#[tokio::test]
async fn a_changed_manifest_costs_a_warm_writer_one_retry() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&write("a", 1..=1)).await.unwrap();
    dynamo.set_features(2, r#"{"stream-heads":1}"#).await;
    assert!(refused(log.commit(&write("a", 2..=2)).await, FeatureManifestChanged).is_retryable());
    log.commit(&write("a", 2..=2)).await.unwrap();

    dynamo.set_features(3, "{}").await;
    refused(log.commit(&write("a", 3..=3)).await, StoreNotInitialized);
}

#[tokio::test]
async fn a_lone_snapshot_is_judged_by_its_first_failed_action() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&write("a", 1..=1)).await.unwrap();
    for (reasons, expected) in [
        (&[FAILED, FAILED, FAILED][..], Err(FeatureManifestChanged)),
        (&[NONE, FAILED, FAILED], Err(StreamHeadDrift)),
        (&[NONE, NONE, FAILED], Ok(false)),
        (&[NONE, THROTTLED], Err(Transient)),
        (&[NONE, COLLIDED], Err(Transient)),
        (&[NONE, NONE, "ValidationError"], Err(Backend)),
        (&[COLLIDED], Ok(true)),
    ] {
        cancel(&dynamo, reasons);
        let written = log.write_snapshot(&snapshot("a", 1, 1)).await;
        assert_eq!(
            written.map_err(|error| error.kind()),
            expected,
            "{reasons:?}"
        );
    }
    let mut huge = snapshot("a", 2, 1);
    huge.payload = vec![b'x'; 409_600];
    refused(log.write_snapshot(&huge).await, InvalidArgument);
}

#[tokio::test]
async fn compaction_stops_when_its_type_becomes_history_dependent() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&write("a", 1..=60)).await.unwrap();
    log.commit(&commit("a", 61..=101).with_snapshot(1, "{}").into())
        .await
        .unwrap();
    let second_batch = dynamo.services.hold(transactions().after(1));
    let operator = async {
        second_batch.reached(1).await;
        let change = ManifestChange::AddHistoryDependent(vec![ACCOUNT.into()]);
        log.change_manifest(&change).await.unwrap();
        second_batch.release();
    };
    let id = "a".into();
    refused(
        tokio::join!(log.compact(&id, at(101)), operator).0,
        HistoryDependentProjection,
    );
    assert_eq!(stored(&log, "a").await, [100, 101]);
}

#[tokio::test]
async fn compaction_resends_a_batch_a_limited_number_of_times() {
    let (dynamo, log) = Dynamo::initialized().await;
    log.commit(&commit("a", 1..=2).with_snapshot(1, "{}").into())
        .await
        .unwrap();
    dynamo
        .services
        .inject(transactions().times(9 + 8), Fault::Cancel(vec![FAILED]));
    refused(
        log.compact(&"a".into(), at(2)).await,
        FeatureManifestChanged,
    );
    assert_eq!(log.compact(&"a".into(), at(2)).await.unwrap(), 2);
}

#[tokio::test]
async fn initialization_is_withdrawn_if_an_old_writer_slips_in() {
    let dynamo = Dynamo::empty().await;
    let log = dynamo.open();
    let first_scan = dynamo.services.hold_reply(When::operation("Scan"));
    let old_writer = async {
        first_scan.reached(1).await;
        dynamo.put("a", 1, json!({"metadata": "{}"})).await;
        first_scan.release();
    };
    refused(
        tokio::join!(log.initialize(), old_writer).0,
        StreamHeadsNotMigrated,
    );

    let manifest = log.manifest().await.unwrap();
    assert_eq!((manifest.version, manifest.is_initialized()), (2, false));
}

#[tokio::test]
async fn initialization_does_not_take_a_rivals_first_commit_for_an_old_log() {
    let dynamo = Dynamo::empty().await;
    let (log, rival) = (dynamo.open(), dynamo.open().with_lazy_initialization());
    let first_scan = dynamo.services.hold(When::operation("Scan"));
    let rival = async {
        first_scan.reached(1).await;
        rival.commit(&write("a", 1..=1)).await.unwrap();
        first_scan.release();
    };
    assert!(!tokio::join!(log.initialize(), rival).0.unwrap());
}
