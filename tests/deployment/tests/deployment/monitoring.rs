//! The alarms and the dashboard, against the metrics that the functions really write. An alarm on
//! a misspelt metric deploys, and never fires.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::Value;

use crate::rehearsal::{Rehearsal, rehearsal_on_postgres, rehearsals, text};
use crate::template::{MAPPING, QUEUE, Resource, TABLE, Template, every, one_or_many, root};

const ALARM: &str = "AWS::CloudWatch::Alarm";
const OURS: &str = "foldstream";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Metric {
    namespace: String,
    name: String,
    dimensions: BTreeMap<String, String>,
}

fn watched_by(alarm: Resource<'_>) -> Metric {
    let text = |value| text(alarm.template, value);
    Metric {
        namespace: text(alarm.get("/Namespace")),
        name: text(alarm.get("/MetricName")),
        dimensions: (one_or_many(alarm.get("/Dimensions")).iter())
            .map(|dimension| (text(&dimension["Name"]), text(&dimension["Value"])))
            .collect(),
    }
}

fn watched(stack: &Template) -> BTreeSet<Metric> {
    stack.resources(ALARM).map(watched_by).collect()
}

fn drawn(stack: &Template) -> BTreeSet<Metric> {
    let body = text(stack, stack.resource("Dashboard").get("/DashboardBody"));
    let body: Value = body.parse().unwrap();
    (one_or_many(&body["widgets"]).iter())
        .flat_map(|widget| one_or_many(&widget["properties"]["metrics"]))
        .map(|line| serde_json::from_value::<Vec<String>>(line.clone()).unwrap())
        .map(|line| Metric {
            namespace: line[0].clone(),
            name: line[1].clone(),
            dimensions: (line[2..].chunks(2))
                .map(|pair| (pair[0].clone(), pair[1].clone()))
                .collect(),
        })
        .collect()
}

/// What CloudWatch would extract from the rehearsals' lines, with each metric's highest value.
async fn written() -> BTreeMap<Metric, u64> {
    written_in(rehearsals().await)
}

fn written_in(rehearsals: &[Rehearsal]) -> BTreeMap<Metric, u64> {
    let mut written = BTreeMap::new();
    let string = |value: &Value| value.as_str().unwrap().to_owned();
    for line in rehearsals.iter().flat_map(|done| &done.metrics) {
        assert!(line["_aws"]["Timestamp"].is_u64(), "{line}");
        for directive in one_or_many(&line["_aws"]["CloudWatchMetrics"]) {
            for names in one_or_many(&directive["Dimensions"]) {
                for metric in one_or_many(&directive["Metrics"]) {
                    let name = string(&metric["Name"]);
                    let value = line[&name].as_u64().unwrap();
                    let metric = Metric {
                        namespace: string(&directive["Namespace"]),
                        name,
                        dimensions: (one_or_many(names).iter())
                            .map(|name| (string(name), string(&line[string(name)])))
                            .collect(),
                    };
                    let highest = written.entry(metric).or_default();
                    *highest = value.max(*highest);
                }
            }
        }
    }
    written
}

