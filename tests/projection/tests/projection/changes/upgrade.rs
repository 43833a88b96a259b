//! Tables as release 5804e9a left them. `released.jsonl` is what its engine stored for the shop.

use foldstream_log::{Commit, Event};
use foldstream_projection::{Answer, EffectWindow, Feed, Projection, Rows, Source};
use foldstream_shop::{EFFECTS, OrderEvent};
use serde_json::Value;

use super::*;
use crate::world::{acknowledged, deliver, key, patient};

async fn released() -> (World, Vec<Event>) {
    let (world, mut events) = (World::dynamo().await, Vec::new());
    for line in include_str!("released.jsonl").lines() {
        let mut line: Value = line.parse().unwrap();
        match line["item"].take() {
            Value::Null => {
                events.push(Event::from_envelope(&line["envelope"].to_string()).unwrap())
            }
            item => {
                world
                    .store(
                        key(item["pk"].as_str().unwrap(), item["sk"].as_str().unwrap()),
                        item.clone(),
                    )
                    .await
            }
        }
    }
    for stream in events.chunk_by(|a, b| a.entity_id == b.entity_id) {
        world
            .log
            .commit(&Commit::new(&stream[0].entity_id, stream.to_vec()).into())
            .await
            .unwrap();
    }
    (world, events)
}

fn connected(world: &World, application: Application) -> Application {
    application
        .with_settings(patient())
        .destination(EFFECTS, world.answering(|_| Answer::Done))
}

/// The shop has gained projections since.
fn released_shop() -> Application {
    Application::new()
        .projector(foldstream_shop::open_orders())
        .projector(foldstream_shop::order_balance())
        .projector(foldstream_shop::parcel_position())
        .subscriber(foldstream_shop::product_sales())
}

#[tokio::test]
async fn todays_shop_needs_only_its_new_projections_filled() {
    let (world, _) = released().await;
    let shop = world.build(connected(&world, foldstream_shop::application()));
    let differences = shop.plan().await.unwrap().differences.into_iter();
    assert_eq!(
        Vec::from_iter(differences.map(|it| format!("{} {}", it.projection, it.verdict))),
        [
            "customers@1 needs a backfill",
            "open-invoices@1 needs a backfill"
        ]
    );
}

#[tokio::test]
async fn the_unchanged_application_goes_on_with_or_without_setup() {
    for has_setup in [true, false] {
        let (world, mut events) = released().await;
        let shop = world.build(connected(&world, released_shop()));
        assert_eq!(shop.plan().await.unwrap().differences, []);
        shop.check_build().await.unwrap();
        if has_setup {
            shop.deploy(Deploy::Forward).await.unwrap();
        }
        let added = OrderEvent::ItemAdded {
            sku: "mug".into(),
            quantity: 1,
            unit_cents: 1,
        };
        events.extend(world.happen("order-1", added).await);
        for feed in [Feed::Projector, Feed::Subscriber] {
            assert_eq!(
                acknowledged(shop.project(feed, events.clone(), ample()).await).parked,
                []
            );
        }
        assert_eq!(sweep(&world, &shop).await, []);

        // The first was still waiting in the outbox.
        assert_eq!(causes(&world), ["order-1:3 v1", "order-1:4 v1"]);
        let order = Rows::new(foldstream_shop::open_orders(), world.views.clone())
            .get("order-1")
            .await;
        assert_eq!(order.unwrap().unwrap().row.total_cents, 601);
        for (_, consumer) in shop.application().projections() {
            assert_eq!(findings(&shop, &consumer).await, [""; 0]);
        }
        let plan = shop.plan().await.unwrap();
        assert_eq!((plan.is_deployed, plan.differences), (true, vec![]));
        assert_eq!(shop.rewound(&[], usize::MAX).await.unwrap(), []);
    }
}

#[tokio::test]
async fn the_rows_show_which_versions_have_run() {
    let (world, _) = released().await;
    let source = Source::new(|_, _: &OrderEvent, _| {
        Ok(foldstream_projection::Change::put(
            super::builds::Balance::default(),
        ))
    });
    let raised = Projection::new("open-orders", 2)
        .source(source)
        .effects(EFFECTS, EffectWindow::ALL);
    let why = refusal(
        &world,
        connected(&world, Application::new().projector(raised)),
    )
    .await;
    assert!(
        why.contains(
            "whose effects open-orders@1 has caused; they would go again; keep open-orders@1 with"
        ),
        "{why}"
    );

    let bank = world.engine(super::builds::balances(1, EffectWindow::ALL));
    let orders = Consumer::Projection {
        name: "order-balance".into(),
        version: 1,
    };
    assert!(
        bank.check_drop(&orders)
            .await
            .unwrap_err()
            .to_string()
            .contains("another application's")
    );
}

#[tokio::test]
async fn applications_that_share_a_table_go_on_although_their_roles_may_not_scan_it() {
    let (world, events) = released().await;
    world.services.inject(
        foldstream_local::When::operation("Scan").always(),
        foldstream_local::Fault::Error("AccessDeniedException"),
    );
    let bank = world.engine(super::builds::balances(1, EffectWindow::ALL));
    assert_eq!(deliver(&bank, &world.deposit(100).await).await.parked, []);
    let shop = world.build(connected(&world, foldstream_shop::application()));
    assert_eq!(deliver(&shop, &events).await.parked, []);
    for engine in [bank, shop] {
        assert!(engine.plan().await.unwrap().is_deployed);
    }
}
