use foldstream_projection::{Address, Application, Destination};

use super::Destination as Resource;
use super::yaml::Node;
use super::*;

fn needs(application: &Application) -> Result<Needs> {
    Needs::of(application, &Layout::OneBinary, 0)
}

fn with(overrides: &str) -> Result<String, String> {
    let input = Input::new("mine".into(), overrides.into()).unwrap();
    render(&needs(&Application::new()).unwrap(), Some(&input)).map_err(|it| it.to_string())
}

/// The names that a value refers to.
fn references(value: &Value, found: &mut BTreeSet<String>) {
    let first = |text: &str| text.split(['.', '}']).next().unwrap().to_owned();
    match (value.tag.as_deref(), &value.node) {
        (Some("Ref" | "GetAtt" | "Condition"), Node::Plain(text)) => found.extend([first(text)]),
        (Some("Sub"), Node::Plain(text) | Node::Text(text)) => {
            found.extend(text.split("${").skip(1).map(first))
        }
        (Some("Sub"), Node::List(parts)) => {
            let (Node::Text(text), Node::Map(own)) = (&parts[0].node, &parts[1].node) else {
                panic!()
            };
            let names = text.split("${").skip(1).map(first);
            found.extend(names.filter(|name| own.iter().all(|it| it.key != *name)));
            references(&parts[1], found);
        }
        (tag, Node::List(items)) => {
            if let (Some("If"), Node::Plain(condition)) =
                (tag, items.first().map_or(&Node::Empty, |it| &it.node))
            {
                found.insert(condition.clone());
            }
            items.iter().for_each(|it| references(it, found));
        }
        (_, Node::Map(members)) => {
            for member in members {
                if let ("Condition" | "DependsOn", Node::Plain(name)) =
                    (&*member.key, &member.value.node)
                {
                    found.insert(name.clone());
                }
                references(&member.value, found);
            }
        }
        _ => {}
    }
}

#[test]
fn whatever_is_needed_the_template_refers_to_what_it_has_and_uses_its_parameters() {
    let addresses = [
        Address::Queue("MAIL_QUEUE_URL".into()),
        Address::Topic("NEWS".into()),
        Address::Bus("S3_BUS_NAME".into()),
    ];
    for choice in 0..256 {
        let bit = |place: u8| choice >> place & 1 == 1;
        let needs = Needs {
            one_binary: bit(0),
            projector: bit(1),
            subscriber: bit(2),
            backfill: bit(1) || bit(2),
            api: bit(3),
            relay: bit(6),
            mirror: bit(7),
            appends: bit(4),
            projector_has_effects: bit(1),
            subscriber_has_effects: bit(2),
            slots: (1..=choice % 3).collect(),
            destinations: addresses
                .iter()
                .filter(|_| bit(5))
                .map(|it| Resource::at(it).unwrap())
                .collect(),
        };
        let text = render(&needs, None).unwrap();
        let (template, mut named) = (yaml::parse(&text).unwrap(), BTreeSet::new());
        references(&template, &mut named);
        named.retain(|it| !it.starts_with("AWS::") && it != "ApiFunctionUrl");
        let keys = |section| {
            BTreeSet::from_iter(
                template
                    .get(section)
                    .unwrap()
                    .as_map()
                    .unwrap()
                    .iter()
                    .map(|it| it.key.clone()),
            )
        };
        assert_eq!(
            &named - &resources(&text),
            &keys("Parameters") | &keys("Conditions"),
            "{choice}"
        );
        assert_eq!(slots_in(&text), choice % 3);

        let dashboard = ["Resources", "Dashboard", "Properties", "DashboardBody"];
        let Node::List(parts) = &dashboard
            .iter()
            .fold(&template, |it, key| it.get(key).unwrap())
            .node
        else {
            panic!()
        };
        let Node::Text(body) = &parts[0].node else {
            panic!()
        };
        body.parse::<serde_json::Value>().unwrap();
    }
}

