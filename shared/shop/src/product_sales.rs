//! How many of each product were ordered.

use foldstream_log::Event;
use foldstream_projection::{
    BoxError,
    declare::{Change, Placement, Projection, Source},
};
use serde::{Deserialize, Serialize};

use crate::OrderEvent;
use crate::events::add;

/// A row of `product-sales`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProductSales {
    /// The product.
    pub sku: String,
    /// The quantities of every item added to any order.
    pub units_sold: i64,
}

/// One row for each product. Any number of orders feed a row, so each keeps its own checkpoint.
pub fn product_sales() -> Projection<ProductSales> {
    Projection::new("product-sales", 1)
        .placement(Placement::PerStream)
        .source(Source::keyed(product_of, evolve))
}

fn product_of(event: &OrderEvent, _: &Event) -> Option<String> {
    match event {
        OrderEvent::ItemAdded { sku, .. } => Some(sku.clone()),
        _ => None,
    }
}

fn evolve(
    sku: &str,
    row: Option<ProductSales>,
    event: &OrderEvent,
    _: &Event,
) -> Result<Change<ProductSales>, BoxError> {
    let OrderEvent::ItemAdded { quantity, .. } = event else {
        return Ok(Change::reject("only items count"));
    };
    let units_sold = add(row.map_or(0, |row| row.units_sold), *quantity, 1)?;
    Ok(Change::put(ProductSales {
        sku: sku.to_owned(),
        units_sold,
    }))
}
