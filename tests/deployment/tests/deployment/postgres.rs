//! The template's options for PostgreSQL.

use serde_json::{Value, json};

use crate::permissions::statements;
use crate::template::{FUNCTION, Template, one_or_many};
use crate::variants::{ADOPTING, IN_VPC, MIRRORING, RELAYING};

#[test]
fn both_are_off_by_default() {
    let stack = Template::stack();
    for name in ["RelayFunction", "MirrorFunction", "JoinVpc"] {
        assert!(stack.body["Resources"][name].is_null(), "{name}");
    }
    assert!(
        stack
            .resource("ViewsTable")
            .get("/StreamSpecification")
            .is_null()
    );
}

#[test]
fn a_database_is_taken_only_with_all_that_it_needs() {
    let written = Template::written();
    for (chosen, why) in [
        (vec![RELAYING[0], RELAYING[2]], "needs EventsDatabaseSecret"),
        (RELAYING[..2].to_vec(), "needs LiveFrom"),
        (
            [RELAYING, ADOPTING].concat(),
            "excludes ExistingEventsTable",
        ),
        (vec![MIRRORING[0]], "needs MirrorDatabaseSecret"),
        (vec![IN_VPC[0]], "need each other"),
        (vec![IN_VPC[1]], "need each other"),
    ] {
        let refusal = written.with(&chosen).err().unwrap_or_default();
        assert!(refusal.contains(why), "{chosen:?}: {refusal}");
    }
}

#[test]
fn exactly_the_functions_that_use_a_database_may_read_its_secrets_and_join_the_vpc() {
    for stack in Template::variants() {
        for function in stack.resources(FUNCTION) {
            let may = |action: &str, resource: Value| {
                statements(function).into_iter().any(|it| {
                    one_or_many(&it["Action"]).contains(&action.into())
                        && one_or_many(&it["Resource"]).contains(&resource)
                })
            };
            let reads = |secret| may("secretsmanager:GetSecretValue", json!({ "Ref": secret }));
            let uses_log = stack.relays() && function.name != "MirrorFunction";
            let uses_mirror =
                stack.mirrors() && ["SetupFunction", "MirrorFunction"].contains(&function.name);
            assert_eq!(
                (reads("EventsDatabaseSecret"), reads("MirrorDatabaseSecret")),
                (uses_log, uses_mirror),
                "{function}"
            );
            let is_told = !function
                .get("/Environment/Variables/MIRROR_DATABASE_SECRET")
                .is_null();
            assert_eq!(is_told, uses_mirror, "{function}");

            let is_in_vpc = (uses_log || uses_mirror) && stack.parameter("DatabaseSubnetIds") != "";
            assert_eq!(
                !function.get("/VpcConfig").is_null(),
                is_in_vpc,
                "{function}"
            );
            assert_eq!(
                may("ec2:CreateNetworkInterface", "*".into()),
                is_in_vpc,
                "{function}"
            );
            // The variants have the roots whenever they have the VPC.
            assert_eq!(reads("DatabaseRootsSecret"), is_in_vpc, "{function}");
        }
    }
}

#[test]
fn each_run_of_the_relay_lasts_until_the_next() {
    let stack = Template::written().with(&RELAYING).unwrap();
    let relay = stack.resource("RelayFunction");
    assert_eq!(
        relay.get("/Events/Tick/Properties/Schedule"),
        "rate(1 minute)"
    );
    // It takes no more entries in its last four seconds.
    assert!(relay.number("/Timeout") > 64);
}