#[test]
fn a_destination_gets_its_resource_variable_permission_and_output() {
    let application = Application::new()
        .destination("a", Destination::topic("MAIL_TOPIC_ARN"))
        .destination("b", Destination::topic("MAIL_TOPIC_ARN"));
    let text = render(&needs(&application).unwrap(), None).unwrap();
    for part in [
        "  MailTopic:\n",
        "MAIL_TOPIC_ARN: !Ref MailTopic\n",
        "sns:Publish, Resource: !Ref MailTopic }",
        "  MailTopicArn: { Value: !Ref MailTopic }",
    ] {
        assert_eq!(text.matches(part).count(), 1, "{part}");
    }
    for absent in [
        "ProjectorFunction",
        "SubscriberQueue",
        "ApiFunction",
        "BackfillFunction",
        "!Ref AppendToLog\n",
    ] {
        assert!(!text.contains(absent), "{absent}");
    }
    for (variable, why) in [
        ("mail", "cannot name"),
        ("QUEUE_2", "cannot name"),
        ("QUEUE_URL", "cannot name"),
        ("DEAD_LETTER_QUEUE_URL", "has already"),
    ] {
        let application = Application::new().destination("a", Destination::queue(variable));
        let error = needs(&application)
            .and_then(|it| render(&it, None))
            .unwrap_err()
            .to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn overrides_are_merged_and_the_rest_keeps_its_comments() {
    let overrides = r#"
Outputs:
Resources:
    Mine: {Type: AWS::SQS::Queue, Properties: {QueueName: !Sub "${AWS::StackName}: é", Tags: [{Key: a, Value: "1"}]}}
    Dashboard: null
    OutboxFunction:
        Properties:
            Timeout: 120
            EventInvokeConfig: {MaximumEventAgeInSeconds: 90}
    OutboxRole:
        Properties:
            ManagedPolicyArns: [!Ref Extra]
    SetupRole:
        Properties:
            ManagedPolicyArns: !Replace [!Ref Only]
"#;
    let text = with(overrides).unwrap();
    for part in [
        "  Mine:\n    Type: AWS::SQS::Queue\n    Properties:\n      QueueName: !Sub \"${AWS::StackName}: é\"\n      Tags:\n        - Key: a\n          Value: \"1\"\n",
        "# The next sweep is the retry.\n      EventInvokeConfig:\n        MaximumRetryAttempts: 0\n        MaximumEventAgeInSeconds: 90\n",
        "      Timeout: 120\n",
        "          - !Ref AWS::NoValue\n        - !Ref Extra\n",
        "      ManagedPolicyArns:\n        - !Ref Only\n      Policies:",
        "  EventsTableName: {",
    ] {
        assert!(text.contains(part), "{part}");
    }
    let plain = with("# Nothing yet.\n").unwrap();
    assert_eq!(
        Vec::from_iter(&resources(&plain) ^ &resources(&text)),
        ["Dashboard", "Mine"]
    );
    assert_eq!(
        with(&format!("\u{feff}---{}", overrides.replace('\n', "\r\n"))).unwrap(),
        text
    );
}

#[test]
fn a_mistake_in_the_overrides_is_named_with_its_line() {
    for (overrides, why) in [
        ("\nResource: {}", r#""Resource" is no section"#),
        (
            "Resources:\n  OutboxFuncton: {Properties: {}}",
            r#"no "OutboxFuncton" to change"#,
        ),
        (
            "Resources:\n  Logs: {Propertys: null}",
            r#"no "Propertys" to remove"#,
        ),
        ("Outputs: {}\nOutputs: {}", "there twice"),
        ("Metadata: &a 1\nMappings: *a", "aliases"),
        ("Metadata:\n\tA: 1", "tab"),
        (
            &format!("\nMetadata: {}{}", "[".repeat(99), "]".repeat(99)),
            "too deeply",
        ),
    ] {
        let error = with(overrides).unwrap_err();
        assert!(
            error.starts_with("mine, line 2: ") && error.contains(why),
            "{error}"
        );
    }
}

#[test]
fn edits_resources_that_go_and_two_new_indexes_are_objected_to() {
    let plain = needs(&Application::new()).unwrap();
    let with_slots = |slots| {
        render(
            &Needs {
                slots,
                ..plain.clone()
            },
            None,
        )
        .unwrap()
    };
    let (old, mailing) = (
        with_slots(vec![]),
        Application::new().destination("a", Destination::queue("MAIL")),
    );
    assert_eq!(objections(&old, &with_slots(vec![1])), [""; 0]);
    for (old, new, why) in [
        (
            old.replace("Timeout: 60", "Timeout: 90"),
            old.clone(),
            "edits of yours",
        ),
        (
            render(&needs(&mailing).unwrap(), None).unwrap(),
            old.clone(),
            "MailQueue",
        ),
        (old.clone(), with_slots(vec![1, 2]), "two indexes"),
    ] {
        assert!(
            matches!(&objections(&old, &new)[..], [it] if it.contains(why)),
            "{why}"
        );
    }
}
