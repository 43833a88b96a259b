//! The functions, with the log in PostgreSQL.

use std::sync::{Arc, Mutex};

use foldstream_lambda::{Config, ErrorKind, Wiring, prepare, sdk_loader};
use foldstream_log::Commit;
use foldstream_projection::Feed;
use foldstream_shop::application;
use serde_json::json;

use crate::{database::*, payloads::*, world::*};

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn setup_prepares_a_database_and_gaps_are_filled_from_it() {
    let (database, mut world) = (Database::new().await, World::uninitialized().await);
    world.set("EVENTS_DATABASE_URL", &database.url);
    world.set("EVENTS_TABLE", "");
    prepare(&application(), &world.wiring()).await.unwrap();

    let log = world.wiring().log().await.unwrap();
    assert!(
        log.manifest()
            .await
            .unwrap()
            .history_dependent
            .contains("order")
    );
    let events = [
        placed("order-1"),
        item("order-1", 2, "tea"),
        item("order-1", 3, "jam"),
    ];
    log.commit(&Commit::new("order-1", events.to_vec()).into())
        .await
        .unwrap();

    assert_eq!(
        world
            .project(Feed::Projector, &batch([queued(&events[2])]))
            .await,
        NONE
    );
    assert_eq!(
        world.items_with("skus").await[0]["skus"],
        json!(["tea", "jam"])
    );
}

#[tokio::test]
async fn a_database_that_cannot_be_reached_is_named_without_its_password() {
    // A server of our own that hangs up on everyone.
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });

    let mut world = World::new().await;
    world.set(
        "EVENTS_DATABASE_URL",
        format!("postgres://shop:hunter2@{address}/log"),
    );
    let error = world.wiring().log().await.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Service);
    assert!(
        error.to_string().contains("EVENTS_DATABASE_URL")
            && !format!("{error:?}").contains("hunter2")
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn the_password_and_the_roots_come_from_secrets_and_a_rotation_fails_no_read() {
    let variable = |name| std::env::var(name).expect(name);
    let (server, database) = (server(), Database::new().await);
    let admin = connect(&database.url).await;
    let user = format!("rotating_{}", std::process::id());
    let create = format!(
        "CREATE ROLE with_password; CREATE ROLE {user} LOGIN PASSWORD 'fir@st' IN ROLE with_password"
    );
    admin.batch_execute(&create).await.unwrap();

    let roots = std::fs::read_to_string(variable("FOLDSTREAM_TEST_DATABASE_CA")).unwrap();
    let (password, name) = (Arc::new(Mutex::new("fir@st")), user.clone());
    let current = password.clone();
    let secrets = axum::Router::new().fallback(async move |body: String| {
        let secret = match body.parse::<serde_json::Value>().unwrap()["SecretId"]
            .as_str()
            .unwrap()
        {
            "roots" => roots,
            "login" => json!({"username": name, "password": *current.lock().unwrap()}).to_string(),
            _ => "wrong\n".into(),
        };
        json!({"SecretString": secret}).to_string()
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, secrets).await });
    let world = World::uninitialized().await;
    let local = world.services.sdk_config();
    let sdk = sdk_loader()
        .region(local.region().cloned())
        .credentials_provider(local.credentials_provider().unwrap());
    let sdk = sdk.endpoint_url(endpoint).load().await;
    let open = async |host: &str, secret: &str| {
        let url = format!(
            "postgres://{user}@{host}{}",
            server.split_once("127.0.0.1").unwrap().1
        );
        let variables = [
            ("EVENTS_DATABASE_URL", &*url),
            ("EVENTS_DATABASE_SECRET", secret),
            ("EVENTS_DATABASE_ROOTS_SECRET", "roots"),
        ];
        Wiring::new(Config::from_pairs(variables), sdk.clone())
            .log()
            .await
    };

    // The certificate names only localhost.
    for (host, secret, why) in [
        ("127.0.0.1", "login", "certificate"),
        ("localhost", "other", "password authentication failed"),
    ] {
        let error = open(host, secret).await.err().unwrap().to_string();
        assert!(error.contains(why) && !error.contains("fir@st"), "{error}");
    }
    let log = open("localhost", "login").await.unwrap();
    *password.lock().unwrap() = "second";
    admin
        .batch_execute(&format!("ALTER ROLE {user} PASSWORD 'second'"))
        .await
        .unwrap();
    // The pool has one connection, so these need new ones.
    futures::future::try_join_all((0..4).map(|_| log.manifest()))
        .await
        .unwrap();
    admin
        .batch_execute(&format!("DROP ROLE {user}, with_password"))
        .await
        .unwrap();
}
