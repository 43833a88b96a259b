//! What requests cost.

use std::sync::{Arc, Mutex};

use aws_sdk_dynamodb::types::{ConsumedCapacity, ReturnConsumedCapacity};

use super::{DynamoLog, lock};

/// The capacity that DynamoDB reported for some requests. It reports none for one that fails,
/// though it bills a cancelled transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Capacity {
    /// The requests that succeeded.
    pub requests: u64,
    /// Their read units.
    pub read_units: f64,
    /// Their write units, those of extra writes included.
    pub write_units: f64,
}

/// Adds up the capacity that a [metered](DynamoLog::metered) log consumes. Clones share the sum.
#[derive(Clone, Debug, Default)]
pub struct CapacityMeter(Arc<Mutex<Capacity>>);

impl CapacityMeter {
    /// What has been consumed since the last call.
    pub fn take(&self) -> Capacity {
        std::mem::take(&mut lock(&self.0))
    }
}

fn units<'a>(reports: impl IntoIterator<Item = &'a ConsumedCapacity>) -> f64 {
    let units = reports.into_iter().filter_map(|it| it.capacity_units);
    units.sum()
}

impl DynamoLog {
    /// A clone that asks DynamoDB what each of its requests consumed, and the meter that adds it
    /// up. It is cheap enough to make one for each operation.
    ///
    /// ```no_run
    /// use foldstream_log::{DynamoLog, EventLog, Read};
    ///
    /// # async fn run(log: DynamoLog) -> Result<(), foldstream_log::Error> {
    /// let (metered, meter) = log.metered();
    /// metered.read_all(Read::new("order-1")).await?;
    /// println!("{} read units", meter.take().read_units);
    /// # Ok(())
    /// # }
    /// ```
    pub fn metered(&self) -> (Self, CapacityMeter) {
        let (mut log, meter) = (self.clone(), CapacityMeter::default());
        log.meter = Some(meter.clone());
        (log, meter)
    }

    pub(super) fn wants_capacity(&self) -> Option<ReturnConsumedCapacity> {
        self.meter.as_ref().map(|_| ReturnConsumedCapacity::Total)
    }

    pub(super) fn count_read(&self, report: Option<&ConsumedCapacity>) {
        if let Some(mut sum) = self.meter.as_ref().map(|meter| lock(&meter.0)) {
            sum.requests += 1;
            sum.read_units += units(report);
        }
    }

    pub(super) fn count_write(&self, reports: &[ConsumedCapacity]) {
        if let Some(mut sum) = self.meter.as_ref().map(|meter| lock(&meter.0)) {
            sum.requests += 1;
            sum.write_units += units(reports);
        }
    }
}
