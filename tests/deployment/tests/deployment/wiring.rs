//! Settings that linting accepts, and that lose or stall events when they are wrong.

use serde_json::json;

use crate::template::{
    FUNCTION, MAPPING, QUEUE, SUBSCRIPTION, TABLE, TOPIC, Template, every, mappings_from, root,
};

const MEBIBYTE: u64 = 1 << 20;
const HOUR: u64 = 3600;

#[test]
fn every_trigger_of_records_is_a_mapping_that_these_checks_see() {
    for function in every(&Template::all(), FUNCTION) {
        for event in function
            .get("/Events")
            .as_object()
            .into_iter()
            .flat_map(|map| map.values())
        {
            assert_eq!(event["Type"], "Schedule", "{function}");
        }
    }
}

#[test]
fn every_mapping_honours_reported_failures() {
    for mapping in every(&Template::all(), MAPPING) {
        let types = mapping.get("/FunctionResponseTypes");
        assert_eq!(types, &json!(["ReportBatchItemFailures"]), "{mapping}");
    }
}

#[test]
fn stream_mappings_miss_nothing_while_they_are_created_or_updated() {
    for (mapping, _) in mappings_from(&Template::all(), TABLE) {
        assert_eq!(
            mapping.get("/StartingPosition"),
            "TRIM_HORIZON",
            "{mapping}"
        );
    }
}

#[test]
fn stream_mappings_give_up_only_by_age_and_keep_the_whole_batch() {
    for (mapping, _) in mappings_from(&Template::all(), TABLE) {
        let age = mapping.number("/MaximumRecordAgeInSeconds");
        assert!((HOUR..=12 * HOUR).contains(&age), "{mapping}");
        assert!(mapping.get("/MaximumRetryAttempts").is_null(), "{mapping}");
        let destination = mapping.follow("/DestinationConfig/OnFailure/Destination");
        assert!(destination.is("AWS::S3::Bucket"), "{mapping}");
    }
}

#[test]
fn the_stream_carries_new_images_to_no_more_than_two_readers() {
    let stack = [Template::stack()];
    let readers = mappings_from(&stack, TABLE);
    assert!(readers.len() <= 2);
    for (_, table) in readers {
        assert_eq!(
            table.get("/StreamSpecification/StreamViewType"),
            "NEW_IMAGE"
        );
    }
}

#[test]
fn messages_stay_hidden_for_six_function_timeouts_and_the_batching_window() {
    for (mapping, queue) in mappings_from(&Template::all(), QUEUE) {
        let timeout = mapping.follow("/FunctionName").number("/Timeout");
        let window = mapping
            .get("/MaximumBatchingWindowInSeconds")
            .as_u64()
            .unwrap_or(0);
        assert!(
            queue.number("/VisibilityTimeout") >= 6 * timeout + window,
            "{queue}"
        );
    }
}

#[test]
fn every_working_queue_has_a_dead_letter_queue_of_its_own_kind() {
    for queue in every(&Template::all(), QUEUE) {
        assert_eq!(
            queue.number("/MessageRetentionPeriod"),
            14 * 24 * HOUR,
            "{queue}"
        );
        if !queue.name.ends_with("DeadLetterQueue") {
            let dead_letters = queue.follow("/RedrivePolicy/deadLetterTargetArn");
            assert_eq!(
                dead_letters.get("/FifoQueue"),
                queue.get("/FifoQueue"),
                "{queue}"
            );
            assert!(
                queue.number("/RedrivePolicy/maxReceiveCount") >= 5,
                "{queue}"
            );
        }
    }
}

#[test]
fn subscriptions_deliver_raw_and_keep_what_they_cannot_deliver() {
    for subscription in every(&Template::all(), SUBSCRIPTION) {
        assert_eq!(
            subscription.get("/RawMessageDelivery"),
            true,
            "{subscription}"
        );
        let dead_letters = subscription.follow("/RedrivePolicy/deadLetterTargetArn");
        let queue = subscription.follow("/Endpoint");
        assert_eq!(
            dead_letters.get("/FifoQueue"),
            queue.get("/FifoQueue"),
            "{subscription}"
        );
    }
}

#[test]
fn every_topic_and_queue_takes_a_mebibyte_and_the_functions_know_it() {
    let templates = Template::all();
    for kind in [TOPIC, QUEUE] {
        for resource in every(&templates, kind) {
            if resource.name == "AlarmTopic" {
                // A topic above 256 KiB takes no e-mail subscription.
                assert!(resource.get("/MaximumMessageSize").is_null());
                continue;
            }
            assert_eq!(
                resource.number("/MaximumMessageSize"),
                MEBIBYTE,
                "{resource}"
            );
        }
    }
    let stack = Template::stack();
    for publisher in ["PublisherFunction", "OutboxFunction"].map(|name| stack.resource(name)) {
        let limit = publisher.get("/Environment/Variables/EVENTS_TOPIC_MAX_BYTES");
        assert_eq!(*limit, MEBIBYTE.to_string());
    }
}

