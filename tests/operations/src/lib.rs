//! Releases of the shop, for tests in which a deploy changes the application.

use foldstream_log::{Append, Event, NewEvent};
use foldstream_projection::{
    Answer, Application, Change, Destination, EffectWindow, IndexKey, Projection, Slot, Source,
};
use foldstream_shop::{EFFECTS, OrderEffect, OrderEvent, open_orders};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// From this time on, effects come from version 2.
pub const CUT_OVER: Timestamp = Timestamp::constant(1_700_000_000, 0);

/// The application of the release with this name.
pub fn release(name: &str) -> Option<Application> {
    let shop = Application::new().destination(EFFECTS, Destination::queue("EFFECTS_QUEUE_URL"));
    let first = open_orders().effects(EFFECTS, EffectWindow::until(CUT_OVER));
    Some(match name {
        "shop" => foldstream_shop::application(),
        "first" => shop.projector(open_orders()),
        "both" => shop.projector(first).projector(second(|_| true)),
        "trial" => shop
            .projector(first)
            .projector(second(|sku| sku != "teapot")),
        "second" => shop.projector(second(|_| true)),
        "raised" => shop.projector(second(|_| true).effects(EFFECTS, EffectWindow::ALL)),
        "indexed" => shop.projector(open_orders().index("by-total", Slot::Second, |order| {
            Some(IndexKey::new("all", order.total_cents.to_string()))
        })),
        "bank" => shop.projector(Projection::new("balances", 1).source(Source::new(
            |_, _: &OrderEvent, _| Ok(Change::put(Basket::default())),
        ))),
        "plain-handler" => first_with(Destination::handler(1, async |_| {
            eprintln!("the handler sees {:?}", std::env::var("EVENTS_TABLE"));
            Answer::Done
        })),
        "surrounded-handler" => first_with(Destination::handler_with(1, async |_, stack| {
            let reserved = NewEvent::new("stock:reserved", "{}");
            let append = Append::new(stack.setting("WAREHOUSE")?, "stock").event(reserved);
            stack.log().append(append).await?;
            Ok(Answer::Done)
        }))
        .local_setting("WAREHOUSE", "embedded"),
        "faulty" => shop.projector(second(|sku| sku != "teapot")),
        _ => return None,
    })
}

fn first_with(handler: Destination) -> Application {
    Application::new()
        .projector(open_orders())
        .destination(EFFECTS, handler)
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Basket {
    units: i64,
}

/// `open-orders` with another shape of row, and the same effect for an item.
fn second(copes_with: fn(&str) -> bool) -> Projection<Basket> {
    let evolve = move |basket: Option<Basket>, event: &OrderEvent, cause: &Event| {
        let mut basket = basket.unwrap_or_default();
        let OrderEvent::ItemAdded { sku, quantity, .. } = event else {
            return Ok(Change::put(basket));
        };
        if !copes_with(sku) {
            return Err("no such product".into());
        }
        basket.units += quantity;
        Ok(Change::put(basket).effect(&OrderEffect::ReserveStock {
            order_id: cause.entity_id.to_string(),
            sku: sku.clone(),
            quantity: *quantity,
        }))
    };
    Projection::new("open-orders", 2)
        .source(Source::new(evolve))
        .effects(EFFECTS, EffectWindow::since(CUT_OVER))
}
