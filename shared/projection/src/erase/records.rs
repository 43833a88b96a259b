//! The records of erasures. Each is kept in the log and in the views table, so that it outlives a
//! restore of either.

use std::collections::BTreeMap;

use foldstream_log::{EntityId, Erasure};

use crate::format::erasure;
use crate::{Engine, Error};

/// An erasure is finished only if both tables say so, and of the same events.
fn merged(in_log: Option<Erasure>, in_views: Option<Erasure>) -> Option<Erasure> {
    let agree = in_log == in_views;
    let both = || in_log.iter().chain(&in_views);
    let mut newer = both().max_by_key(|it| it.at)?.clone();
    newer.principal = both().any(|it| it.principal);
    newer.unreadable = both().any(|it| it.unreadable);
    newer.finished &= agree;
    Some(newer)
}

impl Engine {
    /// Every erasure that either table has a record of, by stream. One that a restore has undone in
    /// one table is not [finished](Erasure::finished).
    ///
    /// # Errors
    ///
    /// If a store cannot be read.
    pub async fn erasures(&self) -> Result<Vec<Erasure>, Error> {
        let mut pairs = BTreeMap::<_, (Option<_>, Option<_>)>::new();
        for record in self.log().erasures().await? {
            let pair = pairs.entry(record.entity_id.clone()).or_default();
            pair.0 = Some(record);
        }
        let mut query = erasure::all();
        loop {
            let page = self.query(&query).await?;
            for item in &page.items {
                let record = erasure::decode(item)?;
                let pair = pairs.entry(record.entity_id.clone()).or_default();
                pair.1 = Some(record);
            }
            query.cursor = page.cursor;
            if query.cursor.is_none() {
                return Ok(pairs
                    .into_values()
                    .filter_map(|(log, views)| merged(log, views))
                    .collect());
            }
        }
    }

    pub(crate) async fn recorded_erasure(
        &self,
        stream: &EntityId,
    ) -> Result<Option<Erasure>, Error> {
        let item = self.get_one(erasure::key(stream)).await?;
        let in_views = item.as_ref().map(erasure::decode).transpose()?;
        Ok(merged(self.log().erasure(stream).await?, in_views))
    }

    pub(super) async fn record_erasure(&self, record: &Erasure) -> Result<(), Error> {
        self.log().record_erasure(record).await?;
        self.write(erasure::put(record)).await.map(drop)
    }
}
