//! Preparing the log, and always answering CloudFormation.

use std::{sync::atomic::Ordering, time::Duration};

use foldstream_lambda::{ErrorKind, Setup, prepare};
use foldstream_local::{Fault, When};
use foldstream_log::{EventLog, ManifestChange};
use foldstream_messaging::EventFilter;
use foldstream_projection::Application;
use foldstream_shop::application;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{lambda_api::LambdaApi, world::*};

async fn answer(world: &World, api: &mut LambdaApi, request: Value, deadline: Instant) -> Value {
    let returned = Setup::new(application(), &world.wiring())
        .handle(&request.to_string(), deadline)
        .await
        .unwrap();
    let sent = api.expect("/answer").await;
    assert_eq!(sent, returned);
    sent
}

async fn create(world: &World) -> Value {
    let mut api = LambdaApi::start().await;
    let request = api.resource_request("Create");
    answer(world, &mut api, request, deadline()).await
}

#[tokio::test]
async fn creating_initializes_the_log_declares_the_folded_types_and_says_so() {
    let world = World::uninitialized().await;
    let expected = json!({
        "Status": "SUCCESS",
        "Reason": "Initialized the event log. Declared history-dependent, so never compacted: customer, invoice, order, parcel, payment.",
        "PhysicalResourceId": "foldstream-setup",
        "StackId": "stack-1",
        "RequestId": "request-1",
        "LogicalResourceId": "Setup",
        "NoEcho": false,
        "Data": {},
    });
    assert_eq!(create(&world).await, expected);
    let manifest = world.log.manifest().await.unwrap();
    assert!(manifest.is_initialized());
    assert_eq!(
        json!(manifest.history_dependent),
        json!(["customer", "invoice", "order", "parcel", "payment"])
    );

    assert!(
        !prepare(&application(), &world.wiring())
            .await
            .unwrap()
            .initialized
    );
    assert_eq!(world.log.manifest().await.unwrap(), manifest);
}

#[tokio::test]
async fn an_update_keeps_the_resources_id_and_a_delete_always_succeeds() {
    let (mut world, mut api) = (World::new().await, LambdaApi::start().await);
    for request_type in ["Update", "Delete"] {
        let mut request = api.resource_request(request_type);
        request["PhysicalResourceId"] = "earlier".into();
        let answer = answer(&world, &mut api, request, deadline()).await;
        assert_eq!(
            [&answer["Status"], &answer["PhysicalResourceId"]],
            ["SUCCESS", "earlier"]
        );
        world.set("EVENTS_TABLE", "");
    }
}

