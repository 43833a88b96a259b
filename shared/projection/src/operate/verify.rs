//! Verifying a projection against the log, while it runs.
//!
//! Two questions are kept apart, so that live traffic raises no false alarm. Is each row the fold
//! of the events that its checkpoints claim? That has an exact answer at any moment. And have the
//! checkpoints reached the events in the log? There an event gets time to arrive.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use foldstream_log::{EntityId, Segment, Sequence};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::lag::Expected;
use super::verify_streams::Refolded;
use crate::definition::Definition;
use crate::fold::Fold;
use crate::follower::Follower;
use crate::format::keys;
use crate::format::row::{self, Row};
use crate::mutex::lock;
use crate::pass::{Lane, Portion, Purpose, Reading};
use crate::store::{Item, Scan};
use crate::{Consumer, Engine, Error, ErrorKind, Placement};

const PAGE: usize = 100;
/// Past this many events that may still arrive, they are waited for before going on.
const MAX_AWAITED: usize = 50_000;
const POLL: Duration = Duration::from_millis(250);

/// How to verify. Start from [`Verification::default`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verification {
    /// The share of the rows to check, above 0 and up to 1, chosen afresh each time. All.
    pub sample: f64,
    /// How long an event may take to reach its row before it is reported. 10 s.
    pub grace: Duration,
}

impl Default for Verification {
    fn default() -> Self {
        Self {
            sample: 1.0,
            grace: Duration::from_secs(10),
        }
    }
}

/// What is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum FindingKind {
    /// The row is not what its events give.
    Differs,
    /// The events give a row, and there is none.
    Missing,
    /// There is a row, and the events give none.
    Extra,
    /// The row lacks events, even after the grace period.
    Behind,
    /// An event cannot be folded, so its rows cannot be judged.
    Unfoldable,
}

/// A row, or a stream, that is not as it should be. Each is reported once for a fault.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What is wrong.
    pub fault: FindingKind,
    /// The row's key, if it is known.
    pub row: Option<String>,
    /// The stream, if the fault is with one.
    pub stream: Option<EntityId>,
    /// More, in words. It names attributes, but not their values.
    pub detail: String,
}

impl Finding {
    pub(super) fn of_row(key: String, (fault, detail): (FindingKind, String)) -> Self {
        let (row, stream) = (Some(key), None);
        Self {
            fault,
            row,
            stream,
            detail,
        }
    }
}

/// How much has been verified.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// Rows that were compared with their refold, tombstones included.
    pub rows: u64,
    /// Streams that were read.
    pub streams: u64,
    /// Findings. With none, the projection agrees with the log.
    pub findings: u64,
    /// Rows with per-stream checkpoints that never held still for long enough to be compared.
    pub busy: u64,
}

/// What a verification tells its caller as it goes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// Something is wrong.
    Found(Finding),
    /// It has got this far.
    Progress(Verified),
}

/// The row of a finding, or else its stream.
type Subject = (Option<String>, Option<EntityId>);

pub(super) struct Verifier<'a> {
    pub(super) engine: &'a Engine,
    pub(super) definition: &'a Definition,
    options: Verification,
    /// The keys of the rows to check, in place of a sample.
    pub(super) only: Option<BTreeSet<String>>,
    salt: String,
    notify: &'a (dyn Fn(Notice) + Sync),
    verified: Mutex<Verified>,
    reported: Mutex<BTreeSet<(FindingKind, Subject)>>,
}

