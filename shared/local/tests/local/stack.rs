use std::collections::BTreeMap;

use aws_sdk_sqs::types::QueueAttributeName;
use foldstream_local::{Fault, Function, Service, Stack, When};
use foldstream_log::{Append, NewEvent};
use foldstream_messaging::EventFilter;
use foldstream_projection::Destination;
use foldstream_shop::{EFFECTS, application};
use serde_json::json;
use yaml_rust2::{Yaml, YamlLoader};

async fn place_order(stack: &Stack, items: usize) {
    let placed = NewEvent::new("order:placed", r#"{"customerId":"c"}"#);
    let added = NewEvent::new(
        "order:item-added",
        r#"{"sku":"mug","quantity":2,"unitCents":5}"#,
    );
    let order = Append::new("o", "order")
        .event(placed)
        .events(vec![added; items]);
    stack.log().append(order).await.unwrap();
}

#[tokio::test]
async fn the_stack_gets_through_faults_to_the_same_result() {
    let mut stack = Stack::start(application()).await.unwrap();
    place_order(&stack, 3).await;
    let services = stack.services();
    let faults = [
        services.inject(When::service(Service::Sns).times(20), Fault::Unavailable),
        services.inject(
            When::operation("TransactWriteItems").times(2),
            Fault::Conflict,
        ),
        services.inject(When::operation("TransactWriteItems"), Fault::LoseReply),
        services.inject(
            When::any()
                .on("views")
                .matching(|r| r.body.to_string().contains("product-sales")),
            Fault::Error("AccessDeniedException"),
        ),
    ];
    stack.run_until_quiet().await.unwrap();

    assert_eq!(faults.map(|fault| fault.hits()), [20, 2, 1, 1]);
    let ordered = stack.ordered_envelopes().into_iter();
    let ids: Vec<_> = ordered
        .map(|message| message.json()["id"].clone())
        .collect();
    assert_eq!(ids, ["o:1", "o:2", "o:3", "o:4"]);
    let effects = stack.effects().into_iter();
    let positions: Vec<_> = effects
        .map(|(_, mut e)| e.attributes.remove("position").unwrap())
        .collect();
    assert_eq!(positions, ["1", "2", "3"]);
    let sales = stack.rows().await.unwrap().pop().unwrap();
    assert_eq!(sales.json.unwrap(), r#"{"sku":"mug","unitsSold":6}"#);
    assert_eq!(stack.dead_letters(), []);
}

#[tokio::test]
async fn each_kind_of_effect_destination_is_created() {
    for destination in [
        Destination::topic("STOCK_TOPIC_ARN"),
        Destination::bus("STOCK_BUS"),
    ] {
        let application = application().destination(EFFECTS, destination);
        let mut stack = Stack::start(application).await.unwrap();
        place_order(&stack, 1).await;
        stack.run_until_quiet().await.unwrap();
        let [(_, effect)] = &stack.effects()[..] else {
            panic!("not one effect")
        };
        assert!(effect.body.contains("reserve-stock"));
    }
}

#[tokio::test]
async fn setup_answers_the_stack_and_not_the_address_in_the_payload() {
    let stack = Stack::before_setup(application()).await.unwrap();
    let request = json!({"RequestType": "Create", "ResponseURL": "nowhere"}).to_string();
    let answer = stack.invoke(Function::Setup, &request).await.unwrap();
    assert_eq!(answer["Status"], "SUCCESS");
    place_order(&stack, 0).await;
}

/// A resource's properties that are plain values, as the APIs give them.
fn plain(properties: &Yaml) -> BTreeMap<String, String> {
    let text = |value: &Yaml| match value {
        Yaml::Integer(number) => Some(number.to_string()),
        Yaml::Boolean(flag) => Some(flag.to_string()),
        other => other.as_str().map(Into::into),
    };
    let properties = properties.as_hash().unwrap().iter();
    let pairs = properties.filter_map(|(name, value)| Some((text(name)?, text(value)?)));
    pairs.filter(|(name, _)| !name.ends_with("Name")).collect()
}

#[tokio::test]
async fn queues_topics_and_mappings_are_those_of_the_template() {
    let template = concat!(env!("CARGO_MANIFEST_DIR"), "/../../template.yaml");
    let template = YamlLoader::load_from_str(&std::fs::read_to_string(template).unwrap()).unwrap();
    let properties = |name: &str| &template[0]["Resources"][name]["Properties"];
    let stack = Stack::start(application()).await.unwrap();
    let (services, variables) = (stack.services(), stack.variables());

    for (resource, name) in [
        ("DeadLetterQueue", "dead-letters"),
        ("EffectsQueue", "effects.fifo"),
        ("EffectsDeadLetterQueue", "effects-dead-letters.fifo"),
        ("SubscriberQueue", "subscriber"),
        ("SubscriberDeadLetterQueue", "subscriber-dead-letters"),
    ] {
        let ask = services.sqs().get_queue_attributes().queue_url(name);
        let local = ask.attribute_names(QueueAttributeName::All).send().await;
        let local = local.unwrap().attributes.unwrap();
        for (attribute, value) in plain(properties(resource)) {
            assert_eq!(
                local.get(&attribute.as_str().into()),
                Some(&value),
                "{resource} {attribute}"
            );
        }
        let policy = local.get(&QueueAttributeName::RedrivePolicy);
        let policy: Option<serde_json::Value> = policy.map(|text| text.parse().unwrap());
        let receives = properties(resource)["RedrivePolicy"]["maxReceiveCount"].as_i64();
        assert_eq!(
            policy.and_then(|policy| policy["maxReceiveCount"].as_i64()),
            receives
        );
    }
    for (resource, variable) in [
        ("EventsTopic", "EVENTS_TOPIC_ARN"),
        ("EventsFifoTopic", "EVENTS_FIFO_TOPIC_ARN"),
    ] {
        let ask = services
            .sns()
            .get_topic_attributes()
            .topic_arn(&variables[variable]);
        let mut local = BTreeMap::from_iter(ask.send().await.unwrap().attributes.unwrap());
        local.remove("TopicArn");
        assert_eq!(local, plain(properties(resource)));
    }
    for mapping in ["PublisherMapping", "ProjectorMapping"] {
        // The last branch of the choice is that without a key prefix.
        let pattern = properties(mapping)["FilterCriteria"]["Filters"][2][0]["Pattern"].as_str();
        assert_eq!(pattern.unwrap(), EventFilter::default().pattern().unwrap());
    }
}
