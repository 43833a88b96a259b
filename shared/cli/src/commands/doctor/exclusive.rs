//! Signs of evt on a log whose commits no longer heed it.

use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::types::AttributeValue;
use foldstream_lambda::Wiring;

use super::{Check, Verdict, unchecked};
use crate::deployed::why;
use crate::error::{Error, Result};

const NAME: &str = "exclusive";
/// Only evt writes these.
const REBUILD_ITEMS: [&str; 2] = ["SYSTEM#REBUILD", "SYSTEM#REBUILD#GENERATION"];
const OUTCOME_PREFIX: &str = "command-outcome#";

pub(super) async fn check(wiring: &Wiring, items: usize) -> Result<Option<Check>> {
    let is_exclusive = wiring.config().is_exclusive()?;
    let Some(space) = wiring.key_space()?.filter(|_| is_exclusive) else {
        return Ok(None);
    };
    Ok(Some(match find_sign(wiring, space.table(), items).await {
        Ok(None) => Verdict::Ok.on(NAME, "there is no sign of evt"),
        Ok(Some(sign)) => Verdict::Problem.on(
            NAME,
            format_args!("evt uses this table: it has {sign}. Commits would ignore its rebuilds; turn EVENTS_EXCLUSIVE off"),
        ),
        Err(error) => unchecked(NAME, error),
    }))
}

async fn find_sign(wiring: &Wiring, table: &str, items: usize) -> Result<Option<String>> {
    let manifest = wiring.log().await?.manifest().await?;
    if let Some(feature) = manifest.features.keys().find(|it| *it != "stream-heads") {
        return Ok(Some(format!("the feature {feature:?}")));
    }
    let client = Client::new(wiring.sdk());
    for partition in REBUILD_ITEMS {
        let get = client.get_item().table_name(table).consistent_read(true);
        let get = get
            .key("pk", AttributeValue::S(partition.into()))
            .key("sk", AttributeValue::N("0".into()));
        if get
            .send()
            .await
            .map_err(|it| Error::new(why(it)))?
            .item
            .is_some()
        {
            return Ok(Some(format!("the item {partition}")));
        }
    }
    let scan = (client.scan().table_name(table).projection_expression("pk"))
        .filter_expression("begins_with(pk, :prefix)")
        .expression_attribute_values(":prefix", AttributeValue::S(OUTCOME_PREFIX.into()))
        .limit(items.clamp(1, 1_000) as i32);
    let (mut pages, mut scanned) = (scan.into_paginator().send(), 0);
    while scanned < items
        && let Some(page) = pages.try_next().await.map_err(|it| Error::new(why(it)))?
    {
        if page.count > 0 {
            return Ok(Some("outcomes of its commands".to_owned()));
        }
        scanned += page.scanned_count.unsigned_abs() as usize;
    }
    Ok(None)
}
