//! Comparing the copy with the views table, to load it or to verify it. Both are safe beside live traffic.

use std::{collections::HashMap, time::Duration};

use foldstream_log::sql::{Type, column, or_empty};
use foldstream_projection::mirror::{Image, Place, View};
use tokio::time::{Instant, sleep};

use super::{
    MirrorCopy, ROWS,
    copy::{OFFERED, with_images},
    failed,
};
use crate::Error;

const ITEMS_PER_PAGE: usize = 1_000;
/// Differences that wait out the grace together. A comparison ends once as many have lasted.
const MAX_SUSPECTS: usize = 1_000;
const SECOND_LOOK: Duration = Duration::from_millis(500);

/// What a load did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Loaded {
    /// Rows and tombstones that the views table has.
    pub rows: u64,
    /// Those that the copy lacked, had otherwise, or had too many.
    pub written: u64,
    /// Those that the database cannot take.
    pub refused: u64,
}

/// What a comparison found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Compared {
    /// Rows and tombstones that the views table has.
    pub rows: u64,
    /// Each lasting difference: the row's quoted key, a word for its kind, and a detail.
    pub findings: Vec<(String, &'static str, String)>,
    /// Whether it stopped at too many of those.
    pub is_cut_short: bool,
}

/// A row of the views table that the copy does not have so.
struct Difference {
    image: Image,
    /// The copy's revision.
    stored: Option<i64>,
    fault: Option<String>,
}

/// Goes through the table's rows, and then through the copy's, for those that the table lacks.
struct Walk<'a> {
    copy: &'a MirrorCopy,
    views: &'a [View],
    stage: Stage,
    rows: u64,
}

enum Stage {
    Table(Option<foldstream_projection::store::Item>),
    /// A view's place in the list, and the last of its items that was looked at.
    Copy(usize, Vec<u8>),
}

impl<'a> Walk<'a> {
    fn new(copy: &'a MirrorCopy, views: &'a [View]) -> Self {
        Self {
            copy,
            views,
            stage: Stage::Table(None),
            rows: 0,
        }
    }

    /// The next page's differences, in the order of their places.
    async fn next(&mut self) -> Result<Option<Vec<Difference>>, Error> {
        let images = match &mut self.stage {
            Stage::Table(cursor) => {
                let is_wanted = |it: &Place| self.views.iter().any(|view| view.shows(it));
                let (images, next) = self
                    .copy
                    .source
                    .page(cursor.take(), is_wanted)
                    .await
                    .map_err(failed)?;
                self.rows += images.len() as u64;
                self.stage = next.map_or(Stage::Copy(0, Vec::new()), |it| Stage::Table(Some(it)));
                images
            }
            Stage::Copy(place, after) => {
                let Some(view) = self.views.get(*place) else {
                    return Ok(None);
                };
                let places = self.copy.places_after(view, after).await?;
                match places.last() {
                    Some(last) => *after = last.partition.clone().into_bytes(),
                    None => self.stage = Stage::Copy(*place + 1, Vec::new()),
                }
                let (mut absent, mut left) = (Vec::new(), &places[..]);
                while !left.is_empty() {
                    let current = self.copy.source.first_few(left).await.map_err(failed)?;
                    left = &left[current.len()..];
                    absent.extend(current.into_iter().filter(|it| it.revision.is_none()));
                }
                absent
            }
        };
        self.copy.differences(images).await.map(Some)
    }
}

#[allow(clippy::missing_errors_doc, reason = "not part of the stable API")]
impl MirrorCopy {
    /// Makes the copy of these versions equal to the views table. `progress` is told how far it is.
    pub async fn load(&self, views: &[View], progress: impl Fn(&Loaded)) -> Result<Loaded, Error> {
        let (mut walk, mut loaded) = (Walk::new(self, views), Loaded::default());
        while let Some(differences) = walk.next().await? {
            let images = Vec::from_iter(differences.into_iter().map(|it| it.image));
            let refused = self.offer(&images).await?;
            loaded.written += (images.len() - refused.len()) as u64;
            loaded.refused += refused.len() as u64;
            loaded.rows = walk.rows;
            progress(&loaded);
        }
        for view in views {
            self.set_loaded(view, true).await?;
        }
        Ok(loaded)
    }

    /// Finds the rows of a version that differ for longer than `grace`. It only reads.
    pub async fn compare(
        &self,
        view: &View,
        grace: Duration,
        progress: impl Fn(u64),
    ) -> Result<Compared, Error> {
        let mut walk = Walk::new(self, std::slice::from_ref(view));
        let (mut compared, mut suspects) = (Compared::default(), Vec::new());
        loop {
            let differences = walk.next().await?;
            let is_over = differences.is_none();
            suspects.extend(
                differences
                    .into_iter()
                    .flatten()
                    .map(|it| (it.image.place, it.image.revision)),
            );
            if is_over || suspects.len() >= MAX_SUSPECTS {
                let lasting = self.lasting(std::mem::take(&mut suspects), grace).await?;
                compared.findings.extend(lasting);
            }
            compared.rows = walk.rows;
            compared.is_cut_short = !is_over && compared.findings.len() >= MAX_SUSPECTS;
            if is_over || compared.is_cut_short {
                return Ok(compared);
            }
            progress(walk.rows);
        }
    }