impl Engine {
    /// Refolds a projection from the log and compares it with what is stored. It only reads.
    ///
    /// With checkpoints in the row it needs little memory. With checkpoints per stream it holds
    /// every sampled row and a number for every stream, and reads every stream however small the sample.
    ///
    /// # Errors
    ///
    /// If the application lacks the projection, the sample is out of range, or a store cannot be read.
    pub async fn verify(
        &self,
        consumer: &Consumer,
        options: Verification,
        notify: &(dyn Fn(Notice) + Sync),
    ) -> Result<Verified, Error> {
        if !(options.sample > 0.0 && options.sample <= 1.0) {
            let message = format!(
                "the sample must be above 0 and at most 1, not {}",
                options.sample
            );
            return Err(Error::invalid(message));
        }
        let definition = self.application().definition(consumer)?;
        let verifier = Verifier::new(self, definition, options, notify);
        match definition.placement {
            Placement::InRow => {
                verifier.compare_stored_rows().await?;
                verifier.walk_log(None).await?;
            }
            Placement::PerStream => drop(verifier.compare_with_streams().await?),
        }
        let verified = *lock(&verifier.verified);
        Ok(verified)
    }

    /// Compares some rows of a version with per-stream checkpoints with the whole log. Gives the keys
    /// of those that differ, and of those that never held still.
    pub(crate) async fn compare_some_rows(
        &self,
        consumer: &Consumer,
        keys: BTreeSet<String>,
    ) -> Result<(BTreeSet<String>, BTreeSet<String>), Error> {
        let options = Verification {
            grace: Duration::ZERO,
            ..Verification::default()
        };
        let verifier = Verifier {
            only: Some(keys),
            ..Verifier::new(
                self,
                self.application().definition(consumer)?,
                options,
                &|_| {},
            )
        };
        let busy = verifier.compare_with_streams().await?;
        let findings = std::mem::take(&mut *lock(&verifier.reported)).into_iter();
        let wrong = findings.filter(|(kind, _)| *kind != FindingKind::Behind);
        Ok((wrong.filter_map(|(_, (row, _))| row).collect(), busy))
    }
}

impl<'a> Verifier<'a> {
    fn new(
        engine: &'a Engine,
        definition: &'a Definition,
        options: Verification,
        notify: &'a (dyn Fn(Notice) + Sync),
    ) -> Self {
        let (only, verified, reported) = Default::default();
        Self {
            engine,
            definition,
            options,
            only,
            salt: fastrand::u64(..).to_string(),
            notify,
            verified,
            reported,
        }
    }

