//! Where each parcel was last seen.

use foldstream_projection::declare::{Change, Projection, Source};
use serde::{Deserialize, Serialize};

use crate::ParcelEvent;

/// A row of `parcel-position`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ParcelPosition {
    /// The parcel's entity id.
    pub parcel_id: String,
    /// Where its newest scan was.
    pub place: String,
}

/// One row for each parcel. A scan overwrites the one before, so only the newest is needed.
pub fn parcel_position() -> Projection<ParcelPosition> {
    let scans = Source::new(|_, ParcelEvent::Scanned { place }: &ParcelEvent, cause| {
        Ok(Change::put(ParcelPosition {
            parcel_id: cause.entity_id.to_string(),
            place: place.clone(),
        }))
    });
    Projection::new("parcel-position", 1).source(scans.latest())
}
