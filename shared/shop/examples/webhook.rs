//! Sends the shop's effects to a webhook, with each effect's id as its idempotency key.
//!
//! ```sh
//! cargo run -p foldstream-shop --example webhook -- http://127.0.0.1:8080/effects
//! ```
//!
//! This folds one order in memory. In a deployed application, [`webhook`] takes the queue's place
//! in `application()`, and nothing else changes.

use std::sync::Arc;
use std::time::Duration;

use foldstream_log::{Append, EventLog, MemoryLog};
use foldstream_projection::store::MemoryViews;
use foldstream_projection::{
    BoxError,
    declare::{Answer, Destination},
    operate::{Engine, Span},
};
use foldstream_shop::{EFFECTS, OrderEvent, application};
use reqwest::{Client, ClientBuilder, StatusCode, Url, redirect};
use tokio::time::Instant;

/// The most calls that one process has open at the receiver.
const CONCURRENCY: usize = 8;

/// An effect arrives at least once, so the receiver must act once for each `Idempotency-Key`.
fn webhook(client: Client, url: Url) -> Destination {
    Destination::handler(CONCURRENCY, move |effect| {
        let request = client
            .post(url.clone())
            .header("Idempotency-Key", effect.id)
            .header("Content-Type", "application/json")
            .body(effect.body);
        async move {
            match request.send().await {
                Ok(response) => answer(response.status()),
                // Reasons are stored and logged, and a webhook's URL is often its secret.
                Err(error) => Answer::Retry(error.without_url().to_string()),
            }
        }
    })
}

fn answer(status: StatusCode) -> Answer {
    let reason = format!("the webhook answered {status}");
    match status.as_u16() {
        200..300 => Answer::Done,
        // 409 is the usual answer while an earlier call with the same key is still running.
        408 | 409 | 425 | 429 | 500.. => Answer::Retry(reason),
        _ => Answer::Never(reason),
    }
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but the functions link it already for its quick start"
)]
fn client() -> ClientBuilder {
    // This fails only if a provider is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Following a redirect can turn the POST into a GET, whose success would lose the effect.
    Client::builder().redirect(redirect::Policy::none())
}

fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

/// Places, fills and ships an order, which causes two effects.
async fn ship_an_order(destination: Destination) -> Result<Engine, BoxError> {
    let log = Arc::new(MemoryLog::new());
    let events = [
        OrderEvent::Placed {
            customer_id: "c-1".into(),
        },
        OrderEvent::ItemAdded {
            sku: "tea".into(),
            quantity: 2,
            unit_cents: 450,
        },
        OrderEvent::Shipped {
            carrier: "post".into(),
        },
    ];
    let order = log.append(Append::of("o-1", &events)?).await?.entity_id;
    let application = application().destination(EFFECTS, destination);
    let projection = application.find("open-orders")?;
    let engine = Engine::builder(application, log, Arc::new(MemoryViews::new())).build()?;
    engine
        .catch_up(&projection, &order, Span::ALL, deadline())
        .await
        .complete()?;
    Ok(engine)
}

fn the_order() -> foldstream_projection::operate::RowId {
    foldstream_projection::operate::RowId::new("open-orders", 1, "o-1")
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args()
        .nth(1)
        .ok_or("usage: webhook URL")?
        .parse()?;
    let engine = ship_an_order(webhook(client().build()?, url)).await?;
    if let Some(pending) = engine.pending(&the_order()).await? {
        let reason = pending.reason.as_deref().unwrap_or("no answer in time");
        return Err(format!(
            "{} effects are still in the outbox: {reason}",
            pending.count
        )
        .into());
    }
    println!("the webhook took both effects");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use axum::http::HeaderMap;

    use super::*;

    /// Each call's idempotency key and body.
    type Calls = Arc<Mutex<Vec<(String, String)>>>;

    /// A webhook on loopback that answers its first call with `first`, and the rest with 200.
    async fn receiver(first: StatusCode) -> (Destination, Calls) {
        let calls = Calls::default();
        let seen = Arc::clone(&calls);
        let receive = async move |headers: HeaderMap, body: String| {
            let mut seen = seen.lock().unwrap();
            seen.push((headers["idempotency-key"].to_str().unwrap().into(), body));
            if seen.len() == 1 {
                first
            } else {
                StatusCode::OK
            }
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let router = axum::Router::new().route("/", axum::routing::post(receive));
        tokio::spawn(axum::serve(listener, router).into_future());
        (
            webhook(client().no_proxy().build().unwrap(), url.parse().unwrap()),
            calls,
        )
    }

    #[tokio::test]
    async fn a_repeated_call_has_the_same_key_and_the_next_effect_another() {
        let (destination, calls) = receiver(StatusCode::SERVICE_UNAVAILABLE).await;
        let engine = ship_an_order(destination).await.unwrap();
        let pending = engine.pending(&the_order()).await.unwrap().unwrap();
        assert!(!pending.is_parked());
        engine.retry_effect(&pending).await.unwrap();
        assert_eq!(
            engine
                .drain(&the_order(), deadline())
                .await
                .counts
                .effects_sent,
            2
        );

        let (effect, calls) = (pending.next.unwrap(), calls.lock().unwrap());
        assert_eq!(calls[..2], vec![(effect.id, effect.body); 2]);
        assert_ne!(calls[2].0, calls[0].0);
        assert_eq!(calls[2].1, r#"{"kind":"notify-shipped","orderId":"o-1"}"#);
    }

    #[tokio::test]
    async fn a_refusal_parks_the_effect() {
        let (destination, calls) = receiver(StatusCode::UNPROCESSABLE_ENTITY).await;
        let engine = ship_an_order(destination).await.unwrap();
        let pending = engine.pending(&the_order()).await.unwrap().unwrap();
        assert!(pending.is_parked() && pending.reason.unwrap().contains("422"));
        assert_eq!(calls.lock().unwrap().len(), 1);
    }
}
