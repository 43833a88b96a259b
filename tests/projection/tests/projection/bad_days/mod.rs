//! Bad deploys, backlogs and sick destinations. Time is virtual here, so a duration is a count of
//! requests in a row.

mod claims;
mod fairness;
mod growing_rows;
mod memory;
pub mod metered;
mod progress;
