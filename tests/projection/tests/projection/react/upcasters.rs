//! Upcasters that are given to the application.

use foldstream_log::{Aggregate, Append, NewEvent, SnapshotPolicy, Upcasters};
use foldstream_projection::Application;

use super::*;

#[derive(Serialize, Deserialize)]
enum Fine {
    Set(u32),
}

impl DomainEvent for Fine {
    const ENTITY_TYPE: &'static str = "fine";

    fn version(_: &str) -> i64 {
        3
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Owed(u32);

impl Aggregate for Owed {
    type Event = Fine;
    type Command = ();
    type Rejection = ();

    fn decide(&self, (): &()) -> Result<Vec<Fine>, ()> {
        Ok(vec![Fine::Set(self.0)])
    }

    fn evolve(&mut self, Fine::Set(cents): &Fine) {
        self.0 = *cents;
    }
}

fn with(steps: &[(&str, &str, i64)]) -> Application {
    let add = |all: Upcasters, &(entity, event, from): &(&str, &str, i64)| {
        all.with(entity, event, from, |it: u32| it * 10)
    };
    Application::new()
        .aggregate::<Owed>(|it| it.with_snapshots(SnapshotPolicy::Every(1)))
        .with_upcasters(steps.iter().fold(Upcasters::new(), add))
}

const RIGHT: [(&str, &str, i64); 2] = [("fine", "Set", 1), ("fine", "Set", 2)];

#[tokio::test]
async fn they_reach_the_applications_repositories_with_its_other_settings() {
    let world = World::memory();
    let engine = world.build(with(&RIGHT));
    for (id, fines) in [
        ("a", with(&RIGHT).repository::<Owed>(world.log.clone())),
        ("b", engine.surroundings().repository()),
    ] {
        world
            .log
            .append(Append::new(id, "fine").event(NewEvent::new("Set", "7")))
            .await
            .unwrap();
        assert_eq!(fines.execute(id, &()).await.unwrap().state.0, 700);
        assert!(world.log.read_snapshot(&id.into()).await.unwrap().is_some());
    }
}

#[test]
fn validate_finds_one_that_is_missing_or_misspelt_and_the_engine_still_starts() {
    with(&RIGHT).validate().unwrap();
    for (second, fault) in [
        (
            RIGHT[0],
            r#""Set" is at version 3, and there is no upcaster from version 2"#,
        ),
        (
            ("fine", "Sett", 2),
            r#"the event types of "fine" are ["Set"]"#,
        ),
        (
            ("fines", "Set", 2),
            r#"nothing reads the entity type "fines""#,
        ),
        (("fine", "Set", 3), "the application reads version 3"),
    ] {
        let application = with(&[RIGHT[0], second]);
        let error = application.validate().unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
        World::memory().build(application);
    }
    let source = Source::new(|_, _: &Fine, _| Ok(Change::put(Row::default())));
    assert!(
        Application::new()
            .projector(Projection::new("fines", 1).source(source))
            .validate()
            .is_err()
    );
}
