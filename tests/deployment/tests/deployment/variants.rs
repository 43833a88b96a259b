//! The stack as CloudFormation would make it from each choice of parameters.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::template::{FUNCTION, MAPPING, Template, one_or_many, referent};

pub type Parameters = Vec<(&'static str, &'static str)>;

/// The parameter that names an adopted log. A variant has a stand-in for that table by this name.
pub const EXISTING_LOG: &str = "ExistingEventsTable";
pub const EXISTING_STREAM: &str = "ExistingEventsStreamArn";
const STREAM_ARN: &str = "arn:aws:dynamodb:us-east-1:000000000000:table/old-log/stream/2026";
pub const ADOPTING: [(&str, &str); 3] = [
    (EXISTING_LOG, "old-log"),
    (EXISTING_STREAM, STREAM_ARN),
    ("LiveFrom", "2026-06-01T00:00:00Z"),
];

/// For each parameter that a rule or a condition reads, a value other than its default.
fn choices() -> impl Iterator<Item = (&'static str, &'static str)> {
    ADOPTING.into_iter().chain([
        ("ProjectorFeed", "queue"),
        ("PublishInOrder", "false"),
        ("Monitoring", "false"),
        ("DeletionProtection", "true"),
        ("FailedBatchesExpiryDays", "30"),
    ])
}

/// These decide nothing together with the choices above, so they are combined only with each other.
const SIDE_CHOICES: [(&str, &str); 3] = [
    ("EventsKeyPrefix", "tenant-a"),
    (
        "EventsKmsKeyArn",
        "arn:aws:kms:us-east-1:000000000000:key/events",
    ),
    (
        "ViewsKmsKeyArn",
        "arn:aws:kms:us-east-1:000000000000:key/views",
    ),
];

const SECRET: &str = "arn:aws:secretsmanager:us-east-1:000000000000:secret:db";
pub const RELAYING: [(&str, &str); 3] = [
    ("EventsDatabaseUrl", "postgres://db/log"),
    ("EventsDatabaseSecret", SECRET),
    ADOPTING[2],
];
pub const MIRRORING: [(&str, &str); 2] = [
    ("MirrorDatabaseUrl", "postgres://db/reports"),
    ("MirrorDatabaseSecret", SECRET),
];
pub const IN_VPC: [(&str, &str); 3] = [
    ("DatabaseSubnetIds", "subnet-1,subnet-2"),
    ("DatabaseSecurityGroupIds", "sg-1"),
    ("DatabaseRootsSecret", SECRET),
];

/// Either database or both, each with the choices that bear on them.
fn with_databases() -> Vec<Parameters> {
    let others: [&[_]; 4] = [
        &[],
        &IN_VPC,
        &[("PublishInOrder", "false"), ("Monitoring", "false")],
        &[SIDE_CHOICES[2], ("ProjectorFeed", "queue")],
    ];
    let databases = [
        RELAYING.to_vec(),
        MIRRORING.to_vec(),
        [&RELAYING[..], &MIRRORING].concat(),
    ];
    databases
        .iter()
        .flat_map(|it| others.map(|other| [it, other].concat()))
        .collect()
}

fn combinations() -> Vec<Parameters> {
    let sides = subsets(SIDE_CHOICES.into_iter())
        .into_iter()
        .filter(|it| !it.is_empty());
    let sides = sides.flat_map(|it| [[&it[..], &ADOPTING].concat(), it]);
    subsets(choices()).into_iter().chain(sides).collect()
}

fn subsets(choices: impl Iterator<Item = (&'static str, &'static str)>) -> Vec<Parameters> {
    choices.fold(vec![Vec::new()], |without, choice| {
        let with = without.iter().map(|set| [set, &[choice][..]].concat());
        with.chain(without.clone()).collect()
    })
}

impl Template {
    /// Every stack that the rules allow.
    pub fn variants() -> Vec<Self> {
        let (written, combinations) = (Self::written(), combinations());
        let variants = combinations.iter().map(|chosen| written.with(chosen));
        let on_postgres = with_databases()
            .into_iter()
            .map(|chosen| written.with(&chosen).unwrap());
        variants.filter_map(Result::ok).chain(on_postgres).collect()
    }

