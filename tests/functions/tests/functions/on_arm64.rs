//! The sample events on the functions' arm64 binaries, under qemu.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use foldstream_lambda::prepare;
use foldstream_lambda::trigger::{Batch, Content};
use foldstream_log::Commit;
use foldstream_shop::application;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{database::Database, lambda_api::LambdaApi, payloads::placed, world::*};

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().unwrap().map(|it| it.unwrap().path())
}

fn emulated(function: &str) -> Command {
    let variable = |name| std::env::var(name).expect(name);
    let mut command = Command::new("qemu-aarch64");
    let binary = Path::new(&variable("FOLDSTREAM_TEST_ARM64_FOLDER"))
        .join(function)
        .join("bootstrap");
    command
        .arg("-L")
        .arg(variable("QEMU_LD_PREFIX"))
        .arg(binary);
    command
}

/// A function's response to a sample, and all that it has sent and stored.
async fn outcome(function: &str, sample: &Path, is_emulated: bool) -> Value {
    let (database, mut world, mut api) = (
        Database::new().await,
        World::new().await,
        LambdaApi::start().await,
    );
    let (mut payload, mut events) = (std::fs::read_to_string(sample).unwrap(), Vec::new());
    for content in Batch::parse(&payload).iter().flat_map(Batch::contents) {
        if let Content::Event(event) = content {
            events.push(event.clone());
        }
    }
    match function {
        "mirror" => world.set("MIRROR_DATABASE_URL", &database.url),
        "relay" => {
            world.set("EVENTS_DATABASE_URL", &database.url);
            world.set("SETUP_RELAY", "true");
            events.push(placed("order-1"));
        }
        "setup" => {
            let mut request: Value = payload.parse().unwrap();
            request["ResponseURL"] = api.resource_request("")["ResponseURL"].take();
            payload = request.to_string();
        }
        _ => {}
    }
    prepare(&application(), &world.wiring()).await.unwrap();
    let log = world.wiring().log().await.unwrap();
    events.sort_by(|a, b| (a.sequence, &a.id).cmp(&(b.sequence, &b.id)));
    events.dedup_by_key(|it| it.id.clone());
    for event in events {
        log.commit(&Commit::new(event.entity_id.clone(), [event]).into())
            .await
            .unwrap();
    }

    let mut command = match is_emulated {
        true => api.serving(emulated(function), function, &world),
        false => api.function(function, &world),
    };
    let _process = command.stdout(Stdio::null()).spawn().unwrap();
    api.enqueue(payload);
    let response = match function {
        "setup" => api.expect("/answer").await,
        // It would answer only at its deadline.
        "relay" => {
            let limit = deadline();
            while !database
                .run("TABLE evt_events__evt_fs_relay")
                .await
                .is_empty()
            {
                assert!(tokio::time::Instant::now() < limit, "nothing was relayed");
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
            Value::Null
        }
        _ => api.expect("/response").await,
    };

    let sorted = |mut lines: Vec<String>| {
        lines.sort();
        lines
    };
    let sent = [TOPIC, FIFO_TOPIC, QUEUE, EFFECTS, DEAD_LETTERS].map(|to| {
        let messages = world.services.accepted(to).into_iter();
        sorted(
            messages
                .map(|it| format!("{} {:?}", it.body, it.attributes))
                .collect(),
        )
    });
    let mut rows = world.items_with("_checkpoints").await;
    for row in &mut rows {
        row.as_object_mut()
            .unwrap()
            .retain(|name, _| name != "_created" && name != "_changed");
    }
    let mirrored = match function {
        "mirror" => database.run("TABLE open_orders_v1").await,
        _ => Vec::new(),
    };
    json!({"response": response, "sent": sent, "rows": sorted(rows.iter().map(Value::to_string).collect()), "mirrored": mirrored})
}

#[tokio::test]
#[ignore = "needs qemu, PostgreSQL and the arm64 binaries: run scripts/test arm64"]
async fn every_sample_event_does_what_it_does_on_this_machine() {
    let (events, mut samples) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../events"),
        0,
    );
    for folder in entries(&events).filter(|it| it.is_dir()) {
        let function = folder.file_name().unwrap().to_str().unwrap();
        for sample in entries(&folder) {
            let (emulated, native) = (
                outcome(function, &sample, true).await,
                outcome(function, &sample, false).await,
            );
            assert_eq!(emulated, native, "{sample:?}");
            samples += 1;
        }
    }
    assert!(samples >= 18);
}
