//! A deploy that would lose effects.

use std::fs;
use std::sync::Arc;

use foldstream_projection::store::DynamoViews;
use foldstream_projection::{Change, Deploy, EffectWindow, Engine, Projection, Source};
use foldstream_shop::{EFFECTS, PaymentEvent};

use super::aws::Aws;
use super::stack::{BUILT_TEMPLATE, Stack, try_sam};
use crate::template::root;

#[tokio::test]
#[ignore = "needs sam and ministack: run scripts/test build deploy"]
async fn a_build_that_drops_a_projection_with_effects_to_come_is_refused() {
    let aws = Aws::connect();
    let stack = Stack::deploy(&aws, "change", BUILT_TEMPLATE, "PublishInOrder=false").await;
    let engine = |application| {
        let views = DynamoViews::new(aws.dynamodb.clone(), stack.output("ViewsTableName"));
        Engine::builder(application, Arc::new(stack.log(&aws)), Arc::new(views))
            .build()
            .unwrap()
    };
    assert!(
        engine(foldstream_shop::application())
            .plan()
            .await
            .unwrap()
            .is_deployed
    );

    // Only the shop is built, so the catalog is told that the stack runs the shop with receipts.
    let source =
        Source::new(|_, _: &PaymentEvent, _| Ok(Change::<foldstream_shop::OpenOrder>::remove()));
    let receipts = Projection::new("receipts", 1)
        .source(source)
        .effects(EFFECTS, EffectWindow::ALL);
    let running = engine(foldstream_shop::application().projector(receipts));
    running.deploy(Deploy::Forward).await.unwrap();

    // One more file makes the same program new code.
    let (built, template) = (root().join(".aws-sam/build"), ".aws-sam/build/changed.yaml");
    fs::create_dir_all(built.join("Changed")).unwrap();
    fs::copy(
        built.join("SetupFunction/bootstrap"),
        built.join("Changed/bootstrap"),
    )
    .unwrap();
    fs::write(built.join("Changed/note"), "changed").unwrap();
    let text = fs::read_to_string(root().join(BUILT_TEMPLATE)).unwrap();
    fs::write(
        root().join(template),
        text.replace("CodeUri: SetupFunction", "CodeUri: Changed"),
    )
    .unwrap();
    let config = root().join("samconfig.toml");
    let deployed = try_sam(&[
        &[
            "deploy",
            "--no-confirm-changeset",
            "--stack-name",
            "change",
            "--template-file",
            template,
        ],
        &[
            "--parameter-overrides",
            "PublishInOrder=false",
            "--config-file",
            config.to_str().unwrap(),
        ],
    ]);

    let printed = deployed.expect_err("the deploy went through");
    let events = aws
        .cloudformation
        .describe_stack_events()
        .stack_name("change")
        .send()
        .await
        .unwrap();
    let mut reasons = events
        .stack_events()
        .iter()
        .filter_map(|it| it.resource_status_reason());
    assert!(
        reasons.any(|it| it.contains("receipts@1: it is taken out")),
        "{printed}"
    );
    let described = aws
        .cloudformation
        .describe_stacks()
        .stack_name("change")
        .send()
        .await
        .unwrap();
    assert_eq!(
        described.stacks()[0].stack_status().unwrap().as_str(),
        "UPDATE_ROLLBACK_COMPLETE"
    );
}