    /// Settles the conditions, and leaves references as they are. The error is a rule's.
    pub fn with(&self, chosen: &[(&str, &str)]) -> Result<Self, String> {
        let mut variant = Self {
            label: format!("{} with {chosen:?}", self.label),
            body: self.body.clone(),
        };
        for (name, value) in chosen {
            assert!(self.body["Parameters"][name].is_object(), "{name}");
            variant.body["Parameters"][name]["Default"] = (*value).into();
        }
        for rule in variant.body["Rules"].as_object().unwrap().values() {
            for assertion in one_or_many(&rule["Assertions"]) {
                if variant.holds(&rule["RuleCondition"]) && !variant.holds(&assertion["Assert"]) {
                    return Err(assertion["AssertDescription"].as_str().unwrap().into());
                }
            }
        }
        for section in ["Globals", "Resources", "Outputs"] {
            variant.body[section] = variant.settle(&self.body[section]).unwrap();
        }
        if variant.parameter(EXISTING_LOG) != "" {
            let own = &self.body["Resources"]["EventsTable"];
            variant.body["Resources"][EXISTING_LOG] =
                json!({"Type": own["Type"], "Properties": variant.settle(&own["Properties"])});
        }
        Ok(variant)
    }

    pub fn parameter(&self, name: &str) -> &Value {
        &self.body["Parameters"][name]["Default"]
    }

    pub fn relays(&self) -> bool {
        self.parameter("EventsDatabaseUrl") != ""
    }

    pub fn mirrors(&self) -> bool {
        self.parameter("MirrorDatabaseUrl") != ""
    }

    /// The name of the resource that is this stack's log, if that is on DynamoDB.
    pub fn log(&self) -> &'static str {
        match self.parameter(EXISTING_LOG) == "" {
            true => "EventsTable",
            false => EXISTING_LOG,
        }
    }

    fn holds(&self, test: &Value) -> bool {
        if let Some(name) = test.as_str() {
            return self.holds(&self.body["Conditions"][name]);
        }
        let (function, arguments) = test.as_object().unwrap().iter().next().unwrap();
        match function.as_str() {
            "Fn::Condition" => self.holds(arguments),
            "Fn::Not" => !self.holds(&arguments[0]),
            "Fn::And" => one_or_many(arguments).iter().all(|test| self.holds(test)),
            "Fn::Or" => one_or_many(arguments).iter().any(|test| self.holds(test)),
            // CloudFormation compares numbers as text too.
            "Fn::Equals" => match self.parameter(arguments[0]["Ref"].as_str().unwrap()) {
                Value::Number(number) => arguments[1] == number.to_string().as_str(),
                text => *text == arguments[1],
            },
            other => panic!("these tests do not know {other}"),
        }
    }

    /// `None` for what is left out.
    fn settle(&self, value: &Value) -> Option<Value> {
        if let Some(choice) = value.get("Fn::If") {
            return self.settle(&choice[if self.holds(&choice[0]) { 1 } else { 2 }]);
        }
        let condition = &value["Condition"];
        if value["Ref"] == "AWS::NoValue" || condition.is_string() && !self.holds(condition) {
            return None;
        }
        Some(match value {
            Value::Array(items) => items.iter().filter_map(|item| self.settle(item)).collect(),
            Value::Object(members) => (members.iter())
                .filter_map(|(name, member)| Some((name.clone(), self.settle(member)?)))
                .collect(),
            plain => plain.clone(),
        })
    }
}

/// Replaces each `${NAME}` in the argument of a `Sub`.
pub fn substitute(text: &str, mut value_of: impl FnMut(&str) -> String) -> String {
    let mut parts = text.split("${");
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |done, part| {
        let (name, rest) = part.split_once('}').unwrap();
        done + &value_of(name) + rest
    })
}