    pub(super) fn is_sampled(&self, name: &str) -> bool {
        if let Some(only) = &self.only {
            return only.contains(name);
        }
        let [a, b, c, d, ..] = keys::digest(&[&self.salt, name]);
        f64::from(u32::from_be_bytes([a, b, c, d])) <= self.options.sample * f64::from(u32::MAX)
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut Verified)) {
        let mut verified = lock(&self.verified);
        change(&mut verified);
        (self.notify)(Notice::Progress(*verified));
    }

    pub(super) fn report(&self, finding: Finding) {
        let stream = finding.stream.clone().filter(|_| finding.row.is_none());
        if lock(&self.reported).insert((finding.fault, (finding.row.clone(), stream))) {
            lock(&self.verified).findings += 1;
            (self.notify)(Notice::Found(finding));
        }
    }

    /// The sampled rows of this projection on the scan's next page.
    pub(super) async fn scan_rows(
        &self,
        scan: &mut Option<Scan>,
    ) -> Result<Option<Vec<Row>>, Error> {
        let Some(items) = self.engine.scan_page(scan).await? else {
            return Ok(None);
        };
        let row = |item: Item| {
            let (key, location) = row::identify(self.definition, &item)?;
            self.is_sampled(&key)
                .then(|| Row::audited(self.definition, key, location, Some(item)))
        };
        Ok(Some(items.into_iter().filter_map(row).collect()))
    }

    pub(super) fn scan(&self) -> Option<Scan> {
        let table = self
            .definition
            .adoption
            .as_ref()
            .and_then(|adoption| adoption.table.clone());
        Some(Scan {
            table,
            ..Scan::new(PAGE * 4)
        })
    }

    async fn compare_stored_rows(&self) -> Result<(), Error> {
        let mut scan = self.scan();
        while let Some(rows) = self.scan_rows(&mut scan).await? {
            self.compare_rows(rows).await?;
        }
        Ok(())
    }

    async fn compare_rows(&self, rows: Vec<Row>) -> Result<(), Error> {
        let pass = Follower::new(self.engine).pass(self.definition.consumer());
        let fold = Fold::new(&pass, self.definition);
        let comparisons: Vec<_> = rows
            .iter()
            .map(|row| self.compare_row(&fold, row))
            .collect();
        stream::iter(comparisons)
            .buffer_unordered(self.engine.settings().concurrency)
            .try_collect::<()>()
            .await?;
        self.count(|verified| verified.rows += rows.len() as u64);
        Ok(())
    }

    async fn compare_row(&self, fold: &Fold<'_>, stored: &Row) -> Result<(), Error> {
        let mut fault = match fold.refold_all(stored).await {
            Ok(fresh) => difference(self.definition, stored, &fresh),
            Err(error) if error.kind() == ErrorKind::Unfoldable => {
                Some((FindingKind::Unfoldable, error.to_string()))
            }
            Err(error) => return Err(error),
        };
        for stream in stored.checkpoints.keys() {
            if fault.is_some() && fold.is_deleted(stream).await? {
                let detail = format!("the log has no stream {:?}", stream.as_str());
                fault = Some((FindingKind::Extra, detail));
                break;
            }
        }
        if let Some(fault) = fault {
            self.report(Finding::of_row(stored.key.clone(), fault));
        }
        Ok(())
    }

    /// Reads the log's streams to their heads, and reports the events that their rows do not get
    /// in time. With per-stream checkpoints it also refolds, into `refolded`, all that they cover.
    pub(super) async fn walk_log(&self, mut refolded: Option<&mut Refolded>) -> Result<(), Error> {
        let (mut awaited, mut cursor) = (Expected::default(), None);
        let is_first = refolded
            .as_ref()
            .is_none_or(|refolded| refolded.is_first_walk());
        loop {
            let page = self
                .engine
                .log()
                .survey_streams(Segment::ALL, cursor.as_deref(), PAGE)
                .await?;
            let mut streams = page.streams;
            streams.retain(|stream| self.definition.may_fold(stream));
            streams
                .retain(|stream| refolded.is_some() || self.is_sampled(stream.entity_id.as_str()));
            let lanes: Vec<_> = streams
                .into_iter()
                .map(|stream| Lane::new(stream.entity_id, Sequence::ZERO, stream.head))
                .collect();
            self.count(|verified| {
                verified.streams += if is_first { lanes.len() as u64 } else { 0 }
            });
            self.walk_page(
                lanes,
                refolded.as_deref_mut(),
                is_first.then_some(&mut awaited),
            )
            .await?;
            cursor = page.cursor;
            if cursor.is_none() {
                return self.await_events(&mut awaited).await;
            }
        }
    }

    async fn walk_page(
        &self,
        mut lanes: Vec<Lane>,
        mut refolded: Option<&mut Refolded>,
        mut awaited: Option<&mut Expected>,
    ) -> Result<(), Error> {
        let pass = Follower::new(self.engine).pass(self.definition.consumer());
        let fold = Fold::new(&pass, self.definition);
        if let Some(refolded) = refolded.as_deref_mut() {
            refolded.aim(&pass, &mut lanes, awaited.is_some()).await?;
        }
        while !lanes.iter().all(Lane::is_over) {
            pass.gather(lanes.iter_mut().collect(), Portion::of(Purpose::Fold))
                .await?;
            let (mut expected, mut failures) = (Expected::default(), Vec::new());
            for shared in lanes.iter().flat_map(Lane::unskipped_events) {
                let folded = match (&*shared.read(self.definition), refolded.as_deref_mut()) {
                    (Reading::Failed(reason), _) => Err(reason.clone()),
                    (_, Some(refolded)) => refolded.fold(self, &fold, shared),
                    (_, None) => Ok(false),
                };
                match folded {
                    Ok(true) => {}
                    Ok(false) => expected.add(self.definition, shared, |key| {
                        refolded.is_none() || self.is_sampled(key)
                    }),
                    Err(reason) => {
                        failures.push((shared.event.entity_id.clone(), shared.sequence(), reason))
                    }
                }
            }
            if let Some(refolded) = refolded.as_deref_mut() {
                refolded.end_round();
            }
            for lane in &mut lanes {
                if let Some((sequence, gap)) = lane.gap() {
                    failures.push((lane.stream.clone(), sequence, gap.reason(sequence)));
                    lane.end();
                }
                lane.advance_past_queue();
            }
            for (stream, sequence, reason) in failures {
                self.report(Finding {
                    fault: FindingKind::Unfoldable,
                    row: None,
                    stream: Some(stream),
                    detail: format!("event {sequence}: {reason}"),
                });
            }
            if let Some(awaited) = awaited.as_deref_mut() {
                self.compare_legacy_rows(&fold, &expected).await?;
                expected.check(self.engine, self.definition).await?;
                awaited.extend(expected);
                if awaited.len() > MAX_AWAITED {
                    self.await_events(awaited).await?;
                }
            }
        }
        Ok(())
    }

    /// An adopted row that the engine has never written does not say whose it is, so the scan
    /// cannot know it. It is compared when an event names it.
    async fn compare_legacy_rows(&self, fold: &Fold<'_>, expected: &Expected) -> Result<(), Error> {
        if self.definition.adoption.is_none() || self.definition.placement != Placement::InRow {
            return Ok(());
        }
        let (wanted, mut done) = (expected.rows(), 0);
        while done < wanted.len() {
            let (rows, _) = fold.read_rows(&wanted[done..], |_| Vec::new()).await?;
            done += rows.len();
            let is_legacy = |row: &Row| {
                row.changed.is_none() && row.removed.is_none() && !row.checkpoints.is_empty()
            };
            self.compare_rows(rows.into_values().filter(is_legacy).collect())
                .await?;
        }
        Ok(())
    }

    async fn await_events(&self, awaited: &mut Expected) -> Result<(), Error> {
        let began = Instant::now();
        while awaited.len() > 0 {
            sleep(
                POLL.max(began.elapsed() / 2)
                    .min(self.options.grace.saturating_sub(began.elapsed())),
            )
            .await;
            let is_last = began.elapsed() >= self.options.grace;
            let findings = awaited.check(self.engine, self.definition).await?;
            if is_last {
                findings
                    .into_iter()
                    .for_each(|finding| self.report(finding));
                *awaited = Expected::default();
            }
        }
        Ok(())
    }
}