#[tokio::test]
async fn the_template_names_exactly_the_metrics_that_the_functions_write() {
    let (stack, written) = (Template::stack(), written().await);
    let mut named = &watched(&stack) | &drawn(&stack);
    named.retain(|metric| !metric.namespace.starts_with("AWS/"));
    assert_eq!(named, written.keys().cloned().collect());
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server in FOLDSTREAM_TEST_DATABASE_URL"]
async fn the_relay_writes_the_metrics_that_its_alarms_and_the_dashboard_name() {
    let rehearsal = rehearsal_on_postgres().await;
    let (stack, written) = (
        &rehearsal.stack,
        written_in(std::slice::from_ref(rehearsal)),
    );
    assert_eq!(written[&watched_by(stack.resource("RelayDepthAlarm"))], 2);
    assert!(written.contains_key(&watched_by(stack.resource("RelayAgeAlarm"))));
    let named = &watched(stack) | &drawn(stack);
    assert_eq!(written.keys().find(|it| !named.contains(it)), None);
}

#[tokio::test]
async fn parked_work_and_hand_backs_cross_the_thresholds_of_their_alarms() {
    let (stack, written) = (Template::stack(), written().await);
    for alarm in [
        "ParkedStreamsAlarm",
        "ParkedEffectsAlarm",
        "HandedBackAlarm",
    ]
    .map(|name| stack.resource(name))
    {
        assert_eq!(alarm.get("/ComparisonOperator"), "GreaterThanThreshold");
        assert!(written[&watched_by(alarm)] > alarm.number("/Threshold"));
    }
}

#[test]
fn every_metric_of_aws_is_one_that_its_resource_has() {
    let is_monitored = |stack: &Template| stack.parameter("Monitoring") == "true";
    for stack in Template::variants().into_iter().filter(is_monitored) {
        for metric in (&watched(&stack) | &drawn(&stack)).iter() {
            let (namespace, dimension) = match metric.name.as_str() {
                _ if metric.namespace == OURS => continue,
                "IteratorAge" | "Errors" => ("AWS/Lambda", "FunctionName"),
                "OnFailureDestinationDeliveredEventCount" | "DroppedEventCount" => {
                    let mapping = stack.resource(&metric.dimensions["EventSourceMappingUUID"]);
                    assert_eq!(mapping.get("/MetricsConfig/Metrics/0"), "EventCount");
                    ("AWS/Lambda", "EventSourceMappingUUID")
                }
                "ApproximateNumberOfMessagesVisible" | "ApproximateAgeOfOldestMessage" => {
                    ("AWS/SQS", "QueueName")
                }
                _ => panic!("these tests do not know {metric:?}"),
            };
            assert_eq!(metric.namespace, namespace);
            assert!(metric.dimensions.keys().eq([dimension]), "{metric:?}");
        }
    }
}

#[test]
fn every_dead_letter_queue_and_every_feed_has_an_alarm_unless_monitoring_is_off() {
    for stack in Template::variants() {
        let watched = watched(&stack);
        let on = stack.parameter("Monitoring") == "true";
        let check = |name: &str, resource: Resource<'_>| {
            let is_it = |value: &String| value.trim_end_matches(".fifo") == resource.name;
            let mut metrics = watched.iter().filter(|metric| metric.name == name);
            let found = metrics.any(|metric| metric.dimensions.values().any(is_it));
            assert_eq!(found, on, "{name} of {resource}");
        };
        for queue in stack.resources(QUEUE) {
            if queue.name.ends_with("DeadLetterQueue") {
                check("ApproximateNumberOfMessagesVisible", queue);
            }
        }
        for mapping in stack.resources(MAPPING) {
            let source = mapping.follow("/EventSourceArn");
            check("Errors", mapping.follow("/FunctionName"));
            if source.is(TABLE) {
                check("DroppedEventCount", mapping);
                check("IteratorAge", mapping.follow("/FunctionName"));
                check("OnFailureDestinationDeliveredEventCount", mapping);
            } else {
                check("ApproximateAgeOfOldestMessage", source);
            }
        }
        let metrics = stack.resource("OutboxFunction");
        let metrics = metrics.get("/Environment/Variables/METRICS");
        assert_eq!(metrics, if on { "on" } else { "off" });
    }
}

#[test]
fn every_alarm_tells_the_topic_when_it_starts_and_ends() {
    for alarm in every(&Template::variants(), ALARM) {
        for actions in ["/AlarmActions/0", "/OKActions/0"] {
            assert_eq!(alarm.follow(actions).name, "AlarmTopic", "{alarm}");
        }
    }
}

#[tokio::test]
async fn the_manual_lists_every_metric_and_alarm() {
    let page = fs::read_to_string(root().join("docs/monitoring.md")).unwrap();
    let runbook = fs::read_to_string(root().join("docs/runbook.md")).unwrap();
    let stack = Template::written();
    let alarms = stack.resources(ALARM).map(|alarm| {
        let name = alarm.name.trim_end_matches("Alarm");
        assert_eq!(
            text(&stack, alarm.get("/AlarmName")),
            format!("rehearsal-{name}")
        );
        assert!(runbook.contains(&format!("[{name}](#")), "{name}");
        name.to_owned()
    });
    for name in alarms.chain(written().await.into_keys().map(|metric| metric.name)) {
        assert!(page.contains(&format!("`{name}`")), "{name}");
    }
}
