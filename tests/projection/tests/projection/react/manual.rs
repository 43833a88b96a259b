//! The two examples of `docs/processes.md`, as they stand there.

use std::time::Duration;

use foldstream_log::{Aggregate, Read};
use foldstream_projection::{Application, BoxError, Destination};

use super::*;
use crate::world::deliver;

const WEEK: Duration = Duration::from_secs(7 * 86_400);

#[derive(Serialize, Deserialize)]
enum InvoiceEvent {
    Issued { subscription: String },
    Paid,
}

impl DomainEvent for InvoiceEvent {
    const ENTITY_TYPE: &'static str = "invoice";
}

#[derive(Clone, Serialize, Deserialize)]
struct Unpaid {
    subscription: String,
    issued: Timestamp,
}

#[derive(Serialize, Deserialize)]
enum SubscriptionEvent {
    Renewed,
}

impl DomainEvent for SubscriptionEvent {
    const ENTITY_TYPE: &'static str = "subscription";
}

#[derive(Default, Serialize, Deserialize)]
struct Subscription {}

struct Renew;

impl Aggregate for Subscription {
    type Event = SubscriptionEvent;
    type Command = Renew;
    type Rejection = &'static str;

    fn decide(&self, Renew: &Renew) -> Result<Vec<SubscriptionEvent>, &'static str> {
        Ok(vec![SubscriptionEvent::Renewed])
    }

    fn evolve(&mut self, _: &SubscriptionEvent) {}
}

fn evolve(
    row: Option<Unpaid>,
    event: &InvoiceEvent,
    cause: &Event,
) -> Result<Change<Unpaid>, BoxError> {
    Ok(match (row, event) {
        (_, InvoiceEvent::Issued { subscription }) => Change::put(Unpaid {
            subscription: subscription.clone(),
            issued: cause.time().ok_or("it has no time")?,
        }),
        (Some(row), InvoiceEvent::Paid) => Change::remove().effect(&row.subscription),
        (None, InvoiceEvent::Paid) => Change::reject("it is not open"),
    })
}

fn application() -> Application {
    let renew = Destination::command::<Subscription, _>(|id: String| (id, Renew));
    Application::new()
        .projector(unpaid())
        .destination("renew", renew)
        .destination("mail", Destination::queue("MAIL_QUEUE_URL"))
}

fn unpaid() -> Projection<Unpaid> {
    Projection::new("unpaid", 1)
        .source(Source::new(evolve))
        .effects("renew", EffectWindow::ALL)
        .timer("remind", "mail", |row: &Unpaid| {
            Some(Timer::new(row.issued + WEEK, row))
        })
}

#[tokio::test]
async fn the_paid_invoice_renews_and_the_other_reminds_after_a_week() {
    let world = World::memory();
    let engine = world.build(application().destination(
        "mail",
        world.answering(|_| foldstream_projection::Answer::Done),
    ));
    let issued = |to: &str| InvoiceEvent::Issued {
        subscription: to.into(),
    };
    deliver(
        &engine,
        &world
            .append("paid", &[issued("s-1"), InvoiceEvent::Paid])
            .await,
    )
    .await;
    deliver(&engine, &world.append("open", &[issued("s-2")]).await).await;
    assert_eq!(
        world.log.read_all(Read::new("s-1")).await.unwrap()[0].event_type,
        "Renewed"
    );
    assert_eq!(
        [
            world.sweep_after(&engine, 167).await,
            world.sweep_after(&engine, 1).await
        ],
        [0, 1]
    );
    assert_eq!(world.sent()[0].row.key, "open");
}

#[test]
fn each_is_this_code_and_takes_at_most_fifteen_lines() {
    let page = include_str!("../../../../../docs/processes.md");
    let blocks = page.split("```").filter_map(|it| it.strip_prefix("rust\n"));
    let examples: Vec<_> = blocks
        .filter(|it| it.contains("fn unpaid()") || it.contains("fn application()"))
        .collect();
    assert_eq!(examples.len(), 2);
    for example in examples {
        assert!(example.lines().count() <= 15);
        let code = example.lines().filter(|it| !it.starts_with("//"));
        code.for_each(|line| assert!(include_str!("manual.rs").contains(line), "{line}"));
    }
}