/// The resources and parameters that a value names.
fn names(value: &Value, found: &mut BTreeSet<String>) {
    let mut add = |name: &str| {
        found.insert(name.split('.').next().unwrap().to_owned());
        String::new()
    };
    for key in ["Ref", "Fn::GetAtt", "DependsOn"] {
        for name in one_or_many(&value[key]) {
            add(name.as_str().unwrap());
        }
    }
    if let [text, own @ ..] = one_or_many(&value["Fn::Sub"]) {
        substitute(text.as_str().unwrap(), |name| {
            match own.iter().any(|it| it.get(name).is_some()) {
                true => String::new(),
                false => add(name),
            }
        });
    }
    match value {
        Value::Array(items) => items.iter().for_each(|item| names(item, found)),
        Value::Object(members) => members.values().for_each(|member| names(member, found)),
        _ => {}
    }
}

#[test]
fn the_variants_cover_every_parameter_that_decides_anything() {
    let (written, mut deciding) = (Template::written(), BTreeSet::new());
    names(&written.body["Rules"], &mut deciding);
    names(&written.body["Conditions"], &mut deciding);
    assert_eq!(
        deciding,
        choices()
            .chain(SIDE_CHOICES)
            .chain(with_databases().concat())
            .map(|(name, _)| name.into())
            .collect()
    );
}

#[test]
fn an_existing_log_is_taken_only_with_its_stream_and_live_from() {
    let written = Template::written();
    for chosen in combinations() {
        let given = ADOPTING.map(|parameter| chosen.contains(&parameter));
        let refusal = written.with(&chosen).err().unwrap_or_default();
        match given {
            [false, false, _] | [true, true, true] => assert_eq!(refusal, "", "{chosen:?}"),
            [true, true, false] => assert!(refusal.contains("needs LiveFrom"), "{chosen:?}"),
            _ => assert!(refusal.contains("needs ExistingEvents"), "{chosen:?}"),
        }
    }
}

#[test]
fn no_variant_refers_to_a_resource_that_it_lacks_or_a_parameter_that_is_empty() {
    for stack in Template::variants() {
        let mut named = BTreeSet::new();
        for section in ["Globals", "Resources", "Outputs"] {
            names(&stack.body[section], &mut named);
        }
        for name in named.iter().filter(|name| !name.starts_with("AWS::")) {
            let parameter = stack.parameter(name);
            // SAM makes this resource for a function that has a URL.
            let has_url = |it: &&str| {
                stack.body["Resources"][*it]["Properties"]["FunctionUrlConfig"].is_object()
            };
            let name = name.strip_suffix("Url").filter(has_url).unwrap_or(name);
            assert!(
                stack.body["Resources"][name].is_object()
                    || !parameter.is_null() && parameter != "",
                "{name} in {}",
                stack.label
            );
        }
    }
}

#[test]
fn every_function_and_output_names_the_one_log() {
    for stack in Template::variants() {
        let (log, url) = match stack.relays() {
            true => (Value::Null, json!({ "Ref": "EventsDatabaseUrl" })),
            false => (json!({ "Ref": stack.log() }), Value::Null),
        };
        assert_eq!(stack.body["Outputs"]["EventsDatabaseUrl"]["Value"], url);
        for function in stack.resources(FUNCTION) {
            let table = function.get("/Environment/Variables/EVENTS_TABLE");
            assert_eq!(*table, log, "{function}");
            assert_eq!(
                *function.get("/Environment/Variables/EVENTS_DATABASE_URL"),
                url,
                "{function}"
            );
        }
        assert_eq!(*stack.resource("Setup").get("/EventsTable"), log);
        assert_eq!(stack.body["Outputs"]["EventsTableName"]["Value"], log);
        let creates_a_log = stack.body["Resources"]["EventsTable"].is_object();
        assert_eq!(creates_a_log, log["Ref"] == "EventsTable");
    }
}

#[test]
fn each_function_that_takes_records_has_exactly_one_feed() {
    for stack in Template::variants() {
        let feeds: Vec<_> = (stack.resources(MAPPING))
            .map(|mapping| ["/FunctionName", "/EventSourceArn"].map(|to| mapping.follow(to).name))
            .collect();
        let projector = match stack.parameter("ProjectorFeed") == "queue" || stack.relays() {
            true => "ProjectorQueue",
            false => stack.log(),
        };
        let mut expected = vec![
            ["ProjectorFunction", projector],
            ["SubscriberFunction", "SubscriberQueue"],
        ];
        expected.extend((!stack.relays()).then_some(["PublisherFunction", stack.log()]));
        expected.extend(stack.mirrors().then_some(["MirrorFunction", "ViewsTable"]));
        assert_eq!(BTreeSet::from_iter(&feeds), BTreeSet::from_iter(&expected));
        assert_eq!(feeds.len(), expected.len(), "{}", stack.label);
    }
}

