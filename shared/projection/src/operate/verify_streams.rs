//! Verifying rows whose checkpoints are kept per stream.
//!
//! Such a row does not say which events it holds. But if its revision is the same before and after
//! a walk over all checkpoints, it holds exactly the events that those checkpoints covered. Rows
//! that changed meanwhile get further walks, each of which reads only the events since the last.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldstream_log::{EntityId, Sequence};

use super::Finding;
use super::verify::{Verifier, difference};
use crate::Error;
use crate::fold::{Draft, Fold};
use crate::follower::Follower;
use crate::format::row::{self, Row};
use crate::pass::{Lane, Pass, SharedEvent};
use crate::store::Key;

/// A row that changes during every one of these walks is counted as busy.
const WALKS: usize = 5;

/// The fold of every stream up to the checkpoint that it last had.
#[derive(Default)]
pub(super) struct Refolded {
    rows: BTreeMap<String, Row>,
    /// The rows that the current round has touched.
    drafts: BTreeMap<String, Draft>,
    checkpoints: BTreeMap<EntityId, Sequence>,
    walks: usize,
}

impl Refolded {
    pub(super) fn is_first_walk(&self) -> bool {
        self.walks == 0
    }

    /// Sets the lanes to go from what is refolded to their stored checkpoints, or on to their heads.
    pub(super) async fn aim(
        &mut self,
        pass: &Pass<'_>,
        lanes: &mut [Lane],
        to_head: bool,
    ) -> Result<(), Error> {
        let heads: Vec<_> = lanes.iter().map(|lane| lane.target).collect();
        pass.read_checkpoints(lanes.iter_mut().collect()).await?;
        for (lane, head) in lanes.iter_mut().zip(heads) {
            let refolded = self.checkpoints.insert(lane.stream.clone(), lane.at);
            let target = if to_head { head.max(lane.at) } else { lane.at };
            *lane = Lane::new(lane.stream.clone(), refolded.unwrap_or_default(), target);
        }
        Ok(())
    }

    /// Folds the event into its sampled rows, if its stream's checkpoint covers it.
    pub(super) fn fold(
        &mut self,
        verifier: &Verifier<'_>,
        fold: &Fold<'_>,
        shared: &Arc<SharedEvent>,
    ) -> Result<bool, String> {
        if self
            .checkpoints
            .get(&shared.event.entity_id)
            .is_none_or(|checkpoint| *checkpoint < shared.sequence())
        {
            return Ok(false);
        }
        for (key, location) in shared
            .read(verifier.definition)
            .rows()
            .filter(|(key, _)| verifier.is_sampled(key))
        {
            let draft = self.drafts.entry(key.clone()).or_insert_with(|| {
                let absent = || Row::absent(key.clone(), location.clone());
                Draft::new(self.rows.remove(key).unwrap_or_else(absent))
            });
            fold.evolve(draft, shared)?;
        }
        Ok(true)
    }

    /// Lets go of the round's events, which its drafts hold.
    pub(super) fn end_round(&mut self) {
        let drafts = std::mem::take(&mut self.drafts).into_iter();
        self.rows
            .extend(drafts.map(|(key, draft)| (key, draft.row)));
    }
}

/// A row that is not yet judged.
struct Doubt {
    location: Key,
    /// Its revision before the walk.
    revision: Option<i64>,
    /// Whether it has been wrong at this revision before. Once is not enough: a batch read can see
    /// a row's part of a transaction before the checkpoint's part.
    was_wrong: bool,
}

impl Doubt {
    fn about(row: &Row, revision: Option<i64>) -> Self {
        let (location, was_wrong) = (row.location.clone(), false);
        Self {
            location,
            revision,
            was_wrong,
        }
    }
}

impl Verifier<'_> {
    /// Gives the keys of the busy rows.
    pub(super) async fn compare_with_streams(&self) -> Result<BTreeSet<String>, Error> {
        let mut doubts = BTreeMap::new();
        for key in self.only.iter().flatten() {
            let location = row::locate(self.definition, key).map_err(Error::invalid)?;
            doubts.insert(
                key.clone(),
                Doubt::about(&Row::absent(key.clone(), location), None),
            );
        }
        let mut scan = self.scan().filter(|_| self.only.is_none());
        while let Some(rows) = self.scan_rows(&mut scan).await? {
            for row in rows {
                doubts.insert(row.key.clone(), Doubt::about(&row, row.revision));
            }
        }
        let mut refolded = Refolded::default();
        while refolded.walks < WALKS && (refolded.is_first_walk() || !doubts.is_empty()) {
            self.walk_log(Some(&mut refolded)).await?;
            if refolded.is_first_walk() {
                for row in refolded.rows.values() {
                    let unseen = || Doubt::about(row, None);
                    doubts.entry(row.key.clone()).or_insert_with(unseen);
                }
            }
            refolded.walks += 1;
            doubts = self.judge(doubts, &refolded).await?;
        }
        self.count(|verified| verified.busy = doubts.len() as u64);
        Ok(doubts.into_keys().collect())
    }

    /// Compares the rows with the refold, and gives those that need another walk.
    async fn judge(
        &self,
        doubts: BTreeMap<String, Doubt>,
        refolded: &Refolded,
    ) -> Result<BTreeMap<String, Doubt>, Error> {
        let pass = Follower::new(self.engine).pass(self.definition.consumer());
        let fold = Fold::new(&pass, self.definition);
        let wanted: Vec<_> = doubts
            .iter()
            .map(|(key, doubt)| (key.clone(), doubt.location.clone()))
            .collect();
        let (mut rest, mut left) = (doubts.into_iter(), BTreeMap::new());
        while rest.len() > 0 {
            let (wanted, mut judged) = (&wanted[wanted.len() - rest.len()..], 0);
            let (rows, _) = fold.read_rows(wanted, |_| Vec::new()).await?;
            for (stored, (key, mut doubt)) in rows.into_values().zip(rest.by_ref()) {
                let absent = Row::absent(key.clone(), doubt.location.clone());
                let held_still = stored.revision == doubt.revision;
                let fresh = refolded.rows.get(&key).unwrap_or(&absent);
                match difference(self.definition, &stored, fresh) {
                    None => {}
                    Some(fault) if held_still && doubt.was_wrong => {
                        self.report(Finding::of_row(key, fault))
                    }
                    Some(_) => {
                        (doubt.revision, doubt.was_wrong) = (stored.revision, held_still);
                        left.insert(key, doubt);
                        continue;
                    }
                }
                judged += 1;
            }
            self.count(|verified| verified.rows += judged);
        }
        Ok(left)
    }
}