/// How a stored row departs from its refold. Both go through the row's type, so the way DynamoDB
/// spells a number makes no difference. Index keys and shaped attributes are compared as stored.
pub(crate) fn difference(
    definition: &Definition,
    stored: &Row,
    fresh: &Row,
) -> Option<(FindingKind, String)> {
    let data = |row: &Row| {
        row.data(definition)
            .map(|item| matches!(row.value, Ok(Some(_))).then_some(item))
    };
    match (data(stored), data(fresh)) {
        (Err(reason), _) | (_, Err(reason)) => Some((FindingKind::Differs, reason)),
        (Ok(None), Ok(None)) => None,
        (Ok(None), Ok(Some(_))) => Some((
            FindingKind::Missing,
            "its events give a row, and it is absent or removed".to_owned(),
        )),
        (Ok(Some(_)), Ok(None)) => Some((FindingKind::Extra, "its events give no row".to_owned())),
        (Ok(Some(item)), Ok(Some(fresh))) => {
            let names: BTreeSet<_> = item
                .keys()
                .chain(fresh.keys())
                .filter(|name| item.get(*name) != fresh.get(*name))
                .chain(&stored.audit.stale)
                .collect();
            (!names.is_empty()).then(|| {
                (
                    FindingKind::Differs,
                    format!("these attributes are not what its events give: {names:?}"),
                )
            })
        }
    }
}