#[test]
fn the_outputs_tell_the_command_line_what_the_functions_were_told() {
    for stack in Template::variants() {
        let outputs: BTreeMap<_, _> = (stack.body["Outputs"].as_object().unwrap().iter())
            .map(|(name, output)| (name.as_str(), referent(&output["Value"])))
            .collect();
        let live_from = (stack.parameter("LiveFrom") != "").then_some(Some("LiveFrom"));
        assert_eq!(outputs.get("LiveFrom").copied(), live_from);
        for name in ["EventSource", "PublishInOrder"] {
            assert_eq!(outputs[name], Some(name));
        }
        assert_eq!(outputs["AlarmTopicArn"], Some("AlarmTopic"));
        assert_eq!(
            outputs["BackfillStateMachineArn"],
            Some("BackfillStateMachine")
        );
    }
}

#[test]
fn both_tables_can_be_restored_and_on_request_not_deleted() {
    for (chosen, is_protected) in [(&[][..], false), (&[("DeletionProtection", "true")], true)] {
        let stack = Template::written().with(chosen).unwrap();
        for table in ["EventsTable", "ViewsTable"] {
            let properties = &stack.body["Resources"][table]["Properties"];
            assert_eq!(properties["DeletionProtectionEnabled"], is_protected);
            assert_eq!(
                properties["PointInTimeRecoverySpecification"]["PointInTimeRecoveryEnabled"],
                true
            );
        }
    }
}

#[test]
fn failed_batches_expire_only_on_request() {
    let rules = |chosen| {
        let stack = Template::written().with(chosen).unwrap();
        stack.body["Resources"]["FailedBatchesBucket"]["Properties"]["LifecycleConfiguration"]["Rules"].clone()
    };
    assert_eq!(rules(&[]), Value::Null);
    assert_eq!(
        rules(&[("FailedBatchesExpiryDays", "30")]),
        json!([{"Status": "Enabled", "ExpirationInDays": {"Ref": "FailedBatchesExpiryDays"}}])
    );
}

#[test]
fn a_key_encrypts_the_stacks_own_table_and_whoever_uses_the_tables_may_decrypt() {
    for stack in Template::variants() {
        for (table, key) in [
            ("EventsTable", "EventsKmsKeyArn"),
            ("ViewsTable", "ViewsKmsKeyArn"),
        ] {
            let (is_given, key) = (stack.parameter(key) != "", json!({ "Ref": key }));
            let decrypts = |it: &Value| {
                it["Action"] == "kms:Decrypt" && one_or_many(&it["Resource"]).contains(&key)
            };
            for function in stack.resources(FUNCTION) {
                assert_eq!(
                    crate::permissions::statements(function)
                        .into_iter()
                        .any(decrypts),
                    is_given,
                    "{function}"
                );
            }
            if table == "EventsTable" {
                let writers = stack
                    .resource("AppendToLog")
                    .get("/PolicyDocument/Statement");
                assert_eq!(one_or_many(writers).iter().any(decrypts), is_given);
            }
            if let Some(own) = stack.body["Resources"].get(table) {
                assert_eq!(
                    own["Properties"]["SSESpecification"]["KMSMasterKeyId"] == key,
                    is_given
                );
            }
        }
    }
}

#[test]
fn a_key_prefix_reaches_every_function_and_the_command_line() {
    let (stack, prefix) = (
        Template::written().with(&SIDE_CHOICES).unwrap(),
        json!({ "Ref": "EventsKeyPrefix" }),
    );
    for function in stack.resources(FUNCTION) {
        assert_eq!(
            *function.get("/Environment/Variables/EVENTS_KEY_PREFIX"),
            prefix
        );
    }
    assert_eq!(stack.body["Outputs"]["EventsKeyPrefix"]["Value"], prefix);
}