/// Linting lets a number pass, but ministack then cannot start the function.
#[test]
fn every_variable_is_text_or_a_reference() {
    for function in every(&Template::all(), FUNCTION) {
        let global = &function.template.body["Globals"]["Function"]["Environment"]["Variables"];
        let variables = [global, function.get("/Environment/Variables")];
        for (name, value) in variables.iter().filter_map(|map| map.as_object()).flatten() {
            assert!(value.is_string() || value.is_object(), "{function}: {name}");
        }
    }
}

#[test]
fn the_ordered_destinations_are_fifo() {
    let stack = Template::stack();
    let topic = stack.resource("EventsFifoTopic");
    assert_eq!(topic.get("/FifoTopic"), true);
    assert!(
        topic
            .get("/TopicName/Fn::Sub")
            .as_str()
            .unwrap()
            .ends_with(".fifo")
    );
    assert_eq!(stack.resource("EffectsQueue").get("/FifoQueue"), true);
}

#[test]
fn the_log_outlives_its_stack_unless_that_was_never_created() {
    let stack = Template::stack();
    let log = stack.resource("EventsTable");
    for kept in [log, stack.resource("FailedBatchesBucket")] {
        assert_eq!(kept.body["DeletionPolicy"], "RetainExceptOnCreate");
    }
    assert_eq!(log.body["UpdateReplacePolicy"], "Retain");
    assert_eq!(
        log.get("/PointInTimeRecoverySpecification/PointInTimeRecoveryEnabled"),
        true
    );
}

#[test]
fn the_tables_expire_items_by_the_attributes_that_we_write() {
    let stack = Template::stack();
    for (table, attribute) in [("EventsTable", "ttl"), ("ViewsTable", "_expires")] {
        assert_eq!(
            stack.resource(table).get("/TimeToLiveSpecification"),
            &json!({ "AttributeName": attribute, "Enabled": true })
        );
    }
}

#[test]
fn setup_runs_before_every_other_function_and_again_when_its_code_changes() {
    let stack = Template::stack();
    let setup = stack.resource("Setup");
    let setup_function = setup.follow("/ServiceToken");
    assert_eq!(
        setup.get("/CodeVersion"),
        &json!({ "Ref": "SetupFunction.Version" })
    );
    for function in stack.resources(FUNCTION) {
        assert!(
            function.name == setup_function.name || function.depends_on("Setup"),
            "{function}"
        );
    }
}

#[test]
fn nothing_is_published_before_the_stacks_own_subscriptions_exist() {
    for subscription in every(&Template::variants(), SUBSCRIPTION) {
        let mapping = subscription
            .template
            .resource(match subscription.template.relays() {
                true => "RelayFunction",
                false => "PublisherMapping",
            });
        let implied = mapping.body["Metadata"]["After"]["Ref"] == subscription.name;
        assert!(
            implied || mapping.depends_on(subscription.name),
            "{subscription}"
        );
    }
}

/// Without this line cargo-lambda builds with `panic = "abort"`, which no debug build shows.
#[test]
fn deployed_functions_survive_a_panic_in_user_code() {
    let manifest = std::fs::read_to_string(root().join("Cargo.toml")).unwrap();
    let (_, release) = manifest.split_once("[profile.release]").unwrap();
    let mut settings = release.lines().take_while(|line| !line.starts_with('['));
    assert!(settings.any(|line| line == r#"panic = "unwind""#));
}

#[test]
fn the_default_architecture_is_built_for_also_on_a_machine_of_the_other() {
    assert_eq!(Template::stack().parameter("Architecture"), "x86_64");
    for manifest in ["Cargo.toml", "shared/cli/starter/Cargo.toml.in"] {
        let manifest = std::fs::read_to_string(root().join(manifest)).unwrap();
        let (_, build) = manifest.split_once(".metadata.lambda.build]").unwrap();
        assert!(
            build
                .lines()
                .take_while(|it| !it.starts_with('['))
                .any(|it| it == "x86_64 = true")
        );
    }
}

/// SQS cannot tell where a message belongs that SNS has dead-lettered.
#[test]
fn the_outputs_name_both_ends_of_each_redrive() {
    for subscription in every(&Template::variants(), SUBSCRIPTION) {
        for end in ["/Endpoint", "/RedrivePolicy/deadLetterTargetArn"] {
            let output = format!("{}Arn", subscription.follow(end).name);
            assert_eq!(
                subscription.template.body["Outputs"][output]["Value"],
                *subscription.get(end)
            );
        }
    }
}