    /// Looks at rows again, each with the revision that it had in the table, until the grace is over.
    async fn lasting(
        &self,
        mut suspects: Vec<(Place, Option<i64>)>,
        grace: Duration,
    ) -> Result<Vec<(String, &'static str, String)>, Error> {
        let end = Instant::now() + grace;
        loop {
            let (places, seen): (Vec<_>, Vec<_>) =
                std::mem::take(&mut suspects).into_iter().unzip();
            let seen: HashMap<_, _> = places.iter().map(|it| &it.partition).zip(seen).collect();
            let (mut findings, mut left) = (Vec::new(), &places[..]);
            while !left.is_empty() {
                let current = self.source.first_few(left).await.map_err(failed)?;
                left = &left[current.len()..];
                for difference in self.differences(current).await? {
                    let first = seen[&difference.image.place.partition];
                    if let Some((kind, detail)) = difference.finding(first) {
                        findings.push((difference.image.place.label(), kind, detail));
                        suspects.push((difference.image.place, first));
                    }
                }
            }
            if findings.is_empty() || Instant::now() >= end {
                return Ok(findings);
            }
            sleep(SECOND_LOOK).await;
        }
    }

    async fn differences(&self, mut images: Vec<Image>) -> Result<Vec<Difference>, Error> {
        images.sort_by(|a, b| a.place.cmp(&b.place));
        let sql = format!(
            "SELECT item, stored.revision, stored.fault FROM {OFFERED}
             LEFT JOIN LATERAL (SELECT key, revision, data, fault FROM {ROWS} WHERE item = offered.item LIMIT 1) AS stored ON true
             WHERE stored.fault IS NOT NULL
                OR (stored.key, stored.revision, stored.data) IS DISTINCT FROM (offered.key, offered.revision, offered.data)"
        );
        let session = self.database.begin(ROWS).await.map_err(failed)?;
        let rows = with_images(&session, &sql, &images).await;
        let rows = session.end(rows).await.map_err(failed)?;
        let rows = rows.map_err(|code| {
            failed(format!(
                "the database cannot compare a row (SQLSTATE {code})"
            ))
        })?;
        let read = |row| Ok((column(row, 0)?, (column(row, 1)?, column(row, 2)?)));
        let stored: Result<HashMap<&[u8], _>, foldstream_log::Error> =
            rows.iter().map(read).collect();
        let mut stored = stored.map_err(failed)?;
        let difference = |image: Image| {
            let (stored, fault) = stored.remove(image.place.partition.as_bytes())?;
            Some(Difference {
                image,
                stored,
                fault,
            })
        };
        Ok(images.into_iter().filter_map(difference).collect())
    }

    /// A page of the rows that the copy has of a version.
    async fn places_after(&self, view: &View, after: &[u8]) -> Result<Vec<Place>, Error> {
        let prefix = Place::prefix(&view.projection, view.version).into_bytes();
        // No UTF-8 has this byte.
        let end = [&prefix[..], &[0xff]].concat();
        let after = after.max(&prefix[..]);
        let sql = format!(
            "SELECT item FROM {ROWS} WHERE item > $1 AND item < $2 AND revision IS NOT NULL ORDER BY item LIMIT {ITEMS_PER_PAGE}"
        );
        let params = [(&after as _, Type::BYTEA), (&end as _, Type::BYTEA)];
        let rows = or_empty(self.database.query(&sql, &params).await).map_err(failed)?;
        let place = |row| {
            let partition = String::from_utf8(column(row, 0).map_err(failed)?).map_err(failed)?;
            Ok(Place {
                partition,
                projection: view.projection.clone(),
                version: view.version,
            })
        };
        rows.iter().map(place).collect()
    }
}

impl Difference {
    /// `None` if the copy has got at least as far as the table was at `first`, and is only behind
    /// later writes.
    fn finding(&self, first: Option<i64>) -> Option<(&'static str, String)> {
        Some(match (self.stored, self.image.revision, &self.fault) {
            (Some(stored), Some(now), None)
                if first.is_some_and(|it| it <= stored) && stored < now =>
            {
                return None;
            }
            (_, _, Some(fault)) => ("refused", fault.clone()),
            (None, Some(_), _) => ("missing", "the mirror lacks it".into()),
            (_, None, _) => ("extra", "the views table lacks it".into()),
            (Some(stored), Some(now), _) if stored < now => (
                "behind",
                format!("the mirror has revision {stored} of {now}"),
            ),
            (Some(stored), Some(now), _) => (
                "differs",
                format!("the mirror's revision {stored} is not the table's revision {now}"),
            ),
        })
    }
}