#[tokio::test]
async fn a_folded_type_with_retention_is_refused() {
    let world = World::publishing_to(&[]).await;
    world
        .log
        .change_manifest(&ManifestChange::AddRetention(vec![
            "payment".into(),
            "session".into(),
        ]))
        .await
        .unwrap();
    let error = prepare(&application(), &world.wiring()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Setup);
    assert!(
        error.to_string().contains(r#"["payment"] have retention"#),
        "{error}"
    );
    assert!(
        world
            .log
            .manifest()
            .await
            .unwrap()
            .history_dependent
            .is_empty()
    );
}

#[tokio::test]
async fn a_fifo_destination_needs_the_history_of_the_types_that_it_gets() {
    let world = World::new().await;
    world
        .log
        .change_manifest(&ManifestChange::AddRetention(vec!["session".into()]))
        .await
        .unwrap();
    let error = prepare(&application(), &world.wiring()).await.unwrap_err();
    assert!(
        error.to_string().contains(r#"["session"] have retention"#),
        "{error}"
    );

    let invoices_only = application().publish_only(EventFilter::default().entity_type("invoice"));
    prepare(&invoices_only, &world.wiring()).await.unwrap();
    assert!(
        world
            .log
            .manifest()
            .await
            .unwrap()
            .history_dependent
            .contains("invoice")
    );
}

#[tokio::test]
async fn failures_are_answered_with_their_cause() {
    let mut world = World::uninitialized().await;
    world
        .services
        .inject(When::any().always(), Fault::Error("AccessDeniedException"));
    for (table, cause) in [
        ("events", "AccessDenied"),
        ("", "EVENTS_TABLE"),
        (&"é\u{1}".repeat(5_000), "EVENTS_TABLE"),
    ] {
        world.set("EVENTS_TABLE", table);
        let answer = create(&world).await;
        assert_eq!(answer["Status"], "FAILED");
        assert!(
            answer["Reason"].as_str().unwrap().contains(cause),
            "{answer}"
        );
        assert!(answer.to_string().len() <= 4_096);
    }
}

#[tokio::test]
async fn a_malformed_request_and_a_table_that_never_answers_are_answered_too() {
    let (world, mut api) = (World::uninitialized().await, LambdaApi::start().await);
    let request = api.resource_request("Import");
    assert_eq!(
        answer(&world, &mut api, request, deadline()).await["Status"],
        "FAILED"
    );

    let _hold = world.services.hold(When::any().always());
    let request = api.resource_request("Create");
    let answer = answer(
        &world,
        &mut api,
        request,
        Instant::now() + Duration::from_secs(4),
    )
    .await;
    assert!(
        answer["Reason"]
            .as_str()
            .unwrap()
            .starts_with("ran out of time"),
        "{answer}"
    );
}

#[tokio::test]
async fn an_answer_that_fails_is_sent_again_and_at_last_fails_the_invocation() {
    let (world, mut api) = (World::new().await, LambdaApi::start().await);
    let request = api.resource_request("Delete");
    api.outages.store(2, Ordering::SeqCst);
    assert_eq!(
        answer(&world, &mut api, request.clone(), deadline()).await["Status"],
        "SUCCESS"
    );

    api.outages.store(usize::MAX, Ordering::SeqCst);
    let error = Setup::new(application(), &world.wiring())
        .handle(&request.to_string(), deadline())
        .await
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "answering CloudFormation: HTTP status 503"
    );
}

/// The shop, after an ordinary mistake: `open-orders` is gone, with effects still to come.
fn without_open_orders() -> Application {
    let application =
        Application::new().accept("open-invoices@1", foldstream_projection::Risk::Removal);
    application.projector(foldstream_shop::order_balance())
}

async fn update(world: &World, application: Application, [old, new]: [u32; 2]) -> Value {
    let api = LambdaApi::start().await;
    let mut request = api.resource_request("Update");
    for (name, version) in [("OldResourceProperties", old), ("ResourceProperties", new)] {
        request[name] =
            json!({"CodeVersion": format!("arn:aws:lambda:us-east-1:0:function:setup:{version}")});
    }
    let setup = Setup::new(application, &world.wiring());
    setup
        .handle(&request.to_string(), deadline())
        .await
        .unwrap()
}

#[tokio::test]
async fn a_refused_build_fails_its_deploy_and_changes_nothing() {
    let world = World::uninitialized().await;
    create(&world).await;
    let before = (
        world.items_with("applications").await,
        world.log.manifest().await.unwrap(),
    );
    let bad = without_open_orders().publish_only(EventFilter::default().entity_type("refund"));
    let answer = update(&world, bad, [9, 10]).await;
    let reason = answer["Reason"].as_str().unwrap();
    assert_eq!(answer["Status"], "FAILED");
    assert!(
        reason.starts_with("this build is refused (see `plan`). open-orders@1: it is taken out"),
        "{reason}"
    );
    assert_eq!(
        (
            world.items_with("applications").await,
            world.log.manifest().await.unwrap()
        ),
        before
    );
}

#[tokio::test]
async fn a_rollback_always_goes_through_and_is_recorded() {
    let mut world = World::new().await;
    for (application, versions) in [(without_open_orders(), [1, 2]), (application(), [2, 3])] {
        assert_eq!(
            update(&world, application, versions).await["Status"],
            "SUCCESS"
        );
    }
    assert_eq!(
        update(&world, without_open_orders(), [3, 4]).await["Status"],
        "FAILED"
    );
    for versions in [[3, 2], [2, 2]] {
        assert_eq!(
            update(&world, without_open_orders(), versions).await["Status"],
            "SUCCESS"
        );
    }
    let engine = world.wiring().engine(without_open_orders()).await.unwrap();
    assert!(engine.plan().await.unwrap().is_deployed);

    world.set("EVENTS_TABLE", "");
    assert_eq!(
        update(&world, application(), [3, 2]).await["Status"],
        "SUCCESS"
    );
}

#[tokio::test]
async fn a_role_without_access_to_the_views_table_still_prepares_the_log_and_says_what_it_left_out()
{
    let world = World::uninitialized().await;
    world.services.inject(
        When::any().on("views").always(),
        Fault::Error("AccessDeniedException"),
    );
    let answer = create(&world).await;
    assert_eq!(answer["Status"], "SUCCESS");
    assert!(
        answer["Reason"]
            .as_str()
            .unwrap()
            .contains("The build was not checked against the catalog"),
        "{answer}"
    );
}

#[tokio::test]
async fn the_manifest_is_written_however_often_commits_are_in_its_way() {
    let world = World::new().await;
    let collisions = world.services.inject(
        When::operation("PutItem").on("events").times(25),
        Fault::Conflict,
    );
    assert_eq!(create(&world).await["Status"], "SUCCESS");
    assert_eq!(
        (
            collisions.hits(),
            world.log.manifest().await.unwrap().history_dependent.len()
        ),
        (25, 5)
    );
}

#[tokio::test]
async fn the_right_to_append_must_be_what_the_application_needs() {
    let reading =
        foldstream_projection::Application::new().projector(foldstream_shop::order_balance());
    for (application, granted, fault) in [
        (
            foldstream_shop::application(),
            "false",
            Some("may not append: run `template`, and deploy that"),
        ),
        (foldstream_shop::application(), "true", None),
        (
            reading.clone(),
            "true",
            Some("no right to: run `template`, and deploy that"),
        ),
        (reading, "false", None),
    ] {
        let mut world = World::uninitialized().await;
        world.set("APPLICATION_APPENDS", granted);
        match (
            foldstream_lambda::prepare(&application, &world.wiring()).await,
            fault,
        ) {
            (Ok(_), None) => {}
            (Err(error), Some(fault)) if error.to_string().ends_with(fault) => {}
            other => panic!("{other:?}"),
        }
    }
}
