//! Reading and printing a projection's rows without their type.

use foldstream_log::attributes::to_json;
use foldstream_projection::store::Item;
use foldstream_projection::{Application, Rows, Stored};
use serde_json::json;

use crate::error::Result;
use crate::options::{Options, Uses};

pub(crate) async fn open(
    options: &Options,
    application: &Application,
    projection: &str,
) -> Result<Rows<Item>> {
    let consumer = application.find(projection)?;
    let views = options.connect(Uses::LogAndViews).await?.views()?;
    Ok(Rows::untyped(application, &consumer, views)?)
}

pub(crate) fn print(options: &Options, stored: &Stored<Item>) -> Result<()> {
    let (key, row, revision) = (json!(stored.key), to_json(&stored.row), stored.revision);
    let (created, changed) = (json!(stored.created), json!(stored.changed));
    options.print(
        format_args!("{}  {row}", stored.key),
        format_args!(
            r#"{{"key":{key},"row":{row},"revision":{revision},"created":{created},"changed":{changed}}}"#
        ),
    )
}
